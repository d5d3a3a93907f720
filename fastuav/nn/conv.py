"""Convolution, batch norm and SiLU: the unit that YOLOv8 is built from."""

import copy
from typing import TypeVar

from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fastuav.ops.batch_norm import Norm
from fastuav.ops.convolve import convolve
from fastuav.ops.dispatch import use_triton
from fastuav.ops.fusable import Maps, can_fold, is_folded
from fastuav.ops.norm_act import norm_act, norm_act_with_tail

_Model = TypeVar("_Model", bound=nn.Module)


class ConvNorm(nn.Module):
    """Convolution without bias, then batch norm. The size is kept, but for the stride."""

    shortcuts: tuple[str, ...] = ("norm",)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
    ) -> None:
        super().__init__()
        padding = kernel_size // 2 * dilation
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias=False)
        self.bn: nn.Module = nn.BatchNorm2d(out_channels, eps=1e-3, momentum=0.03)

    def before_norm(self, x: Maps) -> tuple[Tensor, Norm]:
        """The convolution's output and the norm still to be applied to it, for an op that fuses that norm."""
        if is_folded(self) and use_triton(self.conv.weight):
            assert self.conv.bias is not None
            return convolve(x, self.conv, with_bias=False), self.conv.bias  # cuDNN adds a bias in a pass of its own
        return convolve(x, self.conv), self.bn

    def forward(self, x: Maps) -> Tensor:
        return self.bn(convolve(x, self.conv))


class Conv(ConvNorm):
    """Convolution without bias, batch norm and SiLU. It is padded so that only the stride changes the size."""

    shortcuts = ("parts", "residual", "tail", "norm_act")

    def forward(self, x: Maps, residual: Tensor | None = None) -> Tensor:
        """`x` is a map, or several that are read as their concatenation. `residual` is added after the SiLU."""
        return norm_act(*self.before_norm(x), residual)

    def with_tail(self, x: Maps, tail_channels: int) -> tuple[Tensor, Tensor]:
        """The output, and its last `tail_channels` once more, for a convolution that reads only those."""
        return norm_act_with_tail(*self.before_norm(x), tail_channels)


def fold_batch_norms(model: _Model) -> _Model:
    """A frozen copy of `model` for inference, with each batch norm folded into the convolution before it."""
    folded = copy.deepcopy(model).eval()
    for module in list(folded.modules()):
        if isinstance(module, ConvNorm) and type(module) in (Conv, ConvNorm) and can_fold(module.conv, module.bn):
            module.conv, module.bn = fuse_conv_bn_eval(module.conv, module.bn), nn.Identity()  # type: ignore[arg-type]
    return folded.eval().requires_grad_(False)
