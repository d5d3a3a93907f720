"""YOLO labels: a text file for each image, beside it or in a labels/ folder that mirrors images/."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastuav.console import notice
from fastuav.data.dataset import Dataset
from fastuav.data.folders import files_in
from fastuav.data.formats import layout
from fastuav.data.formats.assemble import MAX_CLASSES, LabelledImage, Labels, assemble, measure
from fastuav.data.formats.layout import Listing, by_stem, image_names, label_names
from fastuav.data.formats.text import Rows, read_text
from fastuav.errors import InputError

Images = Mapping[Path, Sequence[str] | None]
"""By folder, the names of a split's images, or None for all that are there."""

_STAND_IN_SIZE = (1000, 1000)
_IMAGE_FOLDERS = ("images", "jpegimages")


class _Pairs(NamedTuple):
    images: list[Path]
    files: list[str | None]
    unpaired: list[Path]
    """Label files with no image."""
    has_images: bool


def find(listing: Listing) -> list[Path]:
    """The folders of label files."""
    return [folder for folder, names in listing.items() if _holds_labels(folder, names)]


def read(root: Path, folders: list[Path], classes: Sequence[str] | None = None) -> Dataset:
    is_part = layout.split_in(root.name) or root.name.lower() == "labels"
    homes = [*layout.up_to(folders[0], root), *([root.parent] if is_part else [])]
    if classes is None and (file := layout.class_file(homes)):
        classes = layout.read_class_file(file)
    lists = {layout.split_in(name): root / name for name in files_in(root) if _is_image_list(name)}
    splits: dict[str, Images]
    if "train" in lists and len(lists) > 1:  # Darknet's way
        splits = {split: read_image_list(file, [root]) for split, file in lists.items() if split in layout.SPLITS}
    else:
        splits = {
            split: dict.fromkeys(map(_image_folder, found))
            for split, found in layout.assign_splits(folders, root).items()
        }
    return read_splits(root, splits, classes)


def read_splits(
    root: Path, splits: Mapping[str, Images], classes: Sequence[str] | None, has_keypoints: bool = False
) -> Dataset:
    labels = {}
    for split, images in splits.items():
        pairs = _pair(images)
        if any(pairs.files):
            labels[split] = _read_split(split, pairs, classes, has_keypoints)
        elif split == "test":
            notice("test: passed over, since its images have no label files")
        else:
            folder = next(iter(images), root)
            raise InputError(
                f"{folder}: no {split} image has a label file; put a .txt of the same name for each in"
                f" {label_folder(folder)}"
            )
    if classes is None:
        count = max((int(split.class_ids.max(initial=0)) for split in labels.values()), default=0) + 1
        classes = [str(index) for index in range(count)]
        notice("The classes go by their numbers. To name them, add a classes.txt with a name a line, or a data.yaml.")
    return assemble(root, "yolo", classes, range(len(classes)), labels)


def read_image_list(file: Path, bases: Sequence[Path]) -> Images:
    """Read a file with an image's path on each line."""
    images: dict[Path, list[str]] = {}
    folders: dict[str, tuple[Path, set[str]]] = {}
    for number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip() or line.startswith("#"):
            continue
        written, _, name = "/".join(layout.path_parts(line.strip().strip('"'))).rpartition("/")
        if written not in folders:
            tried = candidates(written, [file.parent, *bases])
            folders[written] = next(
                ((folder, names) for folder in tried if name in (names := set(files_in(folder)))), (file, set())
            )
        folder, names = folders[written]
        if name not in names:
            raise InputError(f"{file}, line {number}: there is no image {line.strip()}; fix or remove the line")
        images.setdefault(folder, []).append(name)
    return images


def candidates(written: str, bases: Sequence[Path]) -> Iterator[Path]:
    """Where a path may lead: as written from each base, and then without leading folders from another machine.

    The part that names a split is never left off, since what remained could be another split's.
    """
    parts = layout.path_parts(written)
    last = max((index for index, part in enumerate(parts) if layout.split_in(part)), default=len(parts) - 1)
    for start in range(last + 1):
        for base in bases:
            yield Path(os.path.normpath(base / os.path.expanduser("/".join(parts[start:]))))  # noqa: PTH111


