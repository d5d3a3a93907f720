"""Any tool's predictions in, and ours out, as VisDrone result files or a COCO results JSON."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastuav.console import notice
from fastuav.data.dataset import Dataset, Sample
from fastuav.data.result_checks import check_box_form, check_numbering
from fastuav.detections import Detections
from fastuav.errors import InputError

UNSCORED = -1
"""The class id of VisDrone's categories 0 and 11, which are never scored but use up rows of its cap."""

MAX_FILE_BYTES = 4 << 30

_VISDRONE_ROW = "left,top,width,height,score,category,-1,-1"
_COCO_RECORD = '{"image_id": ..., "category_id": ..., "bbox": [left, top, width, height], "score": ...}'


def visdrone_rows(detections: Detections, category_ids: Sequence[int | str]) -> str:
    """One image's VisDrone result file. Rows go by falling score, because the toolkit counts the first 500."""
    return "".join(
        f"{','.join(map(str, xywh))},{score},{category},-1,-1\n"
        for xywh, score, category in _by_falling_score(detections, category_ids)
    )


def coco_records(
    detections: Detections, image_id: int | str, category_ids: Sequence[int | str]
) -> list[dict[str, Any]]:
    """One image's part of a COCO results JSON."""
    return [
        {"image_id": image_id, "category_id": category, "bbox": xywh, "score": score}
        for xywh, score, category in _by_falling_score(detections, category_ids)
    ]


def _by_falling_score(
    detections: Detections, category_ids: Sequence[int | str]
) -> Iterator[tuple[list[float], float, int | str]]:
    order = np.argsort(-detections.scores, kind="stable")
    order = order[detections.class_ids[order] != UNSCORED]
    xyxy = detections.xyxy.reshape(-1, 4)[order].astype(np.float64).round(4)
    xywh = np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]]).round(4)
    # The shortest decimal that tells a score from its neighbours: fewer digits would make ties, which change AP.
    scores = detections.scores[order].astype(str).astype(np.float64)
    return zip(xywh.tolist(), scores.tolist(), [category_ids[i] for i in detections.class_ids[order]], strict=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Rows:
    """Detections as the files state them."""

    image: NDArray[np.int64]
    """Indices into the samples."""
    xywh: NDArray[np.float64]
    scores: NDArray[np.float64]
    categories: list[str]
    place: Callable[[int], str]
    """Where a row is, for messages."""


def read_results(path: str | Path, dataset: Dataset, samples: Sequence[Sample]) -> list[Detections]:
    """Read a folder of VisDrone result files or a COCO results JSON: one `Detections` a sample, in file order."""
    path = Path(path)
    rows = _read_folder(path, samples) if path.is_dir() else _read_json(path, dataset, samples)
    _check_numbers(rows)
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
    check_numbering(path, results, samples, dataset)
    if missing := sum(not len(found) for found in results):
        notice(f"{path} has no detections for {missing:,} of {len(samples):,} images; their objects count as missed")
    return results


def _read_folder(folder: Path, samples: Sequence[Sample]) -> _Rows:
    files = [file for file in sorted(folder.iterdir()) if file.suffix.lower() == ".txt"]
    by_stem = _index([sample.path.stem] for sample in samples)
    files = [f for f in files if f.stem in by_stem or not (f.name.startswith(".") or f.name == "classes.txt")]
    if not files:
        raise InputError(f"{folder} holds no .txt files; give a folder of VisDrone result files, or a COCO JSON file")
    images, numbers, categories, lines = [], [], [], []
    for file in files:
        image = _only(by_stem[file.stem], file.stem, str(file), samples)
        for line, text in enumerate(_read_text(file).splitlines(), 1):
            separator = ";" if ";" in text else "," if "," in text else None
            if not (content := text.rstrip(",; \t")):
                continue
            try:
                row = [float(cell) for cell in content.split(separator)]
            except ValueError:
                row = []
            if len(row) not in (6, 8):
                raise InputError(f"{file}, line {line}: expected the numbers {_VISDRONE_ROW}; got {text[:100]!r}")
            images.append(image)
            numbers.append(row[:5])
            categories.append(_key(row[5]))
            lines.append((file, line))
    return _rows(images, numbers, categories, lambda row: "{}, line {}".format(*lines[row]))


def _read_json(path: Path, dataset: Dataset, samples: Sequence[Sample]) -> _Rows:
    def place(row: int) -> str:
        return f"{path}, record {row + 1}"

    try:
        records = json.loads(_read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid JSON ({error}); give a COCO results file, or a folder of VisDrone result files"
        ) from None
    if not isinstance(records, list):
        raise InputError(f"{path} is not a COCO results file, which is a list of {_COCO_RECORD}")
    ids, numbers, categories = [], [], []
    for row, record in enumerate(records):
        try:
            left, top, width, height = record["bbox"] if isinstance(record["bbox"], list) else ()
            numbers.append([float(value) for value in (left, top, width, height, record["score"])])
            ids.append(_key(record["image_id"]))
            categories.append(_key(record["category_id"]))
        except (KeyError, OverflowError, TypeError, ValueError):
            raise InputError(f"{place(row)}: expected {_COCO_RECORD}; got {json.dumps(record)[:200]}") from None

    names = [str(record.get("file_name", "")) for record in records]
    if _is_from_ultralytics(ids, names):
        images = _find_images(names, [_by_stem(samples)], samples, place)
        # It numbers classes from 1, whatever the labels do.
        if "0" not in categories and list(dataset.category_ids) == list(range(len(dataset.classes))):
            notice(f"{path} has Ultralytics' form, so its category 1 is read as the data set's 0, and so on")
            from_zero = {str(index + 1): str(index) for index in range(len(dataset.classes))}
            categories = [from_zero.get(category, category) for category in categories]
    else:
        by_id = _index([] if sample.image_id is None else [_key(sample.image_id)] for sample in samples)
        images = _find_images(ids, [by_id, _by_stem(samples)], samples, place)
    return _rows(images, numbers, categories, place)


def _read_text(file: Path) -> str:
    try:
        if file.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{file} is over the limit of {MAX_FILE_BYTES >> 30} GiB; keep fewer detections an image")
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}; check the path of the predictions") from None
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _rows(images: list[int], numbers: list[list[float]], categories: list[str], place: Callable[[int], str]) -> _Rows:
    table = np.array(numbers).reshape(-1, 5)
    return _Rows(
        image=np.array(images, np.int64), xywh=table[:, :4], scores=table[:, 4], categories=categories, place=place
    )


