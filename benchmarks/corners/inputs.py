"""Drawn inputs of any size, which nothing was tuned to."""

import functools
import json
from pathlib import Path

import av
import numpy as np
import yaml

from fastuav.data.images import read_image, write_image
from fastuav.data.scenes import write_scenes


class Inputs:
    """Makes each input in `folder` when it is first asked for."""

    def __init__(self, folder: Path):
        self.folder = folder
        write_scenes(folder / "scene", {"train": 1}, 640)
        self._scene = read_image(next((folder / "scene/images/train").iterdir()))
        for name in "image", "video", "labelled", "results":
            setattr(self, name, functools.cache(getattr(self, name)))

    def pixels(self, width, height):
        return np.pad(self._scene, [(0, height), (0, width), (0, 0)], "wrap")[:height, :width].copy()

    def image(self, width, height):
        write_image(path := self.folder / f"{width}x{height}.jpg", self.pixels(width, height))
        return path

    def video(self, frames):
        wide, path = self.pixels(1280 + frames, 720), self.folder / f"{frames}.mp4"
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", rate=30, width=1280, height=720, options={"preset": "ultrafast"})
            for left in range(frames):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, left : left + 1280].copy(), "bgr24")))
            file.mux(stream.encode())
        return path

    def labelled(self, images, names=("Person", "Car", "Bicycle", "OtherVehicle")):
        """A YOLO data set of 960x540 images with 50 random boxes each, whose train and val are the same images."""
        root, rng = self.folder / f"data-{images}-{len(names)}", np.random.default_rng(0)
        for split in "train", "val":
            for part in "images", "labels":
                (root / part / split).mkdir(parents=True)
            for index in range(images):
                (root / f"images/{split}/{split}{index}.jpg").hardlink_to(self.image(960, 540))
                boxes = rng.uniform((0.05, 0.05, 0.01, 0.01), (0.95, 0.95, 0.05, 0.05), (50, 4))
                rows = np.column_stack([rng.integers(len(names), size=50), boxes])
                np.savetxt(root / f"labels/{split}/{split}{index}.txt", rows, fmt="%d %.5f %.5f %.5f %.5f")
        (root / "data.yaml").write_text(
            yaml.safe_dump({"train": "images/train", "val": "images/val", "names": list(names)})
        )
        return root

    def results(self, images):
        """COCO results for `labelled(images)`: 300 random boxes an image."""
        rng, path = np.random.default_rng(0), self.folder / f"results-{images}.json"
        rows = rng.uniform((0, 0, 8, 8, 0), (900, 500, 40, 40, 1), (images, 300, 5)).round(3).tolist()
        records = [
            {"image_id": f"val{index}", "category_id": place % 4, "bbox": row[:4], "score": row[4]}
            for index, boxes in enumerate(rows)
            for place, row in enumerate(boxes)
        ]
        path.write_text(json.dumps(records))
        return path
