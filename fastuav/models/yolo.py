"""YOLOv8 and YOLO11 with the P2, DySample, ASFF and MSConv switches: the one description of every network here."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastuav.errors import InputError
from fastuav.models.architecture import MAX_CLASSES, MAX_STRIDE, Architecture
from fastuav.models.backbone import Backbone
from fastuav.models.registry import registered
from fastuav.nn.asff import ASFF, fuse_levels
from fastuav.nn.blocks import SPPF, C2f
from fastuav.nn.conv import Conv
from fastuav.nn.dysample import DySample
from fastuav.nn.head import Head, HeadMaps
from fastuav.nn.msconv import MSConv
from fastuav.nn.nearest import Nearest
from fastuav.nn.yolo11 import C2PSA, C3k2
from fastuav.ops.fusable import allows

_BACKBONE_OUTPUTS = {2: 2, 3: 4, 4: 6, 5: 8}
"""For each level, the layer that gives the backbone's map. SPPF follows the last."""


class Concat(nn.Module):
    """Concatenation along the channels. Before a plain `C2f`, which reads the parts themselves, it is left out."""

    shortcuts = ("skip",)

    def forward(self, *maps: Tensor) -> Tensor:
        return torch.cat(maps, 1)


class _Layer(NamedTuple):
    module: nn.Module
    skip: int | None
    """The earlier layer that this one reads, beside the one just before it."""


