"""The one image reader, for training and prediction. Every image comes out upright, as (H, W, 3) BGR uint8."""

from collections.abc import Hashable, Iterable
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

from fastuav.console import notice
from fastuav.data import jpeg
from fastuav.data.contrast import Ranges, stretch
from fastuav.data.folders import IMAGE_SUFFIXES, walk
from fastuav.data.headers import (
    CUT_SHORT,
    MAX_PIXELS,
    TIFF_SUFFIXES,
    Header,
    open_with_pillow,
    read_header,
    tiff_contents,
)
from fastuav.data.rendering import AUTO, Rendering
from fastuav.errors import InputError

LARGE_PIXELS = 50_000_000
"""A TIFF with more is an orthomosaic: it is read by window."""

_WRITTEN_SUFFIXES = ".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp"
# By EXIF orientation, the cv2.flip code that makes an image upright, after a transpose for 5 to 8.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def read_image(
    path: str | Path, long_side: int | None = None, rendering: Rendering = AUTO, ranges: Ranges | None = None
) -> NDArray[np.uint8]:
    """Read an image as upright (H, W, 3) uint8 BGR, resized to `long_side` if that is given. It is thread-safe.

    `ranges` takes 16-bit or float pixels, and gives the values for black and white. By default they are measured.
    """
    header = read_header(path)
    size = header[:2] if long_side is None else scaled_size(header.width, header.height, long_side)
    if size[0] * size[1] > MAX_PIXELS:
        raise InputError(
            f"{path}: {size[0]:,} x {size[1]:,} pixels are past the {MAX_PIXELS:,} that are read at once;"
            " ask for a smaller size, or work in tiles"
        )
    if header.format == "TIFF":
        from fastuav.data.raster import Raster, open_raster  # late: GDAL takes a tenth of a second to load

        if is_orthomosaic(Path(path)) and size != header[:2]:
            return open_raster(Path(path), rendering).read_resized(size)
        image = Raster(path, rendering, ranges).read()[0]
    else:
        decoded = _decode(path, header, max(size))
        try:
            image = to_bgr8(decoded, rendering, ranges)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    if header.orientation >= 5:
        image = np.asarray(cv2.transpose(image))
    if header.orientation in _FLIPS:
        cv2.flip(image, _FLIPS[header.orientation], dst=image)
    return _resize_to(image, size)


def is_large(width: int, height: int) -> bool:
    return width * height > LARGE_PIXELS


