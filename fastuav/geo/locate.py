"""The step that gives results their georeference. Nothing is read until a position is asked for."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fastuav.console import notice
from fastuav.data.headers import read_header
from fastuav.detections import Georeference
from fastuav.errors import InputError
from fastuav.geo.association import centres
from fastuav.geo.camera import MIN_DEPRESSION, Camera, NoPosition
from fastuav.geo.photo import PhotoTags
from fastuav.geo.telemetry import Telemetry, frame_camera
from fastuav.io.frames import Result

_ABOVE_HORIZON = f"they lie above the horizon, or less than {MIN_DEPRESSION:g} degree below it"


def locate(results: Iterator[Result], focal_35mm: float | None) -> Iterator[Result]:
    reader, telemetry = None, None
    for result in results:
        found = result.found
        if found.path and found.size:
            if result.reader is None:
                load = _Once(_of_image, found.path.absolute(), found.size, focal_35mm)
            else:
                if result.reader is not reader:
                    reader, telemetry = result.reader, Telemetry(found.path.absolute())
                load = _Once(_of_frame, telemetry, found.time, found.size, focal_35mm)
            result = result._replace(found=replace(found, load_georeference=load))
        yield result


def add_positions(results: Iterator[Result]) -> Iterator[Result]:
    """Put positions in the results' records and tables, and say at the end where and why there are none."""
    images: Counter[str] = Counter()
    objects: Counter[str] = Counter()
    first: dict[str, object] = {}
    drone_only: set[str] = set()
    try:
        for result in results:
            found = replace(result.found, with_positions=True)
            georeference = found.georeference
            place = georeference.to_lonlat
            if isinstance(place, Camera):  # NaN for the same boxes, without the 3 ms that PROJ takes to start
                place = place.to_ground
            lost = int(np.isnan(place(centres(found))[:, 0]).sum()) if place else len(found)
            if lost or not place:
                reason = georeference.missing or _ABOVE_HORIZON
                images[reason] += 1
                objects[reason] += lost
                first.setdefault(reason, found.path or found.source or "an array")
                if not place and georeference.drone_lonlat:
                    drone_only.add(reason)
            yield result._replace(found=found)
    finally:
        for reason, count in images.items():
            notice(
                f"No position for {objects[reason]:,} objects in {count:,} images (first: {first[reason]}): {reason}."
                + " The drone's own position is in drone_lon and drone_lat." * (reason in drone_only),
                logging.WARNING,
            )


class _Once:
    """`functools.cache` for one call, in a form that can be pickled with its result."""

    def __init__(self, read: Callable[..., Georeference], *arguments: object) -> None:
        self._read: Callable[[], Georeference] = functools.partial(read, *arguments)
        self._georeference: Georeference | None = None

    def __call__(self) -> Georeference:
        self._georeference = self._georeference or self._read()
        return self._georeference


def _of_image(path: Path, size: tuple[int, int], focal_35mm: float | None) -> Georeference:
    drone = None
    try:
        header = read_header(path)
        if header[:2] != size:
            raise NoPosition("the file has changed since the boxes were found in it")
        if header.format == "TIFF":
            from fastuav.geo.raster import read_grid  # late: GDAL takes a tenth of a second to load

            if grid := read_grid(path, header.orientation):
                return Georeference(grid)
        tags = PhotoTags(path, header)
        drone = tags.drone_lonlat()
        return Georeference(tags.camera(focal_35mm), drone)
    except (NoPosition, InputError) as error:
        return Georeference(None, drone, str(error))


def _of_frame(telemetry: Telemetry, time: float, size: tuple[int, int], focal_35mm: float | None) -> Georeference:
    drone = None
    try:
        reading = telemetry.at(time)
        drone = reading["lon"], reading["lat"]
        return Georeference(frame_camera(reading, size, focal_35mm), drone)
    except (NoPosition, OSError) as error:
        return Georeference(None, drone, str(error))
