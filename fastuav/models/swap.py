"""Putting other blocks into a network that is already built."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

from fastuav.models.backbone import PROBE_SIZE
from fastuav.ops.dispatch import use_backend


def swap_blocks(
    model: nn.Module, which: str | type[nn.Module], make: Callable[[nn.Module, int, int], nn.Module]
) -> list[str]:
    """Replace blocks of a detector, in place, by `make(old, in_channels, out_channels)`. Returns their names.

    `which` is one block's name, such as "model.9", or a class, for all its outermost instances. A new block gets one
    map and must return a map of the old one's shape. To add a block, return `nn.Sequential(old, new)`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap_blocks takes a network, such as create_model returns; got {type(model).__name__}")
    names: list[str] = []
    for name, module in model.named_modules():
        chosen = name == which if isinstance(which, str) else isinstance(module, which)
        if name and chosen and not name.startswith(tuple(f"{outer}." for outer in names)):
            names.append(name)
    if not names:
        raise ValueError(f"the model has no block {which!r}; `print(model)` lists their names and classes")
    like = next(model.parameters())
    for name, (in_channels, out_channels) in _channels(model, names).items():
        old = model.get_submodule(name)
        new = make(old, in_channels, out_channels)
        if not isinstance(new, nn.Module):
            raise TypeError(f"make must return an nn.Module; got {type(new).__name__} for {name}")
        model.set_submodule(name, new.to(like.device, like.dtype).train(old.training))
    return names


def _channels(model: nn.Module, names: list[str]) -> dict[str, tuple[int, int]]:
    """The channels that go into and come out of each of these blocks, as a copy of the model shows."""
    probe, found = copy.deepcopy(model).to("cpu", torch.float32).eval(), {}
    blocks = {probe.get_submodule(name): name for name in names}

    def note(block: nn.Module, inputs: tuple[object, ...], output: object) -> None:
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and isinstance(output, Tensor):
            found[blocks[block]] = inputs[0].shape[1], output.shape[1]

    for block in blocks:
        block.register_forward_hook(note)
    with torch.no_grad(), use_backend("reference"):
        probe(torch.zeros(1, 3, *PROBE_SIZE))
    if others := [name for name in names if name not in found]:
        raise ValueError(f"{others[0]} does not turn one map into one map; assign its replacement to it directly")
    return {name: found[name] for name in names}
