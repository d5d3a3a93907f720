"""How much training images vary."""

from dataclasses import dataclass

from fastuav.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Augmentation(Settings):
    """With every field at 0, an image is only letterboxed."""

    mosaic: float = setting(1.0, "The chance that an image is joined with three others.", 0, 1)
    scale: float = setting(0.5, "Images are scaled by a factor within this much of 1.", 0, 0.99)
    translate: float = setting(0.1, "Images are shifted by up to this share of their size.", 0, 1)
    hue: float = setting(0.015, "Hue is turned by up to this share of the colour wheel.", 0, 1)
    saturation: float = setting(0.7, "Saturation is multiplied by a factor within this much of 1.", 0, 1)
    value: float = setting(0.4, "Brightness is multiplied by a factor within this much of 1.", 0, 1)
    flip: float = setting(0.5, "The chance that left and right are swapped.", 0, 1)
    flip_vertical: float = setting(0.0, "The chance that top and bottom are swapped.", 0, 1)
