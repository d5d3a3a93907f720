"""What the shipped thermal weights find in validation images of HIT-UAV (CC BY 4.0; see NOTICE)."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Polygon, Rectangle
from PIL import Image

import fastuav
from benchmarks.tracking.clips import film
from docs.figures.files import render, save_photo
from fastuav.data.images import read_image
from fastuav.draw import class_colour, render_text
from fastuav.inference.config import PredictConfig
from fastuav.inference.tiling import tile_grid
from tests.support.survey import Pose, metres_from, write_photo

WEIGHTS = "ada-yolo-thermal"
THRESHOLDS = {"conf": 0.3, "iou": 0.5}
"""docs/architecture.md states these."""


def detections(val: Path) -> None:
    """A square cut from each of three images, after predicting on the whole."""
    side, panels, detector = 480, [], fastuav.Detector(WEIGHTS)
    for name, corner in {
        "1_60_30_0_00008": (40, 30),
        "1_90_80_0_05034": (0, 0),
        "0_100_70_0_08234": (150, 32),
    }.items():
        [found] = detector.predict(val / f"{name}.jpg", **THRESHOLDS)
        moved = replace(found, xyxy=found.xyxy - np.tile(corner, 2), size=(side, side))
        centres = moved.xyxy.reshape(-1, 2, 2).mean(axis=1)
        pixels = found.image()[corner[1] :, corner[0] :][:side, :side]
        panels.append(moved[((centres > 0) & (centres < side)).all(axis=1)].draw(pixels))
    save_photo(_side_by_side(panels), "detections")


def tiles(val: Path) -> None:
    """One image at a size that it does not fit: shrunk, and in tiles."""
    side, path, detector = 288, val / "1_60_30_0_00147.jpg", fastuav.Detector(WEIGHTS)
    shrunk, tiled = (detector.predict(path, imgsz=side, tile=tile, **THRESHOLDS)[0] for tile in (False, True))
    pixels, (width, height) = tiled.image()[..., ::-1], tiled.size
    small = cv2.resize(pixels, None, fx=side / width, fy=side / width)
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    panels = zip(figure.subplots(1, 2), (small, pixels), (shrunk, tiled), ("", " --tile"), strict=True)
    for axes, image, found, option in panels:
        axes.imshow(image, extent=(0, width, height, 0), interpolation="nearest")
        axes.set_title(f"--imgsz {side}{option}: {len(found)} found", family="monospace", size=12)
        axes.set_axis_off()
        for box, class_id in zip(found.xyxy, found.class_ids, strict=True):
            _rectangle(axes, np.add(box, (-1, -1, 1, 1)), fill=False, color=_colour(class_id), lw=1.2, zorder=3)
    windows = tile_grid(width, height, side, PredictConfig.overlap).windows
    _rectangle(figure.axes[1], windows[0], fill=False, edgecolor="#7fe0ff", lw=3.5, clip_on=False)
    figure.axes[1].text(side / 2, 0.7 * side, "one tile", ha="center", color="#b8efff", size=12, weight="bold")
    for window in windows:
        _rectangle(figure.axes[1], window, facecolor="#40c8ff18", edgecolor="#7fe0ff", lw=1)
    save_photo(render(figure, dpi=130), "tiles")


def explain(val: Path) -> None:
    """Three of `explain`'s pictures, only made smaller."""
    with tempfile.TemporaryDirectory() as folder:
        files = fastuav.Detector(WEIGHTS).explain(val / "1_90_60_0_04943.jpg", out=folder, **THRESHOLDS)
        for file, (kind, side) in zip(
            files[1:], {"heat-maps": 1400, "asff": 1200, "dysample": 900}.items(), strict=True
        ):
            with Image.open(file) as image:
                image.thumbnail((side, side), Image.Resampling.LANCZOS)
                save_photo(image, f"explain-{kind}")


def survey_map(val: Path) -> None:
    """A simulated survey: one image is the ground, and six views of it get a drone's tags, with GPS errors."""
    scene, metres, size = read_image(val / "0_80_50_0_06963.jpg"), 0.07, (384, 288)
    width, height = metres * scene.shape[1], metres * scene.shape[0]
    altitude = metres * size[0] * Pose.focal_35mm / 34.613  # at which a photo has the scene's resolution
    rng, detector = np.random.default_rng(0), fastuav.Detector(WEIGHTS)
    with tempfile.TemporaryDirectory() as folder:
        for number, (north, east) in enumerate((north, east) for north in (0.3, 0.7) for east in (0.31, 0.5, 0.69)):
            pose = Pose(east * width, -north * height, altitude, yaw=rng.normal(0, 2), size=size)
            tags = replace(pose, east=pose.east + rng.normal(0, 0.7), north=pose.north + rng.normal(0, 0.7))
            write_photo(Path(folder) / f"{number}.jpg", tags, pose.view(scene, metres))
        figure = Figure(figsize=(10, 4.5), layout="constrained")
        for axes, unique in zip(figure.subplots(1, 2, sharey=True), (False, True), strict=True):
            photos = detector.predict(folder, imgsz=size[0], **THRESHOLDS, unique=unique)
            axes.imshow(scene[..., ::-1], extent=(0, width, -height, 0))
            for found in photos:
                colours = [_colour(class_id) for class_id in found.class_ids]
                axes.scatter(*metres_from(found.lonlat).T, s=42, c=colours, edgecolors="black", lw=0.8, zorder=3)
                if not unique:
                    footprint = metres_from(found.locate([(0, 0), (size[0], 0), size, (0, size[1])]))
                    axes.add_patch(Polygon(footprint, facecolor="#40c8ff10", edgecolor="#7fe0ff", lw=1))
            count = sum(map(len, photos))
            title = f"--unique: {count} objects" if unique else f"{len(photos)} photos: {count} boxes"
            axes.set_title(title, family="monospace", size=12)
            axes.set(xlabel="metres east", xlim=(-1, width + 1), ylim=(-height - 1, 1))
    figure.axes[0].set_ylabel("metres north")
    save_photo(render(figure, dpi=130), "map")


def tracks(val: Path) -> None:
    """Three frames of a simulated camera that sways, turns and jerks over one image."""
    size, shown = (416, 320), (2, 12, 22)
    no_labels = [np.zeros((0, 6))] * (max(shown) + 1)
    clip = film(read_image(val / "0_80_50_0_06963.jpg"), no_labels, size, np.random.default_rng(1))
    results = fastuav.Detector(WEIGHTS).predict(clip.images, imgsz=size[0], track=True, **THRESHOLDS)
    panels = [results[frame][results[frame].track_ids > 0].draw() for frame in shown]
    for panel, frame in zip(panels, shown, strict=True):
        label = render_text(f"frame {frame}", 14, (255, 255, 255), (0, 0, 0))
        panel[-label.shape[0] :, : label.shape[1]] = label
    save_photo(_side_by_side(panels), "tracks")


def _side_by_side(panels_bgr: Sequence[np.ndarray]) -> Image.Image:
    gap = 6
    spaced = [np.pad(panel, ((0, 0), (gap, 0), (0, 0)), constant_values=255) for panel in panels_bgr]
    return Image.fromarray(np.hstack(spaced)[:, gap:, ::-1])


def _rectangle(axes: Axes, xyxy: np.ndarray, **style: object) -> None:
    axes.add_patch(Rectangle(xyxy[:2], *(xyxy[2:] - xyxy[:2]), **style))


def _colour(class_id: int) -> np.ndarray:
    return np.array(class_colour(class_id)[::-1]) / 255
