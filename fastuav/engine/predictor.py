"""Turns frames into detections."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from fastuav.data.images import scaled_size
from fastuav.detections import Detections
from fastuav.engine.config import DetectConfig
from fastuav.engine.frames import Frame
from fastuav.engine.network import Network, Rules
from fastuav.engine.weights import Weights


class Predictor:
    """Runs `weights` on `device`. It keeps what it has compiled and captured, so make one and call it often."""

    def __init__(self, weights: Weights, device: torch.device, precision: str, batch: int | None) -> None:
        self._network, self._classes = Network(weights.model, device, precision), weights.classes
        self.batch = batch or (16 if device.type == "cuda" else 1)

    def __call__(self, frames: Iterable[Frame], config: DetectConfig, rules: Rules) -> Iterator[Detections]:
        """One result for each frame, in order. Only frames of one shape share a batch, so none affects another."""
        assert config.imgsz
        for _, alike in itertools.groupby(frames, lambda frame: frame.pixels.shape):
            while batch := list(itertools.islice(alike, self.batch)):
                size = scaled_size(batch[0].pixels.shape[1], batch[0].pixels.shape[0], config.imgsz)
                images = torch.from_numpy(np.stack([frame.pixels for frame in batch]))
                rows = self._network.find(images, size, rules).cpu().numpy()
                for index, frame in enumerate(batch):
                    yield self._in_full_size(rows[rows[:, 0] == index, 1:], frame)

    def _in_full_size(self, rows: np.ndarray, frame: Frame) -> Detections:
        size = np.array([frame.width, frame.height] * 2)
        return Detections(
            xyxy=(rows[:, :4] * size / (frame.pixels.shape[1::-1] * 2)).astype(np.float32),
            scores=rows[:, 4],
            class_ids=rows[:, 5].astype(np.int64),
            classes=self._classes,
            path=frame.path,
        )
