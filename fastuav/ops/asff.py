"""ASFF's fusion: a softmax over the levels and the sum that it weighs."""

from collections.abc import Sequence

from torch import Tensor


def asff_fuse(features: Sequence[Tensor], logits: Tensor) -> Tensor:
    """Blend K maps (B, C, H, W) by the softmax over K of `logits` (B, K, H, W). Returns (B, C, H, W)."""
    weights = logits.softmax(1).split(1, 1)
    out = features[0] * weights[0]
    for feature, weight in zip(features[1:], weights[1:], strict=True):
        out = out.addcmul(feature, weight)
    return out
