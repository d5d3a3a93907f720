"""How many images a training step has room for."""

import copy

import torch
from torch import Tensor

from fastuav.models.yolo import YOLO
from fastuav.ops.dispatch import current_backend, kernels_run_on, use_backend
from fastuav.runtime.memory import available_memory

_PROBE_SIZE = 64
# Beside what the forward pass saves: the backward pass's own maps, workspaces, and gaps between allocations.
_OVERHEAD = 2.0
# The weights, their EMA, up to five flat buffers of the updater, the gradients, and the copy that is validated.
_COPIES_OF_WEIGHTS = 9


def free_memory(device: torch.device, processes: int) -> int:
    if device.type != "cuda":
        return available_memory(processes)
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def bytes_per_image(model: YOLO, imgsz: int, device: torch.device, dtype: torch.dtype) -> int:
    """An estimate of a step's memory for each image. It is counted, not tried: some drivers swap where others fail."""
    probe = copy.deepcopy(model).train()
    # The probe runs on the CPU, whose fast path keeps what the kernels do. A GPU with no kernels runs the reference.
    plain = current_backend() == "reference" or (device.type != "cpu" and not kernels_run_on(device))

    def saved_elements(batch: int) -> int:
        saved: dict[int, Tensor] = {}
        with (
            use_backend("reference" if plain else "auto"),  # never the interpreter
            torch.enable_grad(),
            torch.random.fork_rng(devices=[]),
            torch.autograd.graph.saved_tensors_hooks(
                lambda t: saved.update({t.untyped_storage().data_ptr(): t.detach()}), lambda _: torch.empty(0)
            ),
        ):
            probe(torch.zeros(batch, 3, _PROBE_SIZE, _PROBE_SIZE).contiguous(memory_format=torch.channels_last))
        return sum(t.untyped_storage().nbytes() for t in saved.values()) // 4

    elements = (saved_elements(3) - saved_elements(2)) * (imgsz / _PROBE_SIZE) ** 2
    return int(_OVERHEAD * elements * dtype.itemsize)


def bytes_of_state(model: YOLO) -> int:
    return _COPIES_OF_WEIGHTS * sum(parameter.nbytes for parameter in model.parameters())
