"""The one comparison of a result with its float64 reference."""

import torch

from fastuav.ops.tolerance import TOLERANCE

DTYPES = list(TOLERANCE)


def assert_close(actual, expected, dtype=None, what="result"):
    """Compare at the tolerance of `dtype`, which is the actual tensor's own unless given."""
    tolerance = TOLERANCE[dtype or actual.dtype]
    expected = expected.detach().double().cpu()
    size = expected.abs().max().item() if expected.numel() else 0.0
    torch.testing.assert_close(
        actual.detach().double().cpu(), expected, rtol=tolerance, atol=tolerance * size, msg=lambda m: f"{what}: {m}"
    )
