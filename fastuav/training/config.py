"""The settings of training, and the recipes. This imports no PyTorch."""

import contextlib
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from fastuav.checkpoints.shipped import SHIPPED
from fastuav.data.augmentation import Augmentation
from fastuav.errors import InputError
from fastuav.inference.config import MAX_IMGSZ, NetworkConfig, check_side
from fastuav.models.architecture import MAX_STRIDE, Architecture
from fastuav.settings import Settings, setting, value_type
from fastuav.training.config_file import RUN_KEYS, read_settings
from fastuav.viz.config import PlotConfig

RECIPES: dict[str, dict[str, Any]] = {
    "yolov8": {"epochs": 100, "batch": 16, "schedule": "linear", "box_loss": "ciou"},
    "ada-yolo": {"epochs": 300, "batch": 8, "schedule": "cosine", "box_loss": "ciou"},
    "msconv-yolo": {"epochs": 200, "batch": 32, "schedule": "linear", "box_loss": "wiou3"},
    "small-objects": {
        "epochs": 10,
        "batch": 8,
        "schedule": "one-cycle",
        "box_loss": "ciou",
        "optimizer": "muon",
        "tile": True,
        "crop": 320,
    },
}
"""Where the recipes differ. They share `_UNLESS_NAMED`, and every other default of `TrainConfig`."""
_UNLESS_NAMED = {"optimizer": "sgd", "tile": False, "crop": None}

RECIPE_NOMINAL_BATCH = 64
ENOUGH_UPDATES = 5000


class OptimizerDefaults(NamedTuple):
    """The settings whose defaults depend on the optimiser."""

    lr: float
    momentum: float
    weight_decay: float
    warmup_momentum: float
    warmup_bias_lr: float


@dataclass(frozen=True, kw_only=True)
class _RunConfig(Settings):
    model: str | None = setting(None, "ada-yolo (the default), msconv-yolo, or a name such as yolov8n+p2+asff.")
    weights: str | None = setting(None, "Weights to start from. Its model is then the default.")
    class_map: str | None = setting(
        None, "Classes of the weights or teacher that the data names otherwise: person=pedestrian,motorcycle=motor."
    )
    freeze: int = setting(0, "Freeze layers 0 to N-1, batch norms too. 10 is the backbone (YOLO11: 11).", 0)
    recipe: Literal["yolov8", "ada-yolo", "msconv-yolo", "small-objects"] | None = setting(
        None, "A set of defaults; small-objects is for short runs, with tiles and Muon. Default: the model's paper's."
    )
    epochs: int | None = setting(None, "Training epochs. Default: the recipe's.", 1)
    batch: int | None = setting(None, "Batch size, over all processes. Default: the recipe's, if it fits.", 1)
    crop: int | None = setting(
        None, "Train on crops of this side, which need less memory than --imgsz does.", 2 * MAX_STRIDE, MAX_IMGSZ
    )
    seed: int = setting(0, "Random seed of the initial weights, image order and augmentation.", 0, 2**63 - 1)
    val: bool = setting(True, "Score the validation images during training.")
    val_every: int = setting(1, "Epochs between validations. The last epoch is always scored.", 1)
    patience: int = setting(100, "Early stopping: epochs without a better AP; 0 never stops.", 0)
    augment: bool = setting(True, "--no-augment turns every augmentation off.")
    close_mosaic: int | None = setting(None, "Last epochs without mosaic. Default: 10, or a third of a short run.", 0)
    plots: bool = setting(True, "Draw the run's curves and sample predictions when it ends.")
    cuda_graph: bool = setting(True, "Run the training step as one CUDA graph.")


@dataclass(frozen=True, kw_only=True)
class _OptimizerConfig(Settings):
    optimizer: str | None = setting(None, "sgd (with Nesterov momentum), adamw or muon. Default: the recipe's.")
    lr: float | None = setting(None, "The initial learning rate. Default: 0.01; adamw 0.001; muon 0.006.", 0, 10)
    pretrained_lr_share: float = setting(1.0, "The learning rate of pretrained layers, as a fraction of --lr.", 0, 1)
    schedule: Literal["linear", "cosine", "one-cycle"] | None = setting(
        None, "Learning-rate decay. Default: the recipe's."
    )
    final_lr_share: float = setting(0.01, "The final learning rate, as a fraction of --lr.", 0, 1)
    momentum: float | None = setting(None, "Momentum, or AdamW's beta1. Default: 0.937 for sgd, else 0.9.", 0, 0.9999)
    weight_decay: float | None = setting(
        None, "Weight decay at a batch of 64; biases and norms have none. Default: 0.0005 for sgd, else 0.05.", 0, 1
    )
    nominal_batch: int | None = setting(
        None,
        f"Images summed for an update. Default: {RECIPE_NOMINAL_BATCH}, or fewer for {ENOUGH_UPDATES:,} updates.",
        1,
    )
    max_grad_norm: float = setting(10.0, "Clip the gradient norm to this.", 1e-6)
    warmup_epochs: float = setting(3.0, "Epochs of warm-up; at most all but the last, or 5% of a one-cycle run.", 0)
    warmup_momentum: float | None = setting(
        None, "Momentum at the start of the warm-up. Default: 0.8 for sgd, else 0.9.", 0, 0.9999
    )
    warmup_bias_lr: float | None = setting(
        None, "The biases' learning rate at the start of the warm-up. Default: 0.1 for sgd, else 0.", 0, 10
    )
    average_decay: float = setting(0.9999, "Decay of the weights' EMA, which is what is scored and saved.", 0, 1)
    average_ramp: int = setting(2000, "Warm-up of the EMA's decay, in updates.", 1)


