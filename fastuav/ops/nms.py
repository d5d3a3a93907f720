"""From scores to boxes on the host: the score threshold and non-maximum suppression.

It is written in NumPy, whose calls cost less than PyTorch's on a few hundred boxes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_BLOCK = 1024  # boxes settled at once


def detect(
    output: Tensor, *, conf: float, iou: float, every_class: bool, max_det: int | None, cap_per_class: bool = False
) -> Tensor:
    """The boxes (N, 6) in one image's `output` (4 + classes, anchors): corners, score and class, by falling score.

    An anchor offers its best class, or with `every_class` each one, if the score is above `conf`. The result is that
    of suppressing among all of these and then keeping `max_det`, in all or of each class. There is no other cap, and
    no clock. Of equal scores, the earlier anchor and then the lower class comes first.
    """
    rows = output.T.float().numpy(force=True)
    boxes_xyxy = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, :2] + rows[:, 2:4] / 2])
    found = select(rows[:, 4:], lambda anchors: boxes_xyxy[anchors], conf, iou, every_class, max_det, cap_per_class)
    return torch.from_numpy(found).to(output.device)


def select(
    scores: np.ndarray,
    boxes_at: Callable[[np.ndarray], np.ndarray],
    conf: float,
    iou: float,
    every_class: bool,
    max_det: int | None,
    cap_per_class: bool,
) -> np.ndarray:
    """`detect` for float32 `scores` (anchors, classes). It asks `boxes_at` only for the rising anchors that matter."""
    anchors, class_ids = np.divmod(np.flatnonzero(scores > np.float32(conf)), scores.shape[1])
    if not every_class:
        anchors = np.unique(anchors)
        class_ids = np.nanargmax(scores[anchors], 1)
    if not len(anchors):
        return np.empty((0, 6), np.float32)
    offered = scores[anchors, class_ids]
    order = _stable_order(-offered.view(np.int32))  # positive floats are in the order of their bits
    groups, cap = class_ids[order] * cap_per_class, max_det or len(order)
    ranks = _places(groups)

    # A box can only fall to a better one, so the survivors of the best few are final. Take more until they suffice.
    count = 4 * cap
    while True:
        taken = order[ranks < count]
        distinct, back = np.unique(anchors[taken], return_inverse=True)
        boxes_xyxy = boxes_at(distinct)[back]
        kept = suppress(boxes_xyxy, class_ids[taken], iou)
        kept_groups = class_ids[taken[kept]] * cap_per_class
        kept_places = _places(kept_groups)
        if np.isin(groups[ranks == count], kept_groups[kept_places == cap - 1]).all():  # each cut group is full
            kept = kept[kept_places < cap]
            return np.column_stack([boxes_xyxy[kept], offered[taken[kept]], class_ids[taken[kept]]]).astype(np.float32)
        count *= 4


def suppress(boxes_xyxy: np.ndarray, class_ids: np.ndarray, iou: float) -> np.ndarray:
    """Which of the boxes (N, 4), best first, overlap no better survivor of their class by more than `iou`.

    Returns their rising indices. Boxes that are not finite do not survive.
    """
    alive = np.isfinite(boxes_xyxy).all(1)
    if not alive.any():
        return np.flatnonzero(alive)
    sides = np.where(alive, boxes_xyxy.T, 0)
    middle, reach = _on_a_line(sides[0].astype(float), sides[2].astype(float), class_ids, iou)
    along = np.argsort(middle)
    for start in range(0, len(alive), _BLOCK):
        block = slice(start, start + _BLOCK)
        rivals = along[(along < block.stop) & alive[along]]
        first, last = np.searchsorted(middle[rivals], [middle[block] - reach[block], middle[block] + reach[block]])
        counts = last - first
        worse = np.repeat(np.arange(start, start + len(counts)), counts)
        better = rivals[np.arange(len(worse)) + np.repeat(last - counts.cumsum(), counts)]
        top, bottom = sides[1], sides[3]
        near = np.flatnonzero((better < worse) & (top[better] < bottom[worse]) & (top[worse] < bottom[better]))
        hits = near[_overlaps(sides.take(better[near], 1), sides.take(worse[near], 1)) > sides.dtype.type(iou)]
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


def _overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The intersection over union (N,) of pairs of boxes (4, N)."""
    shared = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0).prod(0)
    return shared / np.maximum((a[2:] - a[:2]).prod(0) + (b[2:] - b[:2]).prod(0) - shared, 1e-30)


def _stable_order(keys: np.ndarray) -> np.ndarray:
    """A stable argsort of 32-bit integers, through NumPy's several times faster plain sort."""
    return np.sort(keys.astype(np.int64) << 32 | np.arange(len(keys))) & 0xFFFFFFFF


def _places(groups: np.ndarray) -> np.ndarray:
    """How many earlier entries are in each entry's group."""
    order, sizes = _stable_order(groups), np.bincount(groups)
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks
