"""The one image reader, for training and prediction. Every image comes out upright, as (H, W, 3) BGR uint8."""

from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from fastuav.data.folders import IMAGE_SUFFIXES, walk
from fastuav.data.headers import read_header
from fastuav.errors import InputError

_JPEG_REDUCTIONS = {8: cv2.IMREAD_REDUCED_COLOR_8, 4: cv2.IMREAD_REDUCED_COLOR_4, 2: cv2.IMREAD_REDUCED_COLOR_2}
# By EXIF orientation, the cv2.flip code that makes an image upright, after a transpose for 5 to 8.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
_MOSAIC_PIXELS = 100_000_000
_BAND_PIXELS = 1 << 20


def read_image(path: str | Path, long_side: int | None = None) -> NDArray[np.uint8]:
    """Read an image; with `long_side`, at exactly `scaled_size`. Safe to call from many threads."""
    header = read_header(path)
    size = (header.width, header.height)
    flags = cv2.IMREAD_COLOR if header.is_jpeg else cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    if header.is_jpeg and long_side is not None:
        flags = next((flag for step, flag in _JPEG_REDUCTIONS.items() if max(size) >= step * long_side), flags)

    try:
        image = _decode(path, flags | cv2.IMREAD_IGNORE_ORIENTATION, header.width * header.height)
    except cv2.error as error:
        raise InputError(f"{path}: the image cannot be decoded ({error.err}); save it again as PNG or JPEG") from None
    if image is None:
        raise InputError(f"{path}: the image is damaged or cut short; copy or download it again, or remove it")
    image = _three_channels(image if image.dtype == np.uint8 else stretch(image))
    if header.orientation >= 5:
        image = cv2.transpose(image)
    if header.orientation in _FLIPS:
        cv2.flip(image, _FLIPS[header.orientation], dst=image)
    return _resize_to(image, size if long_side is None else scaled_size(*size, long_side))


def image_size(path: str | Path) -> tuple[int, int]:
    """The upright image's (width, height), from its header."""
    return read_header(path)[:2]


def scaled_size(width: int, height: int, long_side: int) -> tuple[int, int]:
    """The (width, height) of an image once its longer side is `long_side`."""
    if long_side < 1:
        raise InputError(f"the image size must be 1 or more; got {long_side}")
    scale = long_side / max(width, height)
    return max(1, round(width * scale)), max(1, round(height * scale))


def resize(image: NDArray[np.uint8], long_side: int) -> NDArray[np.uint8]:
    """Resize bilinearly to `scaled_size`. An image that has that size already is returned as it is."""
    return _resize_to(image, scaled_size(image.shape[1], image.shape[0], long_side))


def to_bgr8(array: np.ndarray) -> NDArray[np.uint8]:
    """Make a grey, BGR or BGRA array of 8 or 16 bits what `read_image` would give for a file of it."""
    if not isinstance(array, np.ndarray):
        raise InputError(f"an image must be a NumPy array; got {type(array).__name__}")
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        raise InputError(f"an image array must have the shape (H, W), or (H, W, 1, 3 or 4 channels); got {array.shape}")
    if array.dtype.kind not in "ui" or array.dtype.itemsize > 2 or array.dtype == np.int8:
        raise InputError(f"an image array must be uint8 (0 to 255) or of 16-bit integers; got {array.dtype}")
    colours = array[..., :3] if array.ndim == 3 else array
    return _three_channels(colours if array.dtype == np.uint8 else stretch(colours))


def write_image(path: str | Path, image: NDArray[np.uint8]) -> None:
    """Write a BGR image in the format that the path's suffix names."""
    path = Path(path)
    if path.suffix.lower() not in IMAGE_SUFFIXES:
        raise InputError(f"{path}: cannot write this kind of image; end the name in .jpg or .png")
    # cv2.imwrite fails in silence, and on Windows cannot open a path outside the system's code page.
    encoded, data = cv2.imencode(path.suffix, image)
    if not encoded:
        raise InputError(f"{path}: this format cannot hold {image.shape[1]:,} x {image.shape[0]:,} pixels; use .png")
    path.write_bytes(data.data)


def list_images(folder: str | Path, recursive: bool = False) -> list[Path]:
    """A folder's images, sorted, without hidden files and what operating systems leave behind."""
    return sorted(
        parent / name
        for parent, names in walk(Path(folder), None if recursive else 0).items()
        for name in names
        if name.lower().endswith(IMAGE_SUFFIXES)
    )


def _decode(path: str | Path, flags: int, pixels: int) -> np.ndarray | None:
    # imdecode copies its result, which doubles a mosaic's memory. imread does not, but only ASCII paths are safe in
    # it, and it gives up on a TIFF that is stored on its side.
    image = cv2.imread(str(path), dst=None, flags=flags) if pixels > _MOSAIC_PIXELS and str(path).isascii() else None
    return cv2.imdecode(np.fromfile(path, np.uint8), flags) if image is None else image


def stretch(image: np.ndarray) -> NDArray[np.uint8]:
    """Map the darkest value to 0 and the brightest to 255, linearly and alike for all channels.

    A value counts only if a neighbour is as extreme. So a sensor's dead pixel cannot flatten the image, while an
    object of two pixels keeps its contrast, which a percentile would clip.
    """
    rows = max(_BAND_PIXELS // image.shape[1], 1)  # in bands, since a whole mosaic in float32 takes gigabytes
    tops = range(0, len(image), rows)
    least = min(_floats(image[top : top + rows], np.inf).min() for top in tops)
    least = least if np.isfinite(least) else 0
    low, high, most = np.inf, -np.inf, least
    for top in tops:
        values = _floats(image[top : top + rows + 1], least)
        most = max(most, values.max())
        for pair in ((values[1:], values[:-1]), (values[:, 1:], values[:, :-1])):
            low = min(low, np.maximum(*pair).min(initial=np.inf))
            high = max(high, np.minimum(*pair).max(initial=-np.inf))
    if high <= low:
        low, high = least, most
    stretched = np.empty(image.shape, np.uint8)
    for top in tops:
        values = (_floats(image[top : top + rows], least) - low) * (255 / (high - low) if high > low else 0)
        stretched[top : top + rows] = values.round(out=values).clip(0, 255, out=values)
    return stretched


def _floats(pixels: np.ndarray, hole: float) -> NDArray[np.float32]:
    """The values, with `hole` in place of the NaN or infinity that a float TIFF holds where it has no data."""
    values = pixels.astype(np.float32)
    values[~np.isfinite(values)] = hole
    return values


def _three_channels(image: np.ndarray) -> NDArray[np.uint8]:
    if image.ndim == 2 or image.shape[2] == 1:
        image = cv2.cvtColor(image, cv2.COLOR_GRAY2BGR)
    return np.ascontiguousarray(image[..., :3])


def _resize_to(image: np.ndarray, size: tuple[int, int]) -> NDArray[np.uint8]:
    if (image.shape[1], image.shape[0]) != size:
        image = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    return image
