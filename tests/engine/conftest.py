import numpy as np
import pytest
import torch

import fastuav
from fastuav.data.images import list_images, read_image
from fastuav.data.scenes import CLASSES, write_scenes
from fastuav.engine.weights import Weights


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, {"train": 6, "val": 5}, size=96)
    return folder


@pytest.fixture(scope="session")
def weights(scenes, tmp_path_factory):
    """A file of an untrained network. Its boxes have the size of the scenes' objects, and some scores pass 0.25."""
    torch.manual_seed(0)
    model = fastuav.create_model("ada-yolo", len(CLASSES))
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    images = np.stack([read_image(path, 64)[..., ::-1] for path in list_images(scenes / "images/train")])
    with torch.no_grad():
        model(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
        for name, buffer in model.named_buffers():
            if name.endswith("running_var"):
                buffer *= 1.2  # or the features of other images grow from layer to layer
        for level, (box_tower, class_tower) in enumerate(zip(model.head.cv2, model.head.cv3, strict=True)):
            box_tower[2].weight.zero_()
            box_tower[2].bias.copy_(torch.arange(16).repeat(4) * -1.0)
            class_tower[2].bias.fill_(-20 if level else -1.2)
    path = tmp_path_factory.mktemp("weights") / "untrained.safetensors"
    Weights(model=model, classes=CLASSES, category_ids=(0, 1, 2), imgsz=64).save(path)
    return path
