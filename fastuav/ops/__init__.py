"""Functions with a Triton kernel and a PyTorch path."""

from fastuav.ops.asff import asff_fuse
from fastuav.ops.dysample import dysample
from fastuav.ops.msconv import msconv_fuse
from fastuav.ops.norm_act import norm_act

__all__ = ["asff_fuse", "dysample", "msconv_fuse", "norm_act"]
