"""Model names: a YOLOv8 size plus switches, such as `yolov8n+p2+dysample`."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from fastuav.errors import InputError


class _Size(NamedTuple):
    depth: float
    width: float
    max_channels: int


_SIZES = {
    "yolov8n": _Size(0.33, 0.25, 1024),
    "yolov8s": _Size(0.33, 0.50, 1024),
    "yolov8m": _Size(0.67, 0.75, 768),
    "yolov8l": _Size(1.00, 1.00, 512),
    "yolov8x": _Size(1.00, 1.25, 512),
}
_SWITCHES = ("p2", "dysample", "asff", "msconv")
_PAPERS = {"ada-yolo": "yolov8n+p2+dysample+asff", "msconv-yolo": "yolov8s+p2+msconv"}

MAX_CLASSES = 10_000
MAX_STRIDE = 32
"""An input's sides are multiples of this."""


def padded(side: Any) -> Any:
    """The side of the smallest input that holds an image's side, or an array of them."""
    return -(-side // MAX_STRIDE) * MAX_STRIDE


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Which network a name stands for."""

    base: str
    p2: bool = False
    dysample: bool = False
    asff: bool = False
    msconv: bool = False

    @classmethod
    def parse(cls, name: str) -> Self:
        paper_or_base, *extra = name.lower().split("+")
        base, *switches = _PAPERS.get(paper_or_base, paper_or_base).split("+") + extra
        if base not in _SIZES or not set(switches) <= set(_SWITCHES):
            raise InputError(
                f"there is no model {name!r}; choose {' or '.join(_PAPERS)}, or one of {', '.join(_SIZES)} "
                f"followed by any of {', '.join(f'+{switch}' for switch in _SWITCHES)}"
            )
        return cls(base=base, **dict.fromkeys(switches, True))

    @property
    def name(self) -> str:
        """The one spelling of this network's name, which is its paper's where it has one."""
        spelled = "+".join([self.base, *(switch for switch in _SWITCHES if getattr(self, switch))])
        return next((paper for paper, meaning in _PAPERS.items() if meaning == spelled), spelled)

    @property
    def levels(self) -> range:
        """The levels that the head reads, finest first. Level i has stride 2**i."""
        return range(2 if self.p2 else 3, 6)

    def channels(self, level: int) -> int:
        size = _SIZES[self.base]
        return 8 * math.ceil(min(32 * 2**level, size.max_channels) * size.width / 8)

    def repeats(self, nominal: int) -> int:
        return max(round(nominal * _SIZES[self.base].depth), 1)
