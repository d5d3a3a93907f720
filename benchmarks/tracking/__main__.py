"""Our tracker against Ultralytics', on the same detections, scored by motmetrics: python -m benchmarks.tracking DATA

DATA holds visdrone/, hit-uav/ and video/uavdt/; see docs/tracking.md.
"""

import argparse
import functools
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import motmetrics
import numpy as np

import fastuav
from benchmarks.tracking.clips import SETS, Clip, crowd
from fastuav.geometry import box_iou

Update = Callable[[fastuav.Detections, np.ndarray | None], np.ndarray]
"""Takes a frame's detections and image, and gives each box's id, or -1."""

CHOICES = {
    "match_thresh": (0.8, 0.9, 0.99),
    "fuse_score": (True, False),
    "track_buffer": (30, 10, 90),
    "track_high_thresh": (0.25, 0.1, 0.4),
    "new_track_thresh": (0.25, 0.4, 0.55),
    "gmc_method": ("sparseOptFlow", "orb", "sift"),
}
_LOOSE = {"match_thresh": 0.99, "fuse_score": False, "track_high_thresh": 0.1}
TUNED: dict[str, dict[str, Any]] = {
    "visdrone": {"match_thresh": 0.99, "track_buffer": 90},
    "thermal": {"track_high_thresh": 0.4},
    "uavdt": _LOOSE,
    "uavdt_stride5": _LOOSE,
    "uavdt_jerking": _LOOSE,
}
"""What --tune finds for BoT-SORT."""


def ours() -> Update:
    tracker = fastuav.Tracker()
    return lambda found, image: tracker.update(found, image).track_ids


def peer(name: str, **settings: Any) -> Update:
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers import BOTSORT, BYTETracker
    from ultralytics.utils import ROOT, YAML, IterableSimpleNamespace

    defaults = YAML.load(ROOT / f"cfg/trackers/{name}.yaml")
    tracker = {"botsort": BOTSORT, "bytetrack": BYTETracker}[name](IterableSimpleNamespace(**defaults | settings))

    def update(found: fastuav.Detections, image: np.ndarray | None) -> np.ndarray:
        boxes = Boxes(np.column_stack([found.xyxy, found.scores, found.class_ids]), (0, 0))
        rows, ids = tracker.update(boxes, image).reshape(-1, 8), np.full(len(found), -1)
        places = rows[:, 7].astype(int)
        assert np.allclose(rows[:, 5], found.scores[places]), "the last column is not the detection's index"
        ids[places] = rows[:, 4]
        return ids

    return update


def score(clips: list[Clip], start: Callable[[], Update]) -> dict[str, float]:
    """Every tracker is scored on the detections' own boxes, at IoU 0.5, so that only its ids count."""
    events, counted = [], 0
    for clip in clips:
        update, every_id = start(), set()
        events.append(motmetrics.MOTAccumulator(auto_id=True))
        for truth, found, image in zip(clip.truth, clip.detections, clip.images, strict=True):
            ids = update(found, image)
            iou = box_iou(truth.T[:4, :, None], found.xyxy[ids >= 0].T[:, None])
            events[-1].update(truth[:, 4].astype(int), ids[ids >= 0], np.where(iou >= 0.5, 1 - iou, np.nan))
            every_id.update(ids[ids >= 0])
        counted += len(every_id)
    metrics = ["idf1", "mota", "num_switches", "num_unique_objects"]
    table = motmetrics.metrics.create().compute_many(events, metrics=metrics, generate_overall=True)
    return dict(table.loc["OVERALL"]) | {"counted": counted}


def tune(clips: list[Clip]) -> dict[str, Any]:
    """BoT-SORT's settings of highest IDF1, one setting after another. Each first choice is its default."""

    @functools.cache
    def idf1(**settings: Any) -> float:
        return score(clips, partial(peer, "botsort", **settings))["idf1"]

    best = {name: values[0] for name, values in CHOICES.items()}
    for name in CHOICES:
        best = max((best | {name: value} for value in CHOICES[name]), key=lambda settings: idf1(**settings))
    return {name: value for name, value in best.items() if value != CHOICES[name][0]}


def milliseconds(clip: Clip, update: Update) -> str:
    times = []
    for found, image in zip(clip.detections, clip.images, strict=True):
        started = time.perf_counter()
        update(found, image)
        times.append(1000 * (time.perf_counter() - started))
    return f"median {np.median(times[1:]):.1f} ms, mean {np.mean(times[1:]):.1f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=[*SETS, "speed"], default=[*SETS, "speed"])
    parser.add_argument("--tune", action="store_true", help="search BoT-SORT's settings on the tuning clips first")
    arguments = parser.parse_args()
    for name in filter(SETS.__contains__, arguments.only):
        make = SETS[name]
        tuned = tune(list(make(arguments.data, True, np.random.default_rng(0)))) if arguments.tune else TUNED[name]
        clips = list(make(arguments.data, False, np.random.default_rng(1)))
        print(f"{name}: {len(clips)} clips; BoT-SORT tuned to {tuned}")
        for tracker, start in {
            "ByteTrack": partial(peer, "bytetrack"),
            "BoT-SORT": partial(peer, "botsort"),
            "BoT-SORT, tuned": partial(peer, "botsort", **tuned),
            "fastuav": ours,
        }.items():
            row = "IDF1 {idf1:.3f}  MOTA {mota:6.3f}  {num_switches:5.0f} id switches  {counted:5} ids"
            print(f"  {tracker:16}", f"{row} for {{num_unique_objects:.0f}} objects".format(**score(clips, start)))
    for size in [(960, 540), (1920, 1080)] if "speed" in arguments.only else []:
        clip = crowd(arguments.data, size, np.random.default_rng(1))
        print(f"speed: {size[0]} x {size[1]}, {np.mean(list(map(len, clip.detections))):.0f} boxes a frame")
        print(f"  BoT-SORT {milliseconds(clip, peer('botsort'))}\n  fastuav  {milliseconds(clip, ours())}")


if __name__ == "__main__":
    main()
