"""Renders training images: four tiles pasted on a canvas, which is scaled, shifted, flipped and recoloured."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fastuav.ops.dispatch import kernels_run_on

FILL = 114
"""The grey of the canvas wherever no tile lies."""

_HUE_STEPS = 180  # of a turn, in OpenCV's 8-bit HSV


def mosaic(pool: Tensor, tiles: Tensor, warps: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Render (B, 3, size, size) RGB images from 0 to 1, channels-last. Nothing here has a gradient.

    `pool` (P,) uint8 holds BGR images, row after row.
    `tiles` (B, 4, 6) int64 has, for each tile: where in the pool its first pixel is, the bytes from row to row,
    and its left, top, right and bottom on the canvas. Tiles do not overlap. A row of zeros is no tile.
    `warps` (B, 7) float32 has step_x, step_y, start_x, start_y, hue, saturation, value. Output pixel (x, y) is the
    bilinear sample of the canvas at (start_x + x * step_x, start_y + y * step_y), with `hue` turns added to its hue and
    its saturation and value multiplied.
    """
    batch = len(tiles)
    for name, tensor, shape, expected in (
        ("pool", pool, (pool.numel(),), torch.uint8),
        ("tiles", tiles, (batch, 4, 6), torch.int64),
        ("warps", warps, (batch, 7), torch.float32),
    ):
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, expected, pool.device):
            raise ValueError(
                f"{name} must be {shape} {expected} on {pool.device}; "
                f"got {tuple(tensor.shape)} {tensor.dtype} on {tensor.device}"
            )
    pool = pool.contiguous()
    if kernels_run_on(pool.device, dtype):
        from fastuav.kernels.mosaic import mosaic_forward  # late: the reference must work without Triton

        return mosaic_forward(pool, tiles.contiguous(), warps.contiguous(), size, FILL, dtype)
    return mosaic_reference(pool, tiles, warps, size, dtype)


def mosaic_reference(pool: Tensor, tiles: Tensor, warps: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """`mosaic` through `paint`, on the host."""
    source = pool.cpu().numpy()
    pixels = np.empty((len(tiles), size, size, 3), np.uint8)
    for out, image_tiles, warp in zip(pixels, tiles.tolist(), warps.cpu().numpy(), strict=True):
        pieces = [
            (left, top, np.ndarray((bottom - top, right - left, 3), np.uint8, source, offset, (pitch, 3, 1)))
            for offset, pitch, left, top, right, bottom in image_tiles
            if right > left and bottom > top
        ]
        paint(out, pieces, warp)
    return normalise(torch.from_numpy(pixels).to(pool.device), dtype)


def paint(
    out: NDArray[np.uint8], pieces: Sequence[tuple[int, int, NDArray[np.uint8]]], warp: NDArray[np.float32]
) -> None:
    """Render one RGB image into `out` (S, S, 3) with OpenCV. A piece is a tile's left, top and BGR pixels (H, W, 3)."""
    import cv2  # late: importing fastuav does not import OpenCV

    step_x, step_y, start_x, start_y, hue, saturation, value = warp.tolist()
    # Only the part of the canvas around the pieces is made.
    canvas_left = min((left for left, _, _ in pieces), default=0)
    canvas_top = min((top for _, top, _ in pieces), default=0)
    width = max((left + pixels.shape[1] for left, _, pixels in pieces), default=1) - canvas_left
    height = max((top + pixels.shape[0] for _, top, pixels in pieces), default=1) - canvas_top
    canvas = np.full((height, width, 3), FILL, np.uint8)
    for left, top, pixels in pieces:
        canvas[top - canvas_top :, left - canvas_left :][: pixels.shape[0], : pixels.shape[1]] = pixels

    inverse = np.array([[step_x, 0, start_x - canvas_left], [0, step_y, start_y - canvas_top]])
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    bgr = cv2.warpAffine(canvas, inverse, (out.shape[1], out.shape[0]), flags=flags, borderValue=(FILL, FILL, FILL))
    if (hue, saturation, value) == (0, 1, 1):  # 8-bit HSV would round the colours
        cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB, dst=out)
        return
    levels = np.arange(256)
    tables = [(levels + round(hue * _HUE_STEPS)) % _HUE_STEPS, levels * saturation, levels * value]
    table = np.dstack(tables).round().clip(0, 255).astype(np.uint8)
    cv2.cvtColor(cv2.LUT(cv2.cvtColor(bgr, cv2.COLOR_BGR2HSV), table), cv2.COLOR_HSV2RGB, dst=out)


def normalise(pixels: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn (B, S, S, 3) uint8 into (B, 3, S, S) from 0 to 1, channels-last."""
    return pixels.permute(0, 3, 1, 2).to(dtype).div_(255)
