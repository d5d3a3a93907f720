"""What the tags of a flight's photos say of their overlaps, and whether the pixels agree."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuav.detections import Detections
from fastuav.geo.align import Alignment, Features, align
from fastuav.geo.camera import WGS84, Camera, local_crs
from fastuav.runtime.offline import transform_points

MAX_NEIGHBOURS = 32
_GPS_ERROR = 5  # metres between two photos' positions
_MAX_RANGE = 5  # heights: farther away, an oblique view is too flat to match
_REACH_WITHOUT_POSE = 150  # metres that a photo is taken to see, where only its GPS position is known
_MAX_TURN = np.radians(20)
MIN_BASELINE = 2 * _GPS_ERROR  # metres, over which GPS errs by 30 degrees at most
_MIN_HEADING_ERROR = 45  # degrees
_MIN_CONSENSUS = 0.9  # the mean resultant length of several angles: 0.9 is a spread of 26 degrees
METRES_PER_DEGREE = 110_000  # of latitude, at least


class Comparison(NamedTuple):
    """Two aligned photos' pixels against their tags."""

    agrees: bool
    """Whether the usual errors of GPS and compass explain the difference."""
    gap: float
    """The metres between where two photos' tags put the same features."""
    fits_gps: bool
    """Whether the pixels put the two cameras as far apart as GPS does, so that a wrong heading explains the gap."""
    turns: tuple[complex, complex]
    """For each photo, the angle from the line between the cameras as its pixels and tags give it, to that of GPS.

    The magnitude is the product of the two lines' lengths, since a longer one gives a surer angle.
    """


def camera_of(found: Detections) -> Camera | None:
    to_lonlat = found.georeference.to_lonlat
    return to_lonlat if isinstance(to_lonlat, Camera) else None


def neighbours(photos: Sequence[Detections]) -> Iterator[tuple[int, list[int]]]:
    """Each photo, with those that it may overlap, nearest first.

    Photos come in a sweep along the survey's longer side, so that a cache of the latest ones holds the neighbours.
    """
    places = np.array([photo.georeference.drone_lonlat for photo in photos])
    footprints = np.array([_footprint(photo) for photo in photos])
    centres, radii = footprints[:, :2], footprints[:, 2]
    band = 2 * (np.linalg.norm(centres, axis=1) + radii + _GPS_ERROR).max() / METRES_PER_DEGREE
    extent = np.ptp(places, axis=0) * (np.cos(np.radians(places[0, 1])), 1)
    for index in places[:, extent.argmax()].argsort(kind="stable").tolist():
        near = np.flatnonzero(np.abs(places[:, 1] - places[index, 1]) < band)
        offsets = transform_points(WGS84, local_crs(places[index]), places[near]) + centres[near] - centres[index]
        distances = np.linalg.norm(offsets, axis=1)
        overlaps = (distances < radii[near] + radii[index] + _GPS_ERROR) & (near != index)
        yield index, near[overlaps][distances[overlaps].argsort(kind="stable")][:MAX_NEIGHBOURS].tolist()


def homography_by_tags(first: Camera, second: Camera) -> NDArray[np.float64]:
    """From the first photo's pixels to the second's, over flat ground."""
    shift = np.eye(3)
    shift[:2, 2] = _offset(first, second)
    first_to_ground, second_to_ground = (np.diag([each.height, each.height, 1]) @ each.rays for each in (first, second))
    return np.linalg.inv(second_to_ground) @ shift @ first_to_ground


def compare(first: Camera, second: Camera, alignment: Alignment) -> Comparison | None:
    """None where the tags put none of the tie points on the ground."""
    # As complex numbers, east + i north, so that a turn is a product.
    here, there = first.to_ground(alignment.source) @ (1, 1j), second.to_ground(alignment.target) @ (1, 1j)
    if not (on_ground := np.isfinite(here + there)).any():
        return None
    here, there = here[on_ground], there[on_ground]
    offset = _offset(first, second) @ (1, 1j)
    gap = float(np.median(np.abs(here + offset - there)))
    turn = np.angle(np.vdot(here - here.mean(), there - there.mean()))
    agrees = gap < _usual_gap(np.median(np.abs(here)), first.height) and abs(turn) < _MAX_TURN
    baseline = there.mean() - np.exp(1j * turn) * here.mean()
    fits_gps = abs(abs(baseline) - abs(offset)) < _GPS_ERROR + 0.2 * abs(offset)
    to_gps = complex(offset * baseline.conjugate())
    return Comparison(bool(agrees), gap, bool(fits_gps), (to_gps * np.exp(1j * turn), to_gps))


def align_and_compare(
    cameras: tuple[Camera | None, Camera | None], features: tuple[Features, Features]
) -> tuple[Alignment | None, Comparison | None]:
    """Two photos' alignment, and how their tags compare with it.

    Identical roofs, or rows of solar panels, also align one period off, which looks like a wrong heading. So such an
    alignment stands only if the ground that the tags put in both photos has features, and they align much worse.
    """
    (first, second), alignment = cameras, align(*features)
    if not (alignment and first and second):
        return alignment, None
    comparison = compare(first, second, alignment)
    if not comparison or comparison.agrees:
        return alignment, comparison
    here, there = first.to_ground(features[0].points) @ (1, 1j), second.to_ground(features[1].points) @ (1, 1j)
    gaps = np.abs((here + _offset(first, second) @ (1, 1j))[:, None] - there)
    close = gaps < _usual_gap(np.abs(here), first.height)[:, None]
    enough = len(alignment.source) / 2
    if (tagged := align(*features, close)) and len(tagged.source) >= enough:
        return tagged, compare(first, second, tagged)
    is_bare = min(close.any(axis=0).sum(), close.any(axis=1).sum()) < enough
    return (None, None) if is_bare and comparison.fits_gps else (alignment, comparison)


def heading_error(turns: Sequence[complex]) -> float | None:
    """The degrees to add to a photo's yaw, where its `Comparison.turns` agree on more than GPS can be wrong by."""
    total = sum(turns)
    degrees = -float(np.angle(total, deg=True))
    is_sure = abs(total) > max(MIN_BASELINE**2, _MIN_CONSENSUS * np.abs(turns).sum())
    return degrees if is_sure and abs(degrees) > _MIN_HEADING_ERROR else None


def _usual_gap(distance: np.ndarray, height: float) -> np.ndarray:
    """The metres by which GPS and compass may misplace the ground at this distance from below the drone."""
    return _GPS_ERROR + 0.1 * np.hypot(distance, height)


def _offset(first: Camera, second: Camera) -> NDArray[np.float64]:
    """Metres east and north from the second camera to the first."""
    return transform_points(WGS84, local_crs(second.lonlat), first.lonlat)[0]


def _footprint(photo: Detections) -> tuple[float, ...]:
    """A circle around the ground that it shows: metres east and north of the drone, and the radius."""
    if camera := camera_of(photo):
        ground = camera.to_ground(np.mgrid[0:1:9j, 0:1:9j].reshape(2, -1).T * photo.size)
        if len(ground := ground[np.linalg.norm(ground, axis=1) < _MAX_RANGE * camera.height]):
            return *ground.mean(axis=0), np.linalg.norm(ground - ground.mean(axis=0), axis=1).max()
    return 0, 0, _REACH_WITHOUT_POSE
