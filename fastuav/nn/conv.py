"""Convolution, batch norm and SiLU: the unit that YOLOv8 is built from."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import fuse_conv_bn_eval


class Conv(nn.Module):
    """Convolution without bias, batch norm and SiLU. The size is kept, but for the stride."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
        self.bn = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)

    def forward(self, x: Tensor | Sequence[Tensor]) -> Tensor:
        """Several maps stand for their concatenation along the channels."""
        return F.silu(self.bn(self.conv(x if isinstance(x, Tensor) else torch.cat(list(x), 1))))


def fold_batch_norms(model: nn.Module) -> nn.Module:
    """A copy of `model` for inference, with each batch norm folded into the convolution before it."""
    folded = copy.deepcopy(model).eval()
    for module in list(folded.modules()):
        if isinstance(module, Conv) and isinstance(module.bn, nn.BatchNorm2d):
            module.conv, module.bn = fuse_conv_bn_eval(module.conv, module.bn), nn.Identity()
    return folded.requires_grad_(False)
