"""The step that checks photos' tags against their pixels as they pass, and corrects a wrong heading."""

import functools
import logging
import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from fastuav.console import notice
from fastuav.data.images import resize
from fastuav.detections import Detections, Georeference
from fastuav.geo.align import Features, features_of
from fastuav.geo.camera import Camera, wrap_degrees
from fastuav.geo.overlaps import METRES_PER_DEGREE, MIN_BASELINE, align_and_compare, camera_of, heading_error
from fastuav.io.frames import Result

_SIDE = 320  # photos are matched at this long side
_MAX_HELD = 8
_NAMED_PAIRS = 5


@dataclass
class _Photo:
    result: Result
    camera: Camera
    features: Features
    turns: list[complex] = field(default_factory=list)
    """What each overlap says of its heading: see `Comparison.turns`."""
    disputed: bool = False


def check_headings(results: Iterator[Result]) -> Iterator[Result]:
    """Each photo is held back until one comes that is far enough away for GPS to give the line between them."""
    check = _Check()
    try:
        for result in results:
            yield from check.add(result)
    except (Exception, KeyboardInterrupt):
        yield from check.release_all()
        raise
    else:
        yield from check.release_all()
    finally:
        check.report()


class _Check:
    def __init__(self) -> None:
        self._held: deque[_Photo] = deque()
        self._pairs = 0
        self._corrected: list[tuple[Path | None, float]] = []
        self._gaps: dict[str, float] = {}
        """Of the pairs whose disagreement no heading explains."""

    def add(self, result: Result) -> Iterator[Result]:
        """The results that need wait no longer, in order."""
        camera, size = None if result.reader else camera_of(result.found), result.found.size
        if not (camera and size) or (pixels := result.pixels(_SIDE)) is None:
            yield from self.release_all()
            yield result
            return
        features = features_of(resize(pixels, min(_SIDE, max(size))), size)
        self._held.append(photo := _Photo(result._replace(decoded=None), camera, features))
        while _metres_between(self._held[0].camera, camera) > MIN_BASELINE or len(self._held) > _MAX_HELD:
            self._compare(self._held[0], photo)
            yield self._release()

    def release_all(self) -> Iterator[Result]:
        while self._held:
            if len(self._held) > 1:
                self._compare(self._held[0], self._held[-1])
            yield self._release()

    def report(self) -> None:
        report_corrected(self._corrected)
        if 3 * len(self._gaps) >= self._pairs:  # fewer are taken for the noise of GPS
            report_disagreement(self._gaps)

    def _compare(self, first: _Photo, second: _Photo) -> None:
        _, comparison = align_and_compare((first.camera, second.camera), (first.features, second.features))
        if not comparison:
            return
        self._pairs += 1
        if comparison.fits_gps:
            for photo, turn in zip((first, second), comparison.turns, strict=True):
                photo.turns.append(turn)
                photo.disputed |= not comparison.agrees
        is_explained = comparison.fits_gps and (heading_error(first.turns) or heading_error(second.turns))
        if not (comparison.agrees or is_explained):
            self._gaps[f"{first.result.found.path} and {second.result.found.path}"] = comparison.gap

    def _release(self) -> Result:
        photo = self._held.popleft()
        if not (photo.disputed and (error := heading_error(photo.turns))):
            return photo.result
        self._corrected.append((photo.result.found.path, error))
        return photo.result._replace(found=turned(photo.result.found, error))


def turned(photo: Detections, degrees: float) -> Detections:
    camera = camera_of(photo)
    assert camera
    corrected = functools.partial(Georeference, replace(camera, yaw=camera.yaw + degrees), camera.lonlat)
    return replace(photo, load_georeference=corrected)


def report_corrected(errors: list[tuple[Path | None, float]]) -> None:
    if errors:
        notice(
            f"The headings of {len(errors):,} photos were corrected from their pixels and GPS positions"
            f" (first: {errors[0][0]}, by {abs(errors[0][1]):.0f} degrees).",
            logging.WARNING,
        )


def report_disagreement(gaps: dict[str, float], remark: str = "") -> None:
    """`gaps` are in metres, by the names of the two photos."""
    if worst := Counter(gaps).most_common(_NAMED_PAIRS):
        notice(
            f"Pixels and tags disagree in {len(gaps):,} pairs of photos, so positions may be wrong:"
            f" check the heading, height and focal length.{remark}"
            + "".join(f"\n  {names}: the same features land {gap:.0f} m apart" for names, gap in worst),
            logging.WARNING,
        )


def _metres_between(first: Camera, second: Camera) -> float:
    """Roughly, and never too many."""
    (lon, lat), (other_lon, other_lat) = first.lonlat, second.lonlat
    east = float(wrap_degrees(lon - other_lon)) * math.cos(math.radians(lat))
    return METRES_PER_DEGREE * math.hypot(east, lat - other_lat)
