"""A trained network made ready for inference: pixels in, boxes out."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastuav.data.images import resize
from fastuav.engine.devices import autocast, pick_dtype
from fastuav.models.architecture import padded
from fastuav.models.yolo import YOLO
from fastuav.nn.conv import fold_batch_norms
from fastuav.ops.mosaic import FILL, normalise
from fastuav.ops.nms import detect


class Rules(NamedTuple):
    """Which boxes are kept; see `fastuav.ops.nms.detect`."""

    conf: float
    iou: float
    every_class: bool
    max_det: int | None
    cap_per_class: bool = False


class Network:
    """A copy of a model for inference, with its batch norms folded."""

    def __init__(self, model: YOLO, device: torch.device, precision: str) -> None:
        self._model = fold_batch_norms(model).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.device, self._dtype = device, pick_dtype(precision, device, training=False)

    def find(self, images: Tensor, size: tuple[int, int], rules: Rules) -> Tensor:
        """The boxes in `images` (B, H, W, 3), BGR uint8 on any device, once resized to `size` (width, height).

        Returns (N, 7) float32 on this network's device: the image's index, the corners in pixels of `images` and
        clipped to them, the score and the class. Rows are in order of image, then of falling score.
        """
        width, height = size
        left, top = (padded(width) - width) // 2, (padded(height) - height) // 2
        canvas = np.full((len(images), padded(height), padded(width), 3), FILL, np.uint8)
        canvas[:, top : top + height, left : left + width] = [resize(i, max(size)) for i in images.cpu().numpy()]
        with torch.inference_mode():
            inputs = normalise(torch.from_numpy(canvas).to(self.device).flip(3), self._dtype)
            with autocast(self.device, self._dtype):
                outputs = self._model(inputs)
            found = [detect(output, **rules._asdict()) for output in outputs]
            rows = torch.cat([torch.nn.functional.pad(each, (1, 0), value=i) for i, each in enumerate(found)])
            corner, seen, whole = rows.new_tensor([(left, top), size, (images.shape[2], images.shape[1])]).repeat(1, 2)
            rows[:, 1:5] = ((rows[:, 1:5] - corner) * whole / seen).clamp(0 * whole, whole)
            return rows[(rows[:, 3:5] > rows[:, 1:3]).all(1)]  # a box that lies in the padding has nothing left
