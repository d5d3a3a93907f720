"""What a detector found in one image, as arrays, as a picture and in other tools' formats."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastuav.errors import InputError
from fastuav.option_hints import missing_attribute

if TYPE_CHECKING:
    import supervision

UNSCORED = -1
"""The class id of a category that is no class, such as VisDrone's 0 and 11. It only uses up rows of VisDrone's cap."""

VISDRONE_CLASSES = (
    "pedestrian", "people", "bicycle", "car", "van", "truck", "tricycle", "awning-tricycle", "bus", "motor",
)  # fmt: skip
"""Its categories 1 to 10."""

_COLUMNS = ("source", "frame", "time", "class_id", "class", "score", "x1", "y1", "x2", "y2")
_POSITION_COLUMNS = ("lon", "lat", "drone_lon", "drone_lat")
_DEGREE_DECIMALS = 8  # a millimetre
_FORMULA_STARTS = ("=", "+", "-", "@")
_NOTEBOOK_SIDE = 1600
_PER_BOX = {"per_box": True}
"""Marks a field that has one row for each box, or is None. Indexing and `concatenate` carry such fields along."""


class Georeference(NamedTuple):
    """Where an image is on the map."""

    to_lonlat: Callable[[NDArray[np.float64]], NDArray[np.float64]] | None
    """From pixels (N, 2) to WGS 84 degrees (N, 2)."""
    drone_lonlat: tuple[float, float] | None = None
    missing: str | None = None
    """Why `to_lonlat` is None."""


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Detections:
    """The boxes found in one image. A detector gives them in order of falling score."""

    xyxy: NDArray[np.floating] = field(metadata=_PER_BOX)
    """(N, 4) corners, in pixels of the upright, full-size image."""
    scores: NDArray[np.floating] = field(metadata=_PER_BOX)
    """(N,), from 0 to 1."""
    class_ids: NDArray[np.int64] = field(metadata=_PER_BOX)
    """(N,) indices into `classes`."""
    sightings: NDArray[np.int64] | None = field(default=None, metadata=_PER_BOX)
    """(N,) with `unique`, the number of photos in which each object was found."""
    track_ids: NDArray[np.int64] | None = field(default=None, metadata=_PER_BOX)
    """(N,) with `track`, each object's id, from 1 in each video, or -1 for a box of no track."""
    classes: tuple[str, ...] = ()
    """All the detector's class names, in the order of their ids."""
    category_ids: tuple[int | str, ...] = ()
    """Each class's id in the labels that the detector was trained on."""
    path: Path | None = None
    """The image's or the video's file, if it came from one."""
    source: str | None = None
    """The name of the camera or stream, if it came from one."""
    size: tuple[int, int] | None = None
    """The image's (width, height)."""
    frame: int | None = None
    """The frame's number in its video, from 0."""
    time: float | None = None
    """Seconds since the video's first frame."""
    track_counts: dict[str, int] | None = None
    """With `track`, how many objects of each class its video has shown up to this frame. Largest first."""
    live: bool = False
    """Whether the source is live, so that frames are dropped to keep up with it."""
    load_image: Callable[[], NDArray[np.uint8] | None] | None = None
    """Gives the image, or None once it is gone, so that a result need not hold its pixels."""
    load_preview: Callable[[], NDArray[np.uint8]] | None = None
    """Gives a shrunken image to draw on, where the image is an orthomosaic that is too large for that."""
    load_georeference: Callable[[], Georeference] | None = None
    """Reads `georeference`."""
    with_positions: bool = False
    """Whether records and tables have columns for the boxes' and the drone's positions."""

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute("Detections", name)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: ArrayLike | slice | str) -> Self:
        """Some of the boxes, by a mask, indices, a slice or a class: `found[found.scores > 0.5]`, `found["car"]`."""
        if isinstance(which, bool):  # what `found.names == "car"` gives, and NumPy would pick nothing with it
            raise InputError(f'a mask has one value for each box; got {which}. For one class, write found["car"]')
        if isinstance(which, str):
            if which not in self.classes:
                raise InputError(f"there is no class {which!r}; the classes are {', '.join(self.classes)}")
            which = [name == which for name in self.names]
        rows = np.arange(len(self))[which].reshape(-1)  # type: ignore[index]
        return replace(self, **{name: values[rows] for name, values in self._per_box().items()})

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join the boxes of all `parts`. The other attributes are those of the first."""
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._per_box()
        }
        return replace(parts[0], **joined)

    def _per_box(self) -> dict[str, Any]:
        names = (each.name for each in fields(self) if each.metadata == _PER_BOX)
        return {name: values for name in names if (values := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        counts = Counter(self.names).most_common()
        parts = [f"{count} {name}" for name, count in counts[:5]] + ["..."] * (len(counts) > 5)
        place = f" in {self._origin}" * bool(self._origin) + f", frame {self.frame}" * (self.frame is not None)
        return f"<Detections{place}: {', '.join(parts) or 'none'}>"

    @property
    def names(self) -> list[str]:
        """Each box's class name. To look up a class id, use `classes`."""
        return [self.classes[i] if 0 <= i < len(self.classes) else str(i) for i in self.class_ids.tolist()]

    @property
    def _origin(self) -> str | None:
        return str(self.path) if self.path else self.source

    @property
    def georeference(self) -> Georeference:
        """`drone_lonlat`, and in `missing` why there are no positions. Read on first use from the tags or .SRT file."""
        if self.load_georeference:
            return self.load_georeference()
        return Georeference(None, missing="arrays, cameras and URLs have no georeference; predict on the file itself")

    @property
    def lonlat(self) -> NDArray[np.float64] | None:
        """(N, 2) longitude and latitude of the boxes' centres; see `locate`."""
        return self.locate(self.xyxy.reshape(-1, 2, 2).mean(axis=1, dtype=np.float64))

    def locate(self, points: ArrayLike) -> NDArray[np.float64] | None:
        """Pixels (N, 2) x, y as WGS 84 longitude and latitude (N, 2), with NaN where the ground is not seen.

        None, and a warning that says why, for an image with no georeference.
        """
        pixels = np.asarray(points, np.float64)
        if pixels.size and (pixels.ndim > 2 or pixels.shape[-1:] != (2,)):
            raise InputError(f"points must be pixels x, y of the shape (N, 2); got {pixels.shape}")
        to_lonlat, _, missing = self.georeference
        if to_lonlat:
            return to_lonlat(pixels.reshape(-1, 2))
        from fastuav.console import warn_once  # late: it imports Rich

        warn_once(f"No positions: {missing}.")
        return None

    def image(self) -> NDArray[np.uint8]:
        """A copy of the upright, full-size image: (H, W, 3) BGR."""
        return self._pixels().copy()

    def _pixels(self) -> NDArray[np.uint8]:
        if self.load_image is None or (pixels := self.load_image()) is None:
            raise InputError(
                "this result has no image: only the newest frames of a camera, stream or generator are kept;"
                " draw each result as `stream` gives it, or pass the image to `draw`"
            )
        if self.size not in (None, pixels.shape[1::-1]):
            raise InputError(f"{self._origin} has changed since these boxes were found in it; predict again")
        return pixels

    def draw(self, image: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        """A BGR copy of its own image, or of `image`, with the boxes and a legend. An orthomosaic is drawn smaller."""
        from fastuav.draw import draw_boxes  # late: it imports OpenCV

        if image is None and self.load_preview:
            return self._drawn_smaller(self.load_preview())
        pixels = self._pixels() if image is None else image
        if not isinstance(pixels, np.ndarray) or pixels.shape[2:] != (3,) or pixels.dtype != np.uint8:
            raise InputError("the image to draw on must be an (H, W, 3) uint8 NumPy array, in BGR order")
        if self.size and self.size != (size := pixels.shape[1::-1]):
            raise InputError(f"the boxes belong to an image of {self.size} pixels, not {size}; give that one to `draw`")
        classes = self.classes or [str(i) for i in range(self.class_ids.max(initial=0) + 1)]
        steady = self.frame is not None
        return draw_boxes(pixels, self.xyxy, self.class_ids, classes, self.scores, None, steady, self.track_ids)

    def _drawn_smaller(self, pixels: NDArray[np.uint8], scale: float | None = None) -> NDArray[np.uint8]:
        scale = scale or max(pixels.shape[:2]) / max(self.size or pixels.shape[:2])
        return replace(self, xyxy=self.xyxy * scale, size=None).draw(pixels)

    def save(self, path: str | Path) -> Path:
        """Write what `draw` gives to a new .jpg or .png file."""
        from fastuav.draw import encode

        path = Path(path).expanduser()
        content = encode(self.draw(), path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            raise InputError(f"{path} exists and would be overwritten; choose another name") from None
        return path

    def _repr_png_(self) -> bytes | None:
        """A notebook's picture. A large image is shrunk before it is drawn on, so that thin lines survive."""
        from fastuav.draw import encode, shrink

        try:
            pixels, scale = shrink(self.load_preview() if self.load_preview else self._pixels(), _NOTEBOOK_SIDE)
        except InputError:
            return None  # the notebook shows the text instead
        return encode(self._drawn_smaller(pixels, None if self.size else scale), Path("picture.png"))

    def to_records(self) -> list[dict[str, Any]]:
        """A dict of plain values for each box, with the keys that `to_csv` has for columns."""
        place = self._origin, self.frame, None if self.time is None else round(self.time, 6)
        boxes = zip(self.class_ids.tolist(), self.names, self._short_scores(), self._corners().tolist(), strict=True)
        rows = [(*place, *labels, *corners) for *labels, corners in boxes]
        for values in self._optional_columns().values():
            rows = [(*row, value) for row, value in zip(rows, values.tolist(), strict=True)]
        if self.with_positions:
            rows = [(*row, *position) for row, position in zip(rows, self._positions(), strict=True)]
        columns = self._columns()
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _columns(self) -> tuple[str, ...]:
        return (*_COLUMNS, *self._optional_columns(), *_POSITION_COLUMNS * self.with_positions)

    def _optional_columns(self) -> dict[str, NDArray[np.int64]]:
        columns = {"track_id": self.track_ids, "sightings": self.sightings}
        return {name: values for name, values in columns.items() if values is not None}

    def _positions(self) -> list[list[float | None]]:
        """Each box's `_POSITION_COLUMNS`."""
        to_lonlat, drone_lonlat, _ = self.georeference
        degrees = np.full((len(self), 4), np.nan)
        degrees[:, :2], degrees[:, 2:] = self.lonlat if to_lonlat else np.nan, drone_lonlat or np.nan
        return np.where(np.isnan(degrees), np.array(None), degrees.round(_DEGREE_DECIMALS)).tolist()

    def to_csv(self, header: bool = True) -> str:
        """A row for each box. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        table = io.StringIO()
        rows = csv.writer(table, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
        table.write(f"{','.join(self._columns())}\n" * header)
        rows.writerows(map(_as_cell, record.values()) for record in self.to_records())
        return table.getvalue()

    def to_coco(
        self, image_id: int | str | None = None, category_ids: Sequence[int | str] | None = None
    ) -> list[dict[str, Any]]:
        """Records for a COCO results file. `image_id` defaults to the file's stem, or STEM/FRAME in a video."""
        if image_id is None:
            image_id = frame_id(self.path.stem if self.path else "image", self.frame)
        return [
            {"image_id": image_id, "category_id": category, "bbox": xywh, "score": score}
            | ({} if self.track_ids is None else {"track_id": track_id})
            for xywh, score, category, track_id in self._by_falling_score(category_ids)
        ]

    def to_visdrone(self, category_ids: Sequence[int | str] | None = None) -> str:
        """The text of a VisDrone result file. In a video, rows start with the frame, from 1, and the track id."""
        names = [name.casefold() for name in self.classes]
        if category_ids is None and set(names) <= set(VISDRONE_CLASSES):
            # Weights that were trained on a converted copy of VisDrone number its classes in another way.
            category_ids = [VISDRONE_CLASSES.index(name) + 1 for name in names]
        start = "" if self.frame is None else f"{self.frame + 1},{{}},"
        return "".join(
            f"{start.format(track_id)}{','.join(map(str, xywh))},{score},{category},-1,-1\n"
            for xywh, score, category, track_id in self._by_falling_score(category_ids)
        )

    def to_mot(self) -> str:
        """This frame's rows of a MOTChallenge file, whose frames count from 1. Boxes of no track are left out."""
        if self.track_ids is None or self.frame is None:
            raise InputError("MOT rows need track ids and a frame number; predict with track=True")
        return "".join(
            f"{self.frame + 1},{track_id},{','.join(map(str, xywh))},{score},-1,-1,-1\n"
            for xywh, score, _, track_id in self[self.track_ids >= 0]._by_falling_score(None)
        )

    def to_yolo(self, scores: bool = False) -> str:
        """The text of a YOLO label file: the class id, the normalised centre and size, and with `scores` the score."""
        if self.size is None:
            raise InputError(
                "YOLO rows are fractions of the image's size; make the Detections with size=(width, height)"
            )
        low, high = np.hsplit(self._corners(), 2)
        shares = np.hstack([(low + high) / 2, high - low]) / (self.size * 2)
        return "".join(
            f"{class_id} {' '.join(f'{share:.7f}' for share in box)}{f' {score}' * scores}\n"
            for class_id, box, score in zip(self.class_ids.tolist(), shares.tolist(), self._short_scores(), strict=True)
        )

    def to_supervision(self) -> "supervision.Detections":
        """A copy for the annotators and zone counters of the `supervision` package, which must be installed."""
        import supervision

        return supervision.Detections(
            xyxy=self.xyxy.reshape(-1, 4).astype(np.float32),
            confidence=self.scores.astype(np.float32),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def _corners(self) -> NDArray[np.float64]:
        return self.xyxy.reshape(-1, 4).astype(np.float64).round(4)

    def _short_scores(self) -> list[float]:
        """The shortest decimals that tell scores from their neighbours: fewer digits make ties, which change AP."""
        return self.scores.astype(str).astype(np.float64).tolist()

    def _by_falling_score(
        self, category_ids: Sequence[int | str] | None
    ) -> Iterator[tuple[list[float], float, int | str, int]]:
        """Left, top, width and height, score, category and track id. VisDrone's toolkit reads the first 500 rows."""
        order = np.argsort(-self.scores, kind="stable")
        ranked = self[order[self.class_ids[order] != UNSCORED]]
        low, high = np.hsplit(ranked._corners(), 2)
        table = category_ids or self.category_ids
        categories = [table[i] if table else i for i in ranked.class_ids.tolist()]
        track_ids = [-1] * len(ranked) if ranked.track_ids is None else ranked.track_ids.tolist()
        xywh = np.hstack([low, high - low]).round(4).tolist()
        return zip(xywh, ranked._short_scores(), categories, track_ids, strict=True)


def frame_id(name: str, frame: int | None) -> str:
    """What an image, or a frame of a video, is called in results. No file's stem has a slash."""
    return name if frame is None else f"{name}/{frame:06d}"


def _as_cell(value: object) -> object:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(_FORMULA_STARTS) else value
