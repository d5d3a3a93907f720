"""Writes HIT-UAV in the palettes that thermal cameras save, to train and score the shipped weights.

python -m benchmarks.thermal_palettes HIT-UAV/ OUT/
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import yaml

from fastuav.data.dataset import Sample
from fastuav.data.images import read_image, write_image
from fastuav.data.load import load_dataset

PALETTES = {
    "white-hot": ["000000", "ffffff"],
    "black-hot": ["ffffff", "000000"],
    "iron": ["000000", "20008c", "91009d", "cc1478", "e6460a", "f58200", "ffbe00", "ffeb50", "ffffff"],
}
"""Evenly spaced RGB colours, from cold to hot."""
RARE_CLASS, RARE_REPEATS = "OtherVehicle", 4


def lookup_table(colours: Sequence[str], gamma: float) -> np.ndarray:
    """(256, 3) BGR for each grey level."""
    stops = np.array([list(bytes.fromhex(colour))[::-1] for colour in colours])
    levels = np.linspace(0, 1, 256) ** gamma
    channels = [np.interp(levels, np.linspace(0, 1, len(stops)), channel) for channel in stops.T]
    return np.stack(channels, 1).round().astype(np.uint8)


def write_sample(folder: Path, split: str, name: str, sample: Sample, table: np.ndarray) -> None:
    image, labels = folder / "images" / split / f"{name}.jpg", folder / "labels" / split / f"{name}.txt"
    for file in image, labels:
        file.parent.mkdir(parents=True, exist_ok=True)
    write_image(image, table[read_image(sample.path)[..., 0]])
    start, end = np.split(sample.boxes_xyxy / ([sample.width, sample.height] * 2), 2, axis=1)
    np.savetxt(labels, np.column_stack([sample.class_ids, (start + end) / 2, end - start]), "%.6g")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    dataset, rng = load_dataset(arguments.data), np.random.default_rng(0)

    for (palette, colours), sample in itertools.product(PALETTES.items(), dataset.split("train")):
        for copy in range(RARE_REPEATS if dataset.classes.index(RARE_CLASS) in sample.class_ids else 1):
            table = lookup_table(colours, gamma=2 ** rng.uniform(-0.5, 0.5))
            write_sample(arguments.out / "train", "train", f"{sample.path.stem}-{palette}-{copy}", sample, table)
    for (palette, colours), sample in itertools.product(PALETTES.items(), dataset.split("val")):
        write_sample(arguments.out / palette, "val", sample.path.stem, sample, lookup_table(colours, gamma=1))
    for folder in "train", *PALETTES:
        split = "train" if folder == "train" else "val"
        description = {split: f"images/{split}", "names": list(dataset.classes)}
        (arguments.out / folder / "data.yaml").write_text(yaml.safe_dump(description))


if __name__ == "__main__":
    main()
