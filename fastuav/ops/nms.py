"""From the network's output to boxes: the score threshold and non-maximum suppression."""

import torch
from torch import Tensor


def detect(output: Tensor, *, conf: float, iou: float, every_class: bool, max_det: int | None) -> Tensor:
    """The boxes (N, 6) in one image's `output` (4 + classes, anchors): corners, score and class, by falling score.

    An anchor offers its best class, or with `every_class` each one, if the score is above `conf`. The result is that
    of suppressing among all of these and then keeping `max_det`: there is no other cap, and no clock.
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

    # A box can only fall to a better one, so the survivors of the best few are final. Take more until they suffice.
    count = len(order) if max_det is None else 4 * max_det
    while True:
        taken = order[:count]
        centres, sizes = rows[anchors[taken], :4].chunk(2, 1)
        boxes_xyxy = torch.cat([centres - sizes / 2, centres + sizes / 2], 1)
        # Places stand in for scores, so that ties break the same way every time. Classes are kept apart by large
        # offsets, which float32 would round the boxes by.
        places = torch.arange(len(taken), 0, -1, dtype=torch.float64, device=output.device)
        kept = batched_nms(boxes_xyxy.double(), places, class_ids[taken], iou)[:max_det]
        if count >= len(order) or len(kept) == max_det:
            return torch.cat([boxes_xyxy[kept], scores[kept, None], class_ids[taken[kept], None]], 1)
        count *= 4
