"""Feature maps in the layouts that users bring, and the gradients of a function of them."""

import contextlib

import torch


def _channel_slice(x):
    wide = torch.cat([torch.full_like(x[:, :1], torch.nan), x], 1)
    return wide.contiguous(memory_format=torch.channels_last)[:, 1:]


def _crop(x):
    padded = torch.nn.functional.pad(x, (1, 2, 2, 1), value=torch.nan)
    return padded.contiguous(memory_format=torch.channels_last)[:, :, 2:-1, 1:-2]


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "nchw": lambda x: x.contiguous(),
    "channel_slice": _channel_slice,
    "crop": _crop,
    "transposed": lambda x: x.transpose(2, 3).contiguous(memory_format=torch.channels_last).transpose(2, 3),
}
"""Each gives the same values at other strides. What lies in the gaps is NaN."""


def result_and_gradients(function, maps, parameters, grad):
    """`function(*maps)`, and then its gradient by each map and each parameter."""
    maps = [x.detach().requires_grad_() for x in maps]
    out = function(*maps)
    return [out, *torch.autograd.grad(out, [*maps, *parameters], grad)]


@contextlib.contextmanager
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
