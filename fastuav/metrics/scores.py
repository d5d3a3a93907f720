"""The result of scoring, as an object, as JSON and as a table."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from fastuav.metrics.protocols import PROTOCOLS
from fastuav.option_hints import missing_attribute


@dataclass(frozen=True, kw_only=True)
class Figures:
    """The metrics of a split, a class or a size bin, as fractions. They are None where there is no ground truth."""

    objects: int
    """The number of ground-truth boxes."""
    ap: float | None
    """Average precision, averaged over the IoU thresholds 0.50, 0.55, ..., 0.95."""
    ap50: float | None
    """Average precision at IoU 0.5."""
    ap75: float | None
    """Average precision at IoU 0.75."""
    ar: float | None
    """The recall of all detections under the cap, averaged over the same thresholds."""


@dataclass(frozen=True, kw_only=True)
class ClassFigures(Figures):
    """The metrics of one class, with its precision, recall and F1 at IoU 0.5 and the score threshold of `Confusion`."""

    precision: float | None
    recall: float | None
    f1: float | None


@dataclass(frozen=True, kw_only=True)
class Curves:
    """Precision-recall and F1 curves at IoU 0.5, by class name, for the classes that have ground truth."""

    recall: list[float]
    """The x axis of `precision` and `mean_precision`."""
    precision: dict[str, list[float]]
    """At each `recall`. The area under it is the class's AP50."""
    mean_precision: list[float]
    """With the classes weighted as in the protocol's AP50."""
    threshold: list[float]
    """The x axis of `f1` and `mean_f1`."""
    f1: dict[str, list[float]]
    """At each score `threshold`."""
    mean_f1: list[float]


@dataclass(frozen=True, kw_only=True)
class Confusion:
    """The confusion matrix."""

    threshold: float
    """The lowest score that counts: that of the best F1, or 0.25 if there is no true positive."""
    matrix: list[list[int]]
    """Counts at IoU 0.5 by ground-truth class, then predicted class, in `per_class`'s order. Background is last."""


@dataclass(frozen=True, kw_only=True)
class Scores(Figures):
    """The metrics of a whole split, and their protocol. `ap`, `ap50`, `ap75` and `ar` come from `Figures`."""

    protocol: str
    """coco, visdrone or aitod."""
    split: str
    """The name of the split that was scored."""
    max_det: int
    """The cap on detections (COCO's maxDets)."""
    images: int
    """The number of images."""
    precision: float | None
    """At IoU 0.5 and a score of `threshold` or more, as a plain mean over the classes; `recall` likewise."""
    recall: float | None
    f1: float | None
    """The harmonic mean of `precision` and `recall`."""
    threshold: float | None
    """The score threshold that gives the best `f1`; None if there is no true positive."""
    ar_by_cap: dict[str, float | None]
    """`ar` at each of the protocol's caps, such as {"1": ..., "10": ..., "100": ...}."""
    per_class: dict[str, ClassFigures]
    """By class name."""
    per_size: dict[str, Figures]
    """By the protocol's size bins, such as small."""
    curves: Curves = field(repr=False)
    confusion: Confusion = field(repr=False)

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute("Scores", name)

    def to_dict(self) -> dict[str, Any]:
        """Every field, a subclass's too, as plain JSON values."""
        return {"protocol": self.protocol, "split": self.split, "max_det": self.max_det} | asdict(self)

    @classmethod
    def from_dict(cls, record: dict[str, Any]) -> Self:
        """The reverse of `to_dict`."""
        parts: dict[str, Any] = {
            "per_class": {name: ClassFigures(**row) for name, row in record["per_class"].items()},
            "per_size": {name: Figures(**row) for name, row in record["per_size"].items()},
            "curves": Curves(**record["curves"]),
            "confusion": Confusion(**record["confusion"]),
        }
        return cls(**record | parts)


def describe_scoring(scores: Scores) -> str:
    """The protocol, split and cap, which belong beside every score that is shown."""
    unit = "image and class" if PROTOCOLS[scores.protocol].cap_per_class else "image"
    return f"{scores.protocol} protocol, {scores.split} split, at most {scores.max_det} detections per {unit}"


def report(scores: Scores) -> RenderableType:
    """The scores as a table, headed by their protocol."""
    table = Table("", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.columns[0].overflow = "fold"
    for heading in ("objects", "AP", "AP50", "AP75", "AR", "P", "R"):
        table.add_column(heading, justify="right", no_wrap=True)
    _add_rows(table, {f"all ({scores.images:,} images)": scores}, style="bold")
    _add_rows(table, scores.per_class)
    _add_rows(table, {f"size: {name.replace('_', ' ')}": figures for name, figures in scores.per_size.items()})
    recalls = ", ".join(f"AR{cap} {_fraction(ar)}" for cap, ar in scores.ar_by_cap.items())
    best = (
        f"Best F1 at IoU 0.5: {_fraction(scores.f1)} (precision {_fraction(scores.precision)}, "
        f"recall {_fraction(scores.recall)}, score threshold {_fraction(scores.threshold)})"
    )
    return Group(Text(describe_scoring(scores), style="bold"), table, Text(recalls), Text(best))


def _add_rows(table: Table, rows: Mapping[str, Figures], style: str | None = None) -> None:
    for name, row in rows.items():
        values = [row.ap, row.ap50, row.ap75, row.ar]
        values += [row.precision, row.recall] if isinstance(row, Scores | ClassFigures) else []
        table.add_row(Text(name), f"{row.objects:,}", *map(_fraction, values), style=style)
    table.add_row()


def _fraction(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
