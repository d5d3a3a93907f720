"""The step that keeps each object in only one of the overlapping photos that show it."""

import functools
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fastuav.console import image_progress, notice
from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.geo.align import NO_FEATURES, Features, find_features, project
from fastuav.geo.association import Objects, centres, is_inside, match_boxes, without_duplicates
from fastuav.geo.headings import report_corrected, report_disagreement, turned
from fastuav.geo.overlaps import (
    Comparison,
    align_and_compare,
    camera_of,
    heading_error,
    homography_by_tags,
    neighbours,
)
from fastuav.io.frames import Result

_CACHED_PHOTOS = 320  # each has 0.4 MB of features
_WELL_INSIDE = 0.1  # of the image's long side

Pair = tuple[int, int]


def unique(results: Iterator[Result]) -> Iterator[Result]:
    """Image files are held back, without their pixels, until the last is in. Frames and arrays pass at once.

    After an error or Ctrl-C, those so far are merged and yielded before it is raised.
    """
    held: list[Result] = []
    passed, stopped = 0, None
    try:
        for result in results:
            result = result._replace(found=replace(result.found, sightings=np.ones(len(result.found), np.int64)))
            if result.found.path and result.reader is None:
                held.append(result._replace(decoded=None))
            else:
                passed += 1
                yield result
    except (Exception, KeyboardInterrupt) as error:
        stopped = error
    if passed:
        _warn(f"--unique merges image files only, so {passed:,} frames or arrays are not counted; use --track.")
    if held:
        if stopped:
            _warn(f"Stopped early. Merging the {len(held):,} images so far; Ctrl-C skips the rest of that.")
        yield from _merged(held)
    if stopped:
        raise stopped


def _merged(held: list[Result]) -> Iterator[Result]:
    found = [without_duplicates(result.found) for result in held]
    photos = [index for index, each in enumerate(found) if each.georeference.drone_lonlat]
    if len(found) > 1 and (others := [each for each in found if not each.georeference.drone_lonlat]):
        _warn(
            f"{len(others):,} images are no photos with a GPS position (first: {others[0].path}), so they are not"
            " merged: an object that another image shows too is counted twice."
        )
    boxes, stopped = sum(len(result.found) for result in held), None
    if len(photos) > 1:
        flight = _Flight([found[index] for index in photos])
        try:
            flight.align()
        except (Exception, KeyboardInterrupt) as error:
            stopped = error
            _warn("Stopped before all photos were aligned, so some objects are counted more than once.")
        for index, merged in zip(photos, flight.merge(), strict=True):
            found[index] = merged
    counts = Counter(name for each in found for name in each.names)
    by_class = ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "none"
    notice(f"{counts.total():,} unique objects among {boxes:,} boxes in {len(found):,} images: {by_class}")
    yield from (result._replace(found=each) for result, each in zip(held, found, strict=True))
    if stopped:
        raise stopped


