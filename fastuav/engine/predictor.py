"""Runs a trained network over frames."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from fastuav.detections import Detections
from fastuav.engine.devices import autocast, pick_dtype
from fastuav.engine.frames import Frame
from fastuav.engine.weights import Weights
from fastuav.models.architecture import padded
from fastuav.nn.conv import fold_batch_norms
from fastuav.ops.mosaic import FILL, normalise
from fastuav.ops.nms import detect


def _padded_shape(frame: Frame) -> tuple[int, ...]:
    return tuple(map(padded, frame.pixels.shape[:2]))


class Predictor:
    """A copy of the network for inference, with its batch norms folded."""

    def __init__(self, weights: Weights, device: torch.device, precision: str, batch: int | None) -> None:
        self._model = fold_batch_norms(weights.model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._classes, self._device = weights.classes, device
        self._dtype = pick_dtype(precision, device, training=False)
        self.batch = batch or (16 if device.type == "cuda" else 1)

    def __call__(self, frames: Iterable[Frame], **rules: Any) -> Iterator[Detections]:
        """One result for each frame, in order, under the `rules` that `fastuav.ops.nms.detect` takes.

        Only frames of one shape share a batch, so none affects another.
        """
        for (height, width), alike in itertools.groupby(frames, _padded_shape):
            while batch := list(itertools.islice(alike, self.batch)):
                canvas = np.full((len(batch), height, width, 3), FILL, np.uint8)
                corners = [_centre(frame, image) for frame, image in zip(batch, canvas, strict=True)]
                with torch.inference_mode():
                    images = normalise(torch.from_numpy(canvas).to(self._device).flip(3), self._dtype)
                    with autocast(self._device, self._dtype):
                        outputs = self._model(images)
                    found = [detect(output, **rules).cpu().numpy() for output in outputs]
                yield from map(self._in_full_size, found, batch, corners)

    def _in_full_size(self, rows: np.ndarray, frame: Frame, corner: tuple[int, int]) -> Detections:
        size = np.array([frame.width, frame.height])
        corners = ((rows[:, :4].reshape(-1, 2, 2) - corner) * size / frame.pixels.shape[1::-1]).clip(0, size)
        inside = (corners[:, 1] > corners[:, 0]).all(axis=1)  # a box that lies in the padding has nothing left
        return Detections(
            xyxy=corners.reshape(-1, 4)[inside].astype(np.float32),
            scores=rows[inside, 4],
            class_ids=rows[inside, 5].astype(np.int64),
            classes=self._classes,
            path=frame.path,
        )


def _centre(frame: Frame, canvas: np.ndarray) -> tuple[int, int]:
    """Paste the frame into the middle of `canvas`, and return its top left corner there as (x, y)."""
    height, width = frame.pixels.shape[:2]
    left, top = (canvas.shape[1] - width) // 2, (canvas.shape[0] - height) // 2
    canvas[top : top + height, left : left + width] = frame.pixels
    return left, top
