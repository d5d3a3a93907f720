"""Writing predictions to a folder, never over a file that is already there."""

import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastuav.data.dataset import Sample
from fastuav.data.formats import visdrone
from fastuav.data.images import read_image, to_bgr8, write_image
from fastuav.data.load import load_dataset
from fastuav.data.results import coco_records, visdrone_rows
from fastuav.detections import Detections
from fastuav.draw import draw_boxes
from fastuav.engine.files import output_folder, refuse_existing, write_atomically
from fastuav.engine.frames import Image
from fastuav.engine.weights import Weights
from fastuav.errors import InputError


class Entry(NamedTuple):
    """An image, and how its result will be written."""

    image: Image
    file: Path
    image_id: int | str
    category_ids: Sequence[int | str]


class Writer:
    """Writes results in one format. With `data`, images and classes get the ids of that data set's label files."""

    def __init__(self, kind: str, out: str | Path | None, weights: Weights, data: str | None) -> None:
        self._kind, self._out = kind, out
        self._taken: set[str] = set()
        self._numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))
        self._records: dict[Path, list[dict[str, object]]] = defaultdict(list)
        self._category_ids: Sequence[int | str] = weights.category_ids
        if kind == "visdrone" and {name.casefold() for name in weights.classes} <= set(visdrone.CLASSES):
            # Weights that were trained on a converted copy of VisDrone number its classes in another way.
            self._category_ids = [visdrone.CLASSES.index(name.casefold()) + 1 for name in weights.classes]
        self._labelled = _labelled_images(data, weights.classes) if data else None

    @functools.cached_property
    def folder(self) -> Path:
        return output_folder(self._out, "predict")

    def claim(self, image: Image) -> Entry:
        """Give `image` a name of its own, with -2, -3, ... after a repeat. Refuses a file that exists."""
        name = stem = image.stem if isinstance(image, Path) else "image"
        while name.casefold() in self._taken:  # some file systems ignore case
            name = f"{stem}-{next(self._numbers[stem])}"
        self._taken.add(name.casefold())

        image_id, category_ids = None, self._category_ids
        if self._labelled is not None:
            if not isinstance(image, Path) or image.resolve() not in self._labelled:
                raise InputError(f"{image if isinstance(image, Path) else 'an array'} is no image of the --data set")
            sample, category_ids = self._labelled[image.resolve()]
            image_id = sample.image_id
        file = self.folder / {"image": f"{name}.jpg", "visdrone": f"{name}.txt", "coco": "predictions.json"}[self._kind]
        refuse_existing(file)
        return Entry(image, file, name if image_id is None else image_id, category_ids)

    def add(self, entry: Entry, found: Detections) -> None:
        if self._kind == "coco":
            self._records[entry.file] += coco_records(found, entry.image_id, entry.category_ids)
        elif self._kind == "visdrone":
            entry.file.write_text(visdrone_rows(found, entry.category_ids), encoding="utf-8")
        else:
            pixels = to_bgr8(entry.image) if isinstance(entry.image, np.ndarray) else read_image(entry.image)
            write_image(entry.file, draw_boxes(pixels, found.xyxy, found.class_ids, found.classes, found.scores))

    def finish(self) -> None:
        for file, records in self._records.items():
            write_atomically(file, json.dumps(records).encode())


def _labelled_images(data: str, classes: tuple[str, ...]) -> dict[Path, tuple[Sample, list[int | str]]]:
    """For each image of a data set, its sample and the ids that its label file has for `classes`."""
    dataset = load_dataset(data)
    places = dataset.places_of(classes)
    if (places < 0).any():
        raise InputError(f"{data} has no class {classes[places.argmin()]!r}, so its boxes would have no category id")
    labelled: dict[Path, tuple[Sample, list[int | str]]] = {}
    for split, samples in dataset.splits.items():
        category_ids = [dataset.split_category_ids.get(split, dataset.category_ids)[place] for place in places]
        labelled |= {sample.path.resolve(): (sample, category_ids) for sample in samples}
    return labelled
