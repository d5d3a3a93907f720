"""MSConv and DySample in a torchvision ResNet: one training step of a small segmentation network."""

import torch
from torch import nn
from torchvision.models import resnet18

import fastuav

resnet = resnet18()
resnet.layer3[0].conv1 = fastuav.MSConv(128, 256, stride=2, branch_channels=32)  # in place of a strided convolution
stages = list(resnet.children())[:-3]  # up to stride 16
network = nn.Sequential(*stages, nn.Conv2d(256, 32, 1), fastuav.DySample(32, scale=4), nn.Conv2d(32, 5, 1))

images, labels = torch.rand(2, 3, 64, 64), torch.randint(5, (2, 16, 16))
loss = nn.functional.cross_entropy(network(images), labels)
loss.backward()
print(f"loss {loss.item():.3f}")
