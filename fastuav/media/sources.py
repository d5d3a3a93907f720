"""What a user may predict on, sorted into image files, arrays and videos."""

import functools
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fastuav.data.folders import IMAGE_SUFFIXES, files_in
from fastuav.data.images import stretch, to_bgr8
from fastuav.errors import InputError
from fastuav.media.frames import Source

VIDEO_SUFFIXES = (
    ".3gp", ".asf", ".avi", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4",
    ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv",
)  # fmt: skip
_SCHEMES = ("http", "https", "rtmp", "rtmps", "rtp", "rtsp", "rtsps", "srt", "tcp", "udp")
_URL = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+]+):/+(.*)", re.DOTALL)  # a Path has made one slash of two
_URL_PARTS = re.compile(r"((?:\[[\w:.]+\]|[\w.-]*)(?::[0-9]+)?)([^?#=&;]*/)?([\w.-]*)")  # host, folder and file
_CAMERA = re.compile(r"[0-9]{1,4}|/dev/(video[0-9]+|v4l/.+)")
_ONE_SOURCE = str | os.PathLike | int | np.integer | np.ndarray | Image.Image | torch.Tensor


class Video(NamedTuple):
    """A video file, a camera or a stream."""

    address: Path | int | str
    """What opens it. A URL may hold a password, so this is never shown."""
    name: str
    """What messages and tables call it."""
    stem: str
    """What its results' files are named after."""
    camera: bool = False

    def __repr__(self) -> str:
        return f"Video({self.name!r})"

    @property
    def path(self) -> Path | None:
        return self.address if isinstance(self.address, Path) else None


Item = Path | NDArray[np.uint8] | Video


def is_listed(source: Source) -> bool:
    """Whether all of `source` is known now, which is not so of a generator."""
    if isinstance(source, _ONE_SOURCE | bytes):
        return True
    return isinstance(source, Sequence) and all(map(is_listed, source))


def expand(source: Source, fail: Callable[[InputError], None], copy: bool = False) -> Iterator[Item]:
    """Each image and video that `source` names. A part of it that is neither goes to `fail`."""
    several = isinstance(source, Iterable) and not isinstance(source, str | bytes) and not hasattr(source, "shape")
    if isinstance(source, Iterable) and several:
        for part in source:
            # A generator may fill the same array again while its last content waits for the network.
            yield from expand(part, fail, copy or not isinstance(source, Sequence))
        return
    try:
        yield from _items(source, copy)
    except InputError as error:
        fail(error)


def _items(source: Any, copy: bool) -> Iterable[Item]:
    if isinstance(source, np.ndarray):
        return [to_bgr8(source.copy() if copy else source)]
    if isinstance(source, Image.Image):
        return [_from_pillow(source)]
    if isinstance(source, torch.Tensor):
        return map(_from_tensor, source if source.ndim == 4 else [source])
    if isinstance(source, int | np.integer) and _CAMERA.fullmatch(str(source)):
        return [_camera(str(source))]
    if isinstance(source, str | os.PathLike):
        return _named(os.fspath(source))
    raise InputError(
        "a source is a path, a URL, a camera's number from 0, a NumPy array, a PIL image, a tensor or a list of them;"
        f" got {type(source).__name__}"
    )


def _named(name: str) -> list[Item]:
    if url := _URL.fullmatch(name):
        return [_stream(name, url[1].lower(), url[2])]
    path = Path(name).expanduser()
    if path.is_file():
        files = [path]
    elif path.is_dir():
        files = _media_in(path)
        if not any(file.suffix.lower() in IMAGE_SUFFIXES for file in files):
            files = _media_in(path / "images") + files
        if not files:
            raise InputError(f"{path} holds no images or videos; name the folder that they lie in")
    elif _CAMERA.fullmatch(name):
        return [_camera(name)]
    elif matches := sorted(map(Path, glob.glob(str(path), recursive=True))):  # noqa: PTH207 - it may be absolute
        in_folder = functools.cache(lambda folder: set(_media_in(folder)))
        if not (files := [match for match in matches if match in in_folder(match.parent)]):
            raise InputError(f"no image or video matches {path}")
    else:
        # What stands before an @ may be the password of a URL that lacks its scheme.
        shown = re.sub(r":[^\\].*@", ":...@", str(path))
        raise InputError(f"{shown}: no such file or folder; name an image, a video, a folder, a pattern or a URL")
    return [Video(file, str(file), file.stem) if file.suffix.lower() in VIDEO_SUFFIXES else file for file in files]


def _media_in(folder: Path) -> list[Path]:
    return [folder / name for name in files_in(folder) if name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES)]


def _camera(name: str) -> Video:
    stem = f"camera-{Path(name).name}"
    return Video(int(name), f"camera {name}", stem, True) if name.isdecimal() else Video(name, name, stem, True)


def _stream(url: str, scheme: str, rest: str) -> Video:
    """Named by its host and any file's name alone: cameras take passwords and keys in every other part of a URL."""
    login, _, rest = rest.rpartition("@")
    if re.search(r"/.*[?=]|\?.*=", login):  # that @ may be within a password that follows the host
        rest = ""
    host, folder, file = _URL_PARTS.match(rest).groups("")  # type: ignore[union-attr]
    file = file if folder and file.lower().endswith(VIDEO_SUFFIXES + IMAGE_SUFFIXES) else ""
    name = f"{scheme}://{host or '...'}" + (f"/{'' if folder == '/' else '.../'}{file}" if file else "")
    if scheme not in _SCHEMES or not url.startswith(f"{scheme}://"):
        raise InputError(f"{name}: a stream's URL is text that starts with one of {'://, '.join(_SCHEMES)}://")
    return Video(url, name, Path(file).stem or re.sub(r"[^\w.]+", "-", f"{scheme}-{host}").strip("-"))


def _from_pillow(image: Image.Image) -> NDArray[np.uint8]:
    """What `read_image` would give for a file of it."""
    try:
        upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith(("I", "F")):
            return to_bgr8(stretch(np.asarray(upright)))
        with_alpha = upright.convert("LA") if upright.mode == "La" else upright
        return to_bgr8(np.asarray(with_alpha.convert("RGBA" if upright.mode in ("P", "RGBa") else "RGB"))[..., 2::-1])
    except (OSError, SyntaxError, ValueError) as error:
        name = getattr(image, "filename", "") or "a PIL image"
        raise InputError(f"{name}: the image cannot be read ({error}); replace or remove it") from None


def _from_tensor(image: torch.Tensor) -> NDArray[np.uint8]:
    if image.ndim != 3 or len(image) not in (1, 3) or not image.numel():
        raise InputError(
            f"an image tensor must be (C, H, W) or (B, C, H, W), C 1 or 3; got one of {tuple(image.shape)}"
        )
    if image.is_floating_point():
        levels = (image.detach().float() * 255).round()
        low, high = map(float, levels.aminmax())
        if not 0 <= low <= high <= 255:
            raise InputError(
                f"a float image tensor must hold 0 to 1; got {low / 255:.3g} to {high / 255:.3g},"
                " so divide it by 255 or undo its normalisation"
            )
        image = levels.to(torch.uint8)
    if image.dtype != torch.uint8:
        raise InputError(f"an image tensor must be uint8 (0 to 255) or float (0 to 1); got {image.dtype}")
    return np.asarray(cv2.merge(list(image.expand(3, -1, -1).cpu().numpy()[::-1])))
