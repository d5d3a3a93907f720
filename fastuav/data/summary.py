"""What `fastuav inspect` shows of a data set: statistics, a printed report, and a sheet of labelled images."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fastuav.data.dataset import Dataset, Sample
from fastuav.data.images import read_image
from fastuav.data.overlap import describe_overlap, find_overlap
from fastuav.data.regions import holds_maps
from fastuav.draw import draw_boxes, render_text
from fastuav.errors import InputError

# An object's size is the square root of its box's area.
_SIZE_BINS = {"under 4": 4, "4 to 8": 8, "8 to 16": 16, "16 to 32": 32, "32 to 96": 96, "96 and more": math.inf}
_TOO_SMALL = 8  # pixels: the smallest stride of a detector without P2
_TOO_MANY = 0.25
_LARGER_SIZES = (960, 1280, 1536, 1920)
_SHEET_COLUMNS, _SHEET_IMAGES, _SHEET_SIDE = 3, 9, 800


def summarize(dataset: Dataset, imgsz: int = 640) -> dict[str, Any]:
    """The data set in plain values, ready for JSON. What depends on unknown image sizes is None."""
    if imgsz < 1:
        raise InputError(f"the image size must be 1 or more; got {imgsz}")
    tile = holds_maps(dataset)
    splits = {name: _summarize_split(samples, dataset.classes, imgsz, tile) for name, samples in dataset.splits.items()}
    overlap = _overlap_by_split(dataset)
    advice = ([] if tile else _size_advice(next(iter(dataset.splits.values())), imgsz)) + _split_advice(splits)
    return {
        "path": str(dataset.path),
        "format": dataset.format,
        "protocol": dataset.protocol,
        "classes": list(dataset.classes),
        "category_ids": list(dataset.category_ids),
        "imgsz": imgsz,
        "tile": tile,
        "splits": {
            name: split | {"box_area": None} if dataset.format == "yolo" and split["sizes"] is None else split
            for name, split in splits.items()
        },
        "dropped": [asdict(item) for item in dataset.dropped],
        "unused": [asdict(item) for item in dataset.unused],
        "overlap": overlap,
        "advice": advice + [line for name, found in overlap.items() for line in describe_overlap(name, found)],
    }


def report(summary: dict[str, Any]) -> RenderableType:
    """What `summarize` gave, as tables."""
    splits = list(summary["splits"].values())

    def table(heading: str, rows: dict[str, list[str]]) -> Table:
        grid = Table(heading, box=None, pad_edge=False)
        for name in summary["splits"]:
            grid.add_column(name, justify="right")
        for label, cells in rows.items():
            grid.add_row(Text(label), *cells)
        return grid

    counts = {key.replace("_", " "): [f"{split[key]:,}" for split in splits] for key in _counted(splits)}
    for key in ("median", "max"):
        counts[f"objects an image, {key}"] = [f"{split['objects_per_image'][key]:g}" for split in splits]
    classes = {name: [f"{split['per_class'][name]:,}" for split in splits] for name in summary["classes"]}
    parts: list[RenderableType] = [
        Text(f"{summary['path']}: {summary['format']} format, scored by the {summary['protocol']} protocol"),
        table("split", counts),
        table("objects by class", classes),
    ]
    if all(split["sizes"] for split in splits):
        sizes = {
            f"{name} px": [f"{split['sizes']['counts'][name] / max(split['objects'], 1):.0%}" for split in splits]
            for name in _SIZE_BINS
        }
        sizes["median, px"] = [f"{split['sizes']['median']:.1f}" for split in splits]
        parts.append(
            table("object size in tiles" if summary["tile"] else f"object size at {summary['imgsz']} px", sizes)
        )
    if summary["dropped"]:
        lines = [f"  {item['split']}, {item['reason']}: {item['count']:,}" for item in summary["dropped"]]
        parts.append(Text("\n".join(["Dropped", *lines])))
    parts += map(Text, summary["advice"])
    return Group(*(piece for part in parts for piece in (Text(), part)))


def label_sheet(dataset: Dataset) -> NDArray[np.uint8]:
    """Up to nine images, spread over the splits, with their labels. A missing image is drawn as a grey field."""
    share = math.ceil(_SHEET_IMAGES / len(dataset.splits))
    chosen = []
    for name, samples in dataset.splits.items():
        labelled = [sample for sample in samples if sample.has_image and len(sample.class_ids)] or samples
        spread = np.linspace(0, len(labelled) - 1, min(share, len(labelled))).round().astype(int)
        chosen += [(name, labelled[index]) for index in spread]
    cells = [_cell(name, sample, dataset.classes) for name, sample in chosen[:_SHEET_IMAGES]]

    width = max(cell.shape[1] for cell in cells) + 4
    rows = []
    for start in range(0, len(cells), _SHEET_COLUMNS):
        row = cells[start : start + _SHEET_COLUMNS]
        strip = np.zeros((max(map(len, row)) + 4, width * min(len(cells), _SHEET_COLUMNS), 3), np.uint8)
        for column, cell in enumerate(row):
            strip[: len(cell), column * width : column * width + cell.shape[1]] = cell
        rows.append(strip)
    return np.vstack(rows)


def _overlap_by_split(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """One search serves all splits, so that each training image is decoded once."""
    scored = {
        name: samples for name, samples in dataset.splits.items() if name != "train" and "train" in dataset.splits
    }
    found = find_overlap(dataset.splits.get("train", ()), [*chain(*scored.values())], near_duplicates=True)
    paths = {name: {str(sample.path) for sample in samples} for name, samples in scored.items()}
    return {
        name: {"images": len(samples)}
        | {key: sorted(paths[name] & {*found[key]}) for key in ("copies", "near_duplicates")}
        for name, samples in scored.items()
    }


def _summarize_split(samples: Sequence[Sample], classes: Sequence[str], imgsz: int, tile: bool) -> dict[str, Any]:
    counts = np.array([len(sample.class_ids) for sample in samples])
    by_class = np.bincount(np.concatenate([sample.class_ids for sample in samples]), minlength=len(classes))
    sizes = None
    if all(sample.has_size for sample in samples):
        long_sides = np.repeat([max(sample.width, sample.height) for sample in samples], counts) if tile else imgsz
        sides = _relative_sizes(samples) * long_sides
        binned = np.histogram(sides, [0, *_SIZE_BINS.values()])[0].tolist()
        sizes = {
            "median": float(np.median(sides)) if len(sides) else 0.0,
            "counts": dict(zip(_SIZE_BINS, binned, strict=True)),
        }
    return {
        "images": len(samples),
        "objects": int(counts.sum()),
        "ignored_regions": sum(len(sample.ignored_xyxy) for sample in samples),
        "box_area": float(_areas(samples).sum()),
        "background_images": int((counts == 0).sum()),
        "missing_images": sum(not sample.has_image for sample in samples),
        "per_class": dict(zip(classes, by_class.tolist(), strict=True)),
        "objects_per_image": {
            "median": float(np.median(counts)),
            "mean": float(counts.mean()),
            "max": int(counts.max()),
        },
        "sizes": sizes,
    }


def _areas(samples: Sequence[Sample]) -> NDArray[np.float64]:
    boxes = np.concatenate([sample.boxes_xyxy for sample in samples])
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _relative_sizes(samples: Sequence[Sample]) -> NDArray[np.float64]:
    """Each object's size as a share of its image's longer side."""
    long_sides = [max(sample.width, sample.height) for sample in samples]
    return np.sqrt(_areas(samples)) / np.repeat(long_sides, [len(sample.class_ids) for sample in samples])


def _size_advice(samples: Sequence[Sample], imgsz: int) -> list[str]:
    sizes = _relative_sizes(samples)
    if not len(sizes) or not all(sample.has_size for sample in samples):
        return []
    shares = {size: (sizes * size < _TOO_SMALL).mean() for size in (imgsz, *_LARGER_SIZES)}
    if shares[imgsz] <= _TOO_MANY:
        return []
    finding = f"At {imgsz} px, {shares[imgsz]:.0%} of the objects are under {_TOO_SMALL} px, where most are missed."
    cures = [f"With --imgsz {size}, {shares[size]:.0%} are." for size in _LARGER_SIZES if shares[size] <= _TOO_MANY][:1]
    at_full_size = (np.sqrt(_areas(samples)) < _TOO_SMALL).mean()
    if at_full_size < shares[imgsz]:
        cures.insert(0, f"With --tile, which trains at the images' own resolution, {at_full_size:.0%} are.")
        cures.append("For a short run, use --recipe small-objects, which includes --tile.")
    none = "They are that small in the images themselves; a model with P2, such as ada-yolo, does best."
    return [" ".join([finding, *(cures or [none])])]


def _split_advice(splits: dict[str, dict[str, Any]]) -> list[str]:
    advice = []
    if list(splits) in (["train"], ["train", "test"]):
        advice.append("There is no validation split, so training will hold out about a fifth of the images.")
    if any(split["missing_images"] for split in splits.values()):
        advice.append("Image files are missing. Training and `fastuav val` need them.")
    if "train" in splits and (unseen := [name for name, count in splits["train"]["per_class"].items() if not count]):
        more = f" and {len(unseen) - 10:,} more" if len(unseen) > 10 else ""
        advice.append(f"The train split has no objects of {', '.join(unseen[:10])}{more}, so they cannot be learned.")
    return advice


def _counted(splits: Sequence[dict[str, Any]]) -> list[str]:
    optional = ("ignored_regions", "background_images", "missing_images")
    return ["images", "objects", *(key for key in optional if any(split[key] for split in splits))]


def _cell(split: str, sample: Sample, classes: Sequence[str]) -> NDArray[np.uint8]:
    scale = _SHEET_SIDE / max(sample.width, sample.height)
    if sample.has_image:
        image = read_image(sample.path, _SHEET_SIDE)
    else:
        image = np.full((math.ceil(sample.height * scale), math.ceil(sample.width * scale), 3), 60, np.uint8)
    drawn = draw_boxes(image, sample.boxes_xyxy * scale, sample.class_ids, classes, None, sample.ignored_xyxy * scale)
    title = render_text(f"{split}: {sample.path.name}", 14, (255, 255, 255), (0, 0, 0))[:, : drawn.shape[1]]
    return np.vstack([np.pad(title, ((0, 0), (0, drawn.shape[1] - title.shape[1]), (0, 0))), drawn])