def _key(identifier: object) -> str:
    """One spelling for 7, 7.0 and "7"."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _stem_ids(stem: str) -> set[str]:
    """What a tool that has no id for an image calls it: the file's stem, as a number if it is one."""
    return {stem, str(int(stem))} if stem.isdecimal() else {stem}


def _is_from_ultralytics(ids: list[str], names: list[str]) -> bool:
    images = set(zip(ids, names, strict=True))
    return bool(images) and all(name and key in _stem_ids(PureWindowsPath(name).stem) for key, name in images)


def _index(keys_of_samples: Iterable[Iterable[str]]) -> defaultdict[str, list[int]]:
    index = defaultdict(list)
    for sample, keys in enumerate(keys_of_samples):
        for key in keys:
            index[key].append(sample)
    return index


def _by_stem(samples: Sequence[Sample]) -> defaultdict[str, list[int]]:
    return _index({sample.path.name} | _stem_ids(sample.path.stem) for sample in samples)


def _find_images(
    keys: list[str], indexes: list[defaultdict[str, list[int]]], samples: Sequence[Sample], place: Callable[[int], str]
) -> list[int]:
    """Look every key up in one index, the first that knows most: mixing ids and names would swap images silently."""
    distinct = set(keys)
    index = max(indexes, key=lambda index: len(distinct & index.keys()))
    return [_only(index[key], key, place(row), samples) for row, key in enumerate(keys)]


def _only(matches: list[int], key: str, place: str, samples: Sequence[Sample]) -> int:
    if not matches:
        raise InputError(
            f"{place}: the split has no image {key!r}; check that the predictions are for this data set and split"
        )
    if len(matches) > 1:
        first, second = (samples[i].path for i in matches[:2])
        raise InputError(f"{place}: image {key!r} could be {first} or {second}; give the images distinct names")
    return matches[0]


def _check_numbers(rows: _Rows) -> None:
    faults = {
        "the box and the score must be finite numbers": ~np.isfinite(np.c_[rows.xywh, rows.scores]).all(axis=1),
        "a box is left, top, width, height, and its size cannot be negative": (rows.xywh[:, 2:] < 0).any(axis=1),
    }
    for fault, wrong in faults.items():
        if wrong.any():
            row = int(wrong.argmax())
            raise InputError(f"{rows.place(row)}: {fault}; got {rows.xywh[row].tolist()} with score {rows.scores[row]}")


def _class_ids(rows: _Rows, dataset: Dataset) -> NDArray[np.int64]:
    table = {"0": UNSCORED, "11": UNSCORED} if dataset.format == "visdrone" else {}
    table |= {_key(category): index for index, category in enumerate(dataset.category_ids)}
    for row, category in enumerate(rows.categories):
        if category not in table:
            known = ", ".join(f"{i} ({name})" for i, name in zip(dataset.category_ids, dataset.classes, strict=True))
            raise InputError(f"{rows.place(row)}: the data set has no category {category}; use its own ids: {known}")
    return np.array([table[category] for category in rows.categories], np.int64)
