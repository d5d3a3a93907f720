"""Counting right and wrong detections, by class and IoU threshold."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fastuav.metrics.boxes import Floats, Ints
from fastuav.metrics.curves import Curve, average_precision
from fastuav.metrics.entries import Entries
from fastuav.metrics.matching import Pairs, match
from fastuav.metrics.protocols import IOU_THRESHOLDS, Protocol
from fastuav.metrics.scores import Figures

AT_50, AT_75 = 0, 5  # places in IOU_THRESHOLDS


@dataclass(frozen=True, eq=False)
class Tally:
    ap: Floats
    """(classes, thresholds), like `recall`."""
    recall: Floats
    objects: Ints
    """(classes,), like `weights`."""
    weights: Ints

    def mean(self, classes: slice = slice(None)) -> Figures:
        weights = self.weights[classes]
        if not weights.any():
            return Figures(objects=0, ap=None, ap50=None, ap75=None, ar=None)
        ap, recall = (np.average(table[classes], axis=0, weights=weights) for table in (self.ap, self.recall))
        return Figures(
            objects=int(self.objects[classes].sum()),
            ap=float(ap.mean()),
            ap50=float(ap[AT_50]),
            ap75=float(ap[AT_75]),
            ar=float(recall.mean()),
        )


class SizeBin:
    """The objects of one range of areas. A detection is neither right nor wrong here if it matches a crowd or an object
    of another size, or matches nothing and is of another size itself.
    """

    def __init__(
        self, entries: Entries, rules: Protocol, num_classes: int, areas: tuple[float, float] = (0, math.inf)
    ) -> None:
        self.entries, self.recall_samples = entries, rules.recall_samples
        self.class_starts = entries.detections.class_id.searchsorted(np.arange(num_classes + 1))
        self.detection_in_bin = entries.detections.sized(*areas)
        # One flag for each target, and a last one for the -1 of a detection that has none.
        self.wanted = np.append(entries.objects.sized(*areas), np.zeros(len(entries.detections) + 1, bool))

        labels = [entries.objects, entries.crowds] if rules.crowds_are_missed else [entries.objects]
        groups = np.concatenate([(boxes.image * num_classes + boxes.class_id)[boxes.sized(*areas)] for boxes in labels])
        self.objects = np.bincount(groups % num_classes, minlength=num_classes)
        images = np.bincount(np.unique(groups) % num_classes, minlength=num_classes)
        self.weights = images if rules.weighs_classes else np.minimum(images, 1)

    def tally(self, pairs: Pairs) -> Tally:
        ap, recall = np.zeros((2, len(self.objects), len(IOU_THRESHOLDS)))
        pairs = pairs.preferring(self.wanted)
        for column, threshold in enumerate(IOU_THRESHOLDS):
            for class_id, curve in self.curves(pairs, threshold):
                ap[class_id, column] = average_precision(curve.hits, curve.objects, self.recall_samples)
                recall[class_id, column] = np.count_nonzero(curve.hits) / curve.objects
        return Tally(ap, recall, self.objects, self.weights)

    def curves(self, pairs: Pairs, threshold: float) -> Iterator[tuple[int, Curve]]:
        """The curve of each class that has objects."""
        targets = match(pairs, threshold, len(self.entries.detections))
        hits = self.wanted[targets]
        counted = hits | ((targets < 0) & self.detection_in_bin)
        for class_id in np.flatnonzero(self.objects).tolist():
            own = slice(*self.class_starts[class_id : class_id + 2])
            yield (
                class_id,
                Curve(self.entries.scores[own][counted[own]], hits[own][counted[own]], self.objects[class_id]),
            )