def label_folder(images: Path) -> Path:
    """The folder of label files for a folder of images."""
    mirrored = layout.mirror(images, _IMAGE_FOLDERS, ("labels",))
    choices = [folder for folder in (mirrored, images, layout.subfolder(images, "labels")) if folder]
    return next((folder for folder in choices if label_names(files_in(folder), ".txt")), choices[0])


def _image_folder(labels: Path) -> Path:
    mirrored = layout.mirror(labels, ("labels",), _IMAGE_FOLDERS)
    above = labels.parent if labels.name.lower() == "labels" else None
    choices = [folder for folder in (mirrored, labels, above) if folder]
    return next((folder for folder in choices if image_names(files_in(folder))), labels)


def _is_image_list(name: str) -> bool:
    return name.lower() in ("train.txt", "val.txt", "valid.txt", "test.txt")


def _holds_labels(folder: Path, names: Sequence[str]) -> bool:
    labels = label_names(names, ".txt")
    if not labels:
        return False
    if "labels" in [part.lower() for part in folder.parts[-3:]]:
        return True
    return not set(map(layout.stem, labels)).isdisjoint(map(layout.stem, image_names(names)))


def _pair(images: Images) -> _Pairs:
    """Each image with its label file. Where there are no images at all, each label file stands for one."""
    pairs = _Pairs([], [], [], has_images=True)
    for folder, listed in images.items():
        where = label_folder(folder)
        pictures = by_stem(folder, image_names(files_in(folder)) if listed is None else listed)
        labels = by_stem(where, label_names(files_in(where), ".txt", pictures))
        pairs.images.extend(folder / name for name in pictures.values())
        pairs.files.extend(f"{where}{os.sep}{labels[stem]}" if stem in labels else None for stem in pictures)
        if listed is None:
            pairs.unpaired.extend(where / name for stem, name in labels.items() if stem not in pictures)
    if pairs.images:
        return pairs
    files = pairs.unpaired
    return _Pairs([file.with_suffix(".jpg") for file in files], [str(file) for file in files], [], has_images=False)


def _read_split(split: str, pairs: _Pairs, classes: Sequence[str] | None, has_keypoints: bool) -> Labels:
    rows = Rows(pairs.files, 5, partial(_as_box, has_keypoints=has_keypoints))
    class_ids, centres, extents = rows.values[:, 0], rows.values[:, 1:3], rows.values[:, 3:]
    count = MAX_CLASSES if classes is None else len(classes)
    rows.require(
        (class_ids >= 0) & (class_ids < count) & (class_ids % 1 == 0),
        lambda row: f"class {row[0]:g}, but the data set has classes 0 to {count - 1}; fix the label or add the class",
    )
    rows.require(  # with room for a box that overhangs its image
        np.abs(rows.values[:, 1:] - 0.5).max(axis=1) <= 1,
        lambda row: (
            f"expected fractions of the image from 0 to 1, but the box is {' '.join(f'{v:g}' for v in row[1:])};"
            " if these are pixels, divide x and width by the image's width, and y and height by its height"
        ),
    )
    has_images = pairs.has_images
    sizes = measure(pairs.images) if has_images else [_STAND_IN_SIZE] * len(pairs.images)
    scale = np.array(sizes)[rows.file_index]
    if bare := [path for path, file in zip(pairs.images, pairs.files, strict=True) if file is None]:
        notice(f"{split}: {len(bare):,} images with no label file count as background, such as {bare[0]}")
    return Labels(
        images=[
            LabelledImage(path, file or str(path), *size, has_image=has_images, has_size=has_images)
            for path, file, size in zip(pairs.images, pairs.files, sizes, strict=True)
        ],
        image_index=rows.file_index,
        xyxy=np.hstack([(centres - extents / 2) * scale, (centres + extents / 2) * scale]),
        class_ids=class_ids.astype(np.int64),
        ignored=np.zeros(len(class_ids), bool),
        left_out={"label files with no image": pairs.unpaired},
    )


def _as_box(row: list[float], has_keypoints: bool) -> list[float]:
    if has_keypoints and len(row) > 5:
        return row[:5]
    if len(row) < 7 or len(row) % 2 == 0:
        cure = "remove the confidence or track id" if len(row) == 6 else "fix or remove the row"
        raise ValueError(
            "expected 5 numbers (class, centre x, centre y, width, height), or a class and a polygon's x y pairs, but"
            f" found {len(row)}; {cure}"
        )
    xs, ys = row[1::2], row[2::2]
    return [row[0], (min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
