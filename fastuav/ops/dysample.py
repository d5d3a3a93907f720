"""DySample: upsampling that learns where to sample."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from fastuav.kernels.maps import empty_map
from fastuav.ops.dispatch import custom_op, exporting, use_cpu_form, use_triton
from fastuav.ops.dysample_cpu import groups_last, sample_rows

Style = Literal["lp", "pl"]
_Convolution = Callable[[Tensor], Tensor]

MAX_POINTS = 500_000_000
"""The most output pixels times groups in one call. Four corners for each must be countable in 32 bits."""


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
    """Upsample `x` (B, C, H, W) to (B, C, scale * H, scale * W), sampling where a 1x1 convolution points.

    `weight` (O, I, 1, 1) and `bias` (O,) are that convolution: (O, I) is (2 * groups * scale**2, C) for style "lp",
    and (2 * groups, C / scale**2) for "pl". Its output times 0.25 is each group's offset, in input pixels, from where
    bilinear upsampling would sample. With `scope_weight` (O, I, 1, 1), that factor is half the sigmoid of a second
    convolution. Samples are clamped to the map.

    The result is channels-last and has the dtype of `x`. Coordinates are at least float32, under autocast too.
    From Liu, Lu, Fu and Cao, "Learning to Upsample by Learning to Sample", 2023.
    """
    if not torch.jit.is_tracing():  # sizes are tensors there
        _check(x, weight, bias, scale, groups, style, scope_weight)
    if use_triton(x):
        weight, bias = as_lp(weight, bias, scale, style, scope_weight)
        training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or bias.requires_grad)
        return _DySample.apply(x, weight, bias, scale, groups, training)
    if use_cpu_form(x):
        return _dysample_cpu(x, *as_lp(weight, bias, scale, style, scope_weight), scale, groups)
    return dysample_reference(x, weight, bias, scale, style, scope_weight)


def dysample_reference(
    x: Tensor, weight: Tensor, bias: Tensor, scale: int, style: Style, scope_weight: Tensor | None
) -> Tensor:
    wide = _at_least_float32(x)
    offset = functools.partial(F.conv2d, weight=weight.to(wide.dtype), bias=bias.to(wide.dtype))
    scope = None if scope_weight is None else functools.partial(F.conv2d, weight=scope_weight.to(wide.dtype))
    with _without_autocast(x):
        return _channels_last(_sample(wide, predict_shifts(wide, offset, scope, scale, style), scale), x.dtype)


def predict_shifts(x: Tensor, offset: _Convolution, scope: _Convolution | None, scale: int, style: Style) -> Tensor:
    """(B, 2 * groups, scale * H, scale * W): each group's shift in x and then each group's in y, in pixels of `x`."""
    x = _pixel_shuffle(x, scale) if style == "pl" else x
    shift = offset(x) * (0.25 if scope is None else 0.5 * scope(x).sigmoid())
    return _pixel_shuffle(shift, scale) if style == "lp" else shift


def sample_shifted(x: Tensor, shift: Tensor, scale: int) -> Tensor:
    """Upsample `x` in PyTorch, with the result of `predict_shifts`."""
    wide = _at_least_float32(x)
    with _without_autocast(x):
        return _channels_last(_sample(wide, shift.to(wide.dtype), scale), x.dtype)


def _sample(x: Tensor, shift: Tensor, scale: int) -> Tensor:
    batch, channels, height, width = x.shape
    groups = int(shift.size(1)) // 2
    if x.is_cuda and torch.are_deterministic_algorithms_enabled() and not exporting():  # grid_sample would raise
        return sample_rows(x, shift.reshape(batch, 2, groups, height, scale, width, scale).permute(1, 0, 3, 4, 5, 6, 2))
    across, down = shift.split(groups, 1)
    columns, rows = ((torch.arange(n * scale, device=x.device).to(x.dtype) + 0.5) / scale for n in (width, height))
    grid = torch.stack([(across + columns) / width, (down + rows[:, None]) / height], -1) * 2 - 1
    grid = grid if exporting() else grid.nan_to_num(-2.0)  # NaN crashes grid_sample's backward pass on a CPU
    grouped = x.reshape(-1, channels // groups, height, width)
    out = F.grid_sample(grouped, grid.flatten(0, 1), padding_mode="border", align_corners=False)
    return out.reshape(-1, channels, height * scale, width * scale)


def _dysample_cpu(x: Tensor, weight: Tensor, bias: Tensor, scale: int, groups: int) -> Tensor:
    """`weight` and `bias` are those of `as_lp`."""
    wide = _at_least_float32(x)
    weight, bias = (groups_last(parameter, scale, groups).to(wide.dtype) for parameter in (weight, bias))
    offset_weight, *scope_weight = weight[:, :, None, None].split(len(bias))
    with _without_autocast(x):
        gain = 0.5 * F.conv2d(wide, scope_weight[0]).sigmoid() if scope_weight else 0.25
        shift = (gain * F.conv2d(wide, offset_weight, bias)).unflatten(1, (2, scale, scale, groups))
        return sample_rows(wide, shift.permute(1, 0, 5, 2, 6, 3, 4)).to(x.dtype)


def as_lp(weight: Tensor, bias: Tensor, scale: int, style: Style, scope_weight: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weight and the bias of style "lp". The weight is a matrix: the offset's rows, and then any scope's."""
    weight = (weight if scope_weight is None else torch.cat([weight, scope_weight])).flatten(1)
    if style == "pl":
        # Shuffling the pixels and then convolving is the "lp" convolution in which each output sees only its channels.
        outputs = scale * scale
        own_channels = torch.eye(outputs, dtype=weight.dtype, device=weight.device)[:, None]
        weight = (weight[:, None, :, None] * own_channels).flatten(2).flatten(0, 1)
        bias = bias[:, None].expand(-1, outputs).flatten()
    return weight, bias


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


