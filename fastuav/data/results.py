"""Reading any tool's predictions from VisDrone result files or a COCO results JSON."""

import json
from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuav.console import notice
from fastuav.data.dataset import Dataset, Sample, match_names
from fastuav.data.folders import walk
from fastuav.data.formats.layout import label_names
from fastuav.data.formats.text import Rows, read_bytes
from fastuav.data.result_checks import check_box_form, check_numbering
from fastuav.detections import UNSCORED, Detections
from fastuav.errors import InputError

MAX_JSON_BYTES = 4_000_000_000

_VISDRONE_UNSCORED = (0, 11)
_VISDRONE_ROW = "left,top,width,height,score,category,-1,-1"
_COCO_RECORD = '{"image_id": ..., "category_id": ..., "bbox": [left, top, width, height], "score": ...}'


@dataclass(frozen=True, kw_only=True, eq=False)
class _Stated:
    """Detections as the files state them."""

    image: NDArray[np.int64]
    """Indices into the samples."""
    xywh: NDArray[np.float64]
    scores: NDArray[np.float64]
    label: NDArray[np.int64]
    """Indices into `categories` and `names`."""
    categories: list[str]
    names: tuple[str, ...] = ()
    """The class names, if the file has them all."""
    require: Callable[[NDArray[np.bool_], str], None]
    """Raises InputError with the text, and the file and place of the first row that is not valid."""


class _Label(NamedTuple):
    """What a COCO record says besides its box and score. Many records share one."""

    image_id: object
    category_id: object
    file_name: object
    category_name: Any


def read_results(path: str | Path, dataset: Dataset, samples: Sequence[Sample]) -> list[Detections]:
    """Read a folder of VisDrone result files or a COCO results JSON: one `Detections` a sample, in file order."""
    path, dataset = Path(path).expanduser(), _numbered_for(dataset, samples)
    rows = _read_folder(path, samples) if path.is_dir() else _read_json(path, dataset, samples)
    rows.require(rows.xywh[:, 2:].min(axis=1) >= 0, "a size is negative; write left, top, width, height in pixels")
    class_ids = _class_ids(rows, dataset)
    xyxy = np.hstack([rows.xywh[:, :2], rows.xywh[:, :2] + rows.xywh[:, 2:]])
    order = np.argsort(rows.image, kind="stable")
    by_image = np.split(order, rows.image[order].searchsorted(np.arange(len(samples))))[1:]
    results = [
        Detections(
            xyxy=xyxy[own], scores=rows.scores[own], class_ids=class_ids[own], classes=dataset.classes, path=sample.path
        )
        for own, sample in zip(by_image, samples, strict=True)
    ]
    check_box_form(path, results, samples)
    if not rows.names:
        check_numbering(path, results, samples, dataset)
    if missing := sum(not len(found) for found in results):
        notice(f"{path} has no detections for {missing:,} of {len(samples):,} images; their objects count as missed")
    return results


def _read_folder(folder: Path, samples: Sequence[Sample]) -> _Stated:
    files = [folder / name for name in label_names(walk(folder, 0)[folder], ".txt")]
    if not files:
        raise InputError(f"{folder} holds no .txt files; give a folder of VisDrone result files, or a COCO JSON file")
    by_stem = _index([sample.path.stem] for sample in samples)
    images = np.array([_only(by_stem, file.stem, str(file), samples) for file in files])
    rows = Rows([str(file) for file in files], 8, _without_last_columns)
    categories, label = np.unique(rows.values[:, 5], return_inverse=True)
    return _Stated(
        image=images[rows.file_index],
        xywh=rows.values[:, :4],
        scores=rows.values[:, 4],
        label=label,
        categories=list(map(_key, categories.tolist())),
        require=lambda valid, fault: rows.require(valid, lambda _: fault),
    )


def _without_last_columns(row: list[float]) -> list[float]:
    if len(row) != 6:
        raise ValueError(f"expected {_VISDRONE_ROW}, but found {len(row)} numbers; fix or remove the row")
    return [*row, -1, -1]


def _parse_json(path: Path) -> tuple[dict[_Label, int], NDArray[np.float64]]:
    """Each label's first row, and for each record (N, 6) that row of its label, its box and its score.

    Records are taken as they are parsed, since a million of them as dicts would fill a gigabyte.
    """
    first_rows: dict[tuple, int] = {}
    numbers, taken = array("d"), object()

    def take(record: dict[str, Any]) -> object:
        try:
            left, top, width, height = record["bbox"] if isinstance(record["bbox"], list) else []
            label = record["image_id"], record["category_id"], record.get("file_name", ""), record.get("category_name")
            values = float(left), float(top), float(width), float(height), float(record["score"])
            numbers.fromlist([first_rows.setdefault(label, len(numbers) // 6), *values])
        except (KeyError, OverflowError, TypeError, ValueError):
            return record  # part of a record, or a faulty one
        return taken

    data = read_bytes(path, MAX_JSON_BYTES)
    try:
        records = json.loads(data, object_hook=take)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}); give a COCO results file, or a folder of VisDrone result files"
        ) from None
    if not isinstance(records, list) or len(numbers) > 6 * records.count(taken):
        raise InputError(f"{path} is not a COCO results file; give a list of {_COCO_RECORD}")
    for row, record in enumerate(records):
        if record is not taken:
            raise InputError(f"{path}, record {row + 1}: expected {_COCO_RECORD}; got {json.dumps(record)[:200]}")
    return {_Label(*label): row for label, row in first_rows.items()}, np.frombuffer(numbers).reshape(-1, 6)


