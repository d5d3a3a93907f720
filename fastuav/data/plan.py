"""Samples the augmentation of a batch, and moves its labels to match. `fastuav.ops.mosaic` moves the pixels.

Four images meet at a random point of a canvas twice the output's size, or one lies letterboxed on it. The canvas is
scaled about its centre, shifted, flipped and recoloured. An image larger than the output slides behind its part of the
canvas, which then shows a crop of it. Coordinates are continuous: pixel i spans i to i + 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fastuav.data.augmentation import Augmentation
from fastuav.data.dataset import Sample
from fastuav.models.architecture import MAX_STRIDE, padded
from fastuav.ops.targets import IGNORED

# An object that was scaled or cut stays a target only within these.
SHORTEST_SIDE = 2.0
LONGEST_ASPECT = 100.0
LEAST_AREA_LEFT = 0.1

AIMED_CROPS = 2 / 3
"""The share of crops that are laid over an object. The rest fall anywhere, so that empty ground is learned too."""

# Which tiles lie left of, and above, the point where the four meet.
_BEFORE_JUNCTION = np.array([[1, 1], [0, 1], [1, 0], [0, 0]])
_IMAGE_SPACING = 2**32  # pixels, on a line that holds all images side by side


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Everything random about B output images of four tiles each. Pairs are (x, y)."""

    size: int
    """The output's side in pixels."""
    sample_ids: NDArray[np.int64]
    """(B, 4) the image of each tile."""
    origins: NDArray[np.int64]
    """(B, 4, 2) where its top left corner lies on the canvas."""
    shown_xyxy: NDArray[np.int64]
    """(B, 4, 4) the part of the canvas where the output shows it; all zeros if there is none."""
    zooms: NDArray[np.float64]
    """(B, 2) output = zoom * canvas + shift. A flip is a negative zoom."""
    shifts: NDArray[np.float64]
    """(B, 2) in output pixels."""
    colours: NDArray[np.float64]
    """(B, 3) the turn of hue, and the factors of saturation and value."""

    @property
    def shown(self) -> NDArray[np.bool_]:
        """(B, 4) which tiles reach the output."""
        return self.shown_xyxy[..., 2] > 0

    @property
    def crops_xyxy(self) -> NDArray[np.int64]:
        """(B, 4, 4) `shown_xyxy` in pixels of each tile's own image."""
        return (self.shown_xyxy - np.tile(self.origins, 2)) * self.shown[..., None]

    @property
    def warps(self) -> NDArray[np.float32]:
        """(B, 7) as `fastuav.ops.mosaic.mosaic` takes them: the inverse map between pixel indices, then the colours."""
        starts = (0.5 - self.shifts) / self.zooms - 0.5
        return np.concatenate([1 / self.zooms, starts, self.colours], axis=1, dtype=np.float32)


def views_an_epoch(sizes: NDArray[np.int64], size: int) -> NDArray[np.int64]:
    """How many outputs of `size` each image (N, 2) starts in an epoch: as many as have its area, and at least one."""
    return np.rint(sizes.prod(axis=1) / size**2).astype(np.int64).clip(min=1)


