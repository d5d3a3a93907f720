"""Update rules on a `FlatState`. A new one is a file here, named in `OPTIMIZERS`."""

from typing import Protocol

from torch import Tensor

from fastuav.training.config import OptimizerDefaults
from fastuav.training.flat import FlatState
from fastuav.training.optimizers.adamw import AdamW
from fastuav.training.optimizers.muon import Muon
from fastuav.training.optimizers.sgd import SGD
from fastuav.training.schedule import Rates


class Optimizer(Protocol):
    defaults: OptimizerDefaults
    state: dict[str, Tensor]
    """What a checkpoint stores, by name."""

    def __init__(self, flat: FlatState) -> None: ...

    def direction(self, gradient: Tensor, rates: Rates[Tensor], go: Tensor) -> Tensor:
        """What to subtract from the weights, before the learning rate. It may overwrite `gradient`.

        `go` is 1 on an update. Between updates it is 0, as is the gradient, and the state must stay as it is.
        """


OPTIMIZERS: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW, "muon": Muon}
