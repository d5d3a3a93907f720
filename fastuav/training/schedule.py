"""What changes from batch to batch: learning rates, momentum, when to update, and how fast the averages move."""

import math
from typing import Generic, NamedTuple, TypeVar

from fastuav.training.config import RECIPE_NOMINAL_BATCH, ResolvedConfig

_T = TypeVar("_T")

NORM_MOMENTUM = 0.03  # that of every batch norm in the built-in networks
ONE_CYCLE_WARMUP = 0.05  # of the run, at most


class Rates(NamedTuple, Generic[_T]):
    """One batch's values: floats in the schedule, and tensors in the step."""

    lr: _T
    bias_lr: _T
    momentum: _T
    weight_decay: _T
    update: _T
    """1 if the summed gradient is applied after this batch, else 0."""
    ema_rate: _T
    """How far the EMA moves towards the weights."""
    norm_boost: _T
    """How many times further than usual the batch-norm statistics move."""


class Schedule:
    """The schedule of a run with `batches` batches an epoch. It keeps no state, so a resumed run repeats it."""

    def __init__(self, config: ResolvedConfig, batches: int) -> None:
        self._config, self._epochs, self._batches = config, config.epochs, batches
        self._accumulate = config.accumulate
        self._weight_decay = config.weight_decay * config.batch * self._accumulate / RECIPE_NOMINAL_BATCH
        longest = config.epochs * ONE_CYCLE_WARMUP if config.schedule == "one-cycle" else config.epochs - 1
        self._warmup = min(config.warmup_epochs, longest) * batches

    def _lr(self, batch: int) -> float:
        """Without the warm-up. The papers' schedules step once an epoch; `one-cycle` falls linearly with each batch."""
        config = self._config
        done = (batch / self._batches if config.schedule == "one-cycle" else batch // self._batches) / self._epochs
        left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
        return config.lr * (config.final_lr_share + (1 - config.final_lr_share) * left)

    def _warmup_progress(self, batch: int) -> float:
        return min(batch / self._warmup, 1.0) if self._warmup else 1.0

    def _updates(self, epoch: int) -> list[bool]:
        """After which batches to update. The last is always one, so that no gradient is carried between epochs."""
        updates, pending = [], 0
        for batch in range(epoch * self._batches, (epoch + 1) * self._batches):
            pending = (pending + 1) * (pending + 1 < round(1 + (self._accumulate - 1) * self._warmup_progress(batch)))
            updates.append(pending == 0)
        return [*updates[:-1], True]

    def epoch(self, epoch: int) -> list[Rates[float]]:
        config, updates = self._config, self._updates(epoch)
        warm_epochs = min(epoch, math.ceil(self._warmup / self._batches))
        count = sum(sum(self._updates(e)) for e in range(warm_epochs)) + (epoch - warm_epochs) * sum(updates)
        rates = []
        for batch, update in enumerate(updates, epoch * self._batches):
            count += update
            lr, progress = self._lr(batch), self._warmup_progress(batch)
            rates.append(
                Rates(
                    lr=lr * progress,
                    bias_lr=config.warmup_bias_lr + (lr - config.warmup_bias_lr) * progress,
                    momentum=config.warmup_momentum + (config.momentum - config.warmup_momentum) * progress,
                    weight_decay=self._weight_decay,
                    update=float(update),
                    ema_rate=1 - config.average_decay * (1 - math.exp(-count / config.average_ramp)),
                    # At their usual pace the statistics take 200 batches to forget their start, and a short run would
                    # score nothing. Until then they follow the latest eighth of the batches so far.
                    norm_boost=max(1 / (1 + batch / 8) / NORM_MOMENTUM, 1.0),
                )
            )
        return rates