def _read_json(path: Path, dataset: Dataset, samples: Sequence[Sample]) -> _Stated:
    def place(row: int) -> str:
        return f"{path}, record {row + 1}"

    def require(valid: NDArray[np.bool_], fault: str) -> None:
        if not valid.all():
            raise InputError(f"{place(int(valid.argmin()))}: {fault}")

    labels, table = _parse_json(path)
    ids, categories = [_key(each.image_id) for each in labels], [_key(each.category_id) for each in labels]
    by_id = _index([] if sample.image_id is None else [_key(sample.image_id)] for sample in samples)
    by_name = _index({sample.path.name} | _stem_ids(sample.path.stem) for sample in samples)
    names = [str(each.file_name) for each in labels]
    if _is_from_ultralytics(ids, names):
        ids, index = [Path(name).stem for name in names], _index([sample.path.stem] for sample in samples)
        known = {*dataset.category_ids, *dataset.unscored_category_ids}
        if "0" not in categories and known == set(range(len(known))):
            notice(f"{path} is in Ultralytics' form, which counts from 1: its category 1 is the data set's 0")
            from_zero = {str(category + 1): str(category) for category in range(len(known))}
            categories = [from_zero.get(category, category) for category in categories]
    else:  # one index for the whole file: to mix ids and names would swap images silently
        # Where both would do, as with files 1.jpg, 2.jpg, ..., text is a name unless the labels' ids are text too.
        kinds = {type(each.image_id) for each in labels}, {type(sample.image_id) for sample in samples}
        likelier_first = (by_name, by_id) if str in kinds[0] - kinds[1] else (by_id, by_name)
        index = max(likelier_first, key=lambda index: len(index.keys() & ids))
    images = [_only(index, key, place(row), samples) for key, row in zip(ids, labels.values(), strict=True)]
    require(
        np.asarray(np.isfinite(table).all(axis=1)), "the box and the score must be finite; fix or remove the record"
    )
    label = np.searchsorted(list(labels.values()), table[:, 0])
    classes = tuple(each.category_name for each in labels)
    return _Stated(
        image=np.array(images, np.int64)[label],
        xywh=table[:, 1:5],
        scores=table[:, 5],
        label=label,
        categories=categories,
        names=classes if all(isinstance(name, str) for name in classes) else (),
        require=require,
    )


def _key(identifier: object) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _stem_ids(stem: str) -> set[str]:
    """What a tool that has no id for an image calls it: the file's stem, as a number if it is one."""
    return {stem, str(int(stem))} if stem.isdecimal() else {stem}


def _is_from_ultralytics(ids: list[str], names: list[str]) -> bool:
    images = set(zip(ids, names, strict=True))
    return bool(images) and all(name and key in _stem_ids(Path(name).stem) for key, name in images)


def _index(keys_of_samples: Iterable[Iterable[str]]) -> dict[str, list[int]]:
    index: dict[str, list[int]] = {}
    for sample, keys in enumerate(keys_of_samples):
        for key in keys:
            index.setdefault(key, []).append(sample)
    return index


def _only(index: dict[str, list[int]], key: str, place: str, samples: Sequence[Sample]) -> int:
    matches = index.get(key)
    if not matches:
        raise InputError(
            f"{place}: the split has no image {key!r}; check that the predictions are for this data set and split"
        )
    if len(matches) > 1:
        first, second = (samples[i].path for i in matches[:2])
        raise InputError(f"{place}: image {key!r} could be {first} or {second}; give the images distinct names")
    return matches[0]


def _numbered_for(dataset: Dataset, samples: Sequence[Sample]) -> Dataset:
    """The data set with the category ids of the split that the samples are from."""
    paths = {sample.path for sample in samples}
    for split, category_ids in dataset.split_category_ids.items():
        if paths <= {sample.path for sample in dataset.splits.get(split, ())}:
            return replace(dataset, category_ids=category_ids)
    return dataset


def _class_ids(rows: _Stated, dataset: Dataset) -> NDArray[np.int64]:
    if rows.names:  # matched by name, as `val` does, whatever the numbers
        places = match_names(rows.names, dataset.classes)
        cure = "write the data set's own ids with `predict --data`"
        rows.require(np.array([places.max() >= 0]), f"the data set has no class {rows.names[0]!r}; {cure}")
        if unknown := sorted({name for name, place in zip(rows.names, places.tolist(), strict=True) if place < 0}):
            notice(f"The data set has no class {', '.join(unknown)}: such detections are not scored.")
        return np.where(places < 0, UNSCORED, places)[rows.label]
    unscored = _VISDRONE_UNSCORED if dataset.format == "visdrone" else dataset.unscored_category_ids
    table = {_key(category): UNSCORED for category in unscored}
    table |= {_key(category): index for index, category in enumerate(dataset.category_ids)}
    valid = np.array([category in table for category in rows.categories], bool)[rows.label]
    if not valid.all():
        known = ", ".join(f"{i} ({name})" for i, name in zip(dataset.category_ids, dataset.classes, strict=True))
        category = rows.categories[rows.label[valid.argmin()]]
        rows.require(valid, f"the data set has no category {category}; use its ids: {known}")
    return np.array([table[category] for category in rows.categories], np.int64)[rows.label]
