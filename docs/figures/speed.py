"""The chart of speed against the fastest peer. Its numbers are read from the tables of docs/benchmarks.md."""

import re
from typing import NamedTuple

from matplotlib.figure import Figure

from docs.figures.files import FOLDER, save_diagram


class Bar(NamedTuple):
    label: str
    column: str
    """How the heading of its column starts."""
    rows: tuple[str, ...]
    """Patterns for the first cell of its row, and before that of the rows that lead to it."""


_FLOAT32 = "fastuav, `--precision fp32`"
GROUPS = {
    ("Training", "Training YOLOv8n+P2, against Ultralytics at its best settings (float32)"): [
        Bar("VisDrone, crowded images", "Speed", ("VisDrone.*", "fastuav")),
        Bar("the same in float32", "Speed", ("VisDrone.*", _FLOAT32)),
        Bar("HIT-UAV, few objects", "Speed", ("HIT-UAV.*", "fastuav")),
        Bar("the same in float32", "Speed", ("HIT-UAV.*", _FLOAT32)),
    ],
    ("Prediction", "Prediction, against Ultralytics' OpenVINO export (bfloat16), with SAHI for tiles"): [
        Bar(f"{task}, {model}", column, (re.escape(model),))
        for task, column in [("One image", "One"), ("Validation", "Validating"), ("4K frame in tiles", "A 4K")]
        for model in ("YOLOv8n+P2", "YOLOv8n")
    ],
}
"""By the heading of the page's section, and the title in the chart."""


def ratios() -> list[float]:
    """Each bar's ratio, such as the 1.5 of a cell `10, 15: 1.50x`."""
    page = (FOLDER.parent / "benchmarks.md").read_text(encoding="utf-8").replace("**", "")
    return [_ratio(page, section, bar) for (section, _), bars in GROUPS.items() for bar in bars]


def _ratio(page: str, section: str, bar: Bar) -> float:
    text = page.partition(f"\n## {section}\n")[2].partition("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        headings, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        columns = [place for place, heading in enumerate(headings) if heading.startswith(bar.column)]
        remaining = iter(rows)
        found = [next((row for row in remaining if re.fullmatch(pattern, row[0])), None) for pattern in bar.rows]
        if columns and found[-1] and (ratio := re.search(r"([\d.]+)x$", found[-1][columns[0]])):
            return float(ratio[1])
    raise LookupError(f"docs/benchmarks.md has no ratio under '## {section}' for {bar}; update GROUPS in {__file__}")


def draw() -> None:
    values = ratios()
    figure = Figure(figsize=(9, 4.3))
    axes = figure.add_axes((0.27, 0.07, 0.71, 0.79), xlim=(0, 1.1 * max(values)))
    figure.text(0.015, 0.945, "Speed on a CPU, as a multiple of the fastest peer's", size=13, weight="bold")
    note = "Two cores, 640 px, fastuav in bfloat16 unless marked. GPU speed has not been measured."
    figure.text(0.015, 0.89, note, size=10, color="#555555")
    remaining, y = iter(values), 0.0
    for ((_, title), bars), colour in zip(GROUPS.items(), ("#e8792b", "#2b7bba"), strict=True):
        axes.annotate(title, (0.015, y), xycoords=("figure fraction", "data"), va="center", size=10, weight="bold")
        for bar in bars:
            value, y = next(remaining), y + 1
            axes.barh(y, value, 0.72, color=colour, alpha=0.55 if _FLOAT32 in bar.rows else 1)
            axes.plot([1, 1], [y - 0.5, y + 0.5], color="#222222", lw=1.2)
            axes.text(-0.05, y, bar.label, ha="right", va="center", size=10)
            axes.text(value + 0.05, y, f"{value:.2f}x", va="center", size=10, weight="bold")
        y += 1.4
    axes.set(ylim=(y - 0.9, -0.5), yticks=[])
    axes.set_xticks([1], ["the peer: 1x"])
    axes.spines[:].set_visible(False)
    save_diagram(figure, "speed", description=str(values))
