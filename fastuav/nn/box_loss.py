"""A box loss that keeps WIoU's running mean."""

import torch
from torch import Tensor, nn

from fastuav.ops.box_loss import FOCUSED_LOSSES, BoxLossName, box_loss, check_box_loss, update_running_mean


class BoxLoss(nn.Module):
    """A box regression loss: "iou", "ciou", "eiou", "siou", "wiou1", "wiou2", "wiou3" or "nwd". NWD needs pixels.

    "wiou2" and "wiou3" have a buffer, `running_mean`, which belongs in checkpoints. In training mode each call updates
    it in place before using it.
    """

    running_mean: Tensor | None

    def __init__(self, kind: BoxLossName = "ciou") -> None:
        super().__init__()
        check_box_loss(kind)
        self.kind = kind
        self.register_buffer("running_mean", torch.ones(()) if kind in FOCUSED_LOSSES else None)

    def reset_parameters(self) -> None:
        if self.running_mean is not None:
            self.running_mean.fill_(1)

    def moves_mean(self) -> bool:
        """In training, unless activation checkpointing repeats a call: a second move would change its gradient."""
        return self.training and (torch.compiler.is_compiling() or torch._C._current_graph_task_id() == -1)

    def forward(self, predicted_xyxy: Tensor, target_xyxy: Tensor) -> Tensor:
        """One loss for each pair of boxes, not reduced: corners (..., 4) give (...)."""
        if self.running_mean is not None and self.moves_mean():
            predicted = predicted_xyxy.detach()
            # An infinite box has an IoU of 0. Times zero it is NaN, which leaves the mean alone.
            iou_losses = box_loss(predicted, target_xyxy.detach(), "iou") + (predicted * 0).sum(-1)
            update_running_mean(self.running_mean, iou_losses.mean())
        return box_loss(predicted_xyxy, target_xyxy, self.kind, self.running_mean)

    def extra_repr(self) -> str:
        return repr(self.kind)
