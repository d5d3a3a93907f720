"""AdamW (Loshchilov and Hutter, 2019), as `torch.optim.AdamW` defines it. The run's momentum is its beta1."""

import math

import torch
from torch import Tensor

from fastuav.training.config import OptimizerDefaults
from fastuav.training.flat import FlatState
from fastuav.training.schedule import Rates

_BETA2, _EPS = 0.999, 1e-8


class AdamW:
    defaults = OptimizerDefaults(lr=1e-3, momentum=0.9, weight_decay=0.05, warmup_momentum=0.9, warmup_bias_lr=0.0)

    def __init__(self, flat: FlatState) -> None:
        self._flat, self._updates = flat, flat.weights.new_zeros((), dtype=torch.int64)
        self._mean, self._square = torch.zeros_like(flat.weights), torch.zeros_like(flat.weights)
        self.state = {
            **flat.by_parameter(self._mean, "exp_avg."),
            **flat.by_parameter(self._square, "exp_avg_sq."),
            "updates": self._updates,
        }

    def direction(self, gradient: Tensor, rates: Rates[Tensor], go: Tensor) -> Tensor:
        direction = self._normalised(gradient, rates, go)
        direction[self._flat.decayed].addcmul_(self._flat.weights[self._flat.decayed], rates.weight_decay)
        return direction

    def _normalised(self, gradient: Tensor, rates: Rates[Tensor], go: Tensor) -> Tensor:
        """The direction without weight decay."""
        updates = self._updates.add_(go > 0).clamp(min=1).float()
        self._mean.lerp_(gradient, (1 - rates.momentum) * go)
        self._square.lerp_(gradient.square_(), (1 - _BETA2) * go)
        # 1 - beta2 ** updates, with the digits that float32 would lose in the subtraction
        deviation = torch.div(self._square, -(updates * math.log(_BETA2)).expm1(), out=gradient).sqrt_().add_(_EPS)
        return torch.div(self._mean, deviation.mul_(1 - rates.momentum**updates), out=gradient)
