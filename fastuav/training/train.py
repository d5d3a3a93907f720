"""Starting and resuming runs: settles the data, the model, the settings and the folder, then hands over to the loop."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from fastuav.config import TrainConfig
from fastuav.console import notice
from fastuav.data.dataset import Dataset, Sample
from fastuav.data.load import load_dataset, training_splits
from fastuav.data.loader import resized
from fastuav.data.plan import views_an_epoch
from fastuav.errors import InputError
from fastuav.models.architecture import Architecture
from fastuav.models.yolo import YOLO, create_model
from fastuav.runtime.devices import pick_device, pick_dtype, working_on
from fastuav.runtime.doctor import check_kernels_once
from fastuav.runtime.team import Team, join_team
from fastuav.training.loop import Loop
from fastuav.training.memory import bytes_of_state, bytes_per_image, free_memory
from fastuav.training.run import Callback, Run
from fastuav.weights.shipped import locate
from fastuav.weights.weights import Weights


def train(
    data: str | Path,
    config: TrainConfig,
    out: str | Path | None = None,
    start: Weights | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train in a new run. `start` stands in for the file that `config.weights` names."""
    if config.weights:
        start = start or Weights.load(config.weights)
        config = replace(config, weights=str(locate(config.weights).absolute()))
    config = config.with_recipe(start.model.architecture.name if start else "ada-yolo", start.imgsz if start else 640)
    if config.tile is None:
        config = replace(config, tile=bool(start and start.tile))
    return _train(data, config, start, out, None, callbacks)


def resume(
    folder: str | Path, data: str | Path | None = None, device: str | None = None, callbacks: Sequence[Callback] = ()
) -> Run:
    """Go on from the run's last finished epoch. `data` and `device` replace the recorded ones."""
    run = Run(Path(folder).parent if Path(folder).is_file() else folder)
    recorded_data, config = run.read_config()
    config = replace(config, device=device or config.device).with_recipe("ada-yolo", 640)
    if data is None and not Path(recorded_data).exists():
        raise InputError(f"the run's data set is no longer at {recorded_data}; say where it is with --data")
    start = Weights.load(config.weights) if config.weights and run.load_checkpoint() is None else None
    return _train(data or recorded_data, config, start, None, run, callbacks)


def _train(
    data: str | Path,
    config: TrainConfig,
    start: Weights | None,
    out: str | Path | None,
    resumed: Run | None,
    callbacks: Sequence[Callback],
) -> Run:
    device = pick_device(config.device)
    dtype = pick_dtype(config.precision, device, training=True)
    with working_on(device), join_team(device) as team:
        if out is not None:
            team.from_leader(Run(out).check_unused)
        dataset = load_dataset(data)
        train_samples, val_samples = training_splits(dataset, config.val)
        model = _initial_model(config, dataset, start, fresh=resumed is None or resumed.load_checkpoint() is None)
        check_kernels_once(device, dtype)
        config, spare = fit_batch(config, model, train_samples, device, dtype, team)
        run = resumed or team.from_leader(lambda: Run.create(out, dataset.path, config))
        try:
            Loop(run, config, dataset, team, device, dtype).train(model, train_samples, val_samples, spare, callbacks)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"a batch of {config.batch} {config.view} does not fit on {device}; "
                f"lower `batch` in {run.folder / 'config.yaml'}, then: {run.resume_command}"
            ) from error
        except KeyboardInterrupt:
            notice(f"Stopped. To go on: {run.resume_command}")
            raise
    return run


def fit_batch(
    config: TrainConfig, model: YOLO, samples: Sequence[Sample], device: torch.device, dtype: torch.dtype, team: Team
) -> tuple[TrainConfig, int]:
    """`config` with batch sizes that the device has room for, and the bytes that it then has to spare."""
    side = config.crop or config.imgsz
    assert side
    per_image = bytes_per_image(model, side, dtype)
    free = free_memory(device, team.size) - bytes_of_state(model)
    views = int(views_an_epoch(resized(samples, config.long_side), side).sum())
    sizes = {"images": views, "processes": team.size}
    wanted, config = (
        config.fitted(**sizes, room=2**31),
        config.fitted(**sizes, room=min(team.gather(free // per_image))),
    )
    assert config.batch
    if config.batch != wanted.batch:
        notice(
            f"The recipe's batch of {wanted.batch} does not fit in {free / 2**30:.1f} GiB: "
            f"summing the gradients of batches of {config.batch} instead."
        )
    return config, max(free - per_image * config.batch // team.size, 0)


def _initial_model(config: TrainConfig, dataset: Dataset, start: Weights | None, fresh: bool) -> YOLO:
    assert config.model
    # A user's model fetches its pretrained parts only if no checkpoint or weights of its own will replace them.
    own, started_from = Architecture.parse(config.model).registered_as, start and start.model.architecture.name
    pretrained = fresh and own not in (None, started_from)
    with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it was
        torch.default_generator.manual_seed(config.seed)
        model = create_model(config.model, len(dataset.classes), pretrained=pretrained)
    if start and started_from == config.model and {*map(type, start.model.modules())} - {*map(type, model.modules())}:
        raise InputError(
            f"this {config.model} was given other blocks, which a run could not build again; "
            "make the change in a function, and name that with fastuav.register_model"
        )
    if start:
        start.start(model, dataset.classes)
    return model
