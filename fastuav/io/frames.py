"""What moves through prediction: a source, its decoded frames, and their results."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuav.data.contrast import Ranges
from fastuav.data.images import image_size, read_image, resize, to_bgr8
from fastuav.data.rendering import AUTO, Rendering, ValueRange
from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.io.addresses import Video
from fastuav.io.reader import Reader, VideoFrame

Image = Path | np.ndarray
_MAX_UPLOAD_BYTES = 2**25  # a little more than a 4K frame


class Entry(NamedTuple):
    """An image or a video, and the name of its result files."""

    item: Image | Video
    name: str = ""


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]
    """(H, W, 3) BGR, at full size or already resized for the network."""
    width: int
    """Of the upright, full-size image; `height` likewise."""
    height: int
    path: Path | None
    rendering: Rendering = AUTO
    """What gives the same values when the file is read again."""


class Result(NamedTuple):
    """What the steps and the writers get for each image or frame."""

    entry: Entry
    found: Detections
    video_frame: VideoFrame | None = None
    """Of a video, the frame with its full-size pixels. A still image is `found.image()`."""
    reader: Reader | None = None
    """The open video, which is one object for all its frames."""
    decoded: NDArray[np.uint8] | None = None
    """An image file as the network got it, if a step will ask for `pixels`."""

    def pixels(self, long_side: int) -> NDArray[np.uint8] | None:
        """The image at `long_side` or larger, or at its full size, if possible without decoding it again."""
        if self.video_frame:
            return self.video_frame.pixels
        if self.decoded is not None and max(self.decoded.shape[:2]) >= min(long_side, max(self.found.size or (0,))):
            return self.decoded
        return self.found.load_image() if self.found.load_image and not self.found.load_preview else None


def load_frame(image: Image, long_side: int | None, resize_later: bool = False, rendering: Rendering = AUTO) -> Frame:
    """A file, read by `rendering`, or a BGR array, at `long_side`.

    `resize_later` leaves any but a huge array to the network's device.
    """
    if isinstance(image, Path):
        return Frame(read_image(image, long_side, rendering), *image_size(image), image, rendering)
    image = to_bgr8(image)
    later = resize_later and image.nbytes <= _MAX_UPLOAD_BYTES
    return Frame(resize(image, long_side) if long_side and not later else image, image.shape[1], image.shape[0], None)


def load_in_clip(path: Path, long_side: int | None, rendering: Rendering, ranges: Ranges) -> Frame:
    """`load_frame` for the next file of a clip, whose 16-bit or float values are scaled like those before it."""

    def keep_range(values: np.ndarray) -> ValueRange:
        nonlocal rendering
        value_range = ranges(values)
        rendering = replace(rendering, value_range=value_range)
        return value_range

    pixels = read_image(path, long_side, rendering, keep_range)
    return Frame(pixels, *image_size(path), path, rendering)


def decoded_bytes(image: Image) -> int:
    """The memory that `load_frame` needs."""
    if isinstance(image, np.ndarray):
        return image.nbytes
    try:
        width, height = image_size(image)
    except InputError:  # `load_frame` says so
        return 0
    return 3 * width * height
