"""Muon (Jordan and others, 2024): Nesterov momentum whose matrix is orthogonalised, for layers that have no bias.

A norm follows those layers, so only the direction of their weights matters. Each therefore moves in proportion to the
size that it started with, and one learning rate suits new and pretrained layers, whose sizes differ tenfold. AdamW
updates every other parameter.
"""

import math
from collections import defaultdict

import torch
from torch import Tensor

from fastuav.training.flat import FlatState
from fastuav.training.optimizers.adamw import AdamW
from fastuav.training.schedule import Rates

_NEWTON_SCHULZ, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_RELATIVE_STEP = 1.25
"""A step's RMS is about this times the learning rate, as a fraction of the weights' RMS."""
_LEAST_RMS = 0.004
"""A layer that starts at zero must move too."""


class Muon(AdamW):
    defaults = AdamW.defaults._replace(lr=0.006)

    def __init__(self, flat: FlatState) -> None:
        super().__init__(flat)
        self._steps = torch.zeros_like(flat.weights)
        self._is_matrix = torch.zeros_like(flat.weights, dtype=torch.bool)
        self._by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        """Each matrix of `_steps`, with the factor on its orthogonalised form."""
        marks = flat.by_parameter(self._is_matrix)
        for name, step in flat.by_parameter(self._steps).items():
            if not name.endswith("weight") or name.removesuffix("weight") + "bias" in marks or not _is_matrix(step):
                continue
            marks[name].fill_(True)
            columns = step.stride(0)  # in the order of memory, since the order of columns changes nothing
            matrix = step.as_strided((len(step), columns), (columns, 1))
            matrix = matrix if len(matrix) <= columns else matrix.T
            rms = flat.parameters[name].detach().square().mean().sqrt().clamp(min=_LEAST_RMS)
            gain = self.state[f"gain.{name}"] = _RELATIVE_STEP * math.sqrt(matrix.shape[1]) * rms
            self._by_shape[matrix.shape].append((matrix, gain))

    def _normalised(self, gradient: Tensor, rates: Rates[Tensor], go: Tensor) -> Tensor:
        self._steps.copy_(gradient)
        adaptive = super()._normalised(gradient, rates, go)
        self._steps.lerp_(self._mean, rates.momentum)
        for group in self._by_shape.values():
            matrices, gains = zip(*group, strict=True)
            steps = orthogonalise(torch.stack(matrices)) * torch.stack(gains)[:, None, None]
            torch._foreach_copy_(list(matrices), steps.unbind())
        return torch.where(self._is_matrix, self._steps, adaptive, out=adaptive)


def _is_matrix(weight: Tensor) -> bool:
    """Whether it mixes several inputs into several outputs, and each output's weights lie together in memory."""
    return weight.ndim > 1 and min(weight.shape[:2]) > 1 and weight.stride(0) == weight[0].numel()


def orthogonalise(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) near 1, by Newton-Schulz iteration. Autocast applies."""
    a, b, c = _NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
