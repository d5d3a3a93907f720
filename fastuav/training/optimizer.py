"""Nesterov SGD with accumulation, clipping, loss scaling and the weight average, with no decision on the host.

A network's state lies in one flat tensor, so an update is a few launches however many layers there are. Whether to
update, and whether to skip a batch, are factors of 0 or 1 on the device, so that every step runs the same launches.
"""

import copy
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastuav.models.yolo import YOLO
from fastuav.training.schedule import NORM_MOMENTUM, Rates

_ALIGNMENT = 16  # elements; cuDNN's and Triton's wide loads need aligned tensors
_SCALE_START, _SCALE_DOUBLES_AFTER = 1024.0, 2000


def _norm_statistics(model: nn.Module) -> dict[str, Tensor]:
    norms = [(name, module) for name, module in model.named_modules() if hasattr(module, "track_running_stats")]
    buffers = itertools.chain.from_iterable(norm.named_buffers(name, recurse=False) for name, norm in norms)
    return {name: buffer for name, buffer in buffers if name.endswith(("running_mean", "running_var"))}


def _own_buffers(model: nn.Module) -> list[str]:
    """The saved buffers that a user's own layers may update. The built-in networks have none."""
    saved = model.state_dict().keys() - _norm_statistics(model).keys()
    fixed = "num_batches_tracked", "init_pos"
    return [name for name, _ in model.named_buffers() if name in saved and not name.endswith(fixed)]


def _groups(model: nn.Module) -> list[dict[str, Tensor]]:
    """The floating-point state as decayed weights, norm weights, biases and batch-norm statistics."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return [
        {name: p for name, p in trained.items() if p.ndim > 1},
        {name: p for name, p in trained.items() if p.ndim <= 1 and not name.endswith("bias")},
        {name: p for name, p in trained.items() if p.ndim <= 1 and name.endswith("bias")},
        _norm_statistics(model),
    ]


def _room(tensor: Tensor) -> int:
    return -(-tensor.numel() // _ALIGNMENT) * _ALIGNMENT


def _views(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    starts = itertools.accumulate(map(_room, tensors), initial=0)
    return [flat.as_strided(t.shape, t.stride(), start) for t, start in zip(tensors, starts, strict=False)]


def _flatten(model: nn.Module) -> Tensor:
    """Move the model's state into one tensor, of which its parameters and statistics become views."""
    tensors = [tensor for group in _groups(model) for tensor in group.values()]
    flat = tensors[0].new_zeros(sum(map(_room, tensors)))
    for tensor, view in zip(tensors, _views(flat, tensors), strict=True):
        tensor.data = view.copy_(tensor.detach())
    return flat


def _norm_limits(model: nn.Module, statistics: Tensor) -> tuple[Tensor, Tensor]:
    """For each running statistic: the share of the boost that suits its layer's momentum, and its least value."""
    buffers = _norm_statistics(model)
    paces, floors = torch.zeros_like(statistics), torch.full_like(statistics, -torch.inf)
    for name, pace, floor in zip(buffers, *(_views(t, list(buffers.values())) for t in (paces, floors)), strict=True):
        if momentum := getattr(model.get_submodule(name.rpartition(".")[0]), "momentum", None):
            pace.fill_(min(NORM_MOMENTUM / momentum, 1))
        if name.endswith("running_var"):  # a norm that runs twice in a step could be boosted below zero
            floor.zero_()
    return paces, floors


