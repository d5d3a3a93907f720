"""The two papers' networks. The layers' names and the levels are read from the networks themselves."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import FancyBboxPatch

import fastuav
from docs.figures.files import save_diagram

TITLES = {
    "ada-yolo": ("ADA-YOLO", "YOLOv8n with a P2 level, DySample and ASFF"),
    "msconv-yolo": ("MSConv-YOLO", "YOLOv8s with a P2 level and MSConv, trained with WIoU v3"),
}
Point = tuple[float, float]
"""Inches to the right, and the level: 2 is P2."""

_BACKBONE, _UP, _DOWN, _ASFF, _HEAD = 2.2, 3.95, 5.7, 7.75, 9.25
_LINE, _PLAIN, _ADDED = "#667788", "#eef2f7", "#ffd9a8"
_HALF_WIDTH, _BLOCK, _RESAMPLER = 0.58, 0.17, 0.115  # the last two are half heights


def draw() -> None:
    for name in TITLES:
        save_diagram(_diagram(name), name)


def _diagram(name: str) -> Figure:
    network = fastuav.create_model(name)
    layers = [type(layer).__name__ for layer in network.model]
    figure = Figure(figsize=(10, 5.1))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 10), ylim=(5.35, 0.15))
    axes.set_axis_off()
    axes.text(0.15, 0.42, "{}: {}".format(*TITLES[name]), size=13, weight="bold", va="center")
    axes.text(9.85, 0.42, "not in YOLOv8", size=9, ha="right", va="center", bbox={"fc": _ADDED, "ec": "none"})
    titles = {_BACKBONE: "Backbone", _UP: "Neck, upsampling", _DOWN: "Neck, downsampling", _HEAD: "Boxes, scores"}
    for x, title in (titles | ({_ASFF: "Fusion"} if network.asff else {})).items():
        axes.text(x, 0.88, title, size=10, style="italic", color="#444444", ha="center", va="center")

    axes.text(_BACKBONE, 1.13, "image", size=9, ha="center", va="center")
    _resampler(axes, _BACKBONE, 1.05, 2, "2 Convs, \N{DIVISION SIGN}4")
    for level, stride in enumerate(network.strides, start=2):
        axes.text(0.15, level - 0.09, f"P{level}", size=11, weight="bold", va="center")
        axes.text(0.15, level + 0.12, f"stride {stride}", size=9, color="#444444", va="center")
        _box(axes, (_BACKBONE, level), layers[2 * level - 2])
        _box(axes, (_UP, level), layers[9] if level == 5 else "Concat, C2f", added=level == 2)
        _across(axes, (_BACKBONE, level), (_UP, level))
        if level > 2:
            down, up = layers[2 * level - 3], layers[10 + 3 * (5 - level)]
            _resampler(axes, _BACKBONE, level - 1, level, f"{down} \N{DIVISION SIGN}2", added=down != "Conv")
            _resampler(axes, _UP, level, level - 1, f"{up} \N{MULTIPLICATION SIGN}2", up != "Nearest" or level == 3)
            start = level - 1 - _BLOCK * (level == 3)  # P2 has no block here, so the arrow starts on its line
            _resampler(axes, _DOWN, start, level, "Conv \N{DIVISION SIGN}2", added=level == 3)
            _box(axes, (_DOWN, level), "Concat, C2f", added=level == 3)
            _across(axes, (_UP, level), (_DOWN, level))
        else:
            axes.plot([_UP + _HALF_WIDTH, _DOWN + _HALF_WIDTH], [level, level], color=_LINE, lw=1)
        if network.asff:
            for source in range(2, 6):
                _across(axes, (_DOWN, source), (_ASFF, level + 0.07 * (source - 3.5) * (source != level)))
            _box(axes, (_ASFF, level), "ASFF", added=True)
        _across(axes, (_ASFF if network.asff else _DOWN, level), (_HEAD, level))
        _box(axes, (_HEAD, level), "Head", added=level == 2)
    return figure


def _box(axes: Axes, centre: Point, text: str, added: bool = False, half_height: float = _BLOCK) -> None:
    corner, style = (centre[0] - _HALF_WIDTH, centre[1] - half_height), "round,pad=0,rounding_size=0.07"
    box = FancyBboxPatch(corner, 2 * _HALF_WIDTH, 2 * half_height, style, zorder=4)
    axes.add_patch(box).set(facecolor=_ADDED if added else _PLAIN, edgecolor=_LINE)
    axes.text(*centre, text, size=10 if half_height == _BLOCK else 8.5, ha="center", va="center_baseline", zorder=5)


def _resampler(axes: Axes, x: float, start: float, end: float, text: str, added: bool = False) -> None:
    """An arrow from one level to the next, through the layer that changes the map's size."""
    step = 1 if end > start else -1
    _arrow(axes, (x, start + step * _BLOCK), (x, end - step * _BLOCK))
    _box(axes, (x, end - step * 0.53), text, added, _RESAMPLER)


def _across(axes: Axes, start: Point, end: Point) -> None:
    _arrow(axes, (start[0] + _HALF_WIDTH, start[1]), (end[0] - _HALF_WIDTH, end[1]))


def _arrow(axes: Axes, start: Point, end: Point) -> None:
    axes.annotate("", end, start, arrowprops={"arrowstyle": "-|>", "color": _LINE, "shrinkA": 0, "shrinkB": 0})
