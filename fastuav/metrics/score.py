"""Score detections against labels under the COCO, VisDrone or AI-TOD protocol."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from fastuav.data.dataset import Sample
from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.metrics.boxes import Floats, Ints
from fastuav.metrics.curves import Curve, average_precision, best_f1
from fastuav.metrics.entries import Entries, admit
from fastuav.metrics.matching import Pairs, find_pairs, match
from fastuav.metrics.protocols import IOU_THRESHOLDS, PROTOCOLS, Protocol
from fastuav.metrics.scores import Figures, Scores

_EVERY_SIZE = (0, math.inf)
_AT_50, _AT_75 = 0, 5  # places in IOU_THRESHOLDS


def score(
    detections: Sequence[Detections],
    samples: Sequence[Sample],
    classes: Sequence[str],
    *,
    protocol: str,
    split: str,
    max_det: int | None = None,
) -> Scores:
    """Score one `Detections` for each sample, in order. Class ids index `classes`.

    `max_det` replaces the protocol's cap. `split` is only recorded.
    """
    if protocol not in PROTOCOLS:
        raise InputError(f"there is no scoring protocol {protocol!r}; choose one of {', '.join(PROTOCOLS)}")
    rules = PROTOCOLS[protocol]
    max_det = rules.max_det if max_det is None else max_det
    if max_det < 1:
        raise InputError(f"the cap on detections must be 1 or more; got {max_det}")
    if len(detections) != len(samples):
        raise ValueError(f"expected one Detections for each of {len(samples)} samples; got {len(detections)}")

    entries = admit(detections, samples, len(classes), rules, max_det)
    pairs = find_pairs(entries.detections, entries.objects, entries.crowds, len(classes))
    everything = _SizeBin(entries, rules, len(classes), _EVERY_SIZE)
    overall = everything.tally(pairs)
    ar_by_cap = {
        str(cap): everything.tally(pairs.where(entries.places[pairs.detection] < cap)).mean().ar
        for cap in rules.recall_caps
        if cap < max_det
    }
    whole = overall.mean()
    return Scores(
        protocol=protocol,
        split=split,
        max_det=max_det,
        images=len(samples),
        **vars(whole),
        **best_f1([curve for _, curve in everything.curves(pairs, IOU_THRESHOLDS[_AT_50])])._asdict(),
        ar_by_cap=ar_by_cap | {str(max_det): whole.ar},
        per_class={name: overall.mean(slice(i, i + 1)) for i, name in enumerate(_distinct(classes))},
        per_size={
            name: _SizeBin(entries, rules, len(classes), areas).tally(pairs).mean()
            for name, areas in rules.sizes.items()
        },
    )


@dataclass(frozen=True, eq=False)
class _Tally:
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
            ap50=float(ap[_AT_50]),
            ap75=float(ap[_AT_75]),
            ar=float(recall.mean()),
        )


class _SizeBin:
    """The objects of one range of areas. A detection is neither right nor wrong here if it matches a crowd or an object
    of another size, or matches nothing and is of another size itself.
    """

    def __init__(self, entries: Entries, rules: Protocol, num_classes: int, areas: tuple[float, float]) -> None:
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

    def tally(self, pairs: Pairs) -> _Tally:
        ap, recall = np.zeros((2, len(self.objects), len(IOU_THRESHOLDS)))
        pairs = pairs.preferring(self.wanted)
        for column, threshold in enumerate(IOU_THRESHOLDS):
            for class_id, curve in self.curves(pairs, threshold):
                ap[class_id, column] = average_precision(curve.hits, curve.objects, self.recall_samples)
                recall[class_id, column] = np.count_nonzero(curve.hits) / curve.objects
        return _Tally(ap, recall, self.objects, self.weights)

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


def _distinct(classes: Sequence[str]) -> list[str]:
    """Classes that share a name are told apart by their index, so that none is lost from a dictionary."""
    uses = Counter(classes)
    return [name if uses[name] == 1 else f"{name} ({index})" for index, name in enumerate(classes)]
