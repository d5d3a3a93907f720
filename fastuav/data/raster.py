"""Reading a TIFF, whole or by window, with its masks, nodata and colour interpretation."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import ColorInterp, MaskFlags

from fastuav.data.contrast import MEASURED_PIXELS, Ranges, measure_range, stretch
from fastuav.data.gdal import open_tiff
from fastuav.data.headers import Window, read_header
from fastuav.data.rendering import AUTO, Rendering, ValueRange
from fastuav.errors import InputError

_COLOURS = "red", "green", "blue"
_MAX_BLOCK_BYTES = 2**30
_CHUNK_PIXELS = 1 << 22
_MEASURED_SIDE = 256
_MAX_BLANK_KINDS = 16
_MAX_INDEXED_BLOCKS = 2_000_000


def open_raster(path: Path, rendering: Rendering) -> "Raster":
    """A `Raster` that all regions of the file share, so that its value range and blank blocks are found once."""
    read_header(path)
    files = (Path(f"{path}{suffix}") for suffix in ("", ".aux.xml", ".msk"))
    stamps = tuple((file.stat().st_mtime_ns, file.stat().st_size) for file in files if file.exists())
    return _shared(path.absolute(), rendering, stamps)


@functools.lru_cache(1024)
def _shared(path: Path, rendering: Rendering, stamps: object) -> "Raster":
    return Raster(path, rendering)


class Raster:
    """A TIFF's first page, as stored. Every window is scaled by one value range. Safe to use from many threads.

    The file is opened for each read, since closing it is what frees its blocks in GDAL's process-wide cache.
    """

    def __init__(self, path: str | Path, rendering: Rendering = AUTO, ranges: Ranges | None = None) -> None:
        self.path, self._fixed_range, self._ranges = Path(path), rendering.value_range, ranges
        with open_tiff(path) as dataset:
            self.height, self.width = dataset.shape
            self.block_height, self.block_width = dataset.block_shapes[0]
            if dataset.dtypes[0].startswith("complex"):
                raise InputError("the image holds complex numbers; save their magnitude instead")
            self._dtype = np.dtype(dataset.dtypes[0])
            if self.block_height * self.block_width * dataset.count * self._dtype.itemsize > _MAX_BLOCK_BYTES:
                raise InputError(f"one of its blocks is past {_MAX_BLOCK_BYTES:,} bytes; save it as a tiled TIFF")
            self._nodata, meanings, names = dataset.nodata, dataset.colorinterp, dataset.descriptions
            self._has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
            self._inverted = dataset.get_tag_item("MINISWHITE", "IMAGE_STRUCTURE") == "YES"
            self._by_band = dataset.get_tag_item("INTERLEAVE", "IMAGE_STRUCTURE") == "BAND"
            self._bits = int(dataset.get_tag_item("NBITS", "IMAGE_STRUCTURE", 1) or 8)
            has_palette = meanings[0] == ColorInterp.palette and not self._inverted
            self._palette = np.array([*dataset.colormap(1).values()], np.uint8)[:, 2::-1] if has_palette else None
            chosen = rendering.bands_among(dataset.count)
        if Path(f"{path}.aux.xml").is_file():
            with open_tiff(path, metadata=True) as dataset:
                self._nodata, meanings, names = dataset.nodata, dataset.colorinterp, dataset.descriptions
        self._mask_file = mask_file if (mask_file := Path(f"{path}.msk")).is_file() else None

        alphas = [band for band, meaning in enumerate(meanings, 1) if meaning == ColorInterp.alpha]
        others = [band for band in range(1, len(meanings) + 1) if band not in alphas] or [1]
        stated = chosen or _colour_bands([meaning.name for meaning in meanings]) or _colour_bands(names)
        self.bands = stated or tuple(others[:3] if len(others) >= 3 and not has_palette else others[:1])
        """One band, or those for red, green and blue, numbered from 1."""
        self.guessed_bands = self.bands if not stated and len(others) > 1 else ()
        self._alphas = [band for band in alphas[:1] if band not in self.bands]

    def read(self, window: Window | None = None) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
        """The pixels (H, W, 3) BGR, and where they hold data (H, W)."""
        left, top, right, bottom = window or (0, 0, self.width, self.height)
        pixels = np.empty((bottom - top, right - left, 3), np.uint8)
        valid = np.empty(pixels.shape[:2], bool)
        rows = math.ceil(_CHUNK_PIXELS / (right - left) / self.block_height) * self.block_height
        for start in range(top - top % self.block_height, bottom, rows):
            start, stop = max(start, top), min(start + rows, bottom)
            values, valid[start - top : stop - top] = self._values((left, start, right, stop))
            self._render(values, pixels[start - top : stop - top])
        return pixels, valid

    def read_resized(self, size: tuple[int, int], window: Window | None = None) -> NDArray[np.uint8]:
        """The raster or a window at (width, height), in bounded memory. Blank parts are not read, and are black."""
        x1, y1, x2, y2 = window or (0, 0, self.width, self.height)
        if size >= (x2 - x1, y2 - y1):
            return np.asarray(cv2.resize(self.read(window)[0], size))
        pixels = np.zeros((size[1], size[0], 3), np.uint8)
        scale = np.array([(x2 - x1) / size[0], (y2 - y1) / size[1]] * 2)
        across = size[0] if self.is_stripped else max(int(math.sqrt(_CHUNK_PIXELS) / scale[0]), 1)
        down = max(int(_CHUNK_PIXELS / (across * scale[0] * scale[1])), 1)
        for left, top, right, bottom in _grid(*size, across, down):
            part = tuple((scale * (left, top, right, bottom) + (x1, y1, x1, y1)).round().astype(int).tolist())
            if not self.is_blank(part):
                shrunk = cv2.resize(self.read(part)[0], (right - left, bottom - top), interpolation=cv2.INTER_AREA)
                pixels[top:bottom, left:right] = shrunk
        return pixels

    @property
    def is_stripped(self) -> bool:
        """Whether each block is as wide as the raster, so that a narrow window costs as much as a wide one."""
        return self.block_width >= self.width

    def is_blank(self, window: Window) -> bool:
        """Whether the window is known, without decoding it, to be one flat value, as the fill around a map is."""
        left, top, right, bottom = window
        rows = slice(top // self.block_height, -(-bottom // self.block_height))
        kinds = self._blank_kinds[rows, left // self.block_width : -(-right // self.block_width)]
        return bool(kinds.min() == kinds.max() != 0)

    @functools.cached_property
    def value_range(self) -> ValueRange:
        """The fixed range, that of its clip, or one measured on windows that are spread evenly over the data."""
        if self._fixed_range:
            return self._fixed_range
        if self._ranges:
            return self._ranges(self._values((0, 0, self.width, self.height))[0])
        if self.width * self.height <= MEASURED_PIXELS:
            return measure_range([self._values((0, 0, self.width, self.height))[0]])
        across = self.width if self.is_stripped else _MEASURED_SIDE
        windows = _grid(self.width, self.height, across, max(_MEASURED_SIDE**2 // across, 2))
        filled = [window for window in windows if not self.is_blank(window)]
        parts, pixels = [], 0
        for index in np.random.default_rng(0).permutation(len(filled)):
            values, valid = self._values(filled[index])
            if valid.any():
                parts.append(values)
                if (pixels := pixels + valid.size) >= MEASURED_PIXELS:
                    break
        return measure_range(parts)

    def _values(self, window: Window) -> tuple[np.ndarray, NDArray[np.bool_]]:
        """The chosen bands (H, W, 1 or 3), masked where they are not to be shown, and where they hold data."""
        left, top, right, bottom = window
        part = (top, bottom), (left, right)
        with open_tiff(self.path) as dataset:
            planes = dataset.read([*self.bands, *self._alphas], window=part)
            hidden = dataset.read_masks(1, window=part) == 0 if self._has_mask else np.False_
        if self._mask_file:
            with open_tiff(self._mask_file) as dataset:
                if dataset.shape != (self.height, self.width):
                    raise InputError("this mask does not have the size of its image; remove it")
                hidden = dataset.read(1, window=part) == 0
        values = planes[: len(self.bands)]
        invalid = ~np.isfinite(values) | hidden
        if self._nodata is not None:
            with np.errstate(over="ignore"):
                invalid |= values == self._nodata
        if self._alphas:
            invalid |= planes[-1] == 0
        # 8-bit values stay under nodata and alpha: nodata is often plain white, and GDAL calls any fourth band alpha.
        mask = np.broadcast_to(hidden, values.shape) if self._dtype == np.uint8 else invalid
        return np.ma.array(values, mask=mask if mask.any() else np.ma.nomask).transpose(1, 2, 0), ~invalid.all(axis=0)

    def _render(self, values: np.ndarray, out: NDArray[np.uint8]) -> None:
        if self._palette is not None:
            out[:] = self._palette.take(values[..., 0], axis=0, mode="clip")
            return
        if self._dtype != np.uint8:
            levels = stretch(values, self.value_range)
        else:
            levels = np.ma.filled(values, 0) if self._bits == 8 else stretch(values, (0, 2**self._bits - 1))
        levels = ~levels if self._inverted else levels
        cv2.merge([levels[..., band % len(self.bands)] for band in (2, 1, 0)], out)

    @functools.cached_property
    def _blank_kinds(self) -> NDArray[np.int8]:
        """For each block, a number that blocks of the same flat value share, or 0.

        Equal bytes decode alike, so each kind of blank block is decoded once, however often it is repeated.
        """
        rows, columns = math.ceil(self.height / self.block_height), math.ceil(self.width / self.block_width)
        kinds = np.zeros((rows, columns), np.int8)
        if kinds.size > _MAX_INDEXED_BLOCKS:
            return kinds
        known: dict[tuple[bytes, ...], int] = {}
        flat_values: dict[bytes, int] = {}
        bands = self.bands if self._by_band else (1,)
        with open_tiff(self.path) as dataset, self.path.open("rb", buffering=0) as file:
            # A flat block compresses far better than any picture, so larger ones are not even looked at.
            most_bytes = self.block_height * self.block_width * dataset.count * self._dtype.itemsize // 50 + 64
            for row, column in np.ndindex(rows, columns):
                places = [_block_place(dataset, band, row, column) for band in bands]
                if any(size > most_bytes for _, size in places):
                    continue
                stored = tuple((file.seek(offset), file.read(size))[1] if size else b"" for offset, size in places)
                if (kind := known.get(stored)) is None:
                    left, top = column * self.block_width, row * self.block_height
                    right, bottom = min(left + self.block_width, self.width), min(top + self.block_height, self.height)
                    values = np.asarray(self._values((left, top, right, bottom))[0]).transpose(2, 0, 1)
                    bits, kind = np.ascontiguousarray(values).view(f"u{values.itemsize}"), 0  # NaN equals no number
                    if (bits == bits[:, :1, :1]).all() and len(flat_values) < _MAX_BLANK_KINDS:
                        kind = known[stored] = flat_values.setdefault(bits[:, 0, 0].tobytes(), len(flat_values) + 1)
                kinds[row, column] = kind
        return kinds


def _block_place(dataset: rasterio.DatasetReader, band: int, row: int, column: int) -> tuple[int, int]:
    """A block's offset and size in the file. A sparse file does not store its empty blocks."""
    offset = dataset.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band)
    return (int(offset), int(dataset.get_tag_item(f"BLOCK_SIZE_{column}_{row}", "TIFF", band))) if offset else (0, 0)


def _colour_bands(names: list[str | None]) -> tuple[int, ...] | None:
    lowered = [str(name).lower() for name in names]
    return tuple(lowered.index(colour) + 1 for colour in _COLOURS) if set(_COLOURS) <= set(lowered) else None


def _grid(width: int, height: int, across: int, down: int) -> Iterator[Window]:
    for top in range(0, height, down):
        for left in range(0, width, across):
            yield left, top, min(left + across, width), min(top + down, height)
