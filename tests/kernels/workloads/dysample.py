import torch

from fastuav.ops.dysample import dysample


def run():
    """The widest and the narrowest sites of ADA-YOLO, the second with a scope and in float16."""
    for channels, scale, dtype, scoped in (256, 2, torch.bfloat16, False), (32, 8, torch.float16, True):
        x = torch.empty(16, channels, 20, 20, device="meta", dtype=dtype, memory_format=torch.channels_last)
        weight = torch.empty(8 * scale**2, channels, 1, 1, device="meta", requires_grad=True)
        bias = torch.empty(8 * scale**2, device="meta", requires_grad=True)
        out = dysample(x.requires_grad_(), weight, bias, scale, scope_weight=weight if scoped else None)
        out.backward(torch.empty_like(out))
