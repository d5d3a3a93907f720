"""Notices and progress bars. Both go to standard error, which leaves standard output to results."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

# Markup is off so that a path or class name with brackets or colons is shown as it is.
stderr = Console(stderr=True, markup=False, emoji=False, highlight=False)


def notice(message: str) -> None:
    """Tell the user one thing."""
    stderr.print(message, soft_wrap=True)


class _ImageRate(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(f"{task.speed:.1f} images/s" if task.speed else "")


def image_progress() -> Progress:
    """A bar that counts images, with their rate and the time left. It shows on a terminal or in a notebook only."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        _ImageRate(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=120,
        disable=not (stderr.is_terminal or stderr.is_jupyter),
    )
