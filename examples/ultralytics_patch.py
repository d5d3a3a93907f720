"""Train in Ultralytics, on fastuav's assigner and loss: `python examples/ultralytics_patch.py data.yaml`."""

import sys

from ultralytics import YOLO

import fastuav


def main(data, **options):
    model = YOLO("yolov8n-p2.yaml")
    fastuav.patch(model)  # the only line that differs
    model.train(data=data, **options)
    return model


if __name__ == "__main__":
    main(sys.argv[1])
