"""The picture of a run's losses and scores."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastuav.engine.run import Row

_PANELS = {
    "Training loss": {"box_loss": "box", "class_loss": "class", "dfl_loss": "DFL"},
    "Validation": {"ap50": "AP50", "ap": "AP", "precision": "precision", "recall": "recall"},
}


def draw_curves(history: list[Row]) -> bytes:
    """A PNG with a panel for the losses and, if the run was scored, one for the scores."""
    panels = {title: lines for title, lines in _PANELS.items() if history[-1][next(iter(lines))] is not None} or _PANELS
    figure = Figure(figsize=(5.5 * len(panels), 4), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for column, label in lines.items():
            rows = [row for row in history if row[column] is not None]
            axes.plot([row["epoch"] for row in rows], [row[column] for row in rows], ".-", label=label)
        axes.set(title=title, xlabel="epoch", ylim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    return picture.getvalue()
