"""Drawn inputs of any size, which nothing was tuned to."""

import functools
import json
from pathlib import Path

import av
import cv2
import numpy as np
import rasterio
import yaml

import fastuav
from fastuav.data.images import read_image, write_image
from fastuav.data.scenes import write_scenes
from tests.support.rasters import write_tiff
from tests.support.survey import Pose, write_photo
from tests.support.thermal import thermal_scene

NAMES = "Person", "Car", "Bicycle", "OtherVehicle"
UTM = {"crs": "EPSG:32617", "transform": rasterio.Affine(0.05, 0, 4e5, 0, -0.05, 3e6)}


class Inputs:
    """Makes each input in `folder` when it is first asked for."""

    def __init__(self, folder: Path):
        self.folder = folder
        write_scenes(folder / "scene", {"train": 1}, 640)
        self._scene = read_image(next((folder / "scene/images/train").iterdir()))
        for name in "image", "video", "frames", "photos", "raster", "labelled", "flights", "results", "onnx":
            setattr(self, name, functools.cache(getattr(self, name)))

    def pixels(self, width, height):
        return np.pad(self._scene, [(0, height), (0, width), (0, 0)], "wrap")[:height, :width].copy()

    def image(self, width, height):
        write_image(path := self.folder / f"{width}x{height}.jpg", self.pixels(width, height))
        return path

    def video(self, frames):
        wide, path = ground(1280 + frames, 720, 4), self.folder / f"{frames}.mp4"
        with av.open(path, "w") as file:
            stream = file.add_stream("libx264", rate=30, width=1280, height=720, options={"preset": "ultrafast"})
            for left in range(frames):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, left : left + 1280].copy(), "bgr24")))
            file.mux(stream.encode())
        return path

    def frames(self, count):
        wide, folder = ground(1280 + count, 720, 4), self._new(f"frames-{count}")
        for left in range(count):
            write_image(folder / f"{left}.jpg", wide[:, left : left + 1280])
        return folder

    def photos(self, count):
        """A survey with DJI's tags, in lines of six, with 70% of overlap along them and 40% across."""
        scene, folder = ground(1400, 500 + 60 * count), self._new(f"photos-{count}")
        for index in range(count):
            pose = Pose(28 + 15 * (index % 6), -21 - 22 * (index // 6), 36, size=(640, 480))
            write_photo(folder / f"{index}.jpg", pose, pose.view(scene, 0.1))
        return folder

    def raster(self, side, dtype):
        """A compressed GeoTIFF: RGB, or one band of 16 bits."""
        planes = ground(side, side).transpose(2, 0, 1)
        planes = planes if dtype == "uint8" else 7000 + 3 * planes[0].astype(dtype)
        path = self._new(f"raster-{side}-{dtype}") / "map.tif"
        return write_tiff(path, planes, tiled=True, compress="deflate", zlevel=1, **UTM)

    def flights(self, images, val):
        """A YOLO data set of 640x360 images that all differ, in flights of ten. With `val`, a fifth is that split."""
        root, rng = self._new(f"flights-{images}-{val}"), np.random.default_rng(0)
        for index in range(images):
            if index % 10 == 0:
                wide = cv2.resize(rng.integers(256, size=(36, 80, 3), dtype=np.uint8), (800, 360))
            split, left = "val" if val and index >= 0.8 * images else "train", 16 * (index % 10)
            for part in "images", "labels":
                (root / part / split).mkdir(parents=True, exist_ok=True)
            write_image(root / f"images/{split}/{index}.jpg", wide[:, left : left + 640])
            _write_labels(root / f"labels/{split}/{index}.txt", rng, len(NAMES))
        (root / "classes.txt").write_text("\n".join(NAMES))
        return root

    def labels(self, format, boxes):
        """Labels of one raster as geojson or deepforest, or of images with 50 boxes each as dota."""
        root, rng = self._new(f"{format}-{boxes}"), np.random.default_rng(0)
        corners = rng.integers(500, size=(boxes, 1, 2)) + np.array([[0, 0], [20, 0], [20, 20], [0, 20]])
        if format == "dota":
            for part in "images", "labelTxt":
                (root / part).mkdir()
            for index, rows in enumerate(corners.reshape(-1, 50, 8)):
                (root / f"images/{index}.jpg").hardlink_to(self.image(960, 540))
                np.savetxt(root / f"labelTxt/{index}.txt", rows, fmt="%d " * 8 + "Car 0")
            return root
        (root / "map.tif").hardlink_to(self.raster(1500, "uint8"))
        if format == "deepforest":
            header, rows = "image_path,xmin,ymin,xmax,ymax,label", corners[:, ::2].reshape(-1, 4)
            np.savetxt(root / "map.csv", rows, fmt="map.tif,%d,%d,%d,%d,Car", header=header, comments="")
        else:
            rings = (corners * (0.05, -0.05) + (4e5, 3e6)).tolist()
            polygons = [{"type": "Polygon", "coordinates": [ring]} for ring in rings]
            features = [{"geometry": polygon, "properties": {"label": "Car"}} for polygon in polygons]
            (root / "map.geojson").write_text(json.dumps({"crs": UTM["crs"], "features": features}))
        return root

    def onnx(self, weights):
        return fastuav.Detector(weights).export(self._new("onnx") / "model.onnx")

    def study(self):
        (path := self.folder / "study.yaml").write_text("rows: {plain: {model: yolov8n}, p2: {model: yolov8n+p2}}")
        return path

    def labelled(self, images, names=NAMES):
        """A YOLO data set of 960x540 images with 50 random boxes each, whose train and val are the same images."""
        root, rng = self.folder / f"data-{images}-{len(names)}", np.random.default_rng(0)
        for split in "train", "val":
            for part in "images", "labels":
                (root / part / split).mkdir(parents=True)
            for index in range(images):
                (root / f"images/{split}/{split}{index}.jpg").hardlink_to(self.image(960, 540))
                _write_labels(root / f"labels/{split}/{split}{index}.txt", rng, len(names))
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

    def _new(self, name):
        (folder := self.folder / name).mkdir()
        return folder


def ground(width, height, zoom=1):
    """A scene with a person every 40 pixels, whom the shipped weights find once it is shrunk by `zoom`."""
    return cv2.resize(thermal_scene(0, width // zoom, height // zoom), (width, height))


def _write_labels(path, rng, classes):
    boxes = rng.uniform((0.05, 0.05, 0.01, 0.01), (0.95, 0.95, 0.05, 0.05), (50, 4))
    np.savetxt(path, np.column_stack([rng.integers(classes, size=50), boxes]), fmt="%d %.5f %.5f %.5f %.5f")
