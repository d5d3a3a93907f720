"""Resizing, padding, BGR to RGB and normalising, as one gather for each pixel of the network's input.

One program renders BLOCK consecutive pixels of one canvas. The traffic is the source bytes that are sampled, and the
output. `fastuav.ops.letterbox` has the arguments.

It blends in fixed point and rounds where OpenCV does: one grey level here and there is enough to change a few boxes.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastuav.kernels.launch import launch

BLOCK = 256
_SIZES = ["whole_x", "whole_y", "shown_x", "shown_y", "left", "top", "canvas_x", "canvas_y"]


@triton.jit
def _between(place: tl.tensor, whole: tl.tensor, shown: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Along one axis, the two source pixels around a resized pixel's centre, and the second one's share in 2048ths."""
    position = ((place.to(tl.float64) + 0.5) * (whole.to(tl.float64) / shown.to(tl.float64)) - 0.5).to(tl.float32)
    before = tl.floor(position)
    # Adding 2^23 rounds to a whole number, ties to even, which is then in the lowest bits.
    share = ((position - before) * 2048.0 + 8388608.0).to(tl.int32, bitcast=True) & 4095
    first = tl.minimum(before.to(tl.int64), whole - 1)
    return tl.maximum(first, 0), tl.minimum(first + 1, whole - 1), share


@triton.jit
def _blend(row_ptrs: tl.tensor, first: tl.tensor, second: tl.tensor, share: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In 128ths of a grey level."""
    near = tl.load(row_ptrs + 3 * first, mask, other=0).to(tl.int32)
    far = tl.load(row_ptrs + 3 * second, mask, other=0).to(tl.int32)
    return (near * (2048 - share) + far * share) >> 4


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["images_ptr"])
def _letterbox_kernel(
    out_ptr: tl.tensor,
    images_ptr: tl.tensor,
    whole_x: tl.int32,
    whole_y: tl.int32,
    shown_x: tl.int32,
    shown_y: tl.int32,
    left: tl.int32,
    top: tl.int32,
    canvas_x: tl.int32,
    canvas_y: tl.int32,
    FILL: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    image = tl.program_id(1).to(tl.int64)
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = pixel % canvas_x - left, pixel // canvas_x - top
    inside = ((x >= 0) & (x < shown_x)) & ((y >= 0) & (y < shown_y))
    first_x, second_x, across = _between(x, whole_x, shown_x)
    first_y, second_y, down = _between(y, whole_y, shown_y)
    upper_ptrs = images_ptr + (image * whole_y + first_y) * whole_x * 3
    lower_ptrs = images_ptr + (image * whole_y + second_y) * whole_x * 3

    out_ptrs = out_ptr + (image * canvas_y * canvas_x + pixel) * 3
    for channel in tl.static_range(3):
        upper = _blend(upper_ptrs + (2 - channel), first_x, second_x, across, inside)
        lower = _blend(lower_ptrs + (2 - channel), first_x, second_x, across, inside)
        quarters = (upper * (2048 - down) >> 16) + (lower * down >> 16)
        level = tl.where(inside, (quarters + 2) >> 2, FILL).to(tl.float32)
        tl.store(out_ptrs + channel, (level / 255.0).to(out_ptr.dtype.element_ty), pixel < canvas_x * canvas_y)


def letterbox_forward(
    images: Tensor,
    shown: tuple[int, int],
    corner: tuple[int, int],
    canvas: tuple[int, int],
    fill: int,
    dtype: torch.dtype,
) -> Tensor:
    batch, height, width, _ = images.shape
    out = torch.empty((batch, 3, *canvas[::-1]), dtype=dtype, device=images.device, memory_format=torch.channels_last)
    grid = (triton.cdiv(canvas[0] * canvas[1], BLOCK), batch)
    launch(_letterbox_kernel, grid, out, images, width, height, *shown, *corner, *canvas, FILL=fill, BLOCK=BLOCK)
    return out
