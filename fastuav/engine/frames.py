"""Images on their way to the network: found, decoded and resized ahead of it."""

import copy
import functools
import glob
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fastuav.data.images import image_size, list_images, read_image, resize, to_bgr8
from fastuav.errors import InputError

Image = Path | np.ndarray
Source = str | os.PathLike[str] | np.ndarray | Iterable["Source"]
"""An image file, a folder, a pattern such as `frames/*.jpg`, an HWC BGR array, or several of these."""

_T = TypeVar("_T")
_R = TypeVar("_R")
_THREADS = min(os.cpu_count() or 1, 8)


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]
    """(H, W, 3) BGR, at full size or already resized for the network."""
    width: int
    """Of the upright, full-size image; `height` likewise."""
    height: int
    path: Path | None


def expand(source: Source) -> Iterator[Image]:
    """Each image that `source` names."""
    if isinstance(source, np.ndarray):
        yield source
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_file():
            yield path
        elif path.is_dir():
            if not (
                images := list_images(path) or (list_images(path / "images") if (path / "images").is_dir() else [])
            ):
                raise InputError(f"{path} holds no images; name the folder that they lie in")
            yield from images
        elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207 - it may be absolute
            in_folder = functools.cache(lambda folder: set(list_images(folder)))
            if not (images := [match for match in matches if match in in_folder(match.parent)]):
                raise InputError(f"no image matches {path}")
            yield from images
        else:
            raise InputError(f"{path}: no such file or folder; name an image, a folder or a pattern")
    elif isinstance(source, Iterable) and not hasattr(source, "shape") and not isinstance(source, bytes):
        for part in source:
            # A camera or a video reader may fill the same array again while its last content waits for the network.
            reusable = isinstance(part, np.ndarray) and not isinstance(source, Sequence)
            yield from expand(copy.copy(part) if reusable else part)
    else:
        raise InputError(f"a source is a path, an HWC BGR NumPy array or a list of them; got {type(source).__name__}")


def load_frame(image: Image, long_side: int | None) -> Frame:
    if isinstance(image, Path):
        return Frame(read_image(image, long_side), *image_size(image), image)
    pixels = to_bgr8(image)
    return Frame(resize(pixels, long_side) if long_side else pixels, pixels.shape[1], pixels.shape[0], None)


def ahead(work: Callable[[_T], _R], items: Iterable[_T], lead: int) -> Iterator[_R]:
    """`map`, on threads that keep a bounded number of results ready: `lead`, and one for each thread."""
    threads = ThreadPoolExecutor(_THREADS)
    pending: deque[Future[_R]] = deque()
    try:
        for item in items:
            pending.append(threads.submit(work, item))
            if len(pending) > lead + _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)
