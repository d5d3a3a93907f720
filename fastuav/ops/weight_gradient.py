"""A convolution's weight gradient on AVX2 processors, where oneDNN's is slow in channels-last.

oneDNN walks a whole map for each block of 8 input and 8 output channels. On one core of an AMD EPYC, its gradient for
a 3x3 convolution of 64 channels at 160x160 took 3.7 times as long as the arithmetic allows, and this one 1.5 times.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

PATCH_ELEMENTS = 2**18
"""For each thread. A strip's patches should still be in the cache when they are multiplied."""


@functools.cache
def _on_avx2() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def strips_are_faster(x: Tensor, conv: nn.Conv2d) -> bool:
    """Gathering the patches pays only if each one meets enough output channels."""
    wide = conv.groups == 1 and conv.in_channels >= 16 and conv.out_channels >= 32 and conv.kernel_size != (1, 1)
    return wide and x.is_cpu and x.dtype == torch.float32 and _on_avx2()


def weight_gradient_by_strips(x: Tensor, grad_out: Tensor, conv: nn.Conv2d) -> Tensor:
    """The sum, over strips of a few rows, of `grad_out` times the patches of `x` that gave it. `conv` has one group."""
    height, width = conv.kernel_size
    pad_y, pad_x = map(int, conv.padding)
    patch = height * width * conv.in_channels
    rows = max(PATCH_ELEMENTS * torch.get_num_threads() // (grad_out.shape[3] * patch), 1)

    total = x.new_zeros(conv.out_channels, patch)
    for image, grad in zip(x.permute(0, 2, 3, 1), grad_out.permute(0, 2, 3, 1), strict=True):
        patches = F.pad(image, (0, 0, pad_x, pad_x, pad_y, pad_y))
        for axis in 0, 1:
            dilation = conv.dilation[axis]
            reach = (conv.kernel_size[axis] - 1) * dilation + 1
            patches = patches.unfold(axis, reach, conv.stride[axis])[..., ::dilation]
        for strip, grad_strip in zip(patches.movedim(2, -1).split(rows), grad.split(rows), strict=True):
            total.addmm_(grad_strip.flatten(0, 1).T, strip.reshape(-1, patch))
    return total.view(conv.out_channels, height, width, conv.in_channels).permute(0, 3, 1, 2)
