"""Frozen float32 convolutions on a CPU, through the oneDNN ops that `torch.compile` generates calls to."""

import torch
from torch import Tensor, nn

from fastuav.ops.convolve import Maps, joined


def can_pack() -> bool:
    return torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


class PackedConv(nn.Module):
    """`conv` and then SiLU if asked, in one pass, with the weights laid out once as oneDNN reads them."""

    def __init__(self, conv: nn.Conv2d, silu: bool) -> None:
        super().__init__()
        geometry = conv.padding, conv.stride, conv.dilation, conv.groups
        # oneDNN chooses the layout for an input's shape. Another shape that wants another one gets a copy in each call.
        weight = torch.ops.mkldnn._reorder_convolution_weight(conv.weight, *geometry, (1, conv.in_channels, 64, 64))
        self._arguments: tuple[object, ...] = (weight, conv.bias, *geometry, "swish" if silu else "none", [], "")

    def forward(self, x: Maps) -> Tensor:
        return torch.ops.mkldnn._convolution_pointwise.default(joined(x), *self._arguments)
