import pytest
import torch
from torchvision.ops import box_convert, box_iou

from fastuav.ops.nms import detect


def plain_nms(output, conf, iou, every_class, max_det, cap_per_class):
    boxes, scores = box_convert(output[:4].T, "cxcywh", "xyxy"), output[4:].T
    overlaps = box_iou(boxes.double(), boxes.double())
    offers = [
        (score, anchor, class_id)
        for anchor, row in enumerate(scores.tolist())
        for class_id, score in enumerate(row)
        if score > conf and (every_class or class_id == row.index(max(row)))
    ]
    kept = []
    for score, anchor, class_id in sorted(offers, key=lambda offer: -offer[0]):
        if not any(other == class_id and overlaps[anchor, rival] > iou for _, rival, other in kept):
            kept.append((score, anchor, class_id))
    if cap_per_class:
        kept = [row for place, row in enumerate(kept) if sum(r[2] == row[2] for r in kept[:place]) < (max_det or 1e9)]
        max_det = None
    return torch.tensor([[*boxes[anchor], score, class_id] for score, anchor, class_id in kept[:max_det]]).view(-1, 6)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("cap_per_class", [False, True])
def test_it_is_greedy_suppression_then_the_cap(seed, cap_per_class):
    torch.manual_seed(seed)
    anchors, classes = int(torch.randint(0, 200, ())), seed % 3 + 1
    scores = (torch.rand(classes, anchors) * 32).round() / 32  # with ties
    output = torch.cat([torch.rand(2, anchors) * 20, 20 + torch.rand(2, anchors) * 5, scores])
    options = {"conf": 0.25, "iou": 0.4, "every_class": seed % 2 == 0, "max_det": [None, 2, 9, 500][seed // 3]}
    options["cap_per_class"] = cap_per_class
    torch.testing.assert_close(detect(output, **options), plain_nms(output, **options))


def test_there_is_no_hidden_cap():
    grid = torch.cartesian_prod(torch.arange(70.0), torch.arange(50.0)).T * 10
    output = torch.cat([grid, torch.full((2, 3500), 8.0), 0.5 + torch.rand(10, 3500) / 2])
    assert len(detect(output, conf=0.25, iou=0.7, every_class=True, max_det=None)) == 35_000
