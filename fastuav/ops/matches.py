"""The assigner's result as a table of fixed size, on which any differentiable box loss can be computed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastuav.kernels.constants import TOPK
from fastuav.ops.levels import Level, decode
from fastuav.ops.targets import Targets


class Matches(NamedTuple):
    """What the assigner matched, in M rows: one for each positive anchor, then padding.

    M depends on the shapes of the maps and the targets alone, so a CUDA graph can hold a loss of these. A padding row
    has a weight of 0, two equal boxes of one pixel, ids of 0, and no gradient.
    """

    predicted_xyxy: Tensor
    """(M, 4) in pixels, with a gradient for the box logits."""
    target_xyxy: Tensor
    """(M, 4) the ground-truth box, in pixels."""
    weights: Tensor
    """(M,) the anchor's target score."""
    class_ids: Tensor
    """(M,) int64: the object's class."""
    image_ids: Tensor
    """(M,) int64: its image's index in the batch."""
    strides: Tensor
    """(M,) the stride of the anchor's level."""

    def mean(self, losses: Tensor) -> Tensor:
        """Reduce a loss (M,) for each row as the built-in box loss is reduced: weighted by the target scores."""
        if losses.shape != self.weights.shape:
            raise ValueError(f"give one loss for each match, {tuple(self.weights.shape)}; got {tuple(losses.shape)}")
        return (losses.where(self.weights > 0, 0) * self.weights).sum() / self.weights.sum().clamp(min=1)


def gather_matches(levels: Sequence[Level], targets: Targets, owners: Tensor, scores: Tensor) -> Matches:
    """`owners` (anchors,) has each positive's row in the targets and is negative elsewhere; `scores` is read there."""
    positives_so_far = (owners >= 0).cumsum(0)
    slots = torch.arange(min(TOPK * len(targets.class_ids), len(owners)), device=owners.device)
    used = slots < positives_so_far[-1]
    # Padding reads distinct anchors, or its zero gradients would queue up at one address.
    anchors = torch.searchsorted(positives_so_far, slots + 1).where(used, slots)
    rows = owners[anchors].long().clamp(min=0)

    unit_box = functional.pad(scores.new_ones(2), (2, 0))
    predicted, strides, start = unit_box, torch.ones_like(slots), 0
    for level in levels:
        own = (anchors - start) % level.size
        here = used & (start <= anchors) & (anchors < start + level.size)
        boxes = (decode(level.bins_at(own)) + level.centres(own)) * level.stride
        predicted, strides = boxes.where(here[:, None], predicted), strides.masked_fill(here, level.stride)
        start += level.size
    target = targets.boxes_xyxy[rows].to(predicted.dtype).where(used[:, None], unit_box)
    ids = targets.class_ids[rows] * used, targets.image_ids[rows] * used
    return Matches(predicted, target, scores[anchors].where(used, 0), *ids, strides)