class _Flight:
    def __init__(self, photos: Sequence[Detections]) -> None:
        self._photos, self._objects = photos, Objects(photos)
        self._features = functools.lru_cache(_CACHED_PHOTOS)(functools.partial(_features, photos))
        self._agreeing: Counter[int] = Counter()
        """For each photo, with how many others it was aligned without a disagreement."""
        self._turns: dict[int, list[complex]] = defaultdict(list)
        """For each photo, what each merged pair says of its heading: see `Comparison.turns`."""
        self._disputed: dict[Pair, tuple[Comparison, NDArray[np.int64]]] = {}
        """The pairs whose tags and pixels disagree, with their matching boxes."""
        self._unaligned: list[Pair] = []

    def align(self) -> None:
        photos, tried = self._photos, set()
        with image_progress() as bar:
            for first, near in bar.track(neighbours(photos), len(photos), description="aligning"):
                for second in near:
                    # The nearest is aligned even with nothing to merge, which checks the tags.
                    is_needed = second == near[0] or (len(photos[first]) and len(photos[second]))
                    if is_needed and (pair := (min(first, second), max(first, second))) not in tried:
                        tried.add(pair)
                        self._link(*pair)

    def merge(self) -> list[Detections]:
        """Each photo with the objects of which it has the best view, by the pairs that are aligned."""
        photos, gaps = self._photos, self._settle_disputes()
        disputes = Counter(index for pair in gaps for index in pair)
        # In how many thirds of its overlaps a photo disagrees. Less than one is taken for the noise of GPS.
        doubt = [3 * disputes[index] // max(disputes[index] + self._agreeing[index], 1) for index in range(len(photos))]
        ids = self._objects.ids()
        doubted = {self._names(pair): gap for pair, gap in gaps.items() if doubt[pair[0]] or doubt[pair[1]]}
        report_disagreement(doubted, " Objects were merged by the pixels.")
        self._report_unaligned(np.split(ids, self._objects.starts[1:-1]))
        views = self._best_views(ids, doubt)
        errors = {index: error for index, turns in sorted(self._turns.items()) if (error := heading_error(turns))}
        errors = {index: error for index, error in errors.items() if doubt[index]}
        report_corrected([(photos[index].path, error) for index, error in errors.items()])
        return [turned(view, errors[index]) if index in errors else view for index, view in enumerate(views)]

    def _link(self, first: int, second: int) -> None:
        one, other = self._photos[first], self._photos[second]
        features = self._features(first), self._features(second)
        alignment, comparison = align_and_compare((camera_of(one), camera_of(other)), features)
        if not alignment:
            self._unaligned.append((first, second))
            return
        matches = match_boxes(one, other, alignment)
        if comparison and not comparison.agrees:
            self._disputed[first, second] = comparison, matches
        else:
            self._join((first, second), matches, comparison)
            self._agreeing.update((first, second))

    def _join(self, pair: Pair, matches: NDArray[np.int64], comparison: Comparison | None) -> None:
        self._objects.join(*pair, matches)
        if comparison and comparison.fits_gps:
            for index, turn in zip(pair, comparison.turns, strict=True):
                self._turns[index].append(turn)

    def _settle_disputes(self) -> dict[Pair, float]:
        """Merge by the pixels and return the gaps, except of two places that only look alike, as equal roofs do.

        That is assumed where GPS contradicts the pixels, and other overlaps confirm the tags of both photos.
        """
        gaps = {}
        for pair, (dispute, matches) in self._disputed.items():
            if dispute.fits_gps or not all(self._agreeing[index] for index in pair):
                self._join(pair, matches, dispute)
                gaps[pair] = dispute.gap
            else:
                self._unaligned.append(pair)
        return gaps

    def _best_views(self, ids: NDArray[np.int64], doubt: list[int]) -> list[Detections]:
        """The best has a position, is in the photo with the least doubtful tags, is not cut, and scores highest."""
        photos, lengths = self._photos, np.diff(self._objects.starts)
        keys = (
            -np.concatenate([photo.scores for photo in photos]),
            self._objects.cut,
            np.repeat(doubt, lengths),
            np.repeat([camera_of(photo) is None for photo in photos], lengths),
        )
        order = np.lexsort(keys)
        _, best, counts = np.unique(ids[order], return_index=True, return_counts=True)
        sightings = np.zeros(len(ids), np.int64)
        sightings[order[best]] = counts
        parts = np.split(sightings, self._objects.starts[1:-1])
        return [replace(photo, sightings=part)[part > 0] for photo, part in zip(photos, parts, strict=True)]

    def _report_unaligned(self, ids: list[NDArray[np.int64]]) -> None:
        """Only of pairs that both have unmerged objects where, by the tags, they overlap."""

        def has_unmerged(first: int, second: int) -> bool:
            one, other = self._photos[first], self._photos[second]
            if not ((here := camera_of(one)) and (there := camera_of(other))):
                return not (self._agreeing[first] and self._agreeing[second]) and len(one) > 0
            shared = is_inside(project(homography_by_tags(here, there), centres(one)), other, _WELL_INSIDE)
            return not np.isin(ids[first][shared], ids[second]).all()

        if pairs := [pair for pair in self._unaligned if has_unmerged(*pair) and has_unmerged(*pair[::-1])]:
            _warn(
                f"{len(pairs):,} pairs of photos overlap by their tags, but their pixels could not be aligned"
                f" (first: {self._names(pairs[0])}). An object that both show may be counted twice."
            )

    def _names(self, pair: Pair) -> str:
        return " and ".join(str(self._photos[index].path) for index in pair)


def _features(photos: Sequence[Detections], index: int) -> Features:
    path, size = photos[index].path, photos[index].size
    assert path and size
    try:
        return find_features(path, size)
    except InputError as error:  # it was readable a moment ago, and the other photos' results must not be lost
        _warn(f"Not aligned: {error}")
        return NO_FEATURES


def _warn(message: str) -> None:
    notice(message, logging.WARNING)
