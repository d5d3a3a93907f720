"""A YOLO data.yaml, which names the classes and says where each split's images are.

The file is only parsed, never constructed into objects: so nothing in it can run, and a class called no or 1.10 keeps
its name.
"""

import os
import re
from pathlib import Path

import yaml

from fastuav.console import notice
from fastuav.data.dataset import Dataset
from fastuav.data.folders import walk
from fastuav.data.formats import layout, yolo
from fastuav.data.formats.assemble import MAX_CLASSES
from fastuav.data.formats.text import class_name, read_bytes, read_start
from fastuav.errors import InputError

SUFFIXES = (".yaml", ".yml")

_USUAL_STEMS = ("data", "dataset")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_MAX_BYTES = 1_000_000

Keys = dict[str, yaml.Node]


def find(listing: layout.Listing) -> list[Path]:
    """The candidates in the shallowest folder that has any."""
    for folder, names in listing.items():
        files = [folder / name for name in names if name.lower().endswith(SUFFIXES)]
        usual = [file for file in files if file.stem.lower() in _USUAL_STEMS]
        if found := usual or [file for file in files if _describes_data(file)]:
            return found
    return []


def read(root: Path, files: list[Path]) -> Dataset:
    if len(files) > 1:
        raise InputError(f"{files[0]} and {files[1]} both describe a data set; name the one to read")
    file = files[0]
    keys = _parse(file)
    classes = _classes(file, keys)
    splits: dict[str, yolo.Images] = {}
    for key, split in _SPLIT_KEYS.items():
        if key in keys and (images := _images(file, keys, key)):
            if split in splits:
                raise _fault(file, keys[key], f"{key} is a second {split} split; keep one")
            splits[split] = images
    if splits:
        return yolo.read_splits(root, splits, classes, has_keypoints="kpt_shape" in keys)
    if folders := yolo.find(walk(file.parent, 3)):
        return yolo.read(root, folders, classes)
    raise InputError(f"{file} names no images; add a line such as `train: images/train`")


def classes_above(root: Path) -> list[str] | None:
    """The classes for one split's folder, from the data.yaml of the export that it is part of."""
    file = root.parent / "data.yaml"
    return _classes(file, _parse(file)) if layout.split_in(root.name) and file.is_file() else None


def _describes_data(file: Path) -> bool:
    start = read_start(file)
    return all(re.search(rb"(?m)^\W*(%b)\W?\s*:" % keys, start) for keys in (b"names|nc", b"train|val"))


def _fault(file: Path, node: yaml.Node, message: str) -> InputError:
    return InputError(f"{file}, line {node.start_mark.line + 1}: {message}")


def _parse(file: Path) -> Keys:
    try:
        document = yaml.compose(read_bytes(file, _MAX_BYTES), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(
            f"{file}, line {line}: not valid YAML ({error.problem}); fix it, with spaces for tabs and / in paths"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise InputError(f"{file}: this is not YAML in UTF-8; save the file as UTF-8") from None
    if not isinstance(document, yaml.MappingNode):
        raise InputError(f"{file}: expected lines such as `train: images/train` and `names: [car, person]`")
    keys = {key.lower(): node for key, node in _mapping(file, document).items()}
    return {key: node for key, node in keys.items() if not node.tag.endswith(":null") and node.value}


def _mapping(file: Path, node: yaml.MappingNode) -> Keys:
    keys: Keys = {}
    for key_node, value in node.value:
        key = _text(file, key_node)
        if key == "<<":
            raise _fault(file, key_node, "merged keys are not read; write them out")
        if key in keys:
            raise _fault(file, key_node, f"{key} is given twice; keep one")
        keys[key] = value
    return keys


def _text(file: Path, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode) or not node.value.strip() or "\0" in node.value:
        raise _fault(file, node, "expected one name or path here; write it, in quotes if it holds a colon")
    return node.value.strip()


def _classes(file: Path, keys: Keys) -> list[str] | None:
    node, names = keys.get("names"), None
    if isinstance(node, yaml.SequenceNode):
        names = [class_name(_text(file, name)) for name in node.value]
    elif isinstance(node, yaml.MappingNode):
        by_number = _mapping(file, node)
        if set(by_number) != set(map(str, range(len(by_number)))):
            raise _fault(
                file, node, f"the classes must be numbered 0 to {len(by_number) - 1}, each once; renumber them"
            )
        names = [class_name(_text(file, by_number[str(number)])) for number in range(len(by_number))]
    elif node is not None:
        raise _fault(file, node, "names must be a list, as in `names: [car, person]`, or numbered, as in `0: car`")
    elif listed := layout.class_file([file.parent]):
        names = layout.read_class_file(listed)

    if "nc" in keys:
        count = _text(file, keys["nc"])
        if not re.fullmatch(r"[0-9]{1,9}", count) or int(count) > MAX_CLASSES:
            raise _fault(file, keys["nc"], f"nc must be a whole number up to {MAX_CLASSES:,}; got {count}")
        if names is not None and len(names) != int(count):
            raise _fault(file, keys["nc"], f"nc is {count}, but {len(names)} classes are named; make them agree")
        names = names or [str(number) for number in range(int(count))]
    return names


def _images(file: Path, keys: Keys, key: str) -> yolo.Images:
    bases = [file.parent]
    if "path" in keys:
        homes = [file.parent, file.parent / "datasets", file.parent.parent, file.parent.parent / "datasets"]
        written = os.path.expanduser("/".join(layout.path_parts(_text(file, keys["path"]))))  # noqa: PTH111
        bases = [home / written for home in homes if (home / written).is_dir()][:1] + bases
    # Roboflow writes ../train/images for a folder beside the file, and lists splits that the export does not have.
    is_roboflow = "roboflow" in keys

    images: dict[Path, list[str] | None] = {}
    for node in keys[key].value if isinstance(keys[key], yaml.SequenceNode) else [keys[key]]:
        entry = _text(file, node)
        tried = list(yolo.candidates(entry.removeprefix("../") if is_roboflow else entry, bases))
        place = next((path for path in tried if path.exists()), None)
        place = place or next((path for path in tried if yolo.label_folder(path).is_dir()), None)
        if place is None and (is_roboflow or key == "test"):
            notice(f"{file}: passing over {key}, since there is no {tried[0]}")
        elif place is None:
            script = " (its download: entry is never run, so fetch the data yourself)" if "download" in keys else ""
            raise _fault(file, node, f"{key} is {entry}, but there is no {tried[0]}; fix the path{script}")
        elif place.is_file():
            for folder, names in yolo.read_image_list(place, bases).items():
                earlier = images.get(folder, [])
                images[folder] = None if earlier is None or names is None else [*earlier, *names]
        else:
            images.update(dict.fromkeys(_image_folders(place)))
    return images


def _image_folders(place: Path) -> list[Path]:
    """The folders of images at and below `place` or, for labels without images, where they would be."""
    listing = walk(place) if place.is_dir() else {}
    return [folder for folder, names in listing.items() if layout.image_names(names)] or [place]
