"""From scores to boxes on the host: the score threshold and non-maximum suppression.

It is written in NumPy, whose calls cost less than PyTorch's on a few hundred boxes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.geometry import box_iou, rank_in_group, stable_order, sweep

_BLOCK = 1024  # boxes settled at once


class NMSConfig(NamedTuple):
    """Which boxes are kept.

    An anchor's best class, or with `every_class` each one, is a candidate if its score is above `conf`. NMS at `iou`
    runs over all candidates, and `max_det` are kept: in all, or with `cap_per_class` of each class. There is no other
    cap, and no time limit. Of equal scores, the earlier anchor and then the lower class comes first.
    """

    conf: float
    iou: float
    every_class: bool
    max_det: int | None
    cap_per_class: bool = False


class NotFiniteError(InputError):
    """A score, or a box that is needed, is NaN or infinite. Dropping it would pass for finding nothing."""

    def __init__(
        self,
        message: str = "the network's output is not finite; its weights are damaged or have diverged, so use others",
    ) -> None:
        super().__init__(message)


def detect(output: Tensor, **options: Any) -> Tensor:
    """NMS of one image's network `output` (4 + classes, anchors), to rows (N, 6) of corners, score and class id.

    `options` are `NMSConfig`'s fields.
    """
    found = from_output(output.float().numpy(force=True), NMSConfig(**options))
    return output.new_tensor(np.column_stack([found.xyxy, found.scores, found.class_ids]), dtype=torch.float32)


def from_output(output: np.ndarray, config: NMSConfig) -> Detections:
    """The boxes in one image's float32 network `output` (4 + classes, anchors), by falling score."""
    rows = output.T
    boxes_xyxy = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    return select(rows[:, 4:], lambda anchors: boxes_xyxy[anchors], config)


def select(scores: np.ndarray, boxes_at: Callable[[np.ndarray], np.ndarray], config: NMSConfig) -> Detections:
    """NMS from float32 `scores` (anchors, classes). It asks `boxes_at` only for the anchors that matter, in order."""
    conf, iou, every_class, max_det, cap_per_class = config
    anchors, class_ids = np.divmod(np.flatnonzero(~(scores <= np.float32(conf))), scores.shape[1])  # NaN passes
    if not every_class:
        anchors = anchors[anchors != np.append(anchors[1:], -1)]
        class_ids = scores[anchors].argmax(1)
    if not len(anchors):
        return Detections(xyxy=np.empty((0, 4), np.float32), scores=np.empty(0, np.float32), class_ids=class_ids)
    offered = scores[anchors, class_ids]
    if not np.isfinite(offered).all():
        raise NotFiniteError
    order = stable_order(-offered.view(np.int32))  # positive floats are in the order of their bits
    groups, cap = class_ids[order] * cap_per_class, max_det or len(order)
    rank = rank_in_group if cap_per_class else lambda groups: np.arange(len(groups))
    ranks = rank(groups)

    # A box can only fall to a better one, so the survivors of the best few are final. Take more until they suffice.
    count = 4 * cap
    while True:
        taken = order[ranks < count]
        distinct, back = np.unique(anchors[taken], return_inverse=True)
        boxes_xyxy = boxes_at(distinct)[back]
        if not np.isfinite(boxes_xyxy).all():
            raise NotFiniteError
        kept = suppress(boxes_xyxy, class_ids[taken], iou)
        kept_groups = class_ids[taken[kept]] * cap_per_class
        kept_ranks = rank(kept_groups)
        if set(groups[ranks == count]) <= set(kept_groups[kept_ranks == cap - 1]):  # each cut group is full
            kept = kept[kept_ranks < cap]
            return Detections(xyxy=boxes_xyxy[kept], scores=offered[taken[kept]], class_ids=class_ids[taken[kept]])
        count *= 4


def suppress(boxes_xyxy: np.ndarray, class_ids: np.ndarray, iou: float) -> np.ndarray:
    """Which of the boxes (N, 4), best first, overlap no better survivor of their class by more than `iou`.

    Returns their rising indices.
    """
    alive, sides = np.ones(len(boxes_xyxy), bool), np.ascontiguousarray(boxes_xyxy.T)
    middle, reach = _on_a_line(sides[0].astype(float), sides[2].astype(float), class_ids, iou)
    along = np.argsort(middle)
    for start in range(0, len(alive), _BLOCK):
        block = slice(start, start + _BLOCK)
        rivals = along[(along < block.stop) & alive[along]]
        pairs = sweep(middle[rivals], middle[block] - reach[block], middle[block] + reach[block])
        worse, better = map(np.concatenate, zip(*pairs, strict=True))
        worse, better = worse + start, rivals[better]
        top, bottom = sides[1], sides[3]
        near = np.flatnonzero((better < worse) & (top[better] < bottom[worse]) & (top[worse] < bottom[better]))
        hits = near[box_iou(sides.take(better[near], 1), sides.take(worse[near], 1)) > sides.dtype.type(iou)]
        better, worse = better[hits], worse[hits] - start

        # Each round settles at least the next box, and in practice a few rounds settle all.
        entrants = alive[block].copy()
        while True:
            survivors = entrants.copy()
            survivors[worse[alive[better]]] = False
            if np.array_equal(survivors, alive[block]):
                break
            alive[block] = survivors
    return np.flatnonzero(alive)


def _on_a_line(left: np.ndarray, right: np.ndarray, class_ids: np.ndarray, iou: float) -> tuple[np.ndarray, np.ndarray]:
    """Each box's middle on a line with the classes end to end, and how far from it a rival's middle can be.

    Two boxes overlap by no more than their spans along x do, which bounds that distance.
    """
    width = np.maximum(right - left, 0)
    reach = (width + width.max()) / 2
    if iou > 0:
        reach = np.minimum(reach, width * ((1 - iou) / (2 * iou) + 1e-3))  # with room for the overlap's rounding
    middle = (left + right) / 2
    return middle + class_ids * (np.ptp(middle) + reach.max() + 1), reach
