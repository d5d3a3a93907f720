"""Finding objects in a user's images."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from fastuav.console import image_progress, notice
from fastuav.detections import Detections
from fastuav.engine.config import PredictConfig
from fastuav.engine.frames import Frame, Image, Source, ahead, expand, load_frame
from fastuav.engine.network import Rules
from fastuav.engine.outputs import Entry, Writer
from fastuav.engine.predictor import Predictor
from fastuav.engine.weights import Weights
from fastuav.errors import InputError, UnreadableImagesError

_Tag = TypeVar("_Tag")


def predict(
    weights: Weights, predictor: Predictor, source: Source, config: PredictConfig, out: str | Path | None
) -> Iterator[Detections]:
    """One result for each image, written to a folder too if `out` or a format is given.

    Images that cannot be read are passed over, and named in an error once the rest are done.
    """
    config = config.for_weights(weights.imgsz, weights.tile)
    unreadable: list[InputError] = []

    def detect(tagged: Iterable[tuple[_Tag, Image]]) -> Iterator[tuple[_Tag, Detections]]:
        tags: deque[_Tag] = deque()

        def attempt(item: tuple[_Tag, Image]) -> tuple[_Tag, Frame | InputError]:
            try:
                return item[0], load_frame(item[1], config.long_side)
            except InputError as error:
                return item[0], error

        def readable() -> Iterator[Frame]:
            for tag, outcome in ahead(attempt, tagged, predictor.batch):
                if isinstance(outcome, InputError):
                    unreadable.append(outcome)
                else:
                    tags.append(tag)
                    yield outcome

        rules = Rules(config.conf, config.iou, config.every_class, config.max_det)
        return ((tags.popleft(), found) for found in predictor(readable(), config, rules))

    if out is None and config.format is None:
        yield from (found for _, found in detect(enumerate(expand(source))))
    else:
        writer = Writer(config.format or "image", out, weights, config.data)
        entries: Iterable[Entry] = map(writer.claim, expand(source))
        if isinstance(source, Sequence | os.PathLike):  # refuse before any work, unless the source may never end
            entries = [writer.claim(image) for image in list(expand(source))]
        counts = []
        try:
            with image_progress() as progress:
                task = progress.add_task("predicting", total=len(entries) if isinstance(entries, list) else None)
                for entry, found in detect((entry, entry.image) for entry in entries):
                    writer.add(entry, found)
                    counts.append(len(found))
                    progress.advance(task)
                    yield found
        finally:  # what was found is kept when the caller stops early too
            writer.finish()
            if counts:
                notice(f"Found {sum(counts):,} objects in {len(counts):,} images; results are in {writer.folder}")
    if unreadable:
        raise UnreadableImagesError("\n".join(map(str, unreadable)))
