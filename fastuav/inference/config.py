"""The settings of validation and prediction. This imports no PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal, Self

from fastuav.checkpoints.model_info import ModelInfo
from fastuav.data.rendering import Rendering
from fastuav.errors import InputError
from fastuav.metrics.config import ScoreConfig
from fastuav.models.architecture import MAX_STRIDE
from fastuav.settings import Settings, setting
from fastuav.viz.config import PlotConfig

MAX_IMGSZ = 8192


def check_side(name: str, side: int | None) -> None:
    if side and side % MAX_STRIDE:
        below = side // MAX_STRIDE * MAX_STRIDE
        raise InputError(
            f"{name} must be a multiple of {MAX_STRIDE}; got {side}, so try {below} or {below + MAX_STRIDE}"
        )


def _join_list(config: Settings, name: str) -> None:
    """From Python, a setting such as "3,2,1" may be a list."""
    given = getattr(config, name)
    if isinstance(given, Iterable) and not isinstance(given, str):
        object.__setattr__(config, name, ",".join(map(str, given)))


@dataclass(frozen=True, kw_only=True)
class NetworkConfig(Settings):
    imgsz: int | None = setting(
        None, "Images' long side, a multiple of 32. Default: that of the weights, or 640.", 2 * MAX_STRIDE, MAX_IMGSZ
    )
    tile: bool | None = setting(
        None,
        "Work on --imgsz tiles of the image at its own resolution. Default: as the weights were trained,"
        " and always for an orthomosaic.",
    )
    bands: str | None = setting(
        None, "The bands for red, green and blue, such as 3,2,1, or one band, or auto. Default: as the weights'."
    )
    value_range: str | None = setting(
        None, "The 16-bit or float values for black and white, such as 7000,7400, or auto. Default: as the weights'."
    )
    device: str = setting("auto", "auto, cpu, cuda or a GPU such as cuda:1.")
    precision: Literal["auto", "fp32", "fp16", "bf16"] = setting(
        "auto", "auto is half precision on a GPU, and bfloat16 on a CPU that has it. fp32 is exact."
    )

    def __post_init__(self) -> None:
        for name in "bands", "value_range":
            _join_list(self, name)
        super().__post_init__()
        check_side("imgsz", self.imgsz)
        Rendering.parse(self.bands, self.value_range)

    @property
    def rendering(self) -> Rendering:
        return Rendering.parse(self.bands, self.value_range)

    @property
    def long_side(self) -> int | None:
        """What an image's long side is resized to; None keeps its own resolution."""
        return None if self.tile else self.imgsz


@dataclass(frozen=True, kw_only=True)
class DetectConfig(NetworkConfig):
    conf: float = setting(0.25, "Confidence threshold: scores up to this are dropped.", 0, 1)
    iou: float = setting(0.7, "NMS threshold: a box with a higher IoU with a better one of its class is dropped.", 0, 1)
    batch: int | None = setting(None, "Batch size, in images or tiles. Default: 16 on a GPU, up to 32 on a CPU.", 1)
    overlap: float = setting(0.2, "With --tile, the minimum overlap of neighbouring tiles, as a fraction.", 0, 0.9)
    whole_frame: bool = setting(True, "With --tile, also run on the downscaled whole image, for large objects.")

    def for_weights(self, weights: ModelInfo) -> Self:
        """Fill in what the user left open from how the weights were trained."""
        return replace(
            self,
            imgsz=self.imgsz or weights.imgsz,
            tile=weights.tile if self.tile is None else self.tile,
            bands=self.bands or weights.bands,
            value_range=self.value_range or weights.value_range,
        )


@dataclass(frozen=True, kw_only=True)
class ValConfig(DetectConfig, ScoreConfig, PlotConfig):
    conf: float = setting(0.001, "Confidence threshold: scores up to this are dropped.", 0, 1)
    class_map: str | None = setting(
        None, "Classes of the weights that the data names otherwise: person=pedestrian,motorcycle=motor."
    )


@dataclass(frozen=True, kw_only=True)
class PredictConfig(DetectConfig):
    max_det: int | None = setting(None, "Keep only this many boxes an image. Default: all.", 1)
    every_class: bool = setting(
        False, "Multi-label NMS, as in val: a box for each class above --conf, not the best alone."
    )
    classes: str | None = setting(None, "Keep only these classes, by name or number: car,bus or 3,8. Default: all.")
    vid_stride: int = setting(1, "Take only every Nth frame of a video.", 1, 1_000_000)
    format: Literal["image", "visdrone", "coco", "yolo", "csv", "geojson", "mot"] | None = setting(
        None, "What to write. Default: image, which for a video is an MP4 and a CSV table."
    )
    data: str | None = setting(None, "Write the image and category ids that this data set's labels have.")
    track: bool = setting(False, "Give each object of a video or a folder of frames an id, and count by class.")
    positions: bool = setting(False, "Add the objects' and the drone's longitude and latitude to CSV tables.")
    unique: bool = setting(False, "Give an object that overlapping photos show only once, and count by class.")
    focal_length: float | None = setting(
        None,
        "For positions, the 35 mm equivalent focal length with any zoom. Default: from the file's tags.",
        1,
        10_000,
    )

    def __post_init__(self) -> None:
        given: object = self.classes
        if given is not None and not isinstance(given, str):  # from Python, an int is a number whatever the names are
            items = given if isinstance(given, Iterable) else [given]
            object.__setattr__(self, "classes", [f"#{each}" if isinstance(each, Integral) else each for each in items])
        _join_list(self, "classes")
        super().__post_init__()
        if self.format == "mot":
            object.__setattr__(self, "track", True)
        if self.track and self.unique:
            raise InputError("choose --track for the frames of a video, or --unique for overlapping photos; got both")
        for name in "positions", "unique":
            if getattr(self, name) and self.format not in (None, "image", "csv", "geojson"):
                raise InputError(f"--{name} goes with --format geojson, csv or image; got {self.format}")

    @property
    def with_positions(self) -> bool:
        return self.positions or self.format == "geojson"

    def class_ids(self, names: tuple[str, ...]) -> list[int]:
        """What `classes` asks for among a detector's class names; empty where it asks for nothing special."""
        if self.classes is None:
            return []
        ids = {f"{mark}{place}": place for place in range(len(names)) for mark in ("", "#")}
        ids |= {name: place for place, name in enumerate(names)}  # a name wins over a number
        wanted = [word.strip() for word in self.classes.split(",")]
        if unknown := [word for word in wanted if word not in ids]:
            known = ", ".join(f"{name} ({place})" for place, name in enumerate(names))
            raise InputError(f"the weights have no class {unknown[0]!r}; choose --classes among {known}")
        return [ids[word] for word in wanted]
