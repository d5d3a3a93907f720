"""The steps between detection and the writers."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from fastuav.geo.headings import check_headings
from fastuav.geo.locate import add_positions, locate
from fastuav.geo.unique import unique
from fastuav.inference.config import PredictConfig
from fastuav.inference.tracking.step import track
from fastuav.io.frames import Result

Step = Callable[[Iterator[Result]], Iterator[Result]]
"""Takes the results of all sources in order, and yields each again. It may keep state, or hold results back."""


def build_steps(config: PredictConfig, classes: tuple[str, ...], tracking: Step | None = None) -> list[Step]:
    """The steps that `config` asks for, in the order in which they run. `tracking` replaces `track`."""
    steps: list[Step] = []
    if class_ids := config.class_ids(classes):
        steps.append(functools.partial(keep_classes, class_ids=class_ids, max_det=config.max_det))
    if config.track:
        steps.append(tracking or track)
    steps.append(functools.partial(locate, focal_35mm=config.focal_length))
    if config.unique:
        steps.append(unique)
    elif config.with_positions:
        steps.append(check_headings)
    if config.with_positions:
        steps.append(add_positions)
    return steps


def run_steps(steps: list[Step], results: Iterator[Result]) -> Iterator[Result]:
    for step in steps:
        results = step(results)
    return results


def keep_classes(results: Iterator[Result], class_ids: list[int], max_det: int | None) -> Iterator[Result]:
    for result in results:
        yield result._replace(found=result.found[np.isin(result.found.class_ids, class_ids)][:max_det])
