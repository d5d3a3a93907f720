"""DySample: upsampling that learns where to sample."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

Style = Literal["lp", "pl"]


def dysample(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: int = 2,
    groups: int = 4,
    *,
    style: Style = "lp",
    scope_weight: Tensor | None = None,
) -> Tensor:
    """Upsample `x` (B, C, H, W) to (B, C, scale * H, scale * W)."""
    batch, channels, height, width = x.shape
    z = F.pixel_shuffle(x, scale) if style == "pl" else x
    shift = F.conv2d(z, weight, bias)
    shift = 0.25 * shift if scope_weight is None else 0.5 * F.conv2d(z, scope_weight).sigmoid() * shift
    shift = F.pixel_shuffle(shift, scale) if style == "lp" else shift
    columns = (torch.arange(scale * width, device=x.device) + 0.5) / scale
    rows = (torch.arange(scale * height, device=x.device)[:, None] + 0.5) / scale
    grid = torch.stack([(columns + shift[:, :groups]) / width, (rows + shift[:, groups:]) / height], -1) * 2 - 1
    grouped = x.reshape(batch * groups, channels // groups, height, width)
    out = F.grid_sample(grouped, grid.flatten(0, 1).to(x.dtype), padding_mode="border", align_corners=False)
    return out.view(batch, channels, scale * height, scale * width)


def offset_shape(channels: int, scale: int, groups: int, style: Style) -> tuple[int, int]:
    """The output and input channels of the offset convolution. Raises for settings that do not fit together."""
    if style not in ("lp", "pl"):
        raise ValueError(f'style must be "lp" or "pl"; got {style!r}')
    if not isinstance(scale, int) or scale < 1:
        raise ValueError(f"scale must be a positive integer; got {scale!r}")
    if groups < 1 or channels < groups or channels % groups:
        raise ValueError(f"groups must divide the {channels} channels; got {groups}")
    if style == "lp":
        return 2 * groups * scale**2, channels
    if channels % scale**2:
        raise ValueError(f'style "pl" needs a multiple of scale squared, {scale**2}, as channels; got {channels}')
    return 2 * groups, channels // scale**2
