"""Opening a data set in any format, and choosing the images to train on and to score."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastuav.console import notice
from fastuav.data.dataset import Dataset, Sample
from fastuav.data.folders import walk
from fastuav.data.formats import coco, data_yaml, visdrone, voc, yolo
from fastuav.errors import InputError

HELD_OUT_SHARE = 0.2
MAX_HELD_OUT = 2000

# Where a folder holds several, the first wins: the others are usually converted from it, and have lost something.
_FORMATS = {"VisDrone": visdrone, "data.yaml": data_yaml, "COCO": coco, "Pascal VOC": voc, "YOLO": yolo}
_DEPTH = 4
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_EXPECTED = (
    "the folder that holds both the images and the labels (VisDrone, COCO JSON, YOLO or Pascal VOC), a COCO .json"
    " file or a data.yaml"
)
# Images that are near copies of each other: frames of a VisDrone sequence, and Roboflow's variations of one image.
_FAMILY = re.compile(r"\d{7}(?=_\d{5}_d_\d{7})|.+(?=\.rf\.[0-9a-f]+$)")


def load_dataset(path: str | Path) -> Dataset:
    """Recognise the data set in a folder, a COCO JSON file or a data.yaml, and read it in place."""
    try:
        return _load(Path(os.path.normpath(Path(path).expanduser().absolute())))
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}; check the path and its permissions") from None


def _load(path: Path) -> Dataset:
    if path.is_dir():
        return _load_folder(path, walk(path, _DEPTH))
    if not path.is_file():
        raise InputError(f"{path}: no such file or folder; name {_EXPECTED}")
    if path.suffix.lower() == ".json":
        return replace(coco.read(path.parent, [path]), path=path)
    if path.suffix.lower() in data_yaml.SUFFIXES:
        return replace(data_yaml.read(path.parent, [path]), path=path)
    cure = "unpack it and name the folder" if path.suffix.lower() in _ARCHIVES else f"name {_EXPECTED}"
    raise InputError(f"{path} is not a data set; {cure}")


def _load_folder(root: Path, listing: dict[Path, list[str]]) -> Dataset:
    found = [(name, format, paths) for name, format in _FORMATS.items() if (paths := format.find(listing))]
    if not found:
        raise InputError(f"{root} holds no labels in a known format; name {_EXPECTED}")
    (name, format, paths), *others = found
    if format is data_yaml and (inner := paths[0].parent) != root:
        outside = {folder: names for folder, names in listing.items() if not folder.is_relative_to(inner)}
        if any(other.find(outside) for _, other, _ in others):
            described = format.read(root, paths).splits.values()
            if all(sample.path.is_relative_to(inner) for samples in described for sample in samples):
                notice(f"Passing over {inner}, which holds a data set of its own")
                return _load_folder(root, outside)
    for other, _, other_paths in others:
        if (name, other) != ("data.yaml", "YOLO"):
            notice(f"Reading the {name} labels in {paths[0]}, and passing over the {other} ones in {other_paths[0]}")
    if format is yolo:
        return yolo.read(root, paths, data_yaml.classes_above(root))
    return format.read(root, paths)


def training_splits(dataset: Dataset, validate: bool) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """The images to train on, and those to validate on, which are none unless `validate`."""
    train = _training_pool(dataset)
    val: Sequence[Sample] = ()
    if validate and validation_name(dataset) == "val":
        val = dataset.splits["val"]
        if shared := len({sample.path for sample in train} & {sample.path for sample in val}):
            notice(
                f"{shared:,} of the {len(val):,} validation images are also training images, so scores will be high."
            )
    elif validate:
        train, val = _hold_out(dataset)
        notice(
            f"No separate validation split: holding out {len(val):,} of {len(train) + len(val):,} images, the same"
            " ones on every run. `fastuav val --split held-out` scores them, and --no-val trains on all."
        )
    train = _with_images(train, "training")
    if not any(len(sample.class_ids) for sample in train):
        raise InputError(f"{dataset.path}: the training images have no objects; check it with `fastuav inspect`")
    if val and not any(len(sample.class_ids) for sample in val):
        notice("The validation images have no objects, so there will be no scores, and the last epoch counts as best.")
    return train, _as_labelled(_with_images(val, "validation"))


def validation_name(dataset: Dataset) -> str:
    """What the images that training validates on are called."""
    return "val" if "val" in dataset.splits and len(dataset.splits) > 1 else "held-out"


def fingerprint(samples: Sequence[Sample]) -> str:
    """Tells one set of images from another, wherever it lies and however it is labelled."""
    images = sorted((sample.path.name, sample.width, sample.height) for sample in samples if sample.has_image)
    return hashlib.sha256(ascii(images).encode()).hexdigest()[:16]


def evaluation_split(
    dataset: Dataset, name: str | None = None, *, whole: bool = False, trained_on: str | None = None
) -> tuple[str, Sequence[Sample]]:
    """The name and the images of the split to score, with every box that the official evaluators count.

    `trained_on` is the fingerprint of the images that the weights were trained on. Set `whole` for predictions that
    were made elsewhere.
    """
    name = name or _default_split(dataset, whole, trained_on)
    if name == "held-out" or (name in ("val", "valid") and "val" not in dataset.splits):
        if validation_name(dataset) == "val":
            raise InputError(f"{dataset.path} has a validation split, so no images are held out; use --split val")
        name, (train, samples) = "held-out", _hold_out(dataset)
        seen = trained_on == fingerprint(_training_pool(dataset))
        notice(
            f"Scoring the {len(samples):,} of {len(train) + len(samples):,} images that training holds out by default."
            f" --split {next(iter(dataset.splits))} scores all."
        )
    else:
        name = "val" if name == "valid" else name
        samples = dataset.split(name)
        seen = trained_on is not None and trained_on in (fingerprint(samples), _part_trained_on(dataset, name))
    if seen:
        notice("The weights were trained on images that are scored here, so expect less on new ones.")
    if dataset.format == "yolo" and not all(sample.has_size for sample in samples):
        raise InputError(f"{dataset.path}: YOLO labels are fractions of an image's size; add the images to score them")
    return name, _as_labelled(samples)


def _default_split(dataset: Dataset, whole: bool, trained_on: str | None) -> str:
    """The split that training validated on, or else the one that is meant for scoring."""
    first, *others = dataset.splits
    if validation_name(dataset) == "val" or (others and "train" not in dataset.splits):
        return "val"
    if trained_on is not None and trained_on == fingerprint(_training_pool(dataset)):  # nothing was held out
        return "test" if others else first
    if trained_on is not None and trained_on == _part_trained_on(dataset, first):
        return "held-out"
    return first if not others and (whole or first != "train" or len(dataset.splits[first]) < 2) else "held-out"


def _part_trained_on(dataset: Dataset, name: str) -> str | None:
    """The fingerprint of what training takes of the split `name` when it holds some of it out."""
    is_pool = name == "train" or len(dataset.splits) == 1
    return fingerprint(_hold_out(dataset)[0]) if is_pool and len(dataset.splits[name]) > 1 else None


def _training_pool(dataset: Dataset) -> Sequence[Sample]:
    if "train" not in dataset.splits and len(dataset.splits) > 1:
        raise InputError(f"{dataset.path} has no train split; add one, or name the one split's folder to train on")
    return next(iter(dataset.splits.values())) if len(dataset.splits) == 1 else dataset.splits["train"]


def _hold_out(dataset: Dataset) -> tuple[Sequence[Sample], Sequence[Sample]]:
    """Split by a hash of the names, so that the choice survives a move, another format and another machine."""
    samples = _training_pool(dataset)
    if len(samples) < 2:
        raise InputError(f"{dataset.path} has one image, so none can be held out; add images, or train with --no-val")
    target = min(max(1, round(HELD_OUT_SHARE * len(samples))), MAX_HELD_OUT)
    stems = [sample.path.stem for sample in samples]
    families = [match[0] if (match := _FAMILY.match(stem)) else stem for stem in stems]
    for keys in (families, stems, [str(index) for index in range(len(samples))]):
        chosen, count = set(), 0
        for key, size in sorted(Counter(keys).items(), key=lambda item: hashlib.sha256(os.fsencode(item[0])).digest()):
            if count < target and count + size <= 1.25 * target:
                chosen.add(key)
                count += size
        if 2 * count >= target:
            break
    return (
        [sample for sample, key in zip(samples, keys, strict=True) if key not in chosen],
        [sample for sample, key in zip(samples, keys, strict=True) if key in chosen],
    )


def _with_images(samples: Sequence[Sample], purpose: str) -> Sequence[Sample]:
    missing = [sample.path for sample in samples if not sample.has_image]
    if missing and len(missing) == len(samples):
        raise InputError(f"The {purpose} labels have no images; put them where the labels say, such as {missing[0]}")
    if missing:
        notice(f"Leaving out {len(missing):,} {purpose} images whose files are missing, such as {missing[0]}")
    return [sample for sample in samples if sample.has_image]


def _as_labelled(samples: Sequence[Sample]) -> list[Sample]:
    return [sample.as_labelled or sample for sample in samples]
