"""Inputs and peers for the tests and benchmarks of scoring."""

import contextlib
import io
from pathlib import Path

import numpy as np

from fastuav.data.dataset import ANY_CLASS, Sample
from fastuav.detections import Detections


def corners(xywh):
    xywh = np.array(xywh, np.float64).reshape(-1, 4)
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def labelled(objects=(), ignored=(), name="a.jpg", size=(1000, 1000), **fields):
    """A sample from rows of left, top, width, height, class."""
    objects, ignored = (np.array(rows, np.float64).reshape(-1, 5) for rows in (objects, ignored))
    return Sample(
        path=Path(name),
        width=size[0],
        height=size[1],
        boxes_xyxy=corners(objects[:, :4]),
        class_ids=objects[:, 4].astype(np.int64),
        ignored_xyxy=corners(ignored[:, :4]),
        ignored_class_ids=ignored[:, 4].astype(np.int64),
        **fields,
    )


def detected(rows=()):
    """Detections from rows of left, top, width, height, score, class."""
    rows = np.array(rows, np.float64).reshape(-1, 6)
    return Detections(xyxy=corners(rows[:, :4]), scores=rows[:, 4], class_ids=rows[:, 5].astype(np.int64))


def perfect(sample):
    return Detections(xyxy=sample.boxes_xyxy, scores=np.ones(len(sample.class_ids)), class_ids=sample.class_ids)


def imitate_detector(samples, num_classes, per_image=500, seed=0):
    """Seeded predictions made from the labels, exactly `per_image` an image, by falling score. No model is involved.

    Objects are found with an error of about a pixel and a half plus 4% of their size, less often and less surely the
    smaller they are, and one in ten with a wrong class. Each ignored region holds two confident boxes, as it holds real
    objects. The rest are false positives of low score: half near objects, half anywhere.
    """
    rng = np.random.default_rng(seed)
    results = []
    for sample in samples:
        boxes, classes, image = sample.boxes_xyxy, sample.class_ids, np.array([sample.width, sample.height])
        size = boxes[:, 2:] - boxes[:, :2]
        ease = 1 - np.exp(-np.sqrt(size.prod(axis=1)) / 16)
        seen = rng.random(len(boxes)) < ease
        hits = (boxes + rng.normal(size=boxes.shape) * (1.5 + 0.04 * np.tile(size, 2)))[seen]
        hit_classes = np.where(rng.random(len(boxes)) < 0.1, rng.integers(num_classes, size=len(boxes)), classes)[seen]

        regions = np.repeat(sample.ignored_xyxy, 2, axis=0)
        region_size = regions[:, 2:] - regions[:, :2]
        side = np.minimum(region_size, 20)
        start = regions[:, :2] + rng.random(side.shape) * (region_size - side)

        like = rng.integers(len(boxes), size=per_image) if len(boxes) else None
        false = boxes[like] if len(boxes) else np.tile([0.0, 0, 20, 20], (per_image, 1))
        false = false + rng.normal(size=false.shape) * 0.25 * np.tile(false[:, 2:] - false[:, :2], 2)
        false[::2] += np.tile(rng.random(false[::2, :2].shape) * image - false[::2, :2], 2)
        false_classes = rng.integers(num_classes, size=per_image)
        if len(boxes):
            false_classes = np.where(rng.random(per_image) < 0.7, classes[like], false_classes)

        xyxy = np.vstack([hits, np.hstack([start, start + side]), false])[:per_image]
        xyxy = np.sort(xyxy.reshape(-1, 2, 2).clip(0, image), axis=1).reshape(-1, 4)
        class_ids = np.r_[hit_classes, rng.integers(num_classes, size=len(regions)), false_classes][:per_image]
        hit_scores = (ease * rng.beta(2, 1.5, len(boxes)))[seen]
        scores = np.r_[hit_scores, rng.beta(2, 3, len(regions)), rng.beta(0.5, 10, per_image)][:per_image]
        order = np.argsort(-scores)
        results.append(
            Detections(xyxy=xyxy[order].astype("f4"), scores=scores[order].astype("f4"), class_ids=class_ids[order])
        )
    return results


def as_coco(detections, samples, num_classes):
    """The labels and results as COCO's JSON values. A region that hides every class is a crowd of each."""

    def bboxes(xyxy):
        xyxy = xyxy.astype(np.float64)
        return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).tolist()

    images, annotations, records = [], [], []
    for index, (found, sample) in enumerate(zip(detections, samples, strict=True)):
        image_id = index if sample.image_id is None else sample.image_id
        images.append({"id": image_id, "width": sample.width, "height": sample.height})
        labels = [
            (bbox, class_id, bbox[2] * bbox[3] if sample.areas is None else float(sample.areas[row]), 0)
            for row, (bbox, class_id) in enumerate(
                zip(bboxes(sample.boxes_xyxy), sample.class_ids.tolist(), strict=True)
            )
        ]
        for bbox, class_id in zip(bboxes(sample.ignored_xyxy), sample.ignored_class_ids.tolist(), strict=True):
            hidden = range(num_classes) if class_id == ANY_CLASS else [class_id]
            labels += [(bbox, each, bbox[2] * bbox[3], 1) for each in hidden]
        for bbox, class_id, area, crowd in labels:
            where = {"id": len(annotations) + 1, "image_id": image_id, "category_id": class_id}
            annotations.append(where | {"bbox": bbox, "area": area, "iscrowd": crowd})
        records += [
            {"image_id": image_id, "category_id": class_id, "bbox": bbox, "score": score}
            for bbox, score, class_id in zip(
                bboxes(found.xyxy), found.scores.tolist(), found.class_ids.tolist(), strict=True
            )
        ]
    categories = [{"id": class_id, "name": str(class_id)} for class_id in range(num_classes)]
    return {"images": images, "annotations": annotations, "categories": categories}, records


def run_pycocotools(labels, records, caps=(1, 10, 100), sizes=None):
    """The accumulated COCOeval. Read its arrays: its first summary figure uses the cap 100 whatever `caps` is."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = labels
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(records) if records else COCO(), "bbox")
        evaluation.params.maxDets = list(caps)
        if sizes:
            evaluation.params.areaRng = [[0, 1e10], *sizes]
        evaluation.evaluate()
        evaluation.accumulate()
    return evaluation


def defined_mean(values):
    """The mean of one of pycocotools' arrays, which mark what is undefined with -1."""
    return float(values[values > -1].mean()) if (values > -1).any() else None
