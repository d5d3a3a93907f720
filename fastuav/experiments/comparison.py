"""An ablation's table and plots."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastuav.console import notice
from fastuav.experiments.folder import AblationFolder
from fastuav.experiments.speed import METHOD
from fastuav.experiments.study import Study
from fastuav.io.files import write_atomically
from fastuav.metrics.scores import Scores, describe_scoring
from fastuav.training.config import ResolvedConfig
from fastuav.training.run import Row, write_table
from fastuav.viz.class_bars import class_bars
from fastuav.viz.epochs import ablation_curves
from fastuav.viz.save import save_plot
from fastuav.viz.speed import speed_against_accuracy

_SCORES = {"precision": "Precision", "recall": "Recall", "ap50": "AP50", "ap": "AP"}


@dataclass(frozen=True, kw_only=True)
class RowResult:
    """One row, with a run for each seed."""

    name: str
    config: ResolvedConfig
    scores: Sequence[Scores]
    histories: Sequence[list[Row]]
    parameters: int
    gflops: float
    fps: float


@dataclass(frozen=True, kw_only=True)
class Ablation:
    """What `ablate` returns."""

    folder: Path
    """Holds the table, the plots and every run."""
    rows: list[dict[str, Any]]
    """As in results.csv."""
    markdown: str
    """As in results.md."""


def compare(
    folder: AblationFolder, study: Study, results: Sequence[RowResult], seeds: range, hardware: str
) -> Ablation:
    """Write the table and the plots. `hardware` is what the rows were timed on."""
    first, several = results[0], len(seeds) > 1
    scored_by = describe_scoring(first.scores[0])
    scoring, training = f"{first.scores[0].images:,} images: {scored_by}", _describe_training(first.config, seeds)
    own = {name: ", ".join(f"{key}={value}" for key, value in row.items()) for name, row in study.rows.items()}
    rows = [_row(each) | {"scored_by": scored_by, "timed_on": hardware, "settings": own[each.name]} for each in results]
    if any(_describe_training(each.config, seeds) != training for each in results):
        training = f"{first.name} has the {training}"
    sides = {each.config.imgsz for each in results}
    notes = [
        f"Training: {training}.",
        *(f"Row `{name}`: {settings or 'the shared settings'}." for name, settings in own.items() if study.file),
        f"Scores: each run's best epoch, chosen and scored on the same {scoring}.",
        "Precision and recall: at IoU 0.5 and the threshold of the best F1.",
        f"Spread: the mean ± the sample standard deviation of {len(seeds)} seeds."
        if several
        else "Spread: unknown with one seed, so a small difference may be chance; --seeds adds more.",
        "Size: parameters with batch norm not folded; GFLOPs for a square of "
        + (f"{first.config.imgsz} px." if len(sides) == 1 else "each row's imgsz."),
        f"Speed: on {hardware}; {METHOD}.",
    ]
    table = _table(rows, {"row": "Row", "model": "Model"} if study.file else {"model": "Model", "box_loss": "Box loss"})
    markdown = "\n".join([f"# Ablation of {study.name}", "", *table, "", *(f"- {note}" for note in notes), ""])
    write_atomically(folder.markdown, markdown.encode())
    write_table(folder.csv, rows)

    facts = [training, scoring]
    points: dict[str, Any] = {row["row"]: (row["fps"], row["ap50"], row["ap50_sd"]) for row in rows}
    objects = {name: figures.objects for name, figures in first.scores[0].per_class.items()}
    by_class = {
        each.name: [_mean([scores.per_class[name].ap50 for scores in each.scores]) for name in objects]
        for each in results
    }
    timing = [f"One image at a time on {hardware}", *["Means of the seeds; bars are standard deviations"] * several]
    histories = {each.name: each.histories for each in results}
    plots = {
        "speed-accuracy": lambda: speed_against_accuracy(points, [*facts, *timing]),
        "ap-by-class": lambda: class_bars("AP50", objects, by_class, facts + ["Means of the seeds"] * several),
        "curves": lambda: ablation_curves(histories, facts + ["Means of the seeds, and their range"] * several),
    }
    for name, draw in plots.items():
        save_plot(folder.path / f"{name}.{first.config.plot_format}", draw, "ablation")
    notice(f"The table and its plots are in {folder.path}")
    return Ablation(folder=folder.path, rows=rows, markdown=markdown)


def _describe_training(config: ResolvedConfig, seeds: range) -> str:
    return (
        f"{config.recipe} recipe, up to {config.epochs} epochs {config.view}, batch {config.batch} "
        f"({config.batch * config.accumulate} an update), "
        f"from {Path(config.weights).name if config.weights else 'random weights'}, "
        + (f"seeds {seeds[0]} to {seeds[-1]}" if len(seeds) > 1 else f"seed {seeds[0]}")
    )


def _mean(values: Sequence[float | None]) -> float:
    """A run that found nothing has no precision, and counts as 0."""
    return statistics.fmean(value or 0.0 for value in values)


def _row(result: RowResult) -> dict[str, Any]:
    config = result.config
    row: dict[str, Any] = {"row": result.name, "model": config.model}
    row["box_loss"] = None if config.criterion else config.box_loss
    row["seeds"] = len(result.scores)
    for name in _SCORES:
        values = [getattr(scores, name) or 0.0 for scores in result.scores]
        row |= {name: _mean(values), f"{name}_sd": statistics.stdev(values) if len(values) > 1 else None}
    return row | {"parameters": result.parameters, "gflops": result.gflops, "fps": result.fps}


def _table(rows: Sequence[dict[str, Any]], labels: dict[str, str]) -> list[str]:
    """Markdown whose columns line up, so that it also reads well in a terminal. `labels` head the first two."""

    def score(row: dict[str, Any], name: str) -> str:
        return f"{row[name]:.3f}" + ("" if row[f"{name}_sd"] is None else f" ± {row[f'{name}_sd']:.3f}")

    cells = [[*labels.values(), *_SCORES.values(), "Parameters", "GFLOPs", "Frames/s"]]
    for row in rows:
        cost = f"{row['parameters']:,}", f"{row['gflops']:.2f}", f"{row['fps']:.1f}"
        cells.append([*(row[key] for key in labels), *(score(row, name) for name in _SCORES), *cost])
    columns = []
    for place, (heading, *values) in enumerate(zip(*cells, strict=True)):
        width = max(map(len, [heading, *values]))
        justify, rule = (str.ljust, "-" * width) if place < 2 else (str.rjust, ":".rjust(width, "-"))
        columns.append([justify(cell, width) for cell in (heading, rule, *values)])
    return [f"| {' | '.join(line)} |" for line in zip(*columns, strict=True)]
