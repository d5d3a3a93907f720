"""The trainer's data loader and its start from weights, for a training loop of one's own."""

import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, distributed

from fastuav.checkpoints.weights import Weights
from fastuav.data.augmentation import Augmentation
from fastuav.data.class_map import class_pairs
from fastuav.data.identity import TrainingImages
from fastuav.data.load import load_dataset
from fastuav.data.loader import TrainLoader
from fastuav.data.regions import in_pieces
from fastuav.data.splits import training_split
from fastuav.errors import InputError
from fastuav.models.yolo import YOLO
from fastuav.ops.targets import Targets
from fastuav.option_hints import unknown_option
from fastuav.runtime.devices import pick_device, torch_defaults
from fastuav.training.config import TrainConfig
from fastuav.training.start import start_from
from fastuav.training.train import with_data

_DATA_OPTIONS: tuple[str, ...] = "imgsz", "batch", "crop", "tile", "seed", "val", "augment", "bands", "value_range"
_DATA_OPTIONS += tuple(field.name for field in fields(Augmentation))


class LoaderClasses(tuple[str, ...]):
    """`Loader.classes`: the names, together with what a `Detector` that is given them must know of the training."""

    preprocessing: dict[str, Any]
    category_ids: tuple[int | str, ...]
    trained_on: TrainingImages


class Loader:
    """Augmented batches of a data set's training images, as `train` makes them. Each pass over it is a new epoch.

    It yields images (B, 3, S, S), float32 RGB from 0 to 1, and their `Targets`, both on `device`. `options` are
    `train`'s data options, such as `imgsz`, `batch`, `seed`, `tile` or `mosaic`. With `pad`, the targets are padded to
    a size that seldom changes, for a CUDA graph or `torch.compile`. If `torch.distributed` is initialised, the
    processes split each batch.
    """

    def __init__(
        self, data: str | Path, *, device: str | torch.device = "cpu", pad: bool = False, **options: Any
    ) -> None:
        if unknown := [name for name in options if name.removeprefix("no_") not in _DATA_OPTIONS]:
            raise InputError(unknown_option(unknown[0], [*_DATA_OPTIONS, "device", "pad"]))
        rank, processes = (distributed.get_rank(), distributed.get_world_size()) if _in_a_group() else (0, 1)
        given = TrainConfig.from_options(options)
        dataset = load_dataset(data, given.rendering)
        config = with_data(given, dataset).resolve(processes=processes)
        split = training_split(dataset, config.val)
        samples, self.classes = split.train, LoaderClasses(dataset.classes)
        self.classes.preprocessing = {name: getattr(config, name) for name in ("imgsz", "tile", "bands", "value_range")}
        self.classes.category_ids, self.classes.trained_on = dataset.category_ids, split.trained_on
        self.epoch = 0
        """The epoch that the next pass yields. It decides the order and the augmentation, so set it to resume."""
        self.mosaic = True
        """Set this to False for the last epochs, as `train` does."""
        self._loader = TrainLoader(
            in_pieces(samples) if config.tile else samples,
            imgsz=config.crop or config.imgsz,
            long_side=config.long_side,
            batch=config.batch // processes,
            augmentation=config,
            device=pick_device(str(device)),
            seed=config.seed,
            rank=rank,
            world_size=processes,
            scratch=Path(tempfile.gettempdir()),
            pad=pad,
        )
        self._close = weakref.finalize(self, self._loader.__exit__)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Tensor, Targets]]:
        self.epoch += 1
        for batch in self._loader.epoch(self.epoch - 1, self.mosaic):
            yield self._loader.render(batch, torch.float32), batch.targets

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Stop the threads and drop the image cache, without waiting for the garbage collector."""
        self._close()


def _in_a_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


@torch_defaults()
def load_weights(
    model: YOLO,
    weights: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    class_map: str | Mapping[str, str] | None = None,
    images: Tensor | None = None,
) -> list[str]:
    """Start `model` from a weights file, in place, as `--weights` does. Returns the names of the pretrained parameters.

    `classes` names the model's classes, which are matched with the file's; by default they are the file's own. A file
    with fused batch norms needs a batch of training `images`. The head's towers may be replaced by ones of the
    file's width, so build the optimiser afterwards.
    """
    if not isinstance(model, YOLO):
        raise InputError(f"load_weights takes a network from fastuav.create_model; got {type(model).__name__}")
    start = Weights.load(Path(weights) if isinstance(weights, os.PathLike) else weights)
    classes = start.classes if classes is None else tuple(classes)
    if len(classes) != model.num_classes:
        raise InputError(f"the model has {model.num_classes} classes, not {len(classes)}; name them with classes=")

    def some_images() -> Tensor:
        if images is None:
            raise InputError(f"{weights} has fused batch norms; to re-estimate them, pass a training batch as images=")
        return images.float().cpu()

    pairs = class_pairs(TrainConfig.from_options({"class_map": class_map}).class_map, start.classes, classes)
    like, was_training = next(model.parameters()), model.head.training
    device, dtype = like.device, like.dtype
    try:
        return start_from(start, model.to("cpu", torch.float32), classes, pairs, some_images)
    finally:
        model.to(device, dtype).head.train(was_training)