class Optimizer:
    """Updates `model` and `self.average`, its moving average. Neither may change device or layout afterwards."""

    def __init__(self, model: YOLO, criterion: nn.Module, *, max_norm: float, scale_loss: bool) -> None:
        self.model, self.criterion = model, criterion
        self.average = copy.deepcopy(model).eval()
        self._max_norm, self._scale_loss = max_norm, scale_loss
        self._state, self._average_state = _flatten(model), _flatten(self.average)

        groups = _groups(model)
        self._parameters = groups[0] | groups[1] | groups[2]
        self._decayed, self._first_bias, trained, _ = itertools.accumulate(sum(map(_room, g.values())) for g in groups)
        self._weights, self._statistics = self._state[:trained], self._state[trained:]
        self._fresh, self._gradient, self._velocity = (torch.zeros_like(self._weights) for _ in range(3))
        self._fresh_views = _views(self._fresh, list(self._parameters.values()))
        self._norm_paces, self._norm_floors = _norm_limits(model, self._statistics)
        self._own_buffers = _own_buffers(model)
        self._running = [self._statistics, *criterion.buffers(), *map(model.get_buffer, self._own_buffers)]
        self._running_before = [tensor.clone() for tensor in self._running]

        self.loss_scale = self._state.new_full((), _SCALE_START if scale_loss else 1.0)
        self._good_streak = self._state.new_zeros(())
        self._pending = self._state.new_zeros(())
        self.bad_streak = self._state.new_zeros(())
        """How many batches in a row were skipped, up to now."""

    def backward(self, loss: Tensor) -> Tensor:
        """Add the gradient of `loss` to the sum. If anything is not finite, leave all as it was and return false."""
        # 0 * inf is NaN: this spoils the gradient, and through it the other processes', so that all skip together.
        poison = 0 * (loss.detach() + self._statistics.sum())
        (loss * (self.loss_scale + poison)).backward()
        with torch.no_grad():
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._parameters.values()]
            torch._foreach_copy_(self._fresh_views, grads)
            self.model.zero_grad()
            if self._scale_loss:
                self._fresh /= self.loss_scale
            finite = torch.linalg.vector_norm(self._fresh).isfinite()
            self._gradient += self._fresh.masked_fill_(~finite, 0)
            for now, before in zip(self._running, self._running_before, strict=True):
                torch.where(finite, now, before, out=now)
            self._count(finite)
        return finite

    def _count(self, finite: Tensor) -> None:
        self._pending += finite
        self.bad_streak.add_(1).mul_(~finite)
        if self._scale_loss:
            self._good_streak.add_(1).mul_(finite)
            doubles = self._good_streak >= _SCALE_DOUBLES_AFTER
            self._good_streak.mul_(~doubles)
            self.loss_scale.mul_(torch.where(finite, 1.0 + doubles, 0.5))

    @torch.no_grad()
    def step(self, rates: Rates[Tensor]) -> None:
        """End a batch: where `rates.update` is 1, apply the summed gradient and move the average."""
        boosted = self._running_before[0].lerp(self._statistics, (rates.norm_boost * self._norm_paces).clamp_(min=1))
        torch.maximum(boosted, self._norm_floors, out=self._statistics)
        torch._foreach_copy_(self._running_before, self._running)
        for name in self._own_buffers:  # by name, since a layer may assign a new tensor to its buffer
            self.average.get_buffer(name).copy_(self.model.get_buffer(name))

        go = rates.update * (self._pending > 0)
        clip = (self._max_norm / (torch.linalg.vector_norm(self._gradient) + 1e-6)).clamp_(max=1)
        change = torch.mul(self._gradient, clip * go, out=self._fresh)
        change[: self._decayed].addcmul_(self._weights[: self._decayed], rates.weight_decay * go)
        torch.addcmul(change, self._velocity, rates.momentum * go + (1 - go), out=self._velocity)
        change.addcmul_(self._velocity, rates.momentum)
        self._weights[: self._first_bias].addcmul_(change[: self._first_bias], -rates.lr * go)
        self._weights[self._first_bias :].addcmul_(change[self._first_bias :], -rates.bias_lr * go)
        self._average_state.lerp_(self._state, rates.average_share * go)
        self._gradient *= 1 - go
        self._pending *= 1 - go

    def state(self) -> dict[str, Tensor]:
        """All that lasts from one epoch to the next, by name. The tensors are live: writing to them sets the state."""
        velocities = _views(self._velocity, list(self._parameters.values()))
        return {
            **self.model.state_dict(prefix="model."),
            **self.average.state_dict(prefix="average."),
            **self.criterion.state_dict(prefix="criterion."),
            **{f"velocity.{name}": view for name, view in zip(self._parameters, velocities, strict=True)},
            "loss_scale": self.loss_scale,
            "good_streak": self._good_streak,
            "bad_streak": self.bad_streak,
        }

    def load(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            if name != "loss_scale" or self._scale_loss:
                tensor.copy_(state[name])
        torch._foreach_copy_(self._running_before, self._running)

    def process_local_state(self) -> list[Tensor]:
        """The tensors that depend on which images this process saw."""
        return [
            *self._running,
            *self._running_before,
            self._average_state,
            *map(self.average.get_buffer, self._own_buffers),
        ]
