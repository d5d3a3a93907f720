"""Writing predictions to a folder, never over a file that is already there."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fastuav.data.formats import visdrone
from fastuav.data.images import read_image, to_bgr8, write_image
from fastuav.data.load import load_dataset
from fastuav.data.results import coco_records, visdrone_rows
from fastuav.detections import Detections
from fastuav.draw import draw_boxes
from fastuav.engine.files import output_folder, refuse_existing, write_atomically
from fastuav.engine.weights import Weights
from fastuav.errors import InputError

_SUFFIXES = {"image": ".jpg", "visdrone": ".txt"}


class Writer:
    """Writes the results of `images` in one format. It refuses at once if a file of that name exists."""

    def __init__(
        self,
        images: Sequence[Path | np.ndarray],
        kind: str,
        out: str | Path | None,
        weights: Weights,
        data: str | None,
    ) -> None:
        self._images, self._kind = images, kind
        self._names = list(_distinct(image.stem if isinstance(image, Path) else "image" for image in images))
        self._image_ids: Sequence[int | str] = self._names
        self._category_ids: Sequence[int | str] = weights.category_ids
        if kind == "coco" and data:
            self._image_ids, self._category_ids = _coco_ids(images, self._names, weights.classes, data)
        elif kind == "visdrone" and {name.casefold() for name in weights.classes} <= set(visdrone.CLASSES):
            # Weights that were trained on a converted copy of VisDrone number its classes in another way.
            self._category_ids = [visdrone.CLASSES.index(name.casefold()) + 1 for name in weights.classes]
        self._records: list[dict[str, object]] = []
        self.folder = output_folder(out, "predict")
        for index in range(len(images)):
            refuse_existing(self._file(index))

    def _file(self, index: int) -> Path:
        return self.folder / (
            "predictions.json" if self._kind == "coco" else self._names[index] + _SUFFIXES[self._kind]
        )

    def add(self, index: int, found: Detections) -> None:
        if self._kind == "coco":
            self._records += coco_records(found, self._image_ids[index], self._category_ids)
        elif self._kind == "visdrone":
            self._file(index).write_text(visdrone_rows(found, self._category_ids), encoding="utf-8")
        else:
            image = self._images[index]
            pixels = read_image(image) if isinstance(image, Path) else to_bgr8(image)
            write_image(self._file(index), draw_boxes(pixels, found.xyxy, found.class_ids, found.classes, found.scores))

    def finish(self) -> None:
        if self._kind == "coco":
            write_atomically(self._file(0), json.dumps(self._records).encode())


def _distinct(stems: Iterable[str]) -> Iterator[str]:
    """The stems, with -2, -3, ... after repeats. Case is ignored, as some file systems do."""
    stems = list(stems)
    reserved, taken = {stem.casefold() for stem in stems}, set()
    numbers: dict[str, Iterator[int]] = {}
    for stem in stems:
        name = stem
        while name.casefold() in taken or (name != stem and name.casefold() in reserved):
            name = f"{stem}-{next(numbers.setdefault(stem, itertools.count(2)))}"
        taken.add(name.casefold())
        yield name


def _coco_ids(
    images: Sequence[Path | np.ndarray], names: list[str], classes: tuple[str, ...], data: str
) -> tuple[list[int | str], list[int | str]]:
    """The ids that the data set's own label file has for the images and for the classes."""
    dataset = load_dataset(data)
    known = {sample.path.resolve(): (split, sample) for split, part in dataset.splits.items() for sample in part}
    image_ids, split = [], ""
    for image, name in zip(images, names, strict=True):
        if not isinstance(image, Path) or image.resolve() not in known:
            raise InputError(f"{image if isinstance(image, Path) else 'an array'} is no image of {data}")
        split, sample = known[image.resolve()]
        image_ids.append(name if sample.image_id is None else sample.image_id)
    places = dataset.places_of(classes)
    if (places < 0).any():
        raise InputError(f"{data} has no class {classes[places.argmin()]!r}, so its boxes would have no category id")
    return image_ids, [dataset.split_category_ids.get(split, dataset.category_ids)[place] for place in places]
