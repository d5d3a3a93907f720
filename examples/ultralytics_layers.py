"""DySample, ASFF and MSConv in an Ultralytics model, with no fork: `python examples/ultralytics_layers.py data.yaml`.

Ultralytics' trainer builds its own network, so the layers go in there. What it saves needs fastuav to open.
"""

import sys

from torch import nn
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionTrainer

import fastuav


def wired(layer, index, sources=-1):
    """Ultralytics reads from each layer its number, its inputs, its name and its size."""
    layer.i, layer.f, layer.type = index, sources, type(layer).__name__
    layer.np = sum(parameter.numel() for parameter in layer.parameters())
    return layer


def add_layers(net):
    """Change a YOLOv8 of any size, with or without P2."""
    *layers, head = net.model
    for index in 5, 7:  # the backbone's last two strided convolutions
        conv = layers[index].conv
        layers[index] = wired(fastuav.MSConv(conv.in_channels, conv.out_channels), index)
    for index, layer in enumerate(layers):
        if isinstance(layer, nn.Upsample):
            layers[index] = wired(fastuav.DySample(layers[index - 1].cv2.conv.out_channels), index)

    widths = [layers[index].cv2.conv.out_channels for index in head.f]
    fused = [len(layers) + level for level in range(len(widths))]
    layers += [wired(fastuav.ASFF(widths, level), index, head.f) for level, index in enumerate(fused)]
    net.model = nn.Sequential(*layers, wired(head, len(layers), fused))
    net.save = [*net.save, *fused]  # the outputs that later layers read
    return net


class Trainer(DetectionTrainer):
    def get_model(self, cfg=None, weights=None, verbose=True):
        net = add_layers(super().get_model(cfg, weights, verbose))
        if weights is not None and len(weights.model) == len(net.model):  # a run of this trainer goes on
            net.load(weights, verbose)
        return net


def main(data, **options):
    model = fastuav.patch(YOLO("yolov8n-p2.yaml"))
    model.train(data=data, trainer=Trainer, **options)
    return model


if __name__ == "__main__":
    main(sys.argv[1])
