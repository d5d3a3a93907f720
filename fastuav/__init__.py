"""Small-object detection in drone images: ADA-YOLO and MSConv-YOLO on Triton kernels.

Each name is imported when it is first used, so that a user of the layers never loads OpenCV, and `fastuav --help`
never loads PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fastuav.option_hints import missing_attribute

if TYPE_CHECKING:
    from fastuav import ops as ops
    from fastuav.detections import Detections as Detections
    from fastuav.detector import Detector as Detector
    from fastuav.errors import InputError as InputError
    from fastuav.experiments.ablate import ablate as ablate
    from fastuav.inference.tracking.tracker import Tracker as Tracker
    from fastuav.integrations.ultralytics.layers import add_layers as add_layers
    from fastuav.integrations.ultralytics.patch import patch as patch
    from fastuav.metrics.score_predictions import score_predictions as score_predictions
    from fastuav.models.architecture import register_model as register_model
    from fastuav.models.swap import swap_blocks as swap_blocks
    from fastuav.models.yolo import create_model as create_model
    from fastuav.nn.asff import ASFF as ASFF
    from fastuav.nn.box_loss import BoxLoss as BoxLoss
    from fastuav.nn.detection_loss import DetectionLoss as DetectionLoss
    from fastuav.nn.dysample import DySample as DySample
    from fastuav.nn.msconv import MSConv as MSConv
    from fastuav.ops.dispatch import use_backend as use_backend
    from fastuav.ops.targets import Targets as Targets
    from fastuav.training.criterion import register_criterion as register_criterion
    from fastuav.training.own_loop import Loader as Loader
    from fastuav.training.own_loop import load_weights as load_weights

__version__ = "0.4.0"

_HOMES = {
    "ASFF": "nn.asff",
    "BoxLoss": "nn.box_loss",
    "DetectionLoss": "nn.detection_loss",
    "Detections": "detections",
    "Detector": "detector",
    "DySample": "nn.dysample",
    "InputError": "errors",
    "Loader": "training.own_loop",
    "MSConv": "nn.msconv",
    "Targets": "ops.targets",
    "add_layers": "integrations.ultralytics.layers",
    "Tracker": "inference.tracking.tracker",
    "ablate": "experiments.ablate",
    "create_model": "models.yolo",
    "load_weights": "training.own_loop",
    "patch": "integrations.ultralytics.patch",
    "register_criterion": "training.criterion",
    "register_model": "models.architecture",
    "score_predictions": "metrics.score_predictions",
    "swap_blocks": "models.swap",
    "use_backend": "ops.dispatch",
}
__all__ = ["ops"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("fastuav.ops")
    if name not in _HOMES:
        error = missing_attribute("fastuav", name)
        # `from fastuav import YOLO` would replace the message of an AttributeError.
        raise ImportError(str(error)) if name == "YOLO" else error
    globals()[name] = getattr(importlib.import_module(f"fastuav.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
