"""Writes pictures into this folder, small enough for a repository."""

import io
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image
from PIL.PngImagePlugin import PngInfo

FOLDER = Path(__file__).parent
_MAX_BYTES = 150_000


def render(figure: Figure, dpi: int) -> Image.Image:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=dpi)
    return Image.open(content).convert("RGB")


def save_diagram(figure: Figure, name: str, description: str = "") -> None:
    """As a PNG with a palette. `description` goes into the file's metadata."""
    metadata = PngInfo()
    metadata.add_text("Description", description)
    image = render(figure, dpi=140).quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    image.save(FOLDER / f"{name}.png", optimize=True, pnginfo=metadata)


def save_photo(image: Image.Image, name: str) -> None:
    """As the best JPEG that fits. Colour keeps its full resolution, or thin lines would turn grey."""
    path = FOLDER / f"{name}.jpg"
    for quality in range(90, 0, -5):
        image.save(path, quality=quality, subsampling="4:4:4", optimize=True)
        if path.stat().st_size <= _MAX_BYTES:
            return
