"""One object that trains, scores and predicts."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import PIL.Image
import torch
from torch import nn

from fastuav.checkpoints.onnx_file import OnnxWeights
from fastuav.checkpoints.shipped import SHIPPED
from fastuav.checkpoints.weights import ONNX_SUFFIX, Weights, exported_error
from fastuav.data.contrast import ArrayRange
from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.experiments.config import ExplainConfig
from fastuav.inference.backends import Backend, load_backend
from fastuav.inference.backends.onnx import OnnxBackend
from fastuav.inference.config import NetworkConfig, PredictConfig, ValConfig
from fastuav.inference.export_config import ExportConfig
from fastuav.inference.predict import Results, collect, predict
from fastuav.inference.tracking.step import FrameByFrame
from fastuav.inference.validation import ValScores, validate
from fastuav.io.sources import Source
from fastuav.models.architecture import Architecture
from fastuav.models.info import describe_model
from fastuav.models.yolo import YOLO, create_model
from fastuav.ops.dispatch import current_backend
from fastuav.option_hints import missing_attribute, needs
from fastuav.runtime.devices import pick_device, torch_defaults
from fastuav.training.config import TrainConfig
from fastuav.training.own_loop import LoaderClasses
from fastuav.training.run import Callback, Run
from fastuav.training.start import check_rebuildable
from fastuav.training.train import IN_MEMORY, resume, train


class Detector:
    """Trains, validates, predicts and exports. `model` is one of:

    - a model name, such as "ada-yolo" (the default) or "yolov8n+p2", to train from random weights;
    - weights: a `.safetensors` file of ours, a YOLOv8 or YOLO11 `.pt` file, or the shipped "ada-yolo-thermal";
    - an `.onnx` file that `export` wrote, for `predict`, `stream`, `val` and `info` only;
    - a network from `create_model`. Give its class names as `classes`, and the `imgsz`, `tile`, `bands` and
      `value_range` that it was trained with as keywords. `Loader.classes` carries those four with it.

    Each method takes its command's options as keyword arguments: `--box-loss siou` is `box_loss="siou"`.
    """

    def __init__(
        self, model: str | Path | nn.Module | None = None, *, classes: Sequence[str] | None = None, **trained_with: Any
    ) -> None:
        self._named = model is not None
        self._weights: Weights | None = None
        self._exported: OnnxWeights | None = None
        self._file: str | Path | None = None
        self._backend: tuple[object, Backend] | None = None
        self._snapshot: _Snapshot | None = None
        self._tracking, self._ranges = FrameByFrame(), ArrayRange()
        model = "ada-yolo" if model is None else model
        if isinstance(model, nn.Module):
            from_loader = classes if isinstance(classes, LoaderClasses) else None
            view = NetworkConfig.from_options((from_loader.preprocessing if from_loader else {}) | trained_with)
            weights = Weights.of_network(model, classes, view.imgsz or 640, bool(view.tile))
            if from_loader:
                weights = replace(weights, category_ids=from_loader.category_ids, trained_on=from_loader.trained_on)
            self._weights = replace(weights, bands=view.bands, value_range=view.value_range)
            self.name, self._snapshot = weights.model.architecture.name, _Snapshot(weights.model)
        elif classes is not None or trained_with:
            raise InputError(f"Detector({str(model)!r}) takes no options; give them to train, val or predict")
        elif model in SHIPPED:
            self._load(model)
        elif Path(model).suffix.lower() == ONNX_SUFFIX:
            self._exported, self._file = OnnxWeights.load(model), Path(model)
            self.name = self._exported.name
        elif Path(model).suffix or Path(model).name != str(model) or Path(model).is_file():
            self._load(Path(model))
        else:
            self.name = Architecture.parse(str(model)).name

    def __getstate__(self) -> dict[str, Any]:
        """A backend holds packed weights and CUDA graphs, which cannot be pickled. The next prediction makes one."""
        return vars(self) | {"_backend": None}

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute("Detector", name)

    def __repr__(self) -> str:
        return f"Detector({str(self._file or self.name)!r})"

    @torch_defaults()
    def _load(self, file: str | Path) -> None:
        self._weights, self._file, self._backend, self._snapshot = Weights.load(file), file, None, None
        self._exported = None
        self.name = self._weights.model.architecture.name

    @property
    def _trained(self) -> Weights:
        if self._exported:
            raise exported_error(self._exported.path)
        if self._weights is None:
            raise InputError(
                f"{self.name} is a model's name, and has no weights yet; train it first, "
                f"or name weights such as runs/{self.name}/best.safetensors or the shipped {SHIPPED[0]}"
            )
        return self._weights

    @property
    def model(self) -> YOLO:
        """The trained network. You may change it, so each later prediction first checks it for changes."""
        self._backend, self._snapshot = None, self._snapshot or _Snapshot(self._trained.model)
        return self._trained.model

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of their ids."""
        return (self._exported or self._trained).classes

    @needs("data", 'the data set, as in train("data.yaml"); to resume, use Detector.resume("runs/NAME")')
    def train(
        self,
        data: str | Path,
        *,
        out: str | Path | None = None,
        callbacks: Sequence[Callback] = (),
        criterion: nn.Module | str | None = None,
        **options: Any,
    ) -> Run:
        """Train in a new run folder, from this detector's weights if it has any, and then load the best epoch.

        Returns the `Run`, with its `folder`, the weights files `best` and `last`, and the `history` of its epochs.

        Each of `callbacks` is called after every epoch, with the run and that epoch's row of metrics.csv. `criterion`
        is a loss of your own, or the name that it is registered under.
        """
        if isinstance(criterion, str):
            options["criterion"], criterion = criterion, None
        if self._exported and not options.get("weights"):
            raise exported_error(self._exported.path)
        start = None if options.get("weights") else self._weights
        if start:  # like every argument, a detector's weights or name wins over the file that `config` names
            options["weights"] = self._file or IN_MEMORY
        elif self._named:
            options["model"] = options.get("model") or self.name
        config = TrainConfig.from_options(options)
        run = train(data, replace(config, model=config.model or self.name), out, start, callbacks, criterion)
        if run.best.exists():  # on a cluster, only the first machine has the run
            self._load(run.best)
        return run

    @classmethod
    def resume(
        cls,
        folder: str | Path,
        *,
        data: str | Path | None = None,
        device: str | None = None,
        callbacks: Sequence[Callback] = (),
        criterion: nn.Module | None = None,
    ) -> Self:
        """Continue the run in `folder` from its last finished epoch, and return a detector of its best one.

        `data` is the data set's path, if it has moved. Pass `callbacks` and an unregistered `criterion` again.
        """
        return cls(resume(folder, data, device, callbacks, criterion).best)

    def save(self, path: str | Path) -> Path:
        """Write the weights to a `.safetensors` file that `Detector` opens. It replaces a file of that name."""
        path = Path(path).expanduser()
        if path.suffix != ".safetensors":
            raise InputError(f"weights are saved as .safetensors, so name {path.stem}.safetensors; or use export")
        check_rebuildable(self._trained.model, to_train=False)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._trained.save(path)
        return path

    @needs("data", 'the data set, as in val("data.yaml"): weights do not record where theirs is')
    @torch_defaults()
    def val(self, data: str | Path, *, out: str | Path | None = None, **options: Any) -> ValScores:
        """Score the weights on a labelled split. With `out`, draw curves and sample predictions in that folder."""
        return validate(self._exported or self._trained, data, ValConfig.from_options(options), out)

    def predict(self, source: Source, *, out: str | Path | None = None, **options: Any) -> list[Detections]:
        """Find objects in files, folders, patterns, videos, cameras, streams, BGR arrays, PIL images or tensors.

        Returns one `Detections` for each image or frame. `detector(source)` does the same.

        Files are written only if `out` or `format` is given. With `track=True`, calls on one image each continue the
        same tracks, and any other source starts its own.
        """
        return collect(self._results(source, out, options, progress=True))

    __call__ = predict

    def stream(self, source: Source, *, out: str | Path | None = None, **options: Any) -> Results:
        """Like `predict`, but a generator of `Detections`, so that long videos and cameras take constant memory."""
        return self._results(source, out, options, progress=False)

    def _results(self, source: Source, out: str | Path | None, options: dict[str, Any], progress: bool) -> Results:
        config = PredictConfig.from_options(options)
        weights = self._exported or self._trained
        if self._snapshot and not self._snapshot.matches(self._trained.model):
            self._backend, self._snapshot = None, _Snapshot(self._trained.model)
        device = config.device if self._exported else pick_device(config.device)
        setup = device, config.precision, current_backend()
        if self._backend is None or self._backend[0] != setup:
            if self._exported:
                self._backend = setup, OnnxBackend(self._exported, config.device, config.precision)
            else:
                self._backend = setup, load_backend(self._trained.model, device, config.precision)
        return predict(self._backend[1], weights, source, config, out, progress, self._tracking, self._ranges)

    @needs("out", 'a file whose suffix chooses the format, as in export("model.onnx")', instead_of="format")
    @torch_defaults()
    def export(self, out: str | Path, **options: Any) -> Path:
        """Write the network as ONNX, or for a name that ends in .pt2 as a `torch.export` program, and check it."""
        from fastuav.inference.export import export

        return export(self._trained, out, ExportConfig.from_options(options))

    @torch_defaults()
    def explain(
        self, image: str | Path | np.ndarray | PIL.Image.Image, *, out: str | Path | None = None, **options: Any
    ) -> list[Path]:
        """Plot one image's detections, class heat maps, ASFF weights and DySample points. Returns the files."""
        from fastuav.experiments.explain import explain

        config = ExplainConfig.from_options(options)
        against = Detector(config.against)._trained if config.against else None
        source = Path(image).expanduser() if isinstance(image, str | os.PathLike) else image
        return explain(self._trained, source, config, out, against, (str(self._file or self.name), str(config.against)))

    @torch_defaults()
    def info(self, classes: int | None = None, *, imgsz: int = 640) -> dict[str, Any]:
        """What `fastuav info --json` prints, such as `parameters`, and `gflops` for a square image of `imgsz`.

        For a model name, `classes` is the number of classes; 10 by default.
        """
        imgsz = NetworkConfig(imgsz=imgsz).imgsz or 640
        weights = self._exported or self._weights
        if weights is None:
            model = create_model(self.name) if classes is None else create_model(self.name, classes)
            return describe_model(model, imgsz)
        if classes not in (None, len(self.classes)):
            raise InputError(
                f"{self._file or self.name} has {len(self.classes)} classes; --classes goes with a model's name"
            )
        facts = weights.describe(imgsz) | {"classes": list(self.classes), "imgsz": weights.imgsz, "tile": weights.tile}
        if self._exported:
            static = weights.static and "{}x{}".format(*weights.static)
            facts |= {"precision": "int8" if self._exported.int8 else "fp32", "static": static}
        return facts


class _Snapshot:
    """A network's layers and values at one time. A backend runs a copy, which a later change would leave stale.

    Values are compared because a write through `.data` or NumPy leaves a tensor's version as it was. For ADA-YOLO on
    one core that takes 5 ms, and a new copy at each call would take 70 ms.
    """

    def __init__(self, model: YOLO) -> None:
        self._layers = list(model.modules())
        self._values = [value.to("cpu", copy=True) for value in model.state_dict().values()]

    def matches(self, model: YOLO) -> bool:
        values = (value.cpu() for value in model.state_dict().values())
        return list(model.modules()) == self._layers and all(map(torch.equal, values, self._values))
