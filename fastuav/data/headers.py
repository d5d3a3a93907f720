"""What an image file says about itself, read without decoding it."""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import BmpImagePlugin, ExifTags, Image, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from fastuav.errors import InputError

MAX_PIXELS = 500_000_000
MAX_IMAGE_BYTES = 2_000_000_000

# Named one by one, since Image.open has a lower limit on pixels that can only be raised for the whole process.
_PILLOW_READERS: dict[bytes, Callable[[BinaryIO], Image.Image]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RI": WebPImagePlugin.WebPImageFile,
}
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"
_JPEG_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_EXIF, _JPEG_SCAN = 0xE1, 0xDA
_PNG_END = b"IEND"


class Header(NamedTuple):
    width: int
    """Of the upright image, as is the height."""
    height: int
    orientation: int
    """The EXIF orientation, 1 to 8, that is still to be applied to the decoded pixels."""
    is_jpeg: bool


def read_header(path: str | Path) -> Header:
    """Raises InputError for a file that is missing, empty, cut short, past the limits or no image."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (making a Path would be a fifth of the time)
            header = _parse(file)
    except OSError as error:
        if error.errno is None:
            raise InputError(f"{path}: the image is damaged ({error}); replace or remove the file") from None
        raise InputError(f"{path}: {error.strerror}; check the path and its permissions") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (SyntaxError, ValueError, struct.error) as error:  # Pillow reports a bad header as a SyntaxError
        raise InputError(f"{path}: the image is damaged ({error}); replace or remove the file") from None
    return header


def _parse(file: BinaryIO) -> Header:
    length = os.fstat(file.fileno()).st_size
    if length == 0:
        raise InputError("the file is empty; replace or remove it")
    if length > MAX_IMAGE_BYTES:
        raise InputError(f"{length:,} bytes is past the limit of {MAX_IMAGE_BYTES:,}; cut the image into tiles")

    magic = file.read(2)
    if magic == _JPEG_START:
        (width, height, exif), end = _parse_jpeg(file), _JPEG_END
    elif magic in _PILLOW_READERS:
        file.seek(0)
        image = _PILLOW_READERS[magic](file)
        # A TIFF has no "exif" entry, and needs none: Pillow and OpenCV both turn it upright themselves.
        (width, height), exif = image.size, image.info.get("exif")
        end = _PNG_END if image.format == "PNG" else b""
    else:
        raise InputError("this is not a JPEG, PNG, TIFF, BMP or WebP image; convert it to one of them, or remove it")

    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"the header claims {width:,} x {height:,} pixels, and an image may have 1 to {MAX_PIXELS:,};"
            " cut the image into tiles or, if it is damaged, remove it"
        )
    if end and not _holds(file, end, length):
        raise InputError("the image is cut short; copy or download it again, or remove it")
    orientation = _orientation(exif) if exif else 1
    if orientation >= 5:
        width, height = height, width
    return Header(width, height, orientation, magic == _JPEG_START)


def _parse_jpeg(file: BinaryIO) -> tuple[int, int, bytes | None]:
    """Walk to the first scan, for the width, height and EXIF block. Pillow's reader takes several times as long."""
    width, height, exif = 0, 0, None
    while byte := file.read(1):
        if byte != b"\xff":
            continue
        while byte == b"\xff":
            byte = file.read(1)
        if byte in (b"", b"\0"):
            continue
        if byte[0] == _JPEG_SCAN:
            return width, height, exif
        segment = file.read(max(int.from_bytes(file.read(2)) - 2, 0))
        if byte[0] in _JPEG_FRAMES:
            height, width = int.from_bytes(segment[1:3]), int.from_bytes(segment[3:5])
        elif byte[0] == _JPEG_EXIF and exif is None and segment.startswith(b"Exif\0\0"):
            exif = segment
    raise InputError("the image is cut short; copy or download it again, or remove it")


def _holds(file: BinaryIO, end: bytes, length: int) -> bool:
    """Whether the rest of the file holds its end marker. It is nearly always last, but cameras may append to it."""
    start = file.tell()
    for offset in (max(start, length - 64), start):
        file.seek(offset)
        if end in file.read():
            return True
    return False


def _orientation(block: bytes) -> int:
    exif = Image.Exif()
    try:
        exif.load(block)
        orientation = exif.get(ExifTags.Base.Orientation)
    except (SyntaxError, struct.error):  # viewers and labelling tools show such an image as it is stored
        return 1
    return orientation if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