def is_orthomosaic(path: Path) -> bool:
    """Whether it is a large TIFF. A file that cannot be read is none."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return False
    try:
        header = read_header(path)
    except InputError:
        return False
    return header.format == "TIFF" and header.orientation == 1 and is_large(header.width, header.height)


def report_unread_parts(paths: Iterable[Path], rendering: Rendering) -> None:
    """Say, once for each kind, which pages of these files are not read, and which bands are taken by a guess."""
    kinds: dict[str, list[str]] = {}
    alike: dict[Hashable, tuple[int, ...]] = {}  # GDAL opens one file of each kind only
    for path in paths:
        suffix = path.suffix.lower()
        if suffix == ".mpo":
            kinds.setdefault("Only the first view of an MPO file is read", []).append(str(path))
        elif suffix in TIFF_SUFFIXES:
            from fastuav.data.raster import Raster

            try:
                pages, layout = tiff_contents(path)
                if layout not in alike:
                    alike[layout] = Raster(path, rendering).guessed_bands
            except InputError:  # reading the image says so
                continue
            if pages > 1:
                kinds.setdefault("Only the first page of a TIFF is read", []).append(f"{path}, of {pages} pages")
            if bands := alike[layout]:
                taken = "bands {}, {} and {} are taken" if len(bands) == 3 else "band {} is taken"
                kind = f"No bands are marked red, green and blue, so {taken.format(*bands)}; choose with --bands"
                kinds.setdefault(kind, []).append(str(path))
    for kind, files in kinds.items():
        notice(f"{kind}. Files: {len(files):,} (first: {files[0]})")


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


def to_bgr8(array: np.ndarray, rendering: Rendering = AUTO, ranges: Ranges | None = None) -> NDArray[np.uint8]:
    """Make a grey, BGR or BGRA array, masked or not, what `read_image` would give for a file of it.

    Bands are numbered as in that file, where red is the first. Any other number of channels needs `rendering.bands`.
    With `ranges`, the frames of a clip are scaled alike.
    """
    if not isinstance(array, np.ndarray):
        raise InputError(f"an image must be a NumPy array; got {type(array).__name__}")
    count = array.shape[2] if array.ndim == 3 else 1
    if array.size == 0 or array.ndim not in (2, 3) or not (count in (1, 3, 4) or rendering.bands):
        raise InputError(
            f"an image array must have the shape (H, W), or (H, W, 1, 3 or 4 channels); got {array.shape}, so move"
            " its channels last or, of another number of them, choose with bands="
        )
    if array.dtype.kind not in "uif" or (array.dtype.kind != "f" and array.dtype.itemsize > 4):
        raise InputError(f"an image array must be uint8 (0 to 255), of 16 or 32 bits, or float; got {array.dtype}")
    if bands := rendering.bands_among(count):
        channels = [2, 1, 0, 3] if count in (3, 4) else range(count)
        array = array.reshape(*array.shape[:2], count)[..., [channels[band - 1] for band in reversed(bands)]]
    elif count == 4:
        array = array[..., :3] if array.dtype == np.uint8 else _masked_by_alpha(array)
    if array.dtype == np.uint8:
        image = np.ma.filled(array, 0)
    else:
        image = stretch(array, rendering.value_range or (ranges(array) if ranges else None))
    return np.ascontiguousarray(image if image.shape[2:] == (3,) else cv2.cvtColor(image, cv2.COLOR_GRAY2BGR))


def pillow_pixels(image: Image.Image) -> np.ndarray:
    """A PIL image as an array for `to_bgr8`."""
    if image.mode.startswith(("I", "F")):
        nodata = image.info.get("transparency")  # how a PNG marks it
        return np.asarray(image) if nodata is None else np.ma.masked_equal(np.asarray(image), nodata)
    with_alpha = image.convert("LA") if image.mode == "La" else image
    return np.asarray(with_alpha.convert("RGBA" if image.mode in ("P", "RGBa") else "RGB"))[..., 2::-1]


def write_image(path: str | Path, image: NDArray[np.uint8]) -> None:
    """Write a BGR image in the format that the path's suffix names."""
    path = Path(path)
    if path.suffix.lower() not in _WRITTEN_SUFFIXES:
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


def _decode(path: str | Path, header: Header, long_side: int) -> np.ndarray:
    """The stored pixels, for `to_bgr8`. A JPEG may come reduced, but not below `long_side`."""
    if header.format == "JPEG":
        step = next((step for step in (8, 4, 2) if max(header[:2]) >= step * long_side), 1)
        width, height = (-(-side // step) for side in (header[1::-1] if header.orientation >= 5 else header[:2]))
        try:
            if (pixels := jpeg.decode(Path(path).read_bytes(), width, height)) is not None:
                return pixels
        except jpeg.DamagedError:
            raise InputError(f"{path}: {CUT_SHORT}") from None
    with open_with_pillow(path) as opened:
        if not _suits_opencv(opened):
            return pillow_pixels(opened)
    try:
        # imdecode copies its result, which doubles a large image's memory. imread is safe for ASCII paths only.
        if is_large(header.width, header.height) and str(path).isascii():
            image = cv2.imread(str(path), dst=None, flags=cv2.IMREAD_UNCHANGED)
        else:
            image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    except cv2.error as error:
        raise InputError(f"{path}: the image cannot be decoded ({error.err}); save it again as PNG or JPEG") from None
    if image is None:
        raise InputError(f"{path}: {CUT_SHORT}")
    return image


def _suits_opencv(image: ImageFile.ImageFile) -> bool:
    """OpenCV is faster than Pillow, and keeps 16-bit colour. But it ignores nodata and warns of many an ICC profile."""
    if image.format != "PNG":
        return image.format in ("BMP", "WEBP") or (image.format == "JPEG2000" and image.mode in ("RGB", "RGBA"))
    if image.mode == "I;16":
        return not {"transparency", "icc_profile"} & image.info.keys()
    return ";16" in str(image.tile) or "icc_profile" not in image.info


def _masked_by_alpha(bgra: np.ndarray) -> np.ndarray:
    transparent = np.asarray(bgra[..., 3:]) == 0
    # A fourth channel of nothing but zeros is padding.
    return bgra[..., :3] if transparent.all() else np.ma.array(bgra[..., :3], mask=transparent.repeat(3, axis=2))


def _resize_to(image: np.ndarray, size: tuple[int, int]) -> NDArray[np.uint8]:
    if (image.shape[1], image.shape[0]) != size:
        image = cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
    return image
