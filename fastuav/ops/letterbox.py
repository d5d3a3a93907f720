"""From decoded images to the network's input, and from its boxes back to the images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastuav.ops.dispatch import kernels_run_on
from fastuav.ops.mosaic import FILL, normalise

_MOST_UPLOADED = 16  # pixels for each one that is shown; beyond that, shrinking on the host moves far fewer bytes


class Placement(NamedTuple):
    """How an image lies in the middle of the network's input. Each field is a width and a height."""

    whole: tuple[int, int]
    """The image's own size."""
    shown: tuple[int, int]
    """Its size once resized."""
    canvas: tuple[int, int]

    @property
    def corner(self) -> tuple[int, int]:
        return (self.canvas[0] - self.shown[0]) // 2, (self.canvas[1] - self.shown[1]) // 2

    def restore(self, rows: np.ndarray) -> np.ndarray:
        """Move rows (N, 6) that start with corners on the canvas to the image, and drop those outside it."""
        corner, shown, whole = np.tile(np.array([self.corner, self.shown, self.whole], np.float32), 2)
        boxes_xyxy = ((rows[:, :4] - corner) * whole / shown).clip(0, whole)
        return np.hstack([boxes_xyxy, rows[:, 4:]])[(boxes_xyxy[:, 2:] > boxes_xyxy[:, :2]).all(1)]


def letterbox(images: Tensor, placement: Placement, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Resize BGR uint8 `images` (B, H, W, 3) bilinearly and centre them on a grey canvas.

    Returns (B, 3, height, width) RGB from 0 to 1 on `device`, channels-last. The kernel is within one grey level of
    OpenCV, which is the other path.
    """
    if images.dtype != torch.uint8 or images.shape[1:] != (*placement.whole[::-1], 3):
        raise ValueError(
            f"images must be uint8 (B, {placement.whole[1]}, {placement.whole[0]}, 3); "
            f"got {images.dtype} {tuple(images.shape)}"
        )
    if not kernels_run_on(device, dtype):
        return _letterbox_reference(images, placement, device, dtype)
    from fastuav.kernels.letterbox import letterbox_forward

    if images.is_cpu and images.shape[1:3].numel() > _MOST_UPLOADED * placement.shown[0] * placement.shown[1]:
        images = torch.from_numpy(np.stack([_resized(image, placement.shown) for image in images.numpy()]))
    if images.is_cpu and device.type == "cuda":
        images = images.contiguous().pin_memory().to(device, non_blocking=True)
    return letterbox_forward(
        images.to(device).contiguous(), placement.shown, placement.corner, placement.canvas, FILL, dtype
    )


def _letterbox_reference(images: Tensor, placement: Placement, device: torch.device, dtype: torch.dtype) -> Tensor:
    import cv2  # late: importing fastuav does not import OpenCV

    (left, top), (width, height) = placement.corner, placement.shown
    canvases = np.full((len(images), *placement.canvas[::-1], 3), FILL, np.uint8)
    for canvas, image in zip(canvases, images.cpu().numpy(), strict=True):
        canvas[top : top + height, left : left + width] = cv2.cvtColor(
            _resized(image, placement.shown), cv2.COLOR_BGR2RGB
        )
    return normalise(torch.from_numpy(canvases).to(device), dtype)


def _resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    import cv2

    return image if image.shape[1::-1] == size else cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
