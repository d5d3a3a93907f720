"""A block and a backbone of your own. Import this file to use them from Python, or run it in place of `fastuav`:

python own_models.py train DATA --model resnet-yolo
python own_models.py export runs/resnet-yolo/best.safetensors --out resnet-yolo.onnx
"""

from torch import nn
from torchvision.models import resnet18
from torchvision.models.feature_extraction import create_feature_extractor

import fastuav


class Gate(nn.Module):
    """Weighs each channel by what the whole map shows."""

    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return x * self.mix(x.mean((2, 3), keepdim=True)).sigmoid()


def gated_yolo(num_classes):
    model = fastuav.create_model("ada-yolo", num_classes)
    fastuav.swap_blocks(model, "model.9", lambda old, in_channels, out_channels: nn.Sequential(old, Gate(out_channels)))
    return model


def resnet_yolo(num_classes, pretrained):
    resnet = resnet18(weights="DEFAULT" if pretrained else None)  # downloads for a new run only
    backbone = create_feature_extractor(resnet, ["layer1", "layer2", "layer3", "layer4"])
    return fastuav.create_model("ada-yolo", num_classes, backbone=backbone)


fastuav.register_model("gated-yolo", gated_yolo, cuda_graph=True)
fastuav.register_model("resnet-yolo", resnet_yolo, cuda_graph=True)

if __name__ == "__main__":
    from fastuav.cli import main

    main()
