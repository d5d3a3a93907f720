"""What lies behind a split's scores: each class's curves, and what was mistaken for what.

It starts from the entries and matches that the scores came from, so ignored regions and caps apply alike.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fastuav.data.dataset import Sample
from fastuav.detections import Detections
from fastuav.metrics.boxes import Boxes, Floats, Ints
from fastuav.metrics.curves import f1_of, mean_at, precision_at
from fastuav.metrics.entries import Entries, admit
from fastuav.metrics.matching import Pairs, find_pairs, match
from fastuav.metrics.protocols import IOU_THRESHOLDS, PROTOCOLS
from fastuav.metrics.scores import Scores
from fastuav.metrics.tally import AT_50, SizeBin

NOTHING = -1
"""In the confusion, the label of a detection that has no object, and the prediction for an object that was missed."""

_STEPS = 501
_THRESHOLD_IF_NONE_IS_BEST = 0.25


@dataclass(frozen=True, kw_only=True, eq=False)
class Diagnosis:
    """All at an IoU of 0.5. The curves are those of the classes that have objects, by class id."""

    scores: Scores
    recalls: Floats
    precision: dict[int, Floats]
    """At each of `recalls`. The area under it is the class's AP50."""
    mean_precision: Floats
    """With the classes weighed as in the protocol's AP50."""
    thresholds: Floats
    f1: dict[int, Floats]
    """At each of `thresholds`."""
    mean_f1: Floats
    threshold: float
    """The score from which a detection counts in `confusion`: that of the best F1, where there is one."""
    confusion: Counter[tuple[int, int]]
    """Counts by labelled class and predicted class."""


def diagnose(detections: Sequence[Detections], samples: Sequence[Sample], scores: Scores) -> Diagnosis:
    """`scores` are those of these detections and samples."""
    rules, num_classes = PROTOCOLS[scores.protocol], len(scores.per_class)
    entries = admit(detections, samples, num_classes, rules, scores.max_det)
    everything = SizeBin(entries, rules, num_classes)
    pairs = find_pairs(entries.detections, entries.objects, entries.crowds, num_classes).preferring(everything.wanted)
    curves = dict(everything.curves(pairs, IOU_THRESHOLDS[AT_50]))

    threshold = _THRESHOLD_IF_NONE_IS_BEST if scores.threshold is None else scores.threshold
    recalls = np.linspace(0, 1, _STEPS)
    thresholds = np.union1d(recalls, [threshold])
    precision = {class_id: precision_at(recalls, curve.hits, curve.objects) for class_id, curve in curves.items()}
    shares = everything.weights / max(everything.weights.sum(), 1)
    return Diagnosis(
        scores=scores,
        recalls=recalls,
        precision=precision,
        mean_precision=sum((shares[class_id] * line for class_id, line in precision.items()), 0 * recalls),
        thresholds=thresholds,
        f1={class_id: f1_of(*curve.at(thresholds)) for class_id, curve in curves.items()},
        mean_f1=f1_of(*mean_at(list(curves.values()), thresholds)) if curves else 0 * thresholds,
        threshold=threshold,
        confusion=_confusion(entries, pairs, everything.objects, threshold),
    )


def _confusion(entries: Entries, pairs: Pairs, objects_by_class: Ints, threshold: float) -> Counter[tuple[int, int]]:
    """The scores' own matches stand. Each false detection, surest first, may then take a missed object of any class."""
    found, objects, overlap = entries.detections, entries.objects, IOU_THRESHOLDS[AT_50]
    kept = entries.scores >= threshold
    targets = match(pairs.where(kept[pairs.detection]), overlap, len(found))
    hits = targets[(targets >= 0) & (targets < len(objects))]  # the others lie in crowds, and do not count
    missed = objects.where(~np.isin(np.arange(len(objects)), hits))
    rows = np.flatnonzero(kept & (targets < 0))
    false = found.take(rows[np.argsort(-entries.scores[rows], kind="stable")])

    any_class = find_pairs(_one_class(false), _one_class(missed), entries.crowds.take(rows[:0]), 1)
    mistaken = np.append(missed.class_id, NOTHING)[match(any_class, overlap, len(false))]
    labelled = np.concatenate([objects.class_id[hits], mistaken])
    predicted = np.concatenate([objects.class_id[hits], false.class_id])
    unfound = objects_by_class - np.bincount(labelled[labelled != NOTHING], minlength=len(objects_by_class))
    return Counter(zip(labelled.tolist(), predicted.tolist(), strict=True)) + Counter(
        {(class_id, NOTHING): count for class_id, count in enumerate(unfound.tolist())}
    )


def _one_class(boxes: Boxes) -> Boxes:
    return replace(boxes, class_id=np.zeros_like(boxes.class_id))
