"""Drawing boxes so that hundreds of tiny ones stay legible: thin lines, a legend, and captions only where they fit."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]

# BGR. Bright and far apart, since aerial scenes are mostly grey, green and brown.
_PALETTE: tuple[Colour, ...] = (
    (48, 48, 255), (0, 165, 255), (0, 255, 255), (80, 255, 60), (255, 255, 0),
    (255, 130, 40), (255, 60, 255), (200, 180, 255), (255, 255, 255), (255, 110, 170),
)  # fmt: skip
_GREY: Colour = (170, 170, 170)
_MAX_CAPTIONED_BOXES = 40
_MAX_LEGEND_ROWS = 12


def class_colour(class_id: int) -> Colour:
    """A class's BGR colour."""
    if class_id < len(_PALETTE):
        return _PALETTE[class_id]
    red, green, blue = colorsys.hsv_to_rgb(class_id * 0.618034 % 1, 0.5 + 0.25 * (class_id % 3), 255)
    return round(blue), round(green), round(red)


def draw_boxes(
    image_bgr: NDArray[np.uint8],
    xyxy: ArrayLike,
    class_ids: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
    ignored_xyxy: ArrayLike | None = None,
) -> NDArray[np.uint8]:
    """A copy of the (H, W, 3) image with (N, 4) boxes in its pixels, and with ignored regions shaded."""
    canvas = np.array(image_bgr, order="C")
    height, width = canvas.shape[:2]
    boxes = _whole_pixels(xyxy, width, height)
    regions = _whole_pixels([] if ignored_xyxy is None else ignored_xyxy, width, height)
    ids: list[int] = np.asarray(class_ids, np.int64).tolist()
    text_size = max(11, round(max(width, height) / 100))

    for left, top, right, bottom in regions:
        canvas[top:bottom, left:right] = image_bgr[top:bottom, left:right] // 2 + 40
    for box in regions:
        _outline(canvas, box, _GREY, 1)
    thickest = max(1, round(max(width, height) / 900))
    for box, class_id in reversed(list(zip(boxes, ids, strict=True))):  # the first, and surest, end up on top
        _outline(canvas, box, class_colour(class_id), min(thickest, max(1, min(box[2:] - box[:2]) // 10)))

    taken = np.zeros((height, width), bool)
    for left, top, right, bottom in boxes:
        taken[top:bottom, left:right] = True
    counts = zip(*np.unique(np.array(ids, np.int64), return_counts=True), strict=True)
    rows = [(f"{classes[index]}: {count}", class_colour(index)) for index, count in sorted(counts, key=lambda c: -c[1])]
    if len(rows) > _MAX_LEGEND_ROWS:
        rows[_MAX_LEGEND_ROWS - 1 :] = [(f"{len(rows) - _MAX_LEGEND_ROWS + 1} more classes", _GREY)]
    _legend(canvas, taken, rows + ([(f"ignored: {len(regions)}", _GREY)] if len(regions) else []), text_size)

    if len(boxes) <= _MAX_CAPTIONED_BOXES:
        suffixes = [""] * len(ids) if scores is None else [f" {score:.2f}" for score in np.asarray(scores)]
        for box, class_id, suffix in zip(boxes, ids, suffixes, strict=True):
            label = render_text(classes[class_id] + suffix, text_size, (0, 0, 0), class_colour(class_id))
            _caption(canvas, taken, box, label)
    return canvas


def render_text(text: str, size: int, colour: Colour, background: Colour) -> NDArray[np.uint8]:
    """One line of text as a BGR image, `size` * 4 // 3 pixels high."""
    text = " ".join(text.split())
    font = _font("".join(sorted(character for character in set(text) if not character.isascii())), size)
    margin, height = size // 4, size * 4 // 3
    image = Image.new("RGB", (round(font.getlength(text)) + 2 * margin, height), background)
    ImageDraw.Draw(image).text((margin, size), text, colour, font, anchor="ls")
    return np.asarray(image)


def _whole_pixels(xyxy: ArrayLike, width: int, height: int) -> NDArray[np.int64]:
    boxes = np.nan_to_num(np.asarray(xyxy, np.float64).reshape(-1, 4))
    return boxes.clip(0, (width, height, width, height)).round().astype(np.int64)


def _outline(canvas: NDArray[np.uint8], box: NDArray[np.int64], colour: Colour, thickness: int) -> None:
    """Draw around the box, not on it, so that an object of a few pixels can still be seen."""
    left, top, right, bottom = box.tolist()
    height, width = canvas.shape[:2]
    for step in range(thickness):
        corner = (max(left - 1 - step, 0), max(top - 1 - step, 0))
        cv2.rectangle(canvas, corner, (min(right + step, width - 1), min(bottom + step, height - 1)), colour)


def _legend(canvas: NDArray[np.uint8], taken: NDArray[np.bool_], rows: list[tuple[str, Colour]], size: int) -> None:
    """Put the legend in the corner where it hides least, unless it would fill a quarter of the image."""
    if not rows:
        return
    lines = []
    for text, colour in rows:
        line = np.pad(render_text(text, size, (255, 255, 255), (0, 0, 0)), ((0, 0), (size, 0), (0, 0)))
        line[size // 4 : size, size // 4 : size] = colour
        lines.append(line)
    width = max(line.shape[1] for line in lines)
    legend = np.vstack([np.pad(line, ((0, 0), (0, width - line.shape[1]), (0, 0))) for line in lines])
    height = len(legend)
    if height > taken.shape[0] or width > taken.shape[1] or 4 * height * width > taken.size:
        return
    corners = [
        np.s_[top : top + height, left : left + width]
        for top in (0, taken.shape[0] - height)
        for left in (0, taken.shape[1] - width)
    ]
    corner = min(corners, key=lambda corner: int(taken[corner].sum()))
    canvas[corner] = np.maximum(canvas[corner] // 4, legend)
    taken[corner] = True


def _caption(
    canvas: NDArray[np.uint8], taken: NDArray[np.bool_], box: NDArray[np.int64], label: NDArray[np.uint8]
) -> None:
    """Put the label above or below its box, if it hides no box and no other text there."""
    height, width = label.shape[:2]
    left = min(max(box[0] - 1, 0), taken.shape[1] - width)
    for top in (box[1] - 1 - height, box[3] + 1):
        place = np.s_[top : top + height, left : left + width]
        if left >= 0 and 0 <= top <= taken.shape[0] - height and not taken[place].any():
            canvas[place], taken[place] = label, True
            return


@lru_cache(maxsize=256)
def _font(characters: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(_font_file(characters), size)


@lru_cache(maxsize=256)
def _font_file(characters: str) -> str:
    """The DejaVu Sans that Matplotlib ships or, for characters that it lacks, the installed font with most of them."""
    from matplotlib import get_data_path

    default = f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf"
    if not characters or _coverage(default, characters) == len(characters):
        return default
    plain_first = sorted(
        _installed_fonts(), key=lambda file: ("bold" in file.lower(), "sans" not in file.lower(), file)
    )
    best, most = default, 0
    for file in plain_first:
        if (covered := _coverage(file, characters + "a0")) > most:
            best, most = file, covered
        if most == len(characters) + 2:
            break
    return best


@lru_cache(maxsize=1)
def _installed_fonts() -> list[str]:
    from matplotlib.font_manager import findSystemFonts

    # These have a glyph for everything, but it is a placeholder, or a bitmap of one size.
    return [file for file in findSystemFonts() if not any(name in file.lower() for name in ("lastresort", "emoji"))]


def _coverage(file: str, characters: str) -> int:
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(file)
    except (OSError, RuntimeError):
        return 0
    return sum(font.get_char_index(ord(character)) != 0 for character in characters)
