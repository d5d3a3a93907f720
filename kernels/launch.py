"""The one way that kernels are launched."""

from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **kwargs: Any) -> None:
    """Run `kernel` on the device of its first argument, in that device's current stream. An empty grid runs nothing."""
    if 0 in grid:
        return
    # Triton launches on the current device, whichever one the tensors are on.
    with torch.cuda.device(first.device.index if first.is_cuda else -1):
        kernel[grid](first, *args, **kwargs)
