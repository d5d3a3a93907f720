"""Maps as the kernels see them: a table with a row of channels for each pixel of the batch."""

import torch
from torch import Tensor


def pixel_rows(x: Tensor) -> tuple[Tensor, int]:
    """`x` (B, C, H, W) with adjacent channels and evenly spaced pixels, and that spacing.

    A channels-last map, or a slice of its channels, comes back as it is. Any other is copied.
    """
    batch, channels, height, width = x.shape
    spacing = next((x.stride(dim) for dim in (3, 2, 0) if x.size(dim) > 1), channels)
    even = (height * width * spacing, 1, width * spacing, spacing)
    if all(size == 1 or stride == wanted for size, stride, wanted in zip(x.shape, x.stride(), even, strict=True)):
        return x, spacing
    return empty_map(x, (batch, channels, height, width)).copy_(x), channels


def empty_map(like: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
    """A channels-last map on the device of `like`, and in its dtype unless one is given."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)
