"""Opening a data set in any format."""

import os
import re
from dataclasses import replace
from pathlib import Path

from fastuav.console import notice
from fastuav.data.dataset import Dataset
from fastuav.data.folders import walk
from fastuav.data.formats import coco, data_yaml, deepforest, dota, geojson, usage, visdrone, voc, yolo
from fastuav.data.images import report_unread_parts
from fastuav.data.rendering import AUTO, Rendering
from fastuav.errors import InputError

# Where a folder holds several, the first wins: the others are usually converted from it, and have lost something.
_FORMATS = {
    "DOTA": dota,
    "VisDrone": visdrone,
    "data.yaml": data_yaml,
    "COCO": coco,
    "Pascal VOC": voc,
    "YOLO": yolo,
    "GeoJSON": geojson,
    "DeepForest": deepforest,
}
"""A format is a module with `find(listing)`, which gives its label files or folders, and `read(root, found)`."""
_FILE_FORMATS = {".json": coco, geojson.SUFFIX: geojson, deepforest.SUFFIX: deepforest}
_FILE_FORMATS |= dict.fromkeys(data_yaml.SUFFIXES, data_yaml)
_NEAR_DEPTH = 4  # a format whose labels all lie deeper, as a cloned tool's samples do, gives way to the others
_FOREIGN = re.compile(r"/(site-packages|runs/(detect|segment|obb|pose))/")  # packages, and Ultralytics' predictions
_UNUSED_SHOWN = 8
_ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
_EXPECTED = (
    "the folder that holds both the images and the labels (VisDrone, COCO JSON, YOLO, Pascal VOC or DOTA), a COCO"
    " .json file, a data.yaml, a .geojson file beside its GeoTIFF, or DeepForest's .csv"
)


def load_dataset(path: str | Path, rendering: Rendering = AUTO) -> Dataset:
    """Recognise and read the data set in a folder or a label file. `rendering` has the bands and range of rasters."""
    try:
        dataset = _load(Path(os.path.normpath(Path(path).expanduser().absolute())))
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}; check the path and its permissions") from None
    report_unread_parts((sample.path for samples in dataset.splits.values() for sample in samples), rendering)
    return dataset.rendered(rendering)


def _load(path: Path) -> Dataset:
    if path.is_dir():
        return _load_folder(path)
    if not path.is_file():
        raise InputError(f"{path}: no such file or folder; name {_EXPECTED}")
    if format := _FILE_FORMATS.get(path.suffix.lower()):
        return replace(format.read(path.parent, [path]), path=path)
    cure = "unpack it and name the folder" if path.suffix.lower() in _ARCHIVES else f"name {_EXPECTED}"
    raise InputError(f"{path} is not a data set; {cure}")


def _load_folder(root: Path) -> Dataset:
    listing = walk(root)
    start = len(root.as_posix().rstrip("/"))
    own = {folder: names for folder, names in listing.items() if not _FOREIGN.search(f"{folder.as_posix()}/", start)}
    dataset, used = _read_first_format(root, own)
    if unused := usage.unused_files(listing, used):
        lines = [
            f"Files that are not part of the data set ({sum(item.count for item in unused):,}):",
            *unused[:_UNUSED_SHOWN],
        ]
        more = ["... `fastuav inspect --json` lists the rest"] if len(unused) > _UNUSED_SHOWN else []
        notice("\n  ".join(map(str, lines + more)))
    return replace(dataset, unused=unused)


def _read_first_format(root: Path, listing: dict[Path, list[str]]) -> tuple[Dataset, set[str]]:
    """The data set, and the files that went into it."""
    found = [(name, format, paths) for name, format in _FORMATS.items() if (paths := format.find(listing))]
    if not found:
        raise InputError(f"{root} holds no labels in a known format; name {_EXPECTED}")
    found.sort(key=lambda each: len(each[2][0].parts) - len(root.parts) > _NEAR_DEPTH + each[2][0].is_file())
    (name, format, paths), *others = found
    if format is data_yaml and (inner := paths[0].parent) != root:
        outside = {folder: names for folder, names in listing.items() if not folder.is_relative_to(inner)}
        if any(other.find(outside) for _, other, _ in others):
            described = format.read(root, paths).splits.values()
            if all(sample.path.is_relative_to(inner) for samples in described for sample in samples):
                notice(f"Passing over {inner}, which holds a data set of its own")
                return _read_first_format(root, outside)
    for other, _, other_paths in others:
        if (name, other) != ("data.yaml", "YOLO") and other_paths != paths:
            notice(f"Reading the {name} labels in {paths[0]}, and passing over the {other} ones in {other_paths[0]}")
    with usage.tracking() as used:
        dataset = yolo.read(root, paths, data_yaml.schema_above(root)) if format is yolo else format.read(root, paths)
    return dataset, used
