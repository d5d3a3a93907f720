"""The arithmetic of the official VisDrone toolkit, a step at a time and with no thought for speed.

Labels and results are, for each image's name, the rows of its file: left, top, width, height, score, category.
"""

import math

import numpy as np

THRESHOLDS = [round(0.5 + 0.05 * step, 2) for step in range(10)]


def mask_of(regions, width, height):
    """Step 1. Row and column 0 are unused: the toolkit counts from 1."""
    mask = np.zeros((height + 1, width + 1), bool)
    for region in regions:
        x, y, w, h = (int(max(1, value)) for value in region[:4])
        mask[y : min(height, y + h) + 1, x : min(width, x + w) + 1] = True
    return mask


def is_dropped(row, mask, width, height):
    """Step 2."""
    x, y, w, h = (max(1, int(math.copysign(math.floor(abs(value) + 0.5), value))) for value in row[:4])
    x, y = min(x, width), min(y, height)
    return mask[y + 1 : min(height, y + h) + 1, x + 1 : min(width, x + w) + 1].sum() / (w * h) >= 0.5


def surviving(labels, results, width, height):
    regions = [row for row in labels if row[5] == 0]
    labels = [row for row in labels if row[5] != 0]
    if not regions:
        return labels, results
    mask = mask_of(regions, width, height)
    return [[row for row in rows if not is_dropped(row, mask, width, height)] for rows in (labels, results)]


def intersection(a, b):
    width = min(a[0] + a[2], b[0] + b[2]) - max(a[0], b[0])
    height = min(a[1] + a[3], b[1] + b[3]) - max(a[1], b[1])
    return width * height if width > 0 and height > 0 else 0


def outcomes(labels, results, threshold):
    """Steps 5 and 6, for one image and class: (score, whether it is true) for each detection that counts."""
    free = [row for row in labels if row[4] != 0]
    for found in sorted(results, key=lambda row: -row[4]):
        area, best, best_iou = found[2] * found[3], None, threshold
        for index, true in enumerate(free):
            shared = intersection(found, true)
            if shared and (iou := shared / (area + true[2] * true[3] - shared)) >= best_iou:
                best, best_iou = index, iou
        if best is not None:
            del free[best]
            yield found[4], True
        elif not any(row[4] == 0 and area and intersection(found, row) / area >= threshold for row in labels):
            yield found[4], False


def ap_and_recall(images, threshold):
    """Step 7, for one class."""
    pooled = [outcome for labels, results in images for outcome in outcomes(labels, results, threshold)]
    objects = sum(len(labels) for labels, _ in images)
    true, recalls, precisions = 0, [0], []
    for counted, (_, is_true) in enumerate(sorted(pooled, key=lambda outcome: -outcome[0]), 1):
        true += is_true
        recalls.append(true / max(1, objects))
        precisions.append(true / counted)
    steps = [k for k in range(len(precisions)) if recalls[k + 1] > recalls[k]]
    return sum((recalls[k + 1] - recalls[k]) * max(precisions[k:]) for k in steps), recalls[-1]


def evaluate(labels, results, sizes):
    images = [surviving(labels[name], results[name], *sizes[name]) for name in sorted(labels)]
    figures = {}
    for cap in (1, 10, 100, 500):  # steps 3 and 9
        tables, weights = [], []
        for category in range(1, 11):  # step 4
            own = [
                [[row for row in rows if row[5] == category] for rows in (true, found[:cap])] for true, found in images
            ]
            tables.append([ap_and_recall(own, threshold) for threshold in THRESHOLDS])
            weights.append(sum(bool(true) for true, _ in own))
        ap, recall = np.average(tables, axis=0, weights=weights).T  # step 8
        figures |= {"ap": ap.mean(), "ap50": ap[0], "ap75": ap[5], str(cap): recall.mean()}
    return figures
