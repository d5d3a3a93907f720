"""The size and cost of a network."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from fastuav.models.yolo import YOLO
from fastuav.ops.dispatch import use_backend


def count_parameters(model: YOLO) -> int:
    """With batch norms not folded, and with the head's 16 frozen constants, as YOLOv8's sizes are quoted."""
    return sum(parameter.numel() for parameter in model.parameters())


def count_gflops(model: YOLO, imgsz: int = 640) -> float:
    """Twice the multiply-adds of the convolutions, in billions, for one square image."""
    with torch.device("meta"):
        shell = YOLO(model.architecture, model.num_classes).eval()
        with use_backend("reference"), torch.no_grad(), FlopCounterMode(display=False) as counter:
            shell.head(shell.features(torch.empty(1, 3, imgsz, imgsz)))
    return counter.get_total_flops() / 1e9


def describe_model(model: YOLO) -> dict[str, Any]:
    return {
        "model": model.architecture.name,
        "num_classes": model.num_classes,
        "strides": list(model.strides),
        "parameters": count_parameters(model),
        "gflops": count_gflops(model),
    }
