"""Finding near-duplicates and neighbouring video frames by their content, without comparing every pair.

Each image becomes two 32 x 32 maps of its edges: a plain one, and a polar one in which the drone's yaw is a shift. Two
images match if a pair of maps correlates at some shift. Only likely pairs are tried: in each of a fixed number of
rounds, the images are dealt into buckets of similar spectra, and each is compared with its nearest in its bucket.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
from numpy.typing import NDArray

from fastuav.console import image_progress, notice
from fastuav.data.dataset import Sample
from fastuav.data.groups import Groups, Link
from fastuav.data.images import read_image
from fastuav.errors import InputError

# docs/data.md has the measurements behind these.
_MIN_CORRELATION = (0.4, 0.45)  # of plain and of polar maps
_NEAR_DUPLICATE = 0.6  # higher, since a false warning costs more than a group that is too large
_SIDE = 32
_ROUNDS = 4
_BUCKET = 1024
_NEIGHBOURS = 2
_FREQUENCIES = np.r_[0:8, -7:0]  # the lowest, which survive small changes of scale and perspective
_MAX_DECODED_PIXELS = 400_000_000  # by all threads at once
_SLOW_PIXELS = 500_000_000  # about a core-second of decoding


class Thumbnails:
    """The maps of some images, each decoded once. Missing, damaged and blank images match none."""

    def __init__(self, samples: Sequence[Sample]) -> None:
        maps = _read_maps(samples)
        self._maps, self._blurred = maps[:2], maps[2]

    def links(self) -> list[Link]:
        """Enough links to connect the images that look alike. Their strength is the correlation."""
        groups, rng = Groups(self._maps.shape[1]), np.random.default_rng(0)
        links: list[Link] = []
        for maps, threshold in zip(self._maps, _MIN_CORRELATION, strict=True):
            usable = np.flatnonzero(maps.any(axis=(1, 2)))
            if len(usable) < 2:
                continue
            features = _features(maps[usable])
            tried = np.full((len(usable), _ROUNDS), -1)
            for turn in range(_ROUNDS):
                roots = groups.roots()[usable]
                for bucket in _buckets(features, np.arange(len(usable)), rng):
                    nearest = _nearest(features[bucket], roots[bucket], bucket, tried[bucket])
                    tried[bucket, turn], indices = bucket[nearest], usable[bucket]
                    spectra = _spectra(maps[indices])
                    peaks = np.fft.irfft2(spectra * spectra[nearest].conj()).max(axis=(1, 2))  # over all cyclic shifts
                    for row in np.flatnonzero((peaks >= threshold) & (indices[nearest] != indices)):
                        links.append(Link(float(peaks[row]), int(indices[row]), int(indices[nearest[row]])))
                        groups.join(links[-1].first, links[-1].second)
        return links

    def neighbours(self, roots: NDArray[np.int64]) -> Iterator[tuple[int, int]]:
        """Pairs of each image and the few closest to it of its own group, which `roots` gives."""
        features = _centred_unit(self._blurred[:, ::2, ::2]).reshape(len(roots), -1)
        rng = np.random.default_rng(0)
        for _ in range(_ROUNDS if len(roots) > _BUCKET else 1):
            for bucket in _buckets(features, np.arange(len(roots)), rng):
                likeness = features[bucket] @ features[bucket].T
                likeness[roots[bucket, None] != roots[bucket]] = -2
                for _ in range(_NEIGHBOURS + 1):  # the closest of all is the image itself
                    closest = likeness.argmax(axis=1)
                    found = np.flatnonzero(likeness[np.arange(len(bucket)), closest] > -2)
                    likeness[found, closest[found]] = -2
                    yield from zip(bucket[found].tolist(), bucket[closest[found]].tolist(), strict=True)

    def closeness(self, pairs: Sequence[tuple[int, int]]) -> Iterator[float]:
        """The correlation of each pair, blurred and unshifted. It falls as the camera moves, so it orders frames."""
        for start in range(0, len(pairs), _BUCKET):
            first, second = map(_centred_unit, self._blurred[np.transpose(pairs[start : start + _BUCKET])])
            yield from (first * second).sum(axis=(1, 2)).tolist()

    def near_duplicates(self, count: int) -> NDArray[np.bool_]:
        """For each image after the first `count`, whether a chain of close matches leads to one of those."""
        close = [link for link in self.links() if link.strength >= _NEAR_DUPLICATE]
        roots = Groups(self._maps.shape[1], close).roots()
        return np.isin(roots[count:], roots[:count])


def is_slow_to_compare(samples: Sequence[Sample]) -> bool:
    return sum(sample.width * sample.height for sample in samples if sample.has_image) > _SLOW_PIXELS


def _read_maps(samples: Sequence[Sample]) -> NDArray[np.int8]:
    """(3, N, 32, 32): the plain maps, the polar ones, and the blurred images."""
    maps = np.zeros((3, len(samples), _SIDE, _SIDE), np.int8)
    present = [index for index, sample in enumerate(samples) if sample.has_image]
    largest = max((samples[index].width * samples[index].height for index in present), default=1)
    if is_slow_to_compare(samples):  # a log file gets no progress bar
        notice(f"Comparing {len(present):,} images to find near-duplicates.")
    pool = ThreadPoolExecutor(max(min(os.cpu_count() or 1, _MAX_DECODED_PIXELS // largest), 1))
    try:
        with image_progress() as progress:
            results = pool.map(_maps, [samples[index] for index in present])
            for index, result in zip(progress.track(present, description="comparing images"), results, strict=True):
                maps[:, index] = result
    finally:
        pool.shutdown(cancel_futures=True)  # or Ctrl-C would wait for every image
    return maps


def _maps(sample: Sample) -> NDArray[np.int8]:
    long_side = min(max(max(sample.width, sample.height) // 8, 2 * _SIDE), 512)  # JPEG decodes fastest at an eighth
    try:
        grey = cv2.cvtColor(read_image(sample.path, long_side), cv2.COLOR_BGR2GRAY).astype(np.float32)
    except InputError as error:  # `val` must not stop at a training image
        notice(f"Not compared with the other images: {error}")
        return np.zeros((3, _SIDE, _SIDE), np.int8)
    height, width = grey.shape
    centre, radius = ((width - 1) / 2, (height - 1) / 2), max(min(width, height) - 1, 1) / 2
    small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    rings = cv2.warpPolar(grey, (2 * _SIDE, 4 * _SIDE), centre, radius, cv2.INTER_LINEAR | cv2.WARP_FILL_OUTLIERS)
    rings = cv2.resize(rings, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    polar = _edges(rings - rings.mean(axis=0))  # without the vignette, which all of one camera's images share
    blurred = cv2.GaussianBlur(small, (0, 0), 1.5)
    blurred = 254 * (blurred - blurred.min()) / max(np.ptp(blurred), 1) - 127
    return np.array([_edges(small), polar, blurred]).astype(np.int8)


def _edges(grey: np.ndarray) -> np.ndarray:
    """The high frequencies, from -127 to 127. The root keeps one bright object from deciding a match."""
    detail = grey - cv2.GaussianBlur(grey, (0, 0), 1.5)
    return (np.sign(detail) * np.sqrt(np.abs(detail)) * 5).round()


def _spectra(maps: NDArray[np.int8]) -> np.ndarray:
    return np.fft.rfft2(_centred_unit(maps))


def _centred_unit(maps: NDArray[np.int8]) -> np.ndarray:
    values = maps.astype(np.float32)
    return _unit(values - values.mean(axis=(1, 2), keepdims=True))


def _unit(values: np.ndarray) -> np.ndarray:
    return values / np.sqrt(np.square(values).sum(axis=(1, 2), keepdims=True)).clip(1e-6)


def _features(maps: NDArray[np.int8]) -> NDArray[np.float32]:
    """Unit vectors that a shift of the map does not change: its spectrum's magnitudes, against the usual ones."""
    chunks = np.array_split(maps, len(maps) // _BUCKET + 1)
    magnitudes = np.concatenate([np.abs(_spectra(chunk)[:, _FREQUENCIES, :12]) for chunk in chunks])
    return _unit(magnitudes - magnitudes.mean(axis=0)).reshape(len(maps), -1)


def _buckets(features: np.ndarray, rows: NDArray[np.int64], rng: np.random.Generator) -> Iterator[NDArray[np.int64]]:
    """The leaves of a random projection tree, each sorted."""
    if len(rows) <= _BUCKET:
        yield np.sort(rows)
        return
    first, second = features[rng.choice(rows, 2, replace=False)]
    for half in np.array_split(rows[np.argsort(features[rows] @ (first - second), kind="stable")], 2):
        yield from _buckets(features, half, rng)


def _nearest(features: np.ndarray, roots: np.ndarray, rows: np.ndarray, tried: np.ndarray) -> NDArray[np.int64]:
    """For each image of a bucket, the nearest of another group that it has not tried yet, or else itself."""
    likeness = features @ features.T
    likeness[roots[:, None] == roots] = -3
    places = rows.searchsorted(tried).clip(max=len(rows) - 1)
    image, turn = np.nonzero(rows[places] == tried)
    likeness[image, places[image, turn]] = -3
    np.fill_diagonal(likeness, -2)
    return likeness.argmax(axis=1)
