"""Putting DySample, ASFF and MSConv into an Ultralytics model. No layer changes its number."""

import copy
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastuav.console import notice
from fastuav.errors import InputError
from fastuav.integrations.ultralytics.loss import is_ultralytics_model
from fastuav.integrations.ultralytics.overlay import original, overlay
from fastuav.models import warm_start
from fastuav.nn.asff import ASFF, fuse_levels
from fastuav.nn.dysample import DySample
from fastuav.nn.msconv import MSConv
from fastuav.ops.dispatch import use_backend

_Model = TypeVar("_Model", bound=nn.Module)

_PROBE_SIDE = 128
_KINDS = DySample, ASFF, MSConv
# Ultralytics' trainer rebuilds a network from its YAML, which cannot describe our layers, and would drop them silently.
# This row of the YAML names no layer, so a rebuild stops with its text as a KeyError. Saved files hold the text.
_REBUILD_GUARD = [-1, 1, "this model has layers of fastuav; call fastuav.add_layers(model) before model.train", []]


class _Map(NamedTuple):
    channels: int
    stride: int


def add_layers(model: _Model, *, dysample: bool = True, asff: bool = True, msconv: bool = True) -> _Model:
    """Add our layers to Ultralytics' `YOLO` or its network, in place, and return it. Its detections hardly change.

    DySample replaces the neck's upsampling, MSConv the backbone's convolutions to strides 16 and 32, and ASFF goes
    before the head. Each starts as nearly what it replaces. `model.train` keeps them, as do the files that it saves;
    call this again before you train such a file, or Ultralytics' trainer stops with a KeyError that says so.
    """
    network: Any = model if is_ultralytics_model(model) else getattr(model, "model", None)
    if not is_ultralytics_model(network) or not isinstance(getattr(network.model[-1], "f", None), list):
        raise InputError(
            f"add_layers takes an Ultralytics model with a detection head; got {type(model).__name__}. "
            "Our own models take switches in their names, as in yolo11n+dysample+asff+msconv"
        )
    _insert(network, [kind for kind, on in zip(_KINDS, (dysample, asff, msconv), strict=True) if on], trained=True)
    if network is not model:
        vars(model)["predictor"] = None  # it holds a copy of the network
        overlay(model, "train", _train)
    counts = {kind.__name__: sum(isinstance(each, kind) for each in network.modules()) for kind in _KINDS}
    notice(f"The model has these layers of fastuav: {', '.join(f'{n} {name}' for name, n in counts.items())}.")
    return model


@torch.no_grad()
def _insert(network: Any, kinds: list[Any], trained: bool) -> None:
    """If `trained`, the new layers pass on what they replace; otherwise they keep their own initialisation."""
    maps, like, head = _output_maps(network), next(network.parameters()), network.model[-1]
    replacements: dict[int, nn.Module] = {}
    for index, old in enumerate(network.model[:-1]):
        if DySample in kinds and isinstance(old, nn.Upsample) and (old.mode, old.scale_factor) == ("nearest", 2):
            replacements[index] = DySample(maps[index].channels).to(like)
            if trained:
                warm_start.init_as_nearest(replacements[index])
        elif MSConv in kinds and index < len(network.yaml["backbone"]) and _downsamples(old, maps[index]):
            if not hasattr(old, "bn"):
                raise InputError("MSConv cannot start from a fused model; load it unfused, or give msconv=False")
            replacements[index] = MSConv(old.conv.in_channels, maps[index].channels).to(like)
            if trained:
                warm_start.init_from_conv(replacements[index], old)

    for index, new in replacements.items():
        old = network.model[index]
        size = sum(parameter.numel() for parameter in new.parameters())
        vars(new).update(i=old.i, f=old.f, type=type(new).__name__, np=size)  # what Ultralytics reads from a layer
        network.model[index] = new.train(old.training)
    if ASFF in kinds and not hasattr(head, "asff"):
        widths = [maps[index].channels for index in head.f]
        upsample: Any = "dysample" if DySample in kinds else "nearest"
        head.asff = nn.ModuleList(ASFF(widths, level, upsample=upsample) for level in range(len(widths)))
        head.asff.to(like).train(head.training)
        head.register_forward_pre_hook(fuse_head_inputs)
        for fuse in head.asff if trained else ():
            warm_start.init_level_weights(fuse, None)
    if any(isinstance(each, _KINDS) for each in network.modules()):
        network.yaml = network.yaml | {"head": [_REBUILD_GUARD, *_unguarded(network.yaml)["head"]]}


def _unguarded(yaml: dict[str, Any]) -> dict[str, Any]:
    return yaml | {"head": [row for row in yaml["head"] if row != _REBUILD_GUARD]}


def fuse_head_inputs(head: Any, inputs: tuple[list[Tensor]]) -> tuple[list[Tensor]]:
    """Saved models refer to this hook by its module and name."""
    return (fuse_levels(head.asff, inputs[0]),)


def _downsamples(layer: Any, output: _Map) -> bool:
    """Whether it is a plain 3x3 convolution down to stride 16 or 32."""
    if type(layer).__name__ != "Conv" or not isinstance(layer.act, nn.SiLU) or output.stride not in (16, 32):
        return False
    return (layer.conv.kernel_size, layer.conv.stride, layer.conv.groups) == ((3, 3), (2, 2), 1)


def _output_maps(network: Any) -> list[_Map]:
    """What each layer before the head returns, as a copy of the network shows."""
    probe, maps = copy.deepcopy(network).to("cpu", torch.float32).eval(), []
    for layer in probe.model[:-1]:
        layer.register_forward_hook(lambda _, __, out: maps.append(_Map(out.shape[1], _PROBE_SIDE // out.shape[2])))
    with use_backend("reference"):
        probe(torch.zeros(1, network.yaml.get("channels", 3), _PROBE_SIDE, _PROBE_SIDE))
    return maps


def _train(self: Any, trainer: Any = None, **options: Any) -> Any:
    """Their trainer builds the network anew from its YAML, so it gets a subclass that puts our layers back."""
    kinds = [kind for kind in _KINDS if any(isinstance(each, kind) for each in self.model.modules())]
    base: Any = trainer or self.task_map[self.task]["trainer"]

    class Trainer(base):
        def get_model(self, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
            cfg = _unguarded(cfg) if isinstance(cfg, dict) else cfg
            network = super().get_model(cfg=cfg, weights=weights, verbose=verbose)
            _insert(network, kinds, trained=weights is not None)
            given = {} if weights is None else dict(weights.named_modules())
            for name, layer in network.named_modules():
                if type(layer) in _KINDS and isinstance(given.get(name), type(layer)):
                    layer.load_state_dict(given[name].state_dict())
            return network

    return original(self).train(self, trainer=Trainer, **options)
