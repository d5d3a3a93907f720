"""Users' own models, by name. A weights file holds only the name, never where its code is. This imports no PyTorch."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastuav.errors import InputError

ENTRY_POINTS = "fastuav.models"
"""An installed package's entry point in this group has a model's name, and points at the module that registers it."""


@dataclass(frozen=True)
class Registration:
    build: Callable[..., Any]
    cuda_graph: bool

    def __call__(self, num_classes: int, pretrained: bool) -> Any:
        if "pretrained" in inspect.signature(self.build).parameters:
            return self.build(num_classes, pretrained=pretrained)
        return self.build(num_classes)


registered: dict[str, Registration] = {}


def is_model_name(name: str) -> bool:
    """Whether `name` can be a run's folder, and cannot be taken for a file or a list of switches."""
    return re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name) is not None


def is_registered(name: str) -> bool:
    """Whether this program, or else an installed package, has registered `name`."""
    if name in registered or not is_model_name(name):
        return name in registered
    from importlib.metadata import entry_points  # late: the layers never need it

    for entry in entry_points(group=ENTRY_POINTS):
        if entry.name.lower() == name:
            entry.load()
            if name not in registered:
                raise InputError(
                    f"the entry point {entry.name} = {entry.value} did not register {name!r}; "
                    f"that module must call fastuav.register_model({name!r}, build) when it is imported"
                )
    return name in registered
