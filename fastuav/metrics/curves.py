"""Figures read from precision-recall curves. `hits` says, in order of falling score, which detections are right."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastuav.metrics.boxes import Flags, Floats


class Curve(NamedTuple):
    """The counted detections of one class, by falling score, and the number of its objects."""

    scores: Floats
    hits: Flags
    objects: int


class OperatingPoint(NamedTuple):
    precision: float | None
    recall: float | None
    f1: float | None
    threshold: float | None


def average_precision(hits: Flags, objects: int, recall_samples: int | None) -> float:
    """The area under the curve's upper envelope: exact, or the mean of its height at evenly spaced recalls."""
    ranks = np.flatnonzero(hits) + 1  # the envelope's corners are all at hits
    found = np.arange(1, len(ranks) + 1)
    envelope = np.maximum.accumulate((found / ranks)[::-1])[::-1]
    if recall_samples is None:
        return float(envelope.sum() / objects)
    reached_at = (found / objects).searchsorted(np.linspace(0, 1, recall_samples))
    return float(np.append(envelope, 0)[reached_at].mean())


def best_f1(curves: Sequence[Curve]) -> OperatingPoint:
    """The one score threshold for all classes at which mean precision and mean recall have the best harmonic mean.

    A class with no detection at or above a threshold has precision 0 there.
    """
    if not curves:
        return OperatingPoint(None, None, None, None)
    thresholds = np.unique(np.concatenate([curve.scores[curve.hits] for curve in curves]))[::-1]
    if not len(thresholds):
        return OperatingPoint(0.0 if any(len(curve.hits) for curve in curves) else None, 0.0, 0.0, None)
    precision, recall = np.zeros((2, len(thresholds)))
    for curve in curves:
        kept = (-curve.scores).searchsorted(-thresholds, side="right")
        right = np.append(0, curve.hits.cumsum())[kept]
        precision += right / np.maximum(kept, 1)
        recall += right / curve.objects
    precision, recall = precision / len(curves), recall / len(curves)
    f1 = 2 * precision * recall / (precision + recall)
    best = f1.argmax()
    return OperatingPoint(float(precision[best]), float(recall[best]), float(f1[best]), float(thresholds[best]))