@dataclass(frozen=True, kw_only=True)
class _LossConfig(Settings):
    box_loss: str | None = setting(None, "iou, ciou, eiou, siou, wiou1, wiou2, wiou3 or nwd. Default: the recipe's.")
    box_gain: float = setting(7.5, "Weight of the box loss.", 0)
    class_gain: float = setting(0.5, "Weight of the class loss.", 0)
    dfl_gain: float = setting(1.5, "Weight of the distribution focal loss.", 0)
    class_weights: str | None = setting(None, "Per-class loss weights, as in bicycle=3,van=2, or `balanced`.")
    criterion: str | None = setting(None, "The name of a registered loss of your own, in place of the built-in one.")
    teacher: str | None = setting(None, "Weights to distil from. They may be of another size, with or without P2.")
    distill_gain: float = setting(1.0, "Weight of the distillation loss.", 0)
    unlabelled: str | None = setting(None, "A folder of images with no labels, which learn from --teacher alone.")


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Augmentation, _OptimizerConfig, _LossConfig, NetworkConfig, PlotConfig, _RunConfig):
    """The settings of a run as the user gave them. None leaves a setting to `resolve`."""

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """The option `config` names a YAML file of settings, which the other options override."""
        given = {name: value for name, value in options.items() if name != "config"}
        if options.get("config") is None:
            return super().from_options(given)
        path = Path(options["config"]).expanduser()
        record = read_settings(path / "config.yaml" if path.is_dir() else path)
        stored = cls.from_record(record, path)
        settings = {field.name: getattr(stored, field.name) for field in fields(cls)}
        # A run stores the defaults that it took, and SGD's learning rate would ruin a run with AdamW.
        if "format_version" in record:
            if (recipe := given.get("recipe")) not in (None, stored.recipe):
                settings |= dict.fromkeys(RECIPES.get(str(recipe), {}) | RECIPES.get(str(stored.recipe), {}))
                settings |= {"close_mosaic": None, "nominal_batch": None}  # these follow from the epochs
            if (given.get("optimizer") or settings["optimizer"]) != stored.optimizer:
                settings |= dict.fromkeys(OptimizerDefaults._fields)
        return super().from_options(settings | {k: v for k, v in given.items() if v is not None or k not in settings})

    @classmethod
    def from_record(cls, record: dict[str, Any], path: Path) -> Self:
        """The settings in what was read from the YAML file `path`."""
        implied = {"optimizer": "sgd"} if "format_version" in record else {}  # version 1 stored none
        return super().from_options(implied | cls.options_of_record(record, path))

    @classmethod
    def options_of_record(cls, record: dict[str, Any], source: Path | str) -> dict[str, Any]:
        """The settings that were read from YAML, checked, as keywords. Errors name `source`."""
        settings = {str(name): value for name, value in record.items() if name not in RUN_KEYS}
        for field in fields(cls):
            if value_type(field) is float and isinstance(settings.get(field.name), str):  # YAML 1.1 reads 1e-3 as text
                with contextlib.suppress(ValueError):
                    settings[field.name] = float(settings[field.name])
        try:
            super().from_options(settings)
        except InputError as error:
            raise InputError(f"{source}: {error}") from error
        return settings

    def resolve(self, *, images: int = sys.maxsize, processes: int = 1, room: int = sys.maxsize) -> "ResolvedConfig":
        """Decide what is open, for this many training images, where each process has `room` for so many at once."""
        from fastuav.ops.box_loss import BOX_LOSSES  # late: these import PyTorch
        from fastuav.training.optimizers import OPTIMIZERS

        if self.model and (self.model in SHIPPED or self.model.endswith((".safetensors", ".pt"))):
            raise InputError(f"--model takes a name such as ada-yolo; for weights, use --weights {self.model}")
        model = Architecture.parse(self.model or "ada-yolo").name
        recipe = self.recipe or (model if model in RECIPES else "yolov8")
        chosen = {**_UNLESS_NAMED, **RECIPES[recipe], "model": model, "recipe": recipe, "imgsz": self.imgsz or 640}
        chosen["crop"] = chosen["crop"] if (chosen["crop"] or 0) < chosen["imgsz"] else None
        chosen |= {
            name: value for name in (*_UNLESS_NAMED, *RECIPES[recipe]) if (value := getattr(self, name)) is not None
        }
        if chosen["box_loss"] not in BOX_LOSSES:
            raise InputError(f"box_loss must be one of {', '.join(BOX_LOSSES)}; got {self.box_loss!r}")
        chosen["optimizer"] = chosen["optimizer"].lower()
        if chosen["optimizer"] not in OPTIMIZERS:
            raise InputError(f"optimizer must be one of {', '.join(OPTIMIZERS)}; got {self.optimizer!r}")
        defaults = OPTIMIZERS[chosen["optimizer"]].defaults._asdict()
        chosen |= {name: value for name, value in defaults.items() if getattr(self, name) is None}
        self._check_combinations(RECIPES[recipe]["box_loss"])
        check_side("crop", self.crop)
        if self.close_mosaic is None:
            chosen["close_mosaic"] = min(10, chosen["epochs"] // 3)
        if not self.augment:
            if asked := [f.name for f in fields(Augmentation) if getattr(self, f.name) not in (0, f.default)]:
                raise InputError(f"--no-augment turns {asked[0]} off too; leave it out and set the others to 0")
            chosen |= {field.name: 0.0 for field in fields(Augmentation)}

        wanted = self.batch or min(chosen["batch"], images)
        if self.batch is None:
            each = max(wanted // processes, 1)
            while each > max(room, 1):
                each = (each + 1) // 2
            chosen["batch"] = each * processes
        elif self.batch % processes:
            raise InputError(f"a batch of {self.batch} cannot be shared among {processes} processes; choose a multiple")
        nominal = max(wanted, min(RECIPE_NOMINAL_BATCH, images * chosen["epochs"] // ENOUGH_UPDATES))
        chosen["nominal_batch"] = self.nominal_batch or nominal
        return ResolvedConfig(**{field.name: getattr(self, field.name) for field in fields(TrainConfig)} | chosen)

    def _check_combinations(self, recipe_box_loss: str) -> None:
        """Refuse a setting that would have no effect."""
        if self.unlabelled and not self.teacher:
            raise InputError("unlabelled images learn from a teacher; name its weights with --teacher")
        if self.class_map and not (self.weights or self.teacher):
            raise InputError("--class-map renames the classes of --weights or --teacher; give one, or leave it out")
        for name in ("box_loss", "box_gain", "class_gain", "dfl_gain", "class_weights") if self.criterion else ():
            if getattr(self, name) not in (getattr(TrainConfig, name), recipe_box_loss):
                raise InputError(f"{name} sets up the built-in loss; give it to your criterion, {self.criterion}")


@dataclass(frozen=True, kw_only=True)
class ResolvedConfig(TrainConfig):
    """The settings that a run trains with, and stores in its config.yaml."""

    model: str
    epochs: int
    batch: int
    nominal_batch: int
    box_loss: str
    optimizer: str
    close_mosaic: int
    imgsz: int
    tile: bool
    lr: float
    momentum: float
    weight_decay: float
    warmup_momentum: float
    warmup_bias_lr: float

    def __post_init__(self) -> None:
        """The values were checked as a `TrainConfig`."""

    @property
    def view(self) -> str:
        """How the network sees the images, as a phrase."""
        if self.tile:
            return f"at their own resolution, in crops of {self.crop or self.imgsz} px"
        return f"at {self.imgsz} px" + f", in crops of {self.crop} px" * bool(self.crop)

    @property
    def summary(self) -> str:
        """The recipe, by the settings' names. Those that have no effect are left out."""
        unused = {"box_loss", "box_gain", "class_gain", "dfl_gain"} if self.criterion else set()
        unused |= set() if self.teacher else {"distill_gain"}
        groups = {
            f"Recipe {self.recipe}": ["epochs", "batch", "imgsz", "crop", "seed", "weights", "class_map", "freeze"],
            "  optimiser": [field.name for field in fields(_OptimizerConfig)],
            "  loss": [field.name for field in fields(_LossConfig) if field.name not in unused],
            "  augmentation": [*(field.name for field in fields(Augmentation)), "close_mosaic"] * self.augment,
        }
        lines = []
        for title, names in groups.items():
            shown = [f"{name}={getattr(self, name)}" for name in names if getattr(self, name) is not None]
            lines.append(f"{title}: {', '.join(shown) or 'none'}")
        return "\n".join(lines)

    @property
    def accumulate(self) -> int:
        """Batches in an update."""
        return max(round(self.nominal_batch / self.batch), 1)
