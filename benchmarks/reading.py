"""How long labels take to read, at two sizes: `python -m benchmarks.reading`. Each image has 20 boxes."""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from fastuav.data.images import write_image
from fastuav.data.load import load_dataset


def write_sets(root, count):
    """The same images with YOLO's and with COCO's labels."""
    (root / "images").mkdir(parents=True)
    (root / "labels").mkdir()
    rng = np.random.default_rng(0)
    labels = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "car"}]}
    for index in range(count):
        image = root / f"images/{index}.jpg"
        if index % 10_000:  # file systems limit the links to one file
            os.link(root / f"images/{index - index % 10_000}.jpg", image)
        else:
            write_image(image, np.zeros((100, 100, 3), np.uint8))
        boxes = rng.uniform(0.1, 0.4, (20, 4)).round(4).tolist()
        (root / f"labels/{index}.txt").write_text("".join("0 {} {} {} {}\n".format(*box) for box in boxes))
        labels["images"].append({"id": index, "file_name": image.name, "width": 100, "height": 100})
        labels["annotations"] += [
            {"image_id": index, "category_id": 1, "bbox": [round(100 * side, 2) for side in box]} for box in boxes
        ]
    (root / "data.yaml").write_text("train: images\nnames: [car]")
    (root / "train.json").write_text(json.dumps(labels))
    return {"YOLO": root / "data.yaml", "COCO": root / "train.json"}


if __name__ == "__main__":
    for count in 10_000, 100_000:
        with tempfile.TemporaryDirectory() as folder:
            for name, path in write_sets(Path(folder), count).items():
                started = time.perf_counter()
                images = len(load_dataset(path).split("train"))
                print(f"{name}: {images:,} images in {time.perf_counter() - started:.1f} s")
