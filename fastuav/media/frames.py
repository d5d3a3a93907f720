"""Images on their way to the network: decoded and resized ahead of it, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from fastuav.data.images import image_size, read_image, resize, to_bgr8

Image = Path | np.ndarray
Source = str | os.PathLike[str] | int | np.ndarray | PIL.Image.Image | torch.Tensor | Iterable["Source"]
"""An image or video file, a folder, a pattern, a camera's number, a stream's URL, an HWC BGR array, a PIL image, a
CHW or BCHW RGB tensor, or several of these."""

_T = TypeVar("_T")
_R = TypeVar("_R")
_THREADS = min(os.cpu_count() or 1, 8)
_MAX_BYTES_AHEAD = 2**29
_MAX_UPLOAD_BYTES = 2**25  # a little more than a 4K frame


class Frame(NamedTuple):
    pixels: NDArray[np.uint8]
    """(H, W, 3) BGR, at full size or already resized for the network."""
    width: int
    """Of the upright, full-size image; `height` likewise."""
    height: int
    path: Path | None


def load_frame(image: Image, long_side: int | None, resize_later: bool = False) -> Frame:
    """A file or a BGR array at `long_side`. `resize_later` leaves any but a huge array to the network's device."""
    if isinstance(image, Path):
        return Frame(read_image(image, long_side), *image_size(image), image)
    image = to_bgr8(image)
    later = resize_later and image.nbytes <= _MAX_UPLOAD_BYTES
    return Frame(resize(image, long_side) if long_side and not later else image, image.shape[1], image.shape[0], None)


def ahead(
    work: Callable[[_T], _R],
    items: Iterable[_T],
    lead: int,
    weigh: Callable[[_T], int] = lambda _: 0,
    threads: int = _THREADS,
) -> Generator[_R, None, None]:
    """`map`, on threads that keep a bounded number of results ready: `lead`, and one for each thread.

    `weigh` gives the bytes that an item's work takes. Fewer are then ready where they are large, down to one.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[tuple[Future[_R], int]] = deque()
    try:
        for item in items:
            weight = weigh(item)
            while pending and weight + sum(each for _, each in pending) > _MAX_BYTES_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(work, item), weight))
            if len(pending) > lead + threads:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)
