import torch

from fastuav.ops.asff import asff_fuse


def run():
    """ADA-YOLO's finest level, and the coarsest of a model without P2."""
    options = {"device": "meta", "dtype": torch.float16, "memory_format": torch.channels_last, "requires_grad": True}
    for levels, channels, size in (4, 32, 160), (3, 256, 20):
        features = [torch.empty(16, channels, size, size, **options) for _ in range(levels)]
        out = asff_fuse(features, torch.empty(16, levels, size, size, **options))
        out.backward(torch.empty_like(out))
