"""Scaling 16-bit and float pixels to 8 bits. Masked, NaN and infinite values take no part, and become 0."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from fastuav.data.rendering import ValueRange

Ranges = Callable[[np.ndarray], ValueRange]
"""Gives each frame of a clip its range, in order."""

MEASURED_PIXELS = 1 << 22
"""A larger image is measured on evenly spread parts of about this many pixels in all."""

_BULK_SAMPLES = 1 << 15
_BULK_PERCENTILES = 5, 95
_REACH_IN_SPANS = 2
_REACH_IN_NOISE = 100  # an even scene, such as the sea, is all noise: what stands out of it must set the range
_DETAIL_IN_NOISE = 8  # a majority that varies less is even, as the sea beside a coast is
_FLATTENED = 16  # spans in the range, which leaves each 16 grey levels
_FIRE_IN_NOISE = 1000  # about 50 K on a thermal camera: more than lies between water and sunlit land
_HALO = np.ones((9, 9), np.uint8)  # a lens blurs a hot spot into its neighbours
_CHUNK_PIXELS = 1 << 20
_VIDEO_STEP = 0.02
_MAX_FRAME_CHANGE = 0.04  # of the range


def stretch(pixels: np.ndarray, value_range: ValueRange | None = None) -> NDArray[np.uint8]:
    """Map (H, W) or (H, W, C) values linearly to 0 to 255, alike for all channels. By default the range is measured."""
    low, high = value_range or measure_range(_parts(pixels))
    gain = 255 / (high - low) if high > low else 0
    stretched = np.empty(pixels.shape, np.uint8)
    rows = max(_CHUNK_PIXELS // pixels.shape[1], 1)  # a whole orthomosaic in floats would take gigabytes
    for top in range(0, len(pixels), rows):
        values = (np.fmin(np.fmax(_floats(pixels[top : top + rows]), low), high) - low) * gain
        stretched[top : top + rows] = values.round(out=values)
    return stretched


def measure_range(parts: Sequence[np.ndarray]) -> ValueRange:
    """The darkest and brightest value in these parts of one image, without outliers.

    An outlier lies far outside the bulk of the values, as a fire or an undeclared nodata value does. Of the rest, a
    value counts only if a neighbour is as extreme. So a dead pixel cannot flatten the image, while an object of two
    pixels keeps its contrast, which a percentile would clip.
    """
    images = [_floats(part) for part in parts]
    least, most = _extremes(images, images)
    if not least < most:
        return 0.0, 0.0
    floor, ceiling = _fences(images, least, most)
    if floor > least or ceiling < most:
        for image in images:
            outliers = ((image < floor) | (image > ceiling)).reshape(*image.shape[:2], -1).any(axis=2)
            image[cv2.dilate(np.asarray(outliers, np.uint8), _HALO) > 0] = np.nan
    pairs = [pair for image in images for pair in ((image[1:], image[:-1]), (image[:, 1:], image[:, :-1]))]
    low, high = _extremes([np.maximum(*pair) for pair in pairs], [np.minimum(*pair) for pair in pairs])
    return (low, high) if low < high else (least, most)


class VideoRange:
    """One range for the frames of a video. It stays while it suits them, and otherwise follows them gradually."""

    def __init__(self) -> None:
        self._range = np.zeros(2)

    def __call__(self, frame: np.ndarray) -> ValueRange:
        return self.follow(measure_range(_parts(frame)))

    def follow(self, measured: ValueRange) -> ValueRange:
        own = np.array(measured)
        lows, highs = np.sort([self._range, own], axis=0).T
        overlap = highs[0] - lows[1]
        if own[0] < own[1] and overlap <= 0:  # the first frame, or a switch of gain: the picture would be blank
            self._range = own
        elif own[0] < own[1] and overlap < 0.75 * (highs[1] - lows[0]):
            span = self._range[1] - self._range[0]
            self._range += _VIDEO_STEP * (own - self._range).clip(-span, span)
        return float(self._range[0]), float(self._range[1])


class ArrayRange(threading.local):
    """`VideoRange` for a caller's arrays, in each thread by itself. One that is unlike the last starts anew."""

    def __init__(self) -> None:
        self._video, self._shape, self._span = VideoRange(), [0], 0.0
        self._thumbnail: np.ndarray = np.zeros(0)

    def __call__(self, image: np.ndarray) -> ValueRange:
        own = measure_range(_parts(image))
        samples = image[:: max(image.shape[0] // 128, 1), :: max(image.shape[1] // 128, 1)]
        thumbnail = cv2.resize(_floats(samples), (16, 16), interpolation=cv2.INTER_AREA)
        changes = np.abs(thumbnail - self._thumbnail) if [*image.shape] == self._shape else np.zeros(0)
        changes = changes[np.isfinite(changes)]
        # A quarter may change, as where a hot object comes into view.
        if not changes.size or np.quantile(changes, 0.75) > _MAX_FRAME_CHANGE * min(own[1] - own[0], self._span):
            self._video = VideoRange()
        low, high = self._video.follow(own)
        self._shape, self._thumbnail, self._span = [*image.shape], thumbnail, high - low
        return low, high

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


def _parts(pixels: np.ndarray) -> list[np.ndarray]:
    every = -(-pixels.shape[0] * pixels.shape[1] // MEASURED_PIXELS)
    return [pixels] if every <= 1 else [pixels[top : top + 16] for top in range(0, len(pixels), 16 * every)]


def _floats(pixels: np.ndarray) -> np.ndarray:
    """A copy with NaN for each invalid value."""
    values = np.array(pixels, np.float32 if pixels.dtype.itemsize <= 2 else np.float64)
    values[np.isinf(values) | np.ma.getmask(pixels)] = np.nan
    return values


def _extremes(for_least: Sequence[np.ndarray], for_most: Sequence[np.ndarray]) -> ValueRange:
    least = min((np.fmin.reduce(values, axis=None, initial=np.inf) for values in for_least), default=np.inf)
    most = max((np.fmax.reduce(values, axis=None, initial=-np.inf) for values in for_most), default=-np.inf)
    return float(least), float(most)


def _fences(images: Sequence[np.ndarray], least: float, most: float) -> ValueRange:
    """The values beyond which lie the outliers."""
    step = sum(image.size for image in images) // _BULK_SAMPLES | 1
    step += 2 * (step % 3 == 0)  # so that the samples fall on every channel
    pairs = np.hstack([[image[:, 1:].ravel()[::step], image[:, :-1].ravel()[::step]] for image in images])
    # The extremes themselves are left out of the bulk: a fill value or a saturated area may be most of the image.
    pairs = pairs[:, ((pairs > least) & (pairs < most)).all(axis=0)]
    if not pairs.size:
        return least, most
    noise = float(np.median(np.abs(pairs[0] - pairs[1])))
    low, high = np.percentile(_scene(pairs[0], noise), _BULK_PERCENTILES)
    reach = max(_REACH_IN_SPANS * (high - low), _REACH_IN_NOISE * noise)
    return (low - reach, high + reach) if reach else (least, most)


def _scene(values: np.ndarray, noise: float) -> np.ndarray:
    """`values` without a large fire: a minority so far off that it would leave a detailed majority few grey levels."""
    values, half = np.sort(values), len(values) // 2
    start = (values[half:] - values[: len(values) - half]).argmin()
    low, high = values[start], values[start + half]  # the narrowest range that holds half of them
    span, bulk = high - low, np.ptp(np.percentile(values, _BULK_PERCENTILES))
    if span <= _DETAIL_IN_NOISE * noise or bulk < max(_FLATTENED * span, _FIRE_IN_NOISE * noise):
        return values
    return values[np.abs(values - (low + high) / 2) <= _FLATTENED / 4 * span]
