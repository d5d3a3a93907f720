"""The cases that take another path through Python than through the command line. Each runs in a process of its own."""

import sys
from dataclasses import replace

import numpy as np

import fastuav


def loop(frames, weights):
    from benchmarks.corners.inputs import ground

    detector, wide = fastuav.Detector(weights), ground(1280 + frames, 720, 4)
    for left in range(frames):
        detector.predict(wide[:, left : left + 1280].copy(), imgsz=320, track=True)


def tracker(objects):
    tracker, found = fastuav.Tracker(), _boxes(objects)
    for frame in range(100):
        tracker.update(replace(found, xyxy=found.xyxy + frame % 3))


def formats(boxes):
    from fastuav.detections import Georeference
    from fastuav.geo.camera import Camera

    camera = Camera(lonlat=(8, 47), height=40, yaw=0, pitch=-90, roll=0, focal=3000, size=(3840, 2160))
    found = replace(_boxes(boxes), with_positions=True, load_georeference=lambda: Georeference(camera))
    found = replace(found, frame=0, track_ids=np.arange(boxes))
    for write in found.to_csv, found.to_coco, found.to_visdrone, found.to_yolo, found.to_mot:
        write()


def patch(objects):
    import torch
    from ultralytics import YOLO
    from ultralytics.cfg import get_cfg

    model = fastuav.patch(YOLO("yolov8n-p2.yaml")).model.train()
    model.args = get_cfg()
    batch = {
        "img": torch.rand(2, 3, 320, 320),
        "batch_idx": torch.arange(2.0).repeat_interleave(objects),
        "cls": torch.zeros(2 * objects, 1),
        "bboxes": torch.rand(2 * objects, 4) * torch.tensor([0.9, 0.9, 0.04, 0.04]) + 0.02,
    }
    for _ in range(2):
        model.loss(batch)[0].sum().backward()


def _boxes(count):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, (3800, 2120), (count, 2))
    xyxy, scores = np.float32(np.hstack([corners, corners + 20])), np.float32(rng.uniform(0.5, 1, count))
    return fastuav.Detections(
        xyxy=xyxy, scores=scores, class_ids=np.zeros(count, np.int64), classes=("car",), size=(3840, 2160)
    )


def main():
    name, size, *others = sys.argv[1:]
    globals()[name](int(size), *others)
