"""The paths of a training batch and of a frame through the code."""

from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

from docs.figures.files import save_diagram

Stage = tuple[str, str, str]
"""A title, what it does, and where its code is."""

BATCH = {
    "Host, ahead of the step": [
        ("Dataset", "labels, splits", "data/load.py\ndata/splits.py"),
        ("Plan", "random augmentation,\nmoved labels", "data/plan.py"),
        ("Transfer", "cached pixels to\nthe device", "data/transfers.py"),
    ],
    "Device: training/step.py, one CUDA graph with no host wait": [
        ("Render", "mosaic, warp, colour", "ops/mosaic.py"),
        ("Model", "maps of each level", "models/\nnn/"),
        ("Criterion", "assigner, named terms,\ndistillation", "training/criterion.py\ntraining/distill.py"),
        ("Updater", "loss scaling, accumulation,\noptimiser, EMA", "training/updater.py"),
    ],
    "After each epoch: training/loop.py": [
        ("Validate", "score the EMA", "inference/validation.py"),
        ("Save", "checkpoint, weights,\nmetrics.csv", "training/run.py"),
    ],
}
FRAME = {
    "Read, on prefetch threads": [
        ("Source", "files, video, cameras,\narrays, raster windows", "io/sources.py"),
        ("Frame", "upright BGR pixels", "io/frames.py"),
    ],
    "Detect: inference/predictor.py": [
        ("Batch", "whole frames, or tiles", "inference/tiling.py"),
        ("Backend", "letterbox, network, NMS", "inference/backends/"),
        ("Merge", "one set of Detections\nfor each frame", "inference/tile_merge.py"),
    ],
    "Deliver: inference/predict.py": [
        ("Steps", "filter, track, locate,\nunique", "inference/steps.py"),
        ("Writer", "one for each format", "io/writers/"),
    ],
}
_WIDTH, _HEIGHT, _GAP, _ROW = 2.1, 1.1, 0.35, 1.9  # inches
_FILLS = "#eef2f7", "#e3f3e8", "#fdf3e1"


def draw() -> None:
    save_diagram(_diagram(BATCH), "batch-path")
    save_diagram(_diagram(FRAME), "frame-path")


def _diagram(rows: dict[str, list[Stage]]) -> Figure:
    width, height = max(map(len, rows.values())) * (_WIDTH + _GAP), len(rows) * _ROW - 0.25
    figure = Figure(figsize=(width, height))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.set_axis_off()
    end = None
    for row, (heading, stages) in enumerate(rows.items()):
        top = row * _ROW + 0.4
        axes.text(0.6, top - 0.12, heading, size=10, color="#444444", style="italic")
        for column, (title, purpose, files) in enumerate(stages):
            left = _GAP / 2 + column * (_WIDTH + _GAP)
            box = FancyBboxPatch((left, top), _WIDTH, _HEIGHT, "round,pad=0,rounding_size=0.08")
            axes.add_patch(box).set(facecolor=_FILLS[row], edgecolor="#667788")
            centred = {"x": left + _WIDTH / 2, "ha": "center", "va": "center"}
            axes.text(y=top + 0.18, s=title, size=11, weight="bold", **centred)
            axes.text(y=top + 0.5, s=purpose, size=9, **centred)
            axes.text(y=top + 0.88, s=files, size=8, family="monospace", color="#335577", **centred)
            arrow = {"arrowstyle": "-|>", "color": "#667788", "shrinkA": 0, "shrinkB": 0}
            if column:
                axes.annotate("", (left, top + _HEIGHT / 2), (left - _GAP, top + _HEIGHT / 2), arrowprops=arrow)
            elif end:
                axes.plot([end, end, 0.4], [top - _ROW + _HEIGHT, top - 0.5, top - 0.5], color="#667788", lw=1)
                axes.annotate("", (0.4, top), (0.4, top - 0.5), arrowprops=arrow)
            end = left + _WIDTH / 2
    return figure
