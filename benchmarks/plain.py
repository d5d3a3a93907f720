"""The layers as a careful user would write them in PyTorch: the benchmarks' baseline and the tests' second opinion.

Each function takes one of our layers for its parameters alone, and runs none of our code.
"""

import torch
from torch import nn
from torch.nn import functional as F


def conv(layer, x):
    return F.silu(layer.bn(layer.conv(x)))


def dysample(layer, x):
    batch, channels, height, width = x.shape
    scale, groups = layer.scale, layer.groups
    z = F.pixel_shuffle(x, scale) if layer.style == "pl" else x
    shift = layer.offset(z) * (0.25 if layer.scope is None else 0.5 * layer.scope(z).sigmoid())
    shift = F.pixel_shuffle(shift, scale) if layer.style == "lp" else shift

    exact = {"dtype": torch.promote_types(x.dtype, torch.float32), "device": x.device}  # a half-precision grid is wrong
    columns = (torch.arange(scale * width, **exact) + 0.5) / scale
    rows = (torch.arange(scale * height, **exact)[:, None] + 0.5) / scale
    grid = torch.stack([(columns + shift[:, :groups]) * (2 / width), (rows + shift[:, groups:]) * (2 / height)], -1) - 1
    grouped = x.reshape(batch * groups, channels // groups, height, width).to(grid.dtype)
    out = F.grid_sample(grouped, grid.flatten(0, 1), padding_mode="border", align_corners=False)
    return out.view(batch, channels, scale * height, scale * width).to(x.dtype, memory_format=torch.channels_last)


def asff_fuse(features, logits):
    weights = logits.softmax(1).to(features[0].dtype).split(1, 1)
    out = features[0] * weights[0]
    for feature, weight in zip(features[1:], weights[1:], strict=True):
        out = out + feature * weight
    return out


def asff(layer, features):
    aligned = []
    for k, x in enumerate(features):
        if k < layer.level:
            x = conv(layer.align[str(k)], F.max_pool2d(x, 2 ** (layer.level - k)))
        elif k > layer.level:
            x, up = conv(layer.align[str(k)], x), layer.up[str(k)]
            x = up(x) if isinstance(up, nn.Upsample) else dysample(up, x)
        aligned.append(x)
    compressed = [conv(compress, x) for compress, x in zip(layer.compress, aligned, strict=True)]
    return asff_fuse(aligned, layer.logits(torch.cat(compressed, 1)))


def msconv_fuse(branches, norms, fc1, fc2):
    top, *others = (norm(x) for norm, x in zip(norms, branches, strict=True))
    joined = torch.cat([F.silu(top), *others], 1)
    return joined * fc2(fc1(joined.mean((2, 3), keepdim=True)).relu()).sigmoid()


def msconv(layer, x):
    thin = conv(layer.reduce, x)
    top = layer.pw.conv(torch.cat([layer.dw5(thin), layer.dw7(thin)], 1))
    branches = [top, *(branch.conv(x) for branch in layer.dilated)]
    norms = [layer.pw.bn, *(branch.bn for branch in layer.dilated)]
    return conv(layer.project, msconv_fuse(branches, norms, layer.fc1, layer.fc2))
