"""Copies batches to the device while it works on earlier ones."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

STEPS_AHEAD = 3
"""How many batches of pixels may wait on the device."""


class Uploader:
    """On CUDA, copies from pinned memory in a stream of its own. Use it from one thread.

    No buffer is reused here. PyTorch's allocators do that, and they hold back a pinned block until the copies from it
    have ended, and a device block until the streams recorded for it have passed the point where it was freed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._marks: deque[torch.cuda.Event] = deque()

    def buffer(self, *shape: int) -> Tensor:
        """Empty uint8 host memory that `send` takes without another copy."""
        with torch.cuda.device(self._device if self._stream is not None else -1):  # pinning opens the current device
            return torch.empty(shape, dtype=torch.uint8, pin_memory=self._stream is not None)

    def send(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors on the device, ready for whatever is queued in its current stream from now on."""
        if self._stream is None:
            return [tensor.to(self._device) for tensor in tensors]
        current = torch.cuda.current_stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            sent = [tensor.pin_memory().to(self._device, non_blocking=True) for tensor in tensors]
        current.wait_stream(self._stream)
        for tensor in sent:
            tensor.record_stream(current)
        return sent

    def pace(self) -> None:
        """Wait only if the device is more than STEPS_AHEAD batches behind, so that uploads cannot fill its memory."""
        if self._stream is not None:
            self._marks.append(torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(blocking=True)))
            if len(self._marks) > STEPS_AHEAD:
                self._marks.popleft().synchronize()
