"""The VisDrone toolkit's rule for boxes in ignored regions."""

from collections.abc import Sequence

import numpy as np

from fastuav.data.dataset import Sample
from fastuav.metrics.boxes import Boxes, Flags, Floats


def outside_regions(boxes: Boxes, regions: Boxes, samples: Sequence[Sample]) -> Flags:
    """Which boxes have less than half of their pixels in their image's regions. Both tables are in image order."""
    keep = np.ones(len(boxes), bool)
    images = np.arange(len(samples) + 1)
    box_starts, region_starts = boxes.image.searchsorted(images), regions.image.searchsorted(images)
    for image in np.unique(regions.image):
        own_boxes, own_regions = slice(*box_starts[image : image + 2]), slice(*region_starts[image : image + 2])
        size = np.array([samples[image].width, samples[image].height])
        keep[own_boxes] = _masked_share(boxes.xywh[own_boxes], regions.xywh[own_regions], size) < 0.5
    return keep


def _masked_share(boxes_xywh: Floats, regions_xywh: Floats, size: Floats) -> Floats:
    # The toolkit numbers pixels from 1. A region holds pixels x to x + w, but a box only x + 1 to x + w.
    boxes, regions = (np.maximum(np.floor(xywh + 0.5), 1) for xywh in (boxes_xywh, regions_xywh))
    box_low, box_high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    low, high = np.minimum(regions[:, :2] - 1, size), np.minimum(regions[:, :2] + regions[:, 2:], size)

    # The regions' edges cut the image into a few cells, each masked wholly or not at all: no mask of pixels is needed.
    masks, shared = [], []
    for axis in (0, 1):
        edges = np.unique([low[:, axis], high[:, axis]])
        masks.append((low[:, axis, None] <= edges[:-1]) & (edges[1:] <= high[:, axis, None]))
        shared.append(np.diff(edges.clip(box_low[:, axis, None], box_high[:, axis, None])))
    masked_cells = masks[0].T @ masks[1]
    return (shared[0] @ masked_cells * shared[1]).sum(axis=1) / (boxes[:, 2] * boxes[:, 3])
