"""Every setting of training, validation and prediction, and the papers' recipes. This imports no PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from fastuav.data.augmentation import Augmentation
from fastuav.errors import InputError
from fastuav.metrics.protocols import ProtocolName
from fastuav.models.architecture import MAX_STRIDE, Architecture
from fastuav.settings import Settings, setting

MAX_IMGSZ = 8192
SHIPPED = ("ada-yolo-thermal",)
"""The names of the weights that come with the package."""

RECIPES: dict[str, dict[str, Any]] = {
    "yolov8": {"epochs": 100, "batch": 16, "schedule": "linear", "box_loss": "ciou"},
    "ada-yolo": {"epochs": 300, "batch": 8, "schedule": "cosine", "box_loss": "ciou"},
    "msconv-yolo": {"epochs": 200, "batch": 32, "schedule": "linear", "box_loss": "wiou3"},
}
"""Where the recipes differ. They share every other default of `TrainConfig`."""

RECIPE_NOMINAL_BATCH = 64
ENOUGH_UPDATES = 5000


def _check_side(name: str, side: int | None) -> None:
    if side and side % MAX_STRIDE:
        below = side // MAX_STRIDE * MAX_STRIDE
        raise InputError(
            f"{name} must be a multiple of {MAX_STRIDE}; got {side}, so try {below} or {below + MAX_STRIDE}"
        )


@dataclass(frozen=True, kw_only=True)
class _NetworkConfig(Settings):
    imgsz: int | None = setting(
        None, "Images' long side, a multiple of 32. Default: that of the weights, or 640.", 2 * MAX_STRIDE, MAX_IMGSZ
    )
    tile: bool | None = setting(
        None, "Work on --imgsz tiles of the image at its own resolution. Default: as the weights were trained."
    )
    device: str = setting("auto", "auto, cpu, cuda or a card such as cuda:1.")
    precision: Literal["auto", "fp32", "fp16", "bf16"] = setting("auto", "auto is 16 bits on a card, 32 on a CPU.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_side("imgsz", self.imgsz)

    @property
    def long_side(self) -> int | None:
        """What an image's long side is resized to; None keeps its own resolution."""
        return None if self.tile else self.imgsz


@dataclass(frozen=True, kw_only=True)
class _RunConfig(Settings):
    model: str | None = setting(None, "ada-yolo (the default), msconv-yolo, or a name such as yolov8n+p2+asff.")
    weights: str | None = setting(None, "Weights to start from. Its model is then the default.")
    recipe: Literal["yolov8", "ada-yolo", "msconv-yolo"] | None = setting(
        None, "Sets epochs, batch, schedule and box loss. Default: the model's own."
    )
    epochs: int | None = setting(None, "Passes over the training images. Default: the recipe's.", 1)
    batch: int | None = setting(None, "Images a step, over all processes. Default: the recipe's, if it fits.", 1)
    crop: int | None = setting(
        None, "Train on crops of this side, which need less memory than --imgsz does.", 2 * MAX_STRIDE, MAX_IMGSZ
    )
    box_loss: str | None = setting(None, "iou, ciou, eiou, siou, wiou1, wiou2 or wiou3. Default: the recipe's.")
    seed: int = setting(0, "Decides the starting weights, the order of images and the augmentation.", 0, 2**63 - 1)
    val: bool = setting(True, "Score the validation images during training.")
    val_every: int = setting(1, "Epochs between validations. The last epoch is always scored.", 1)
    patience: int = setting(100, "Stop after this many epochs without a better AP; 0 never stops.", 0)
    augment: bool = setting(True, "--no-augment turns every augmentation off.")
    close_mosaic: int | None = setting(None, "Last epochs without mosaic. Default: 10, or a third of a short run.", 0)
    plots: bool = setting(True, "Draw the run's curves and sample predictions when it ends.")
    cuda_graph: bool = setting(True, "Replay the step as one CUDA graph.")


