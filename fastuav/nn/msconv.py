"""MSConv."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from fastuav.nn.conv import Conv


class MSConv(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        stride: int = 2,
        branch_channels: int | None = None,
        reduction: int = 16,
    ) -> None:
        super().__init__()
        branch = branch_channels or out_channels
        thin, hidden = max(in_channels // 4, 1), max(out_channels // reduction, 1)
        self.reduce = Conv(in_channels, thin)
        self.dw5 = nn.Conv2d(thin, thin, 5, stride, 2, groups=thin, bias=False)
        self.dw7 = nn.Conv2d(thin, thin, 7, stride, 3, groups=thin, bias=False)
        self.pw = Conv(2 * thin, branch)
        self.dilated = nn.ModuleList(
            nn.Sequential(
                OrderedDict(
                    conv=nn.Conv2d(in_channels, branch, 3, stride, padding=d, dilation=d, bias=False),
                    bn=nn.BatchNorm2d(branch, eps=1e-3, momentum=0.03),
                )
            )
            for d in (1, 3, 5)
        )
        self.fc1 = nn.Conv2d(4 * branch, hidden, 1)
        self.fc2 = nn.Conv2d(hidden, 4 * branch, 1)
        self.project = Conv(4 * branch, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        thin = self.reduce(x)
        joined = torch.cat([self.pw((self.dw5(thin), self.dw7(thin))), *(branch(x) for branch in self.dilated)], 1)
        return self.project(joined * self.fc2(self.fc1(joined.mean((2, 3), keepdim=True)).relu()).sigmoid())
