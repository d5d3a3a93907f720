"""Finding objects in a user's images."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fastuav.console import image_progress, notice
from fastuav.detections import Detections
from fastuav.engine.config import PredictConfig
from fastuav.engine.frames import Frame, Source, ahead, expand, load_frame
from fastuav.engine.outputs import Writer
from fastuav.engine.predictor import Predictor
from fastuav.engine.weights import Weights
from fastuav.errors import InputError


def predict(
    weights: Weights, predictor: Predictor, source: Source, config: PredictConfig, out: str | Path | None
) -> Iterator[Detections]:
    """One result for each image, written to a folder too if `out` or a format is given.

    Images that cannot be read are passed over, and named in an InputError once the rest are done.
    """
    unreadable: list[InputError] = []
    imgsz = config.imgsz or weights.imgsz
    if out is None and config.format is None:
        yield from (found for _, found in _detect(predictor, expand(source), imgsz, config, unreadable))
    else:
        images = list(expand(source))
        writer = Writer(images, config.format or "image", out, weights, config.data)
        boxes = 0
        with image_progress() as progress:
            task = progress.add_task("predicting", total=len(images))
            for index, found in _detect(predictor, images, imgsz, config, unreadable):
                writer.add(index, found)
                boxes += len(found)
                progress.advance(task)
                yield found
        writer.finish()
        notice(f"Found {boxes:,} objects in {len(images) - len(unreadable):,} images; results are in {writer.folder}")
    if unreadable:
        raise InputError("\n".join(map(str, unreadable)))


def _detect(
    predictor: Predictor,
    images: Iterable[Path | np.ndarray],
    imgsz: int,
    config: PredictConfig,
    unreadable: list[InputError],
) -> Iterator[tuple[int, Detections]]:
    places: deque[int] = deque()

    def attempt(image: Path | np.ndarray) -> Frame | InputError:
        try:
            return load_frame(image, imgsz)
        except InputError as error:
            return error

    def readable() -> Iterator[Frame]:
        # A camera or a video reader may fill the same array again while its last content waits here.
        held = (image.copy() if isinstance(image, np.ndarray) else image for image in images)
        for place, outcome in enumerate(ahead(attempt, held, predictor.batch)):
            if isinstance(outcome, InputError):
                unreadable.append(outcome)
            else:
                places.append(place)
                yield outcome

    for found in predictor(
        readable(), conf=config.conf, iou=config.iou, every_class=config.every_class, max_det=config.max_det
    ):
        yield places.popleft(), found