def _block(net: Architecture, in_channels: int, level: int, in_backbone: bool) -> nn.Module:
    """The block that mixes a level's channels."""
    width = net.backbone_channels(level) if in_backbone else net.channels(level)
    if not net.is_yolo11:
        return C2f(in_channels, width, net.repeats(6 if in_backbone and level in (3, 4) else 3), residual=in_backbone)
    nested = net.base[-1] in "mlx" or level >= (4 if in_backbone else 5)
    return C3k2(in_channels, width, net.repeats(2), width // (4 if in_backbone and level < 4 else 2), nested)


def _describe(net: Architecture) -> tuple[list[_Layer], list[int]]:
    """The layers of the backbone and the neck, and those that give each level's output."""
    layers: list[_Layer] = []
    latest: dict[int, int] = {}  # for each level, the layer that holds its newest map
    widths = {level: net.backbone_channels(level) for level in range(1, 6)}  # the channels of that map
    channels = net.channels

    def add(module: nn.Module, skip: int | None = None) -> int:
        layers.append(_Layer(module, skip))
        return len(layers) - 1

    def merge_into(level: int, incoming_channels: int) -> None:
        add(Concat(), skip=latest[level])
        latest[level] = add(_block(net, incoming_channels + widths[level], level, in_backbone=False))
        widths[level] = channels(level)

    # Backbone: halve the size, then mix.
    add(Conv(3, channels(1), 3, stride=2))
    for level in range(2, 6):
        finer, width = widths[level - 1], channels(level)
        add(MSConv(finer, width) if net.msconv and level >= 4 else Conv(finer, width, 3, stride=2))
        latest[level] = add(_block(net, width, level, in_backbone=True))
    latest[5] = add(SPPF(channels(5)))
    if net.is_yolo11:
        latest[5] = add(C2PSA(channels(5), net.repeats(2)))

    # Neck, from coarse to fine.
    for level in reversed(net.levels[:-1]):
        coarser = channels(level + 1)
        add(DySample(coarser) if net.dysample else Nearest(2))
        merge_into(level, coarser)

    # Neck, from fine to coarse.
    for level in net.levels[1:]:
        finer = channels(level - 1)
        add(Conv(finer, finer, 3, stride=2))
        merge_into(level, finer)

    return layers, [latest[level] for level in net.levels]


class YOLO(nn.Module):
    """The network that `create_model` builds. It takes (B, 3, H, W) RGB from 0 to 1; H and W are multiples of 32.

    In training it returns the head's maps, which `DetectionLoss` takes. In evaluation it returns
    (B, 4 + classes, anchors): centre x, centre y, width and height in pixels, then each class's score.

    Layers are numbered and named as in Ultralytics' files. With another `backbone`, those before SPPF are empty.
    """

    capturable = True
    """Whether a CUDA graph may replay this network."""

    def __init__(self, architecture: Architecture, num_classes: int, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.num_classes = num_classes
        self.strides = tuple(2**level for level in architecture.levels)
        """The stride of each of the head's levels, finest first."""
        widths = [architecture.channels(level) for level in architecture.levels]
        upsample: Literal["dysample", "nearest"] = "dysample" if architecture.dysample else "nearest"

        layers, self._outputs = _describe(architecture)
        self._skips = [layer.skip for layer in layers]
        head = Head(widths, self.strides, num_classes, separable=architecture.is_yolo11)
        self.model = nn.ModuleList([*(layer.module for layer in layers), head])
        self.asff = nn.ModuleList(
            ASFF(widths, level, upsample=upsample) for level in range(len(widths)) if architecture.asff
        )
        self.backbone = None
        if backbone is not None:
            self.backbone = Backbone(
                backbone, {2**level: architecture.backbone_channels(level) for level in architecture.levels}
            )
            for index in range(_BACKBONE_OUTPUTS[5] + 1):
                self.model[index] = nn.Identity()
        for name, module in self.named_modules():
            vars(module)["first_name"] = name  # by which a block still finds trained weights once a user has wrapped it

    @property
    def head(self) -> Head:
        return cast(Head, self.model[-1])

    def fit_to(self, state: Mapping[str, Tensor], prefix: str = "") -> None:
        """Call before `load_state_dict`: match the head's tower widths and SPPF's first activation to `state`.

        A fine-tuned network keeps both from the weights that it started with.
        """
        for name, layer in list(self.named_modules()):
            if isinstance(layer, SPPF):
                layer.set_linear(f"{prefix}{name}.linear_cv1" in state)
            elif isinstance(layer, Head):
                for kind, level in itertools.product(("cv2", "cv3"), range(len(layer.strides))):
                    if (outputs := state.get(f"{prefix}{name}.{kind}.{level}.2.weight")) is not None:
                        layer.set_tower_width(kind, level, outputs.shape[1])

    def features(self, images: Tensor) -> list[Tensor]:
        """The maps that the head reads, finest first."""
        if not torch.jit.is_tracing():  # sizes are tensors there
            _check_images(images)
        x: Any = images
        kept: dict[int, Tensor] = {}
        if self.backbone is not None:
            outputs = [_BACKBONE_OUTPUTS[level] for level in self.architecture.levels]
            kept = dict(zip(outputs, self.backbone(images), strict=True))
            x = kept[outputs[-1]]
        for index in range(max(kept) + 1 if kept else 0, len(self._skips)):
            layer, skip = self.model[index], self._skips[index]
            if skip is None:
                x = layer(x)
            elif allows(layer, "skip") and allows(self.model[index + 1], "parts"):
                x = x, kept[skip]
            else:
                x = layer(x, kept[skip])
            if index in self._skips or index in self._outputs:
                kept[index] = x
        levels = [kept[index] for index in self._outputs]
        return fuse_levels(list(self.asff), levels) if self.asff else levels

    def forward(self, images: Tensor) -> HeadMaps | Tensor:
        maps: HeadMaps = self.head(self.features(images))
        if not self.training:
            return self.head.decode(maps)
        if not torch.jit.is_tracing():
            _check_strides(images, maps.class_logits, self.strides)
        return maps


def _check_images(images: Tensor) -> None:
    if images.ndim != 4 or images.shape[1] != 3 or images.shape[2] % MAX_STRIDE or images.shape[3] % MAX_STRIDE:
        raise ValueError(
            f"images must be (B, 3, H, W) with H and W multiples of {MAX_STRIDE}; got {tuple(images.shape)}"
        )


def _check_strides(images: Tensor, levels: list[Tensor], strides: tuple[int, ...]) -> None:
    """A user's block that resamples otherwise than the old one can pass every layer, and would misplace every box."""
    for level, stride in zip(levels, strides, strict=True):
        if (stride * level.shape[2], stride * level.shape[3]) != images.shape[2:]:
            raise ValueError(
                f"the map of stride {stride} is {tuple(level.shape[2:])} for images of {tuple(images.shape[2:])}; "
                "a new block must return a map of the old one's size"
            )


def create_model(
    name: str, num_classes: int = 10, *, backbone: nn.Module | None = None, pretrained: bool = False
) -> YOLO:
    """Build a new network: `ada-yolo`, `msconv-yolo`, a name such as `yolo11n+p2+asff`, or a registered one.

    `backbone` replaces ours, under that name's neck and head. It returns maps of strides 8, 16 and 32, and 4 with P2.
    `pretrained` goes to the function that builds a registered model. The built-in ones start from random weights.
    """
    if not 1 <= num_classes <= MAX_CLASSES:
        raise InputError(f"a model has at least one class and at most {MAX_CLASSES:,}; got {num_classes}")
    architecture = Architecture.parse(name)
    if backbone is not None and (architecture.msconv or architecture.registered_as):
        raise InputError(f"{name} has a backbone of its own; with another, choose a built-in name without MSConv")
    if architecture.registered_as is None:
        if pretrained:
            raise InputError(f"{name} has no pretrained parts; for a trained network use Detector(WEIGHTS).model")
        return YOLO(architecture, num_classes, backbone)

    registration = registered[architecture.name]
    model = registration(num_classes, pretrained)
    if not isinstance(model, YOLO) or model.num_classes != num_classes:
        found = f"one of {model.num_classes}" if isinstance(model, YOLO) else type(model).__name__
        raise InputError(
            f"the function registered as {name} must return a network of {num_classes} classes "
            f"that fastuav.create_model began; it returned {found}"
        )
    model.architecture = replace(model.architecture, registered_as=architecture.name)
    model.capturable = registration.cuda_graph
    return model
