"""What a detector found in one image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True, eq=False)
class Detections:
    """The boxes found in one image. A detector gives them in order of falling score."""

    xyxy: NDArray[np.floating]
    """(N, 4) corners, in pixels of the upright, full-size image."""
    scores: NDArray[np.floating]
    """(N,), from 0 to 1."""
    class_ids: NDArray[np.int64]
    """(N,) indices into `classes`."""
    classes: tuple[str, ...] = ()
    path: Path | None = None
    """The image's file, if it came from one."""

    def __len__(self) -> int:
        return len(self.scores)
