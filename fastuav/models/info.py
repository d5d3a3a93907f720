"""The size and cost of a network."""

import copy
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fastuav.models.yolo import YOLO
from fastuav.ops.dispatch import use_backend


def count_parameters(model: YOLO) -> int:
    """With batch norms not folded, and with the head's 16 frozen constants, as YOLOv8's sizes are quoted."""
    return sum(parameter.numel() for parameter in model.parameters())


class _ConvolutionCounter(TorchFunctionMode):
    """Lighter than PyTorch's own counter, which takes seconds to import and run."""

    flops = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if func is torch.conv2d:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            self.flops += 2 * out.numel() * weight[0].numel()
        return out


def count_gflops(model: YOLO, imgsz: int = 640) -> float:
    """Twice the multiply-adds of the convolutions, in billions, for one square image."""
    model, flops = copy.deepcopy(model).eval(), []
    # The count is a constant plus a multiple of the area, so two small images give it for any.
    for side in 64, 128:
        with use_backend("reference"), torch.no_grad(), _ConvolutionCounter() as counter:
            model.head(model.features(next(model.head.parameters()).new_zeros(1, 3, side, side)))
        flops.append(counter.flops)
    return (flops[0] + (flops[1] - flops[0]) * (imgsz**2 - 64**2) / (128**2 - 64**2)) / 1e9


def describe_model(model: YOLO) -> dict[str, Any]:
    return {
        "model": model.architecture.name,
        "num_classes": model.num_classes,
        "strides": list(model.strides),
        "parameters": count_parameters(model),
        "gflops": count_gflops(model),
    }
