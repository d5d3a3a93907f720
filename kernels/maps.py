"""Allocates the maps that kernels write. It needs no Triton, so that ops can describe their results with it."""

import torch
from torch import Tensor


def empty_map(like: Tensor, shape: tuple[int, ...] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """A channels-last map on the device of `like`, and of its shape and dtype unless others are given."""
    shape = like.shape if shape is None else shape
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=torch.channels_last)


def with_channels(like: Tensor, channels: int) -> Tensor:
    """`empty_map`, with another number of channels."""
    return empty_map(like, (like.shape[0], channels, *like.shape[2:]))
