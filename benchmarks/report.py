"""The table and the JSON file of a benchmark run."""

import json
from datetime import UTC, datetime

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.measure import ON_GPU

CONTENDERS = ["plain", "compiled", "fastuav", *(["graphed"] if ON_GPU else [])]


def with_ratios(row):
    """A case's measurements and what follows from them. A ratio is None where one of its sides did not run."""

    def speedup(seconds, contender="fastuav"):
        return seconds / row["seconds"][contender] if seconds and contender in row["seconds"] else None

    return row | {
        "speedup_over_plain": speedup(row["seconds"].get("plain")),
        "speedup_over_compiled": speedup(row["seconds"].get("compiled")),
        "bandwidth_share": speedup(row.get("copy_seconds"), CONTENDERS[-1]),
    }


def table(rows, machine):
    def cell(value, form, scale=1):
        return "-" if value is None else form.format(value * scale)

    headings = [f"{name}\nms" for name in CONTENDERS] + ["over\nplain", "over\ncompiled", "of copy\nbandwidth"]
    headings += [f"{name}\npeak MB" for name in CONTENDERS[:3]]
    grid = Table("case", *(Column(heading, justify="right") for heading in headings), box=box.MARKDOWN)
    for row in rows:
        grid.add_row(
            row["case"],
            *(cell(row["seconds"].get(name), "{:.3f}" if ON_GPU else "{:.1f}", 1e3) for name in CONTENDERS),
            cell(row["speedup_over_plain"], "{:.2f}x"),
            cell(row["speedup_over_compiled"], "{:.2f}x"),
            cell(row["bandwidth_share"], "{:.0%}"),
            *(cell(row["peak_bytes"].get(name), "{:.1f}", 1e-6) for name in CONTENDERS[:3]),
        )
    console = Console(width=200, markup=False, highlight=False, color_system=None)
    with console.capture() as capture:
        if ON_GPU:
            console.print(f"{machine['gpu']}. 'graphed' is fastuav as a CUDA graph; the bandwidth share is its.")
        else:
            console.print("No GPU: these are fastuav's PyTorch paths on the CPU. No Triton kernel ran.")
        console.print(", ".join(f"{key} {machine[key]}" for key in ("cpu", "threads", "dtype", "torch", "triton")))
        console.print("Median times of forward plus backward. 'compiled' is torch.compile of 'plain'.", grid)
    return capture.get()


def save(rows, machine, folder):
    now = datetime.now(UTC)
    path = folder / f"ops-{now:%Y%m%d-%H%M%S}.json"
    folder.mkdir(exist_ok=True)
    run = {"time": now.isoformat(), "path": "triton" if ON_GPU else "pytorch", "environment": machine, "cases": rows}
    path.write_text(json.dumps(run, indent=2), encoding="utf-8")
    return path
