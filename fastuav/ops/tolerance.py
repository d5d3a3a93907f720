"""How far a kernel may be from its reference. The tests and `fastuav doctor` share this one table."""

import torch

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
"""Relative to the largest value of the float64 reference, run on the same rounded inputs."""
