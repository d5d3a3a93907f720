"""YOLOv8's blocks. None of them writes a concatenation: the 1x1 convolution that follows reads the parts."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fastuav.nn.conv import Conv, ConvNorm
from fastuav.ops.fusable import Maps, call_on_parts, call_with_residual, call_with_tail


class Bottleneck(nn.Module):
    """Two 3x3 convolutions, with the input added to their result if `residual`."""

    def __init__(self, channels: int, residual: bool, hidden_channels: int | None = None) -> None:
        super().__init__()
        self.cv1 = Conv(channels, hidden_channels or channels, 3)
        self.cv2 = Conv(hidden_channels or channels, channels, 3)
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.cv1(x)
        return call_with_residual(self.cv2, hidden, x) if self.residual else self.cv2(hidden)


class C2f(nn.Module):
    """A 1x1 convolution, a chain of bottlenecks on its upper half, and a 1x1 convolution of all their outputs."""

    shortcuts = ("parts",)

    def __init__(
        self, in_channels: int, out_channels: int, repeats: int, residual: bool, half_channels: int | None = None
    ) -> None:
        super().__init__()
        self.half_channels = half_channels or out_channels // 2
        self.cv1 = Conv(in_channels, 2 * self.half_channels)
        self.cv2 = Conv((repeats + 2) * self.half_channels, out_channels)
        self.m = nn.ModuleList(Bottleneck(self.half_channels, residual) for _ in range(repeats))

    def forward(self, x: Maps) -> Tensor:
        """`x` is a map, or several that are read as their concatenation along the channels."""
        both_halves, latest = call_with_tail(self.cv1, x, self.half_channels)
        parts = [both_halves]
        for bottleneck in self.m:
            latest = bottleneck(latest)
            parts.append(latest)
        return call_on_parts(self.cv2, parts)


class SPPF(nn.Module):
    """Spatial pyramid pooling: a 1x1 convolution of a map and its maxima over 5, 9 and 13 pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cv1: ConvNorm = Conv(channels, channels // 2)
        self.cv2 = Conv(channels // 2 * 4, channels)
        self.register_buffer("linear_cv1", None)

    def set_linear(self, linear: bool) -> None:
        """Drop the first convolution's SiLU, as some releases of Ultralytics 8.4 do, or put it back.

        The state dict has the key `linear_cv1` while it is dropped, so weights never load into the other form.
        """
        old = self.cv1
        if type(old) is (Conv if linear else ConvNorm):
            old.__class__ = ConvNorm if linear else Conv  # they differ in their methods alone
            self.register_buffer("linear_cv1", torch.ones(1).to(old.conv.weight) if linear else None)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.cv1(x)]
        for _ in range(3):
            parts.append(F.max_pool2d(parts[-1], 5, stride=1, padding=2))
        return call_on_parts(self.cv2, parts)
