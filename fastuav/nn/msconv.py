"""MSConv: a downsampling convolution that looks at four scales."""

from torch import Tensor, nn

from fastuav.nn.conv import Conv, ConvNorm
from fastuav.ops.fan_out import fan_out
from fastuav.ops.fusable import allow_unfused, call_on_parts, can_fuse_msconv, joined
from fastuav.ops.msconv import attend, msconv_fuse


class MSConv(nn.Module):
    """A multi-scale convolution with channel attention, in place of a strided convolution.

    It maps (B, in_channels, H, W) to (B, out_channels, ceil(H / stride), ceil(W / stride)).

    One branch is a pair of depthwise-separable convolutions, 5x5 and 7x7, and three are 3x3 convolutions dilated by
    1, 3 and 5. Each gives `branch_channels` (by default `out_channels`). They are joined, weighted by a channel
    attention with `out_channels // reduction` hidden units, and projected.

    After Yang and Honarvar Shakibaei Asli, "MSConv-YOLO: An Improved Small Target Detection Algorithm Based on
    YOLOv8", 2025. The paper leaves open the widths, the stride, the kind of attention and the projection; ours give
    its parameter counts.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 2,
        branch_channels: int | None = None,
        reduction: int = 16,
    ) -> None:
        super().__init__()
        branch = out_channels if branch_channels is None else branch_channels
        if min(in_channels, out_channels, stride, branch, reduction) < 1:
            raise ValueError(
                "MSConv's sizes must be at least 1; "
                f"got {in_channels=}, {out_channels=}, {stride=}, {branch_channels=}, {reduction=}"
            )
        thin, hidden = max(in_channels // 4, 1), max(out_channels // reduction, 1)
        self.reduce = Conv(in_channels, thin)
        self.dw5 = nn.Conv2d(thin, thin, 5, stride, padding=2, groups=thin, bias=False)
        self.dw7 = nn.Conv2d(thin, thin, 7, stride, padding=3, groups=thin, bias=False)
        self.pw = Conv(2 * thin, branch)
        self.dilated = nn.ModuleList(ConvNorm(in_channels, branch, 3, stride, dilation) for dilation in (1, 3, 5))
        self.fc1 = nn.Conv2d(4 * branch, hidden, 1)
        self.fc2 = nn.Conv2d(hidden, 4 * branch, 1)
        self.project = Conv(4 * branch, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        x, *inputs = fan_out(x, 1 + len(self.dilated))
        thin = self.reduce(x)
        depthwise, dilated = (self.dw5(thin), self.dw7(thin)), list(zip(self.dilated, inputs, strict=True))
        if can_fuse_msconv(self):
            pending = [self.pw.before_norm(depthwise)]
            pending += [branch.before_norm(each) for branch, each in dilated]  # type: ignore[operator]
            branches, norms = zip(*pending, strict=True)
            return self.project(msconv_fuse(branches, norms, self.fc1, self.fc2))
        allow_unfused(self, x)
        outputs = [call_on_parts(self.pw, depthwise), *(branch(each) for branch, each in dilated)]
        return self.project(attend(joined(outputs), self.fc1, self.fc2))
