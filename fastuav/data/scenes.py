"""Draws aerial-looking scenes with labels, for the demo."""

from pathlib import Path

import cv2
import numpy as np
import yaml
from numpy.typing import NDArray

from fastuav.data.images import write_image

CLASSES = ("car", "bus", "boat")

_UNITS = 160  # a scene's side; lengths here are in these units
_SIDES = {"car": (12, 7), "bus": (25, 9), "boat": (17, 8)}  # along and across
_PAINTS = {
    "car": [(40, 40, 205), (200, 110, 40), (235, 235, 235), (60, 170, 70), (190, 190, 195)],
    "bus": [(30, 200, 240), (30, 140, 240), (225, 225, 225)],
    "boat": [(245, 245, 245), (200, 225, 240), (90, 110, 220)],
}  # BGR, as is every colour here
_GLASS, _ASPHALT, _WATER, _MARKING = (60, 45, 35), (88, 86, 84), (135, 100, 50), (190, 195, 195)
_BAND_WIDTH = 28


class _Scene:
    """Fields and roofs, crossed by two roads and a river with traffic on them."""

    def __init__(self, rng: np.random.Generator, size: int) -> None:
        self._rng, self._zoom = rng, size / _UNITS
        patches = np.array((75, 120, 100)) + rng.normal(0, 12, 3) + rng.normal(0, 1, (7, 7, 1)) * (8, 12, 20)
        self.image = cv2.resize(patches.clip(0, 255).astype(np.uint8), (size, size), interpolation=cv2.INTER_CUBIC)
        self.labels: list[tuple[int, NDArray[np.float64]]] = []
        for _ in range(14):
            self._building()
        for _ in range(45):
            centre, radius = rng.integers(size, size=2).tolist(), round(rng.uniform(2, 4.5) * self._zoom)
            cv2.circle(self.image, centre, radius, (40, int(rng.integers(70, 105)), 45), -1, cv2.LINE_AA)

        first, second = rng.uniform(20, 60), rng.uniform(100, 140)
        river, road = (first, second) if rng.random() < 0.5 else (second, first)
        heading = rng.normal(0, 0.12) + rng.integers(2) * np.pi / 2
        bands = [(river, heading, True), (road, heading, False), (rng.uniform(25, 135), heading + np.pi / 2, False)]
        for band in bands:
            self._band(*band)
        for band in bands:
            self._traffic(*band, bridge=bands[-1])
        self.image = (
            (self.image * rng.uniform(0.8, 1.15) + rng.normal(0, 3, (size, size, 1))).clip(0, 255).astype(np.uint8)
        )

    def _polygon(self, points: NDArray[np.float64], colour: tuple[int, ...]) -> None:
        cv2.fillPoly(self.image, [np.round((points * self._zoom - 0.5) * 16).astype(np.int32)], colour, cv2.LINE_AA, 4)

    def _building(self) -> None:
        centre, (length, width) = self._rng.uniform(0, _UNITS, 2), self._rng.uniform(12, 26, 2)
        outline = _rectangle(centre, length, width, self._rng.normal(0, 0.2))
        roofs = [(80, 95, 150), (140, 140, 145), (100, 120, 140)]
        self._polygon(outline + 1.5, (45, 60, 50))
        self._polygon(outline, roofs[self._rng.integers(len(roofs))])

    def _band(self, offset: float, heading: float, water: bool) -> None:
        centre = _place(0, offset, heading)
        self._polygon(_rectangle(centre, 3 * _UNITS, _BAND_WIDTH, heading), _WATER if water else _ASPHALT)
        for along in () if water else range(-_UNITS, _UNITS, 12):
            self._polygon(_rectangle(_place(along, offset, heading), 5, 0.3, heading), _MARKING)

    def _traffic(self, offset: float, heading: float, water: bool, bridge: tuple[float, float, bool]) -> None:
        rng = self._rng
        for _ in range(6 if water else 9):
            kind = "boat" if water else "bus" if rng.random() < 0.3 else "car"
            centre = _place(rng.uniform(-75, 75), offset + rng.choice([-7, 7]), heading)
            length, width = np.multiply(_SIDES[kind], rng.uniform(0.85, 1.15))
            facing = heading + rng.integers(2) * np.pi + rng.normal(0, 0.15 if water else 0.03)
            outline = _rectangle(centre, length, width, facing)
            box = np.concatenate([outline.min(0), outline.max(0)])
            from_bridge = abs((centre - _place(0, *bridge[:2])) @ _direction(bridge[1] + np.pi / 2))
            free = all((box[:2] > other[2:] + 1).any() or (box[2:] < other[:2] - 1).any() for _, other in self.labels)
            if free and box.min() >= 0 and box.max() <= _UNITS and not (water and from_bridge < _BAND_WIDTH):
                self._vehicle(kind, outline, centre, length, width, facing)
                self.labels.append((CLASSES.index(kind), box))

    def _vehicle(
        self,
        kind: str,
        outline: NDArray[np.float64],
        centre: NDArray[np.float64],
        length: float,
        width: float,
        facing: float,
    ) -> None:
        forward = _direction(facing) * length
        if kind == "boat":  # a pointed bow
            outline = np.vstack([outline[0] - forward / 3, centre + forward / 2, outline[1] - forward / 3, outline[2:]])
        self._polygon(outline + 0.7, (45, 45, 45))
        self._polygon(outline, _PAINTS[kind][self._rng.integers(len(_PAINTS[kind]))])
        for along in {"car": (0.2, -0.3), "bus": (0.42, 0.1, -0.2), "boat": (-0.1,)}[kind]:
            self._polygon(_rectangle(centre + forward * along, 1.2, width * 0.6, facing), _GLASS)


def _direction(angle: float) -> NDArray[np.float64]:
    return np.array([np.cos(angle), np.sin(angle)])


def _place(along: float, offset: float, heading: float) -> NDArray[np.float64]:
    """A point of the band that runs with `heading`, `offset` from the scene's edge."""
    return _UNITS / 2 + along * _direction(heading) + (offset - _UNITS / 2) * _direction(heading + np.pi / 2)


def _rectangle(centre: NDArray[np.float64], length: float, width: float, angle: float) -> NDArray[np.float64]:
    """Its corners (4, 2), the two in front first."""
    along, across = _direction(angle) * length / 2, _direction(angle + np.pi / 2) * width / 2
    return centre + np.array([along - across, along + across, across - along, -along - across])


def write_scenes(folder: Path, counts: dict[str, int], size: int, seed: int = 0) -> None:
    """Write a data set in YOLO's layout, with `counts` square images of `size` pixels for each split."""
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        images, labels = folder / "images" / split, folder / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        for index in range(count):
            scene = _Scene(rng, size)
            write_image(images / f"{index:04}.jpg", scene.image)
            rows = [
                (class_id, *(box[:2] + box[2:]) / 2 / _UNITS, *(box[2:] - box[:2]) / _UNITS)
                for class_id, box in scene.labels
            ]
            (labels / f"{index:04}.txt").write_text(
                "".join("{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(*row) for row in rows)
            )
    description = {**{split: f"images/{split}" for split in counts}, "names": list(CLASSES)}
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
