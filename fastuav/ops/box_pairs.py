"""Which of very many boxes touch, without comparing each with all."""

from collections.abc import Iterator

import torch
from torch import Tensor

_BAND = 64
_PAIRS_AT_ONCE = 1 << 19


def touching_pairs(boxes_xyxy: Tensor, groups: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The indices of every two `boxes_xyxy` (N, 4) of one group (N,) that touch: each pair once, in bounded lots.

    Boxes are first grown to whole pixels. Each is listed in every horizontal band that it reaches, the bands are
    sorted from left to right, and a box is compared with those that start before it ends.
    """
    if not len(boxes_xyxy):
        return
    corners = torch.cat([boxes_xyxy[:, :2].floor(), boxes_xyxy[:, 2:].ceil()], 1).long()
    corners -= corners.min()
    left, top, right, bottom = corners.unbind(1)
    first_band, span = top // _BAND, corners.max() + 1
    counts = bottom // _BAND - first_band + 1
    boxes, steps = _unroll(counts.cumsum(0), counts, 0, int(counts.sum()))
    bands = first_band[boxes] + steps
    lanes = (groups[boxes] * span + bands) * span
    starts, order = (lanes + left[boxes]).sort()
    boxes, bands = boxes[order], bands[order]
    ends = torch.searchsorted(starts, lanes[order] + right[boxes], right=True)
    counts = ends - torch.arange(1, len(ends) + 1, device=ends.device)
    totals = counts.cumsum(0)
    total = int(totals[-1])
    for start in range(0, total, _PAIRS_AT_ONCE):
        entries, steps = _unroll(totals, counts, start, min(start + _PAIRS_AT_ONCE, total))
        one, other = boxes[entries], boxes[entries + steps + 1]
        meet = torch.maximum(top[one], top[other])  # only the band in which two boxes first meet reports them
        touch = (meet <= torch.minimum(bottom[one], bottom[other])) & (meet // _BAND == bands[entries])
        chosen = touch.nonzero().flatten()
        yield one[chosen], other[chosen]


def _unroll(totals: Tensor, counts: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """Rounds `start` to `stop` of the loop `for i in range(len(counts)) for step in range(counts[i])`: i and step."""
    rounds = torch.arange(start, stop, device=counts.device)
    index = torch.searchsorted(totals, rounds, right=True)
    return index, rounds - (totals - counts)[index]
