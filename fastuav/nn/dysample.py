"""The DySample layer."""

import torch
from torch import Tensor, nn

from fastuav.ops.dysample import Style, dysample, offset_shape, predict_shifts, sample_shifted
from fastuav.ops.fusable import allow_unfused, is_pointwise


class DySample(nn.Module):
    """Upsample (B, C, H, W) to (B, C, scale * H, scale * W), sampling where a 1x1 convolution points.

    Each of the `groups` groups of channels has its own sampling points. Style "lp" predicts the points of a pixel's
    scale * scale outputs from all its channels; "pl" divides the channels among those outputs first, and has far
    fewer parameters. `dyscope` adds a learned gate on the size of each shift. It starts as bilinear upsampling.

    From Liu, Lu, Fu and Cao, "Learning to Upsample by Learning to Sample", 2023, whose state dicts it loads.
    """

    init_pos: Tensor

    def __init__(
        self, in_channels: int, scale: int = 2, style: Style = "lp", groups: int = 4, dyscope: bool = False
    ) -> None:
        super().__init__()
        self.scale, self.style, self.groups = scale, style, groups
        outputs, inputs = offset_shape(in_channels, scale, groups, style)
        self.offset = nn.Conv2d(inputs, outputs, 1)
        self.scope = nn.Conv2d(inputs, outputs, 1, bias=False) if dyscope else None
        # The op works these positions out for itself. The buffer is here because the authors' state dicts have it.
        self.register_buffer("init_pos", torch.empty(1, 2 * groups * scale**2, 1, 1))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.offset.weight, std=0.001)
        assert self.offset.bias is not None
        nn.init.zeros_(self.offset.bias)
        if self.scope is not None:
            nn.init.zeros_(self.scope.weight)
        steps = (torch.arange(self.scale, device=self.init_pos.device) - (self.scale - 1) / 2) / self.scale
        centres = torch.stack(torch.meshgrid(steps, steps, indexing="xy"))
        self.init_pos.copy_(centres.repeat_interleave(self.groups, 0).view(1, -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if not (is_pointwise(self.offset, bias=True) and (self.scope is None or is_pointwise(self.scope, bias=False))):
            allow_unfused(self, x)
            return sample_shifted(x, predict_shifts(x, self.offset, self.scope, self.scale, self.style), self.scale)
        assert self.offset.bias is not None
        scope_weight = None if self.scope is None else self.scope.weight
        return dysample(
            x,
            self.offset.weight,
            self.offset.bias,
            self.scale,
            self.groups,
            style=self.style,
            scope_weight=scope_weight,
        )

    def shifts(self, x: Tensor) -> Tensor:
        """(B, groups, scale * H, scale * W, 2): how far each output samples from where bilinear upsampling would.

        In pixels of `x`, rightward and then downward, before the sample is clamped to the map.
        """
        shift = predict_shifts(x, self.offset, self.scope, self.scale, self.style)
        return shift.unflatten(1, (2, self.groups)).movedim(1, -1)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, style={self.style!r}, groups={self.groups}"
