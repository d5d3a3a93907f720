"""The labels of a batch, as the assigner and the loss take them."""

from typing import NamedTuple

from torch import Tensor

from fastuav.kernels.constants import IGNORED, PADDING

__all__ = ["IGNORED", "PADDING", "Targets"]


class Targets(NamedTuple):
    """The ground truth of a batch, with one row for each box of all its images."""

    boxes_xyxy: Tensor
    """(N, 4) float32, in pixels of the network's input."""
    class_ids: Tensor
    """(N,) int64: the class, or -1 (IGNORED) for a region that is neither object nor background."""
    image_ids: Tensor
    """(N,) int64: the image's index in the batch, or -1 (PADDING) for a row that only pads the table."""
