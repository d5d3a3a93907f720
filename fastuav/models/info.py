"""The size and cost of a network."""

import copy
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fastuav.models.yolo import YOLO
from fastuav.ops.dispatch import use_backend


def count_parameters(model: YOLO) -> int:
    """With batch norms not folded, and with the head's 16 frozen constants, as YOLOv8's sizes are quoted."""
    return sum(parameter.numel() for parameter in model.parameters())


class _FlopCounter(TorchDispatchMode):
    """Sums the formulas of PyTorch's `FlopCounterMode`, which would take over a second to import `torch._dynamo`."""

    total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry  # late: it imports Triton

        kwargs = kwargs or {}
        if formula := flop_registry.get(op.overloadpacket):
            out = op(*args, **kwargs)
            self.total += formula(*args, **kwargs, out_val=out)
            return out
        with self:  # in inference mode, `linear` and `conv2d` come whole
            out = op.decompose(*args, **kwargs)
        return op(*args, **kwargs) if out is NotImplemented else out


def count_gflops(model: YOLO, imgsz: int = 640) -> float:
    """Twice the multiply-adds of all convolutions, matrix products and attention, in billions, for a square image."""
    model = copy.deepcopy(model).eval()
    like = next(model.head.parameters())

    def count(side: int) -> int:
        counter = _FlopCounter()
        # The counter does not see into fused attention. Any function mode, such as a device's, turns nn's own off.
        with use_backend("reference"), torch.no_grad(), sdpa_kernel(SDPBackend.MATH), like.device, counter:
            model.head(model.features(like.new_zeros(1, 3, side, side)))
        return counter.total

    # Without attention the count is a constant plus a multiple of the area, so small images give it for any size.
    small, middle, large = map(count, (64, 96, 128))
    if (middle - small) * (128**2 - 64**2) != (large - small) * (96**2 - 64**2):
        return count(imgsz) / 1e9
    return (small + (large - small) * (imgsz**2 - 64**2) / (128**2 - 64**2)) / 1e9


def describe_model(model: YOLO, imgsz: int = 640) -> dict[str, Any]:
    return {
        "model": model.architecture.name,
        "num_classes": model.num_classes,
        "strides": list(model.strides),
        "parameters": count_parameters(model),
        "gflops": count_gflops(model, imgsz),
        "gflops_imgsz": imgsz,
    }
