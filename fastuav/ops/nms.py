"""From the network's output to boxes: the score threshold and non-maximum suppression."""

import torch
from torch import Tensor


def detect(
    output: Tensor, *, conf: float, iou: float, every_class: bool, max_det: int | None, cap_per_class: bool = False
) -> Tensor:
    """The boxes (N, 6) in one image's `output` (4 + classes, anchors): corners, score and class, by falling score.

    An anchor offers its best class, or with `every_class` each one, if the score is above `conf`. The result is that
    of suppressing among all of these and then keeping `max_det`, in all or of each class. There is no other cap, and
    no clock.
    """
    from torchvision.ops import batched_nms  # late: torchvision takes seconds to import

    rows = output.T
    if every_class:
        anchors, class_ids = (rows[:, 4:] > conf).nonzero().unbind(1)
    else:
        best, class_ids = rows[:, 4:].max(1)
        anchors = (best > conf).nonzero().flatten()
        class_ids = class_ids[anchors]
    scores, order = rows[anchors, class_ids + 4].sort(descending=True, stable=True)
    anchors, class_ids = anchors[order], class_ids[order]
    groups, cap = class_ids * cap_per_class, max_det or len(order)
    places = _places(groups)

    # A box can only fall to a better one, so the survivors of the best few are final. Take more until they suffice.
    count = 4 * cap
    while True:
        taken = (places < count).nonzero().flatten()
        centres, sizes = rows[anchors[taken], :4].chunk(2, 1)
        boxes_xyxy = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        # The order stands in for the scores, so that ties break the same way every time. Classes are kept apart by
        # large offsets, which float32 would round the boxes by.
        kept = batched_nms(boxes_xyxy.double(), -taken.double(), class_ids[taken], iou)
        kept_groups = groups[taken[kept]]
        kept_places = _places(kept_groups)
        if torch.isin(groups[places == count], kept_groups[kept_places == cap - 1]).all():  # each cut group is full
            kept = kept[kept_places < cap]
            return torch.cat([boxes_xyxy[kept], scores[taken[kept], None], class_ids[taken[kept], None]], 1)
        count *= 4


def _places(groups: Tensor) -> Tensor:
    """How many earlier entries are in each entry's group."""
    ordered, order = groups.sort(stable=True)
    places = torch.arange(len(groups), device=groups.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(places).scatter_(0, order, places)