def sample_plan(
    augmentation: Augmentation,
    first_ids: NDArray[np.int64],
    partners: NDArray[np.int64],
    labels: "Labels",
    size: int,
    rng: np.random.Generator,
) -> Plan:
    """Plan one output for each of `first_ids` (B,). A mosaic's other three images are drawn from `partners`."""
    count = len(first_ids)
    sample_ids = np.column_stack([first_ids, partners[rng.integers(len(partners), size=(count, 3))]])
    joined = rng.random((count, 1)) < augmentation.mosaic
    junctions = rng.integers(size // 2, size + size // 2, size=(count, 1, 2), endpoint=True)
    scales = 1 + augmentation.scale * rng.uniform(-1, 1, (count, 1))
    offsets = size * augmentation.translate * rng.uniform(-1, 1, (count, 2))
    flipped = rng.random((count, 2)) < (augmentation.flip, augmentation.flip_vertical)
    colours = (0, 1, 1) + rng.uniform(-1, 1, (count, 3)) * (
        augmentation.hue,
        augmentation.saturation,
        augmentation.value,
    )

    extents = labels.sizes[sample_ids]
    extents[:, 1:] *= joined[..., None]
    cropped = (extents > size).any(axis=2, keepdims=True)
    margins = (cropped[:, 0] & ~joined) * (size // 2)  # room on the canvas for a lone crop to be zoomed out
    # A lone image lies on the network's grid as it will in prediction, where its canvas is the smallest that holds it.
    boxed = padded(extents).clip(max=size)
    letterboxed = (size - boxed) // (2 * MAX_STRIDE) * MAX_STRIDE + (boxed - extents) // 2
    origins = np.where(joined[..., None], junctions - extents * _BEFORE_JUNCTION, letterboxed + margins[:, None])
    zooms = np.where(flipped, -scales, scales)
    shifts = size / 2 + offsets - zooms * np.where(joined, size, size / 2 + margins)

    # What the output sees of the canvas, and one pixel more for the interpolation.
    middles, reach = (size / 2 - shifts) / zooms, size / 2 / scales + 1
    low = np.floor(middles - reach).clip(min=0).astype(np.int64)[:, None]
    high = np.ceil(middles + reach).clip(max=2 * size).astype(np.int64)[:, None]
    # Each tile of a mosaic keeps to its own side of the junction.
    low = np.where(joined[..., None] & (_BEFORE_JUNCTION == 0), np.maximum(low, junctions), low)
    high = np.where(joined[..., None] & (_BEFORE_JUNCTION == 1), np.minimum(high, junctions), high)
    if cropped.any():
        slid = np.rint(low + (high - low) * rng.random(low.shape) - labels.points_of_interest(sample_ids, rng))
        covering = slid.astype(np.int64).clip(high - extents, low)
        origins = np.where(cropped & (extents >= high - low), covering, origins)
    low, high = np.maximum(origins, low), np.minimum(origins + extents, high)
    shown_xyxy = np.concatenate([low, high], axis=2) * (low < high).all(axis=2, keepdims=True)
    return Plan(
        size=size,
        sample_ids=sample_ids,
        origins=origins,
        shown_xyxy=shown_xyxy,
        zooms=zooms,
        shifts=shifts,
        colours=colours,
    )


class Labels:
    """The objects and ignored regions of a whole set in one table, so that a batch's are moved in a few array ops."""

    def __init__(self, samples: Sequence[Sample], sizes: NDArray[np.int64]) -> None:
        """`sizes` (N, 2) has the width and height that each image is resized to."""
        self.sizes = sizes
        self._objects = np.array([len(sample.boxes_xyxy) for sample in samples])
        self.counts = np.array([len(sample.boxes_xyxy) + len(sample.ignored_xyxy) for sample in samples])
        """(N,) the rows of each image."""
        self._starts = self.counts.cumsum() - self.counts
        self._class_ids = np.concatenate(
            [ids for sample in samples for ids in (sample.class_ids, np.full(len(sample.ignored_xyxy), IGNORED))]
        )
        boxes = np.concatenate([boxes for sample in samples for boxes in (sample.boxes_xyxy, sample.ignored_xyxy)])
        factors = (sizes / [(sample.width, sample.height) for sample in samples]).repeat(self.counts, axis=0)
        corners = (boxes.reshape(-1, 2, 2) * factors[:, None]).clip(0, sizes.repeat(self.counts, axis=0)[:, None])
        # (corner, axis, row): NumPy is several times faster with the long axis last.
        self._corners = np.ascontiguousarray(corners.transpose(1, 2, 0))
        # A crop of a mosaic shows few of its rows. To find them, all lie on one line, in order of their left sides.
        places = np.arange(len(samples)).repeat(self.counts) * _IMAGE_SPACING
        lefts, rights = places + self._corners[:, 0].astype(np.int64)
        self._by_left = lefts.argsort()
        self._lefts, self._reached = lefts[self._by_left], np.maximum.accumulate(rights[self._by_left])

    def most_in_a_crop(self, width: int) -> int:
        """No crop of up to `width` pixels shows more rows."""
        firsts = self._reached.searchsorted(self._lefts - width)
        return int((np.arange(len(firsts)) + 1 - firsts).max(initial=0))

    def _rows_near(self, sample_ids: NDArray[np.int64], crops_xyxy: NDArray[np.int64]) -> tuple[NDArray, NDArray]:
        """The rows that each of these crops may show, crop by crop and rising, and how many each has."""
        lefts, rights = sample_ids * _IMAGE_SPACING + crops_xyxy[:, ::2].T
        firsts = self._reached.searchsorted(lefts)
        counts = (self._lefts.searchsorted(rights, "right") - firsts).clip(min=0)
        rows = self._by_left[np.arange(counts.sum()) + (firsts - counts.cumsum() + counts).repeat(counts)]
        apart = (np.arange(len(counts)) * len(self._lefts)).repeat(counts)
        return np.sort(rows + apart) - apart, counts

    def points_of_interest(self, sample_ids: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.float64]:
        """A point (..., 2) in each of these images for a crop to show: an object's centre, or any other."""
        points = self.sizes[sample_ids] * rng.random((*sample_ids.shape, 2))
        aimed = (rng.random(sample_ids.shape) < AIMED_CROPS) & (self._objects[sample_ids] > 0)
        rows = self._starts[sample_ids[aimed]] + rng.integers(self._objects[sample_ids[aimed]])
        points[aimed] = self._corners[:, :, rows].mean(axis=0).T
        return points

    def transform(self, plan: Plan) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]:
        """The boxes (M, 4) that the plan's outputs show, in their pixels, with class ids (M,) and image ids (M,)."""
        image_ids, tile_ids = plan.shown.nonzero()
        rows, counts = self._rows_near(plan.sample_ids[image_ids, tile_ids], plan.crops_xyxy[image_ids, tile_ids])

        def for_each_row(of_tiles: NDArray) -> NDArray:
            return of_tiles.T.repeat(counts, axis=-1)

        zooms, shifts = for_each_row(plan.zooms[image_ids]), for_each_row(plan.shifts[image_ids])
        shown_low, shown_high = for_each_row(plan.shown_xyxy[image_ids, tile_ids]).reshape(2, 2, -1)
        on_canvas = self._corners.take(rows, axis=2) + for_each_row(plan.origins[image_ids, tile_ids])
        ends = (on_canvas.clip(shown_low, shown_high) * zooms + shifts).clip(0, plan.size)
        low, high = np.minimum(*ends), np.maximum(*ends)

        width, height = high - low
        whole_width, whole_height = (on_canvas[1] - on_canvas[0]) * abs(zooms)
        shorter, longer = np.minimum(width, height), np.maximum(width, height)
        area, whole_area = width * height, whole_width * whole_height
        usable = (shorter > SHORTEST_SIDE) & (longer < LONGEST_ASPECT * shorter) & (area > LEAST_AREA_LEFT * whole_area)
        untouched = (abs(zooms[0]) == 1) & (area > (1 - 1e-6) * whole_area)
        class_ids = self._class_ids[rows]
        (kept,) = ((shorter > 0) & (usable | untouched | (class_ids == IGNORED))).nonzero()
        return np.concatenate([low, high]).take(kept, axis=1).T, class_ids[kept], image_ids.repeat(counts)[kept]
