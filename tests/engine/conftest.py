import pytest
import torch

import fastuav
from fastuav.data.scenes import CLASSES, write_scenes
from fastuav.engine.weights import Weights


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 6, "val": 5}, size=96)
    return folder


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """A file of an untrained network whose scores depend on the image, and pass the usual threshold here and there."""
    torch.manual_seed(0)
    model = fastuav.create_model("ada-yolo", len(CLASSES))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model(torch.rand(4, 3, 8, 8).repeat_interleave(8, 2).repeat_interleave(8, 3))
        for box_tower, class_tower in zip(model.head.cv2, model.head.cv3, strict=True):
            box_tower[2].bias.copy_(torch.arange(16).repeat(4) * -0.8)
            class_tower[2].bias.fill_(-1.2)
        for class_tower in model.head.cv3[1:]:
            class_tower[2].bias.fill_(-20)  # only the finest level has boxes as small as the scenes' objects
    path = tmp_path_factory.mktemp("weights") / "untrained.safetensors"
    Weights(model=model, classes=CLASSES, category_ids=(0, 1, 2), imgsz=64).save(path)
    return path