def _check(
    x: Tensor, weight: Tensor, bias: Tensor, scale: int, groups: int, style: Style, scope_weight: Tensor | None
) -> None:
    if x.ndim != 4 or 0 in x.shape[2:]:
        raise ValueError(f"x must be (B, C, H, W) with H and W at least 1; got {tuple(x.shape)}")
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor; got {x.dtype}")
    batch, channels, height, width = x.shape
    kernel = (*offset_shape(channels, scale, groups, style), 1, 1)
    parameters = ("weight", weight, kernel), ("bias", bias, kernel[:1]), ("scope_weight", scope_weight, kernel)
    for name, parameter, shape in parameters:
        if parameter is not None and parameter.shape != shape:
            raise ValueError(
                f"{name} must be {shape} for {channels} channels, scale {scale}, {groups} groups and style {style!r}; "
                f"got {tuple(parameter.shape)}"
            )
        if parameter is not None and parameter.device != x.device:
            raise ValueError(f"{name} must be on the device of x, {x.device}; got {parameter.device}")
    if not exporting() and (points := batch * height * width * scale * scale * groups) > MAX_POINTS:
        raise ValueError(f"output pixels times groups must be at most {MAX_POINTS}; got {points}; split the batch")


def _pixel_shuffle(x: Tensor, scale: int) -> Tensor:
    if exporting() or x.size(0):
        return F.pixel_shuffle(x, scale)
    _, channels, height, width = x.shape  # PyTorch's gives an empty batch a gradient of the wrong shape
    return x.reshape(0, channels // scale**2, scale * height, scale * width)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _channels_last(x: Tensor, dtype: torch.dtype) -> Tensor:
    """An export leaves the memory format to its runtime."""
    return x.to(dtype) if exporting() else x.to(dtype, memory_format=torch.channels_last)


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    autocast = x.device.type != "meta" and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if autocast else contextlib.nullcontext()


def _fake_forward(*arguments: Any) -> list[Tensor]:
    from fastuav.kernels.dysample import dysample_outputs

    return dysample_outputs(*arguments)


@custom_op(_fake_forward)
def _dysample_forward(x: Tensor, weight: Tensor, bias: Tensor, scale: int, groups: int, training: bool) -> list[Tensor]:
    from fastuav.kernels.dysample import dysample_forward

    return dysample_forward(x, weight, bias, scale, groups, training)


def _fake_backward(grad: Tensor, x: Tensor, weight: Tensor, saved: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return empty_map(x), saved[0].new_empty(weight.numel() + len(weight))


@custom_op(_fake_backward)
def _dysample_backward(
    grad: Tensor, x: Tensor, weight: Tensor, saved: list[Tensor], scale: int, groups: int
) -> tuple[Tensor, Tensor]:
    from fastuav.kernels.dysample_backward import dysample_backward

    return dysample_backward(grad, x, weight, saved, scale, groups)


class _DySample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, scale: int, groups: int, training: bool) -> Tensor:
        out, *saved = _dysample_forward(x, weight, bias, scale, groups, training)
        ctx.save_for_backward(x, weight, *saved)
        ctx.scale, ctx.groups = scale, groups
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        grad_x, grad_parameters = _dysample_backward(grad, x, weight, saved, ctx.scale, ctx.groups)
        grad_weight, grad_bias = grad_parameters[: weight.numel()], grad_parameters[weight.numel() :]
        return grad_x, grad_weight.view_as(weight), grad_bias[: saved[0].size(1)], None, None, None