@dataclass(frozen=True, kw_only=True)
class _OptimiserConfig(Settings):
    lr: float = setting(0.01, "The learning rate before it decays.", 0, 10)
    schedule: Literal["linear", "cosine"] | None = setting(None, "How it decays. Default: the recipe's.")
    final_lr_share: float = setting(0.01, "The share of it that is left at the end.", 0, 1)
    momentum: float = setting(0.937, "Nesterov momentum.", 0, 0.9999)
    weight_decay: float = setting(5e-4, "Decay of the convolutions' weights, for an update of 64 images.", 0, 1)
    nominal_batch: int | None = setting(
        None, f"Images an update. Default: {RECIPE_NOMINAL_BATCH}, or fewer to make {ENOUGH_UPDATES:,} updates.", 1
    )
    max_grad_norm: float = setting(10.0, "Longer gradients are shortened to this.", 1e-6)
    warmup_epochs: float = setting(3.0, "Epochs of warm-up; at most all but the last.", 0)
    warmup_momentum: float = setting(0.8, "Momentum at the start of the warm-up.", 0, 0.9999)
    warmup_bias_lr: float = setting(0.1, "The biases' learning rate at the start of the warm-up.", 0, 10)
    average_decay: float = setting(0.9999, "Decay of the weight average, which is what is scored and saved.", 0, 1)
    average_ramp: int = setting(2000, "Updates over which that decay rises from 0.", 1)
    box_gain: float = setting(7.5, "Weight of the box loss.", 0)
    class_gain: float = setting(0.5, "Weight of the class loss.", 0)
    dfl_gain: float = setting(1.5, "Weight of the distribution focal loss.", 0)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Augmentation, _OptimiserConfig, _NetworkConfig, _RunConfig):
    """A training run. `with_recipe` and `fitted` decide what the user left open."""

    def with_recipe(self, model: str, imgsz: int) -> Self:
        """Fill in all but the batch sizes. `model` and `imgsz` stand in where the user named none."""
        from fastuav.ops.box_loss import BOX_LOSSES  # late: it imports PyTorch

        if self.model and (self.model in SHIPPED or self.model.endswith((".safetensors", ".pt"))):
            raise InputError(f"--model takes a name such as ada-yolo; for weights, use --weights {self.model}")
        model = Architecture.parse(self.model or model).name
        recipe: Any = self.recipe or (model if model in RECIPES else "yolov8")
        chosen = {name: getattr(self, name) or value for name, value in RECIPES[recipe].items() if name != "batch"}
        if chosen["box_loss"] not in BOX_LOSSES:
            raise InputError(f"box_loss must be one of {', '.join(BOX_LOSSES)}; got {self.box_loss!r}")
        _check_side("crop", self.crop)
        if self.close_mosaic is None:
            chosen["close_mosaic"] = min(10, chosen["epochs"] // 3)
        if not self.augment:
            if asked := [f.name for f in fields(Augmentation) if getattr(self, f.name) not in (0, f.default)]:
                raise InputError(f"--no-augment turns {asked[0]} off too; leave it out and set the others to 0")
            chosen |= {field.name: 0.0 for field in fields(Augmentation)}
        return replace(self, model=model, recipe=recipe, imgsz=self.imgsz or imgsz, **chosen)

    @property
    def view(self) -> str:
        """How the network sees the images, as a phrase."""
        if self.tile:
            return f"at their own resolution, in crops of {self.crop or self.imgsz} px"
        return f"at {self.imgsz} px" + f", in crops of {self.crop} px" * bool(self.crop)

    @property
    def batches_an_update(self) -> int:
        assert self.nominal_batch and self.batch
        return max(round(self.nominal_batch / self.batch), 1)

    def fitted(self, *, images: int, processes: int, room: int) -> Self:
        """Decide the batch sizes for this many training images, where each process has `room` for so many at once."""
        assert self.recipe and self.epochs
        batch = wanted = self.batch or min(RECIPES[self.recipe]["batch"], images)
        if self.batch is None:
            each = max(wanted // processes, 1)
            while each > max(room, 1):
                each = (each + 1) // 2
            batch = each * processes
        if batch % processes:
            raise InputError(f"a batch of {batch} cannot be shared among {processes} processes; choose a multiple")
        nominal = max(wanted, min(RECIPE_NOMINAL_BATCH, images * self.epochs // ENOUGH_UPDATES))
        return replace(self, batch=batch, nominal_batch=self.nominal_batch or nominal)


@dataclass(frozen=True, kw_only=True)
class AblateConfig(TrainConfig):
    seeds: int = setting(1, "How many seeds each row is trained with, counted from --seed.", 1, 100)


@dataclass(frozen=True, kw_only=True)
class DetectConfig(_NetworkConfig):
    iou: float = setting(0.7, "Of two boxes of one class that overlap by more than this, the weaker goes.", 0, 1)
    batch: int | None = setting(None, "Images or tiles at once. Default: 16 on a card, 1 on a CPU.", 1)
    overlap: float = setting(0.2, "With --tile, the least share of a tile that its neighbour shows too.", 0, 0.9)
    whole_frame: bool = setting(True, "With --tile, also look for large objects in the shrunken whole image.")

    def for_weights(self, imgsz: int, tile: bool) -> Self:
        """Fill in what the user left open from how the weights were trained."""
        return replace(self, imgsz=self.imgsz or imgsz, tile=tile if self.tile is None else self.tile)


@dataclass(frozen=True, kw_only=True)
class ScoreConfig(Settings):
    split: str | None = setting(None, "train, val, test, or held-out: what training set aside. Default: val.")
    protocol: ProtocolName | None = setting(None, "The scoring rules. Default: the data set's own.")
    max_det: int | None = setting(None, "The cap on detections. Default: the protocol's.", 1)


@dataclass(frozen=True, kw_only=True)
class ValConfig(DetectConfig, ScoreConfig):
    conf: float = setting(0.001, "Scores up to this are dropped.", 0, 1)


@dataclass(frozen=True, kw_only=True)
class PredictConfig(DetectConfig):
    conf: float = setting(0.25, "Scores up to this are dropped.", 0, 1)
    max_det: int | None = setting(None, "Keep only this many boxes an image. Default: all.", 1)
    every_class: bool = setting(False, "Give a box once for each class above --conf, as val does, not the best alone.")
    classes: str | None = setting(None, "Keep only these classes, by name or number: car,bus or 3,8. Default: all.")
    vid_stride: int = setting(1, "Take only every Nth frame of a video.", 1, 1_000_000)
    format: Literal["image", "visdrone", "coco", "yolo", "csv"] | None = setting(
        None, "What to write. Default: image, which for a video is an MP4 and a CSV table."
    )
    data: str | None = setting(None, "Write the image and category ids that this data set's labels have.")

    def __post_init__(self) -> None:
        given: object = self.classes
        if isinstance(given, Iterable) and not isinstance(given, str):  # a list, from Python
            object.__setattr__(self, "classes", ",".join(map(str, given)))
        super().__post_init__()

    def class_ids(self, names: tuple[str, ...]) -> list[int]:
        """What `classes` asks for among a detector's class names; empty where it asks for nothing special."""
        if self.classes is None:
            return []
        ids = {name: place for place, name in enumerate(names)} | {str(place): place for place in range(len(names))}
        wanted = [word.strip() for word in self.classes.split(",")]
        if unknown := [word for word in wanted if word not in ids]:
            known = ", ".join(f"{name} ({place})" for place, name in enumerate(names))
            raise InputError(f"the weights have no class {unknown[0]!r}; choose --classes among {known}")
        return [ids[word] for word in wanted]


@dataclass(frozen=True, kw_only=True)
class ExplainConfig(DetectConfig):
    conf: float = setting(0.25, "Scores up to this are dropped.", 0, 1)
    against: str | None = setting(None, "Other weights, whose detections are shown beside these.")
    region: str | None = setting(None, "Where to zoom in: left,top,right,bottom in pixels. Default: on objects.")
