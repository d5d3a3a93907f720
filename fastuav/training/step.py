"""One training step, from the augmentation to the EMA, with fixed shapes and no read on the host."""

import contextlib
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from fastuav.data.loader import Batch
from fastuav.errors import InputError
from fastuav.models.yolo import YOLO
from fastuav.runtime.devices import autocast
from fastuav.runtime.distributed import DistributedContext
from fastuav.runtime.graphs import Graphed
from fastuav.training.config import ResolvedConfig
from fastuav.training.criterion import build_criterion, is_capturable, named_terms
from fastuav.training.distill import Teacher
from fastuav.training.schedule import Rates
from fastuav.training.start import frozen_layers
from fastuav.training.updater import Updater

_MAX_TERMS = 32


class Step:
    """Trains `model`, which it moves to `device`. Call it with a batch's `Rates` as one tensor, then its tensors.

    `pretrained` names the parameters that learn at `config.pretrained_lr_share` of the rate.
    """

    def __init__(
        self,
        model: YOLO,
        config: ResolvedConfig,
        render: Callable[[Batch, torch.dtype], Tensor],
        device: torch.device,
        dtype: torch.dtype,
        dist: DistributedContext,
        criterion: nn.Module | None = None,
        teacher: Teacher | None = None,
        pretrained: Collection[str] = (),
    ) -> None:
        model.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        for layer in frozen_layers(model, config.freeze):
            layer.eval().requires_grad_(False)
        criterion = build_criterion(config, model.strides) if criterion is None else criterion
        self._model, self._criterion, self._teacher = model, criterion.to(device).train(), teacher
        self.updater = Updater(
            model,
            criterion,
            max_norm=config.max_grad_norm,
            scale_loss=dtype == torch.float16,
            optimizer=config.optimizer,
            lr_shares=dict.fromkeys(pretrained, config.pretrained_lr_share) if config.pretrained_lr_share < 1 else None,
        )
        self.capturable = model.capturable and is_capturable(criterion) and (not teacher or teacher.model.capturable)
        self._forward = dist.share_gradients(model, may_skip_layers=not model.capturable or bool(config.criterion))
        learns = any(parameter.requires_grad for parameter in criterion.parameters())
        self._compute_loss = dist.share_gradients(criterion, not is_capturable(criterion)) if learns else criterion
        self._render, self._device, self._dtype, self._processes = render, device, dtype, dist.size
        self._distill_gain = config.distill_gain
        self._totals = torch.zeros(_MAX_TERMS + 1, device=device)
        self.term_names: tuple[str, ...] = ()
        """Known once a batch has run."""

    @property
    def totals(self) -> Tensor:
        """Sums over the batches that were not skipped: each term, then their count."""
        return self._totals[: len(self.term_names) + 1]

    def __call__(self, rates: Tensor, *tensors: Tensor) -> None:
        loss, names, terms = self._loss(Batch(*tensors))
        self.term_names = self.term_names or names
        if names != self.term_names or not len(set(names)) == len(names) <= _MAX_TERMS:
            raise InputError(
                f"a criterion's terms have up to {_MAX_TERMS} distinct names, the same in every batch; "
                f"got {', '.join(names)}, and at first {', '.join(self.term_names)}"
            )
        # The loss is a sum over images, and the processes' gradients are averaged.
        finite = self.updater.backward(loss * self._processes)
        with autocast(self._device, self._dtype):  # for Muon's matrix products
            self.updater.step(Rates(*rates))
        self.totals[:-1] += terms.masked_fill(~finite, 0)
        self.totals[-1:] += finite

    def _loss(self, batch: Batch) -> tuple[Tensor, tuple[str, ...], Tensor]:
        """Apart from the step, so that nothing holds on to the maps during the backward pass."""
        with autocast(self._device, self._dtype):
            images = self._render(batch, self._dtype)
            taught = self._teacher.predict(images) if self._teacher else {}  # first, while no activations are kept
            maps = self._forward(images)
        loss, names, terms = named_terms(self._criterion, self._compute_loss(maps, batch.targets))
        if self._teacher is None:
            return loss, names, terms
        distill = self._distill_gain * self._teacher.loss(maps, self._model.strides, taught)
        share = self._teacher.labelled_share
        terms = torch.cat([share * terms, distill.detach()[None]])
        return share * loss + len(images) * distill, (*names, "distill"), terms

    def graphed(self) -> Graphed[None]:
        warmup = 3 if self._processes == 1 else 11  # as PyTorch's manual asks
        return Graphed(self, pure=False, warmup=warmup, rollback=self._rollback)

    @contextlib.contextmanager
    def _rollback(self) -> Iterator[None]:
        """Drop the tensors that a failed capture made. They were never computed."""
        modules = [*self._model.modules(), *self._criterion.modules()]
        buffers = [(module, *buffer) for module in modules for buffer in module.named_buffers(recurse=False)]
        try:
            yield
        except RuntimeError as error:
            if self._processes > 1:  # DistributedDataParallel cannot leave a step that it has begun
                raise InputError(
                    f"could not capture the step as a CUDA graph ({error}); set `cuda_graph: false` in the run's "
                    "config.yaml and resume it"
                ) from error
            self._model.zero_grad()
            self._criterion.zero_grad()
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
            raise
