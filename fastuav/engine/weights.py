"""A trained network together with what is needed to use it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from fastuav.console import notice
from fastuav.data.dataset import match_names
from fastuav.engine.tensor_file import load_tensors, save_tensors
from fastuav.errors import InputError
from fastuav.models.yolo import YOLO, create_model
from fastuav.ops.mosaic import FILL

_SHARED_LAYERS = 16  # with and without P2, the layers before this one are the same


@dataclass(frozen=True, kw_only=True, eq=False)
class Weights:
    model: YOLO
    classes: tuple[str, ...]
    category_ids: tuple[int | str, ...]
    """Each class's id in the labels that it was trained on."""
    imgsz: int
    """The long side, in pixels, that images were resized to."""
    tile: bool = False
    """Whether images kept their own resolution instead, to be seen in tiles of `imgsz`."""
    trained_on: str | None = None
    """The fingerprint of its training images."""

    def save(self, path: Path) -> None:
        description = {
            "model": self.model.architecture.name,
            "classes": self.classes,
            "category_ids": self.category_ids,
            "trained_on": self.trained_on,
            "preprocessing": {
                "imgsz": self.imgsz,
                "tile": self.tile,
                "channels": "RGB",
                "divide_by": 255,
                "letterbox_fill": FILL,
            },
        }
        save_tensors(path, "weights", self.model.state_dict(), description)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        if Path(path).suffix == ".pt":
            raise InputError(f"{path}: .pt files are not read; give a .safetensors file that `fastuav train` wrote")
        tensors, description = load_tensors(Path(path).expanduser(), "weights")
        try:
            with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it was
                model = create_model(description["model"], len(description["classes"]))
            model.load_state_dict(tensors)
            return cls(
                model=model.eval(),
                classes=tuple(description["classes"]),
                category_ids=tuple(description["category_ids"]),
                imgsz=description["preprocessing"]["imgsz"],
                tile=description["preprocessing"].get("tile", False),
                trained_on=description["trained_on"],
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{path} is damaged: its tensors and its description do not agree") from error

    def start(self, model: YOLO, classes: tuple[str, ...]) -> None:
        """Copy into `model` every tensor that has the same place and shape there, and say how many did."""
        if model.architecture.base != self.model.architecture.base:
            raise InputError(
                f"weights of {self.model.architecture.name} cannot start {model.architecture.name}, "
                "which is another size; choose a model of the same size, or leave the weights out"
            )
        head = len(model.model) - 1
        unfit = []
        if model.architecture.p2 != self.model.architecture.p2:
            unfit = ["asff.", *(f"model.{index}." for index in range(_SHARED_LAYERS, head + 1))]
        outputs = tuple(f"model.{head}.cv3.{level}.2." for level in range(len(model.strides)))
        places = torch.from_numpy(match_names(classes, self.classes))
        wanted = model.state_dict()
        fitting = {}
        for name, tensor in self.model.state_dict().items():
            if name not in wanted or name.startswith(tuple(unfit)):
                continue
            if name.startswith(outputs) and tensor.shape[1:] == wanted[name].shape[1:]:  # a row for each class
                tensor = torch.where(
                    (places >= 0).view(-1, *[1] * (tensor.ndim - 1)), tensor.cpu()[places], wanted[name]
                )
            if tensor.shape == wanted[name].shape:
                fitting[name] = tensor
        model.load_state_dict(fitting, strict=False)
        new = ", ".join(name for name, place in zip(classes, places, strict=True) if place < 0)
        notice(
            f"Starting from {len(fitting)} of {len(wanted)} tensors of trained {self.model.architecture.name}."
            + f" New classes: {new}." * bool(new)
        )
