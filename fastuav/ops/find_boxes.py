"""From the head's maps to the boxes of a batch."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fastuav.detections import Detections
from fastuav.ops.levels import as_levels
from fastuav.ops.nms import NMSConfig, NotFiniteError


def find_boxes(
    maps: tuple[Sequence[Tensor], Sequence[Tensor]], strides: Sequence[int], config: NMSConfig
) -> list[Detections]:
    """Decode a batch's box and class logits and run NMS, on the kernels. Returns each image's boxes.

    The host waits for the number of candidates, between the rounds of a crowded batch, and for the result.
    """
    from fastuav.kernels import nms
    from fastuav.kernels.candidates import offer, unpack

    levels = as_levels(maps, strides)
    boxes, keys, counts = offer(levels, config.conf, config.every_class)
    candidates, nans = counts.tolist()
    if nans:
        raise NotFiniteError
    if candidates > len(keys):
        boxes, keys, _ = offer(levels, config.conf, config.every_class, candidates)
    (batch, anchors, _), classes = boxes.shape, levels[0][1].shape[3]
    kept = nms.suppress(boxes, keys[:candidates], classes, config.iou, config.max_det)
    kept_keys, xyxy = (each.cpu().numpy() for each in kept)

    rows = np.flatnonzero(kept_keys >= 0)
    groups, order, scores = unpack(kept_keys[rows], anchors)
    found = []
    for start, stop in itertools.pairwise(groups.searchsorted(np.arange(batch + 1) * classes)):
        best = start + order[start:stop].argsort(kind="stable")[: None if config.cap_per_class else config.max_det]
        found.append(Detections(xyxy=xyxy[rows[best]], scores=scores[best], class_ids=groups[best] % classes))
    return found
