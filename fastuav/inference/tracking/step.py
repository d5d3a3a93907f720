"""Tracking as a step of prediction: which frames form one video, their order, and the count at its end."""

import itertools
import re
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from fastuav.console import notice
from fastuav.detections import Detections
from fastuav.io.frames import Result
from fastuav.io.sources import Item, folder_of


def track(results: Iterator[Result]) -> Iterator[Result]:
    """A new tracker for each video, each folder of frames and each run of arrays."""
    from fastuav.inference.tracking.tracker import Tracker, follow  # late: it imports SciPy

    for _, frames in itertools.groupby(results, lambda result: result.reader or folder_of(result.entry.item)):
        tracker, last = Tracker(), None
        try:
            for result in frames:
                last = follow(tracker, result)
                yield last
        finally:  # also after Ctrl-C, which is how a live source ends
            if last:
                notice(_summary(last.found, folder_of(last.entry.item)))


class FrameByFrame(threading.local):
    """`track` for a caller that gives one image a call: the tracks go on, in each thread by themselves."""

    _video: object = None

    def __call__(self, results: Iterator[Result]) -> Iterator[Result]:
        from fastuav.inference.tracking.tracker import Tracker, follow

        for result in results:
            if (video := (folder_of(result.entry.item), result.found.size)) != self._video:
                self._video, self._tracker = video, Tracker()
            yield follow(self._tracker, result)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def in_frame_order(items: Iterable[Item]) -> list[Item]:
    """With 2.jpg before 10.jpg, where a folder's files come sorted as text. Any other order is the caller's own."""
    ordered: list[Item] = []
    for folder, group in itertools.groupby(items, folder_of):
        run: list[Any] = list(group)
        ordered += sorted(run, key=_by_numbers) if folder and run == sorted(run) else run
    return ordered


def _by_numbers(path: Path) -> list[str | int]:
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", path.name))]


def _summary(last: Detections, folder: Path | None) -> str:
    counts = last.track_counts or {}
    by_class = ", ".join(f"{count:,} {name}" for name, count in counts.items())
    source = folder or last.path or last.source or "the frames"
    return f"Tracked {sum(counts.values()):,} objects in {source}" + f": {by_class}" * bool(counts)
