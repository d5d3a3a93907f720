"""Writes the same few boxes in every label format."""

import json

import numpy as np
from PIL import Image

from fastuav.detections import VISDRONE_CLASSES as CLASSES

WIDTH, HEIGHT = 128, 64
SCENES = {"a": [(3, 8, 4, 32, 16), (0, 64, 32, 2, 4)], "b": [(9, 120, 56, 16, 16)], "c": []}
"""By image, rows of class, left, top, width and height."""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_images(folder, stems, suffix=".jpg"):
    folder.mkdir(parents=True, exist_ok=True)
    for stem in stems:
        Image.new("RGB", (WIDTH, HEIGHT), "grey").save(folder / f"{stem}{suffix}")


def write_visdrone(folder, scenes=SCENES):
    write_images(folder / "images", scenes)
    for stem, rows in scenes.items():
        text = "".join(f"{x},{y},{w},{h},1,{c + 1},0,0\n" for c, x, y, w, h in rows)
        write(folder / "annotations" / f"{stem}.txt", text)
    return folder


def write_yolo_labels(folder, scenes=SCENES):
    for stem, rows in scenes.items():
        lines = (
            f"{c} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\n" for c, x, y, w, h in rows
        )
        write(folder / f"{stem}.txt", "".join(lines))


def write_yolo(folder, scenes=SCENES):
    write_images(folder / "images", scenes)
    write_yolo_labels(folder / "labels", scenes)
    write(folder / "classes.txt", "\n".join(CLASSES))
    return folder


def coco_document(scenes=SCENES):
    rows = [(image, row) for image, stem in enumerate(scenes) for row in scenes[stem]]
    return {
        "images": [
            {"id": index, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT}
            for index, stem in enumerate(scenes)
        ],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {"id": index + 1, "image_id": image, "category_id": row[0] + 1, "bbox": list(row[1:]), "iscrowd": 0}
            for index, (image, row) in enumerate(rows)
        ],
    }


def write_json(path, document):
    return write(path, json.dumps(document, indent=1))


def write_coco(folder, scenes=SCENES):
    write_images(folder / "images", scenes)
    write_json(folder / "labels.json", coco_document(scenes))
    return folder


def voc_text(rows):
    objects = "".join(
        f"<object><name>{CLASSES[c]}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for c, x, y, w, h in rows
    )
    return f"<annotation>\n<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n"


def write_voc(folder, scenes=SCENES):
    write_images(folder / "JPEGImages", scenes)
    for stem, rows in scenes.items():
        write(folder / "Annotations" / f"{stem}.xml", voc_text(rows))
    write(folder / "classes.txt", "\n".join(CLASSES))
    return folder


WRITERS = {"visdrone": write_visdrone, "yolo": write_yolo, "coco": write_coco, "voc": write_voc}


def scenes_of(samples):
    """Samples in the form of SCENES."""
    return {
        sample.path.stem: [
            (int(c), *np.round([*box[:2], *(box[2:] - box[:2])], 9).tolist())
            for c, box in zip(sample.class_ids, sample.boxes_xyxy, strict=True)
        ]
        for sample in samples
    }


def dropped_of(dataset):
    return {item.reason: item.count for item in dataset.dropped}
