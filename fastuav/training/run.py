"""A run's folder. The checkpoint is the record: an epoch's other results are written after it, and from it."""

import contextlib
import csv
import dataclasses
import io
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import filelock
import torch
import yaml
from torch import Tensor

from fastuav.checkpoints.tensor_file import FORMAT_VERSION, check_version, load_tensors, save_tensors
from fastuav.checkpoints.weights import Weights
from fastuav.console import warn_once
from fastuav.data.splits import TrainingSplit
from fastuav.errors import InputError
from fastuav.io.files import results_folder, write_atomically
from fastuav.option_hints import missing_attribute
from fastuav.training.config import TrainConfig
from fastuav.training.config_file import RUN_KEYS, read_settings

Row = dict[str, Any]
"""One epoch's line of metrics.csv."""

Callback = Callable[["Run", Row], None]
"""Called once an epoch's files are written, by the first process only."""


def best_epoch(history: list[Row]) -> int:
    """The epoch of the highest AP: the later on a tie, and the last where nothing was scored.

    Only epochs that were scored like the latest compete, so scores of different validation sets are never compared.
    """
    scoring = next((row["scored_by"] for row in reversed(history) if row["ap"] is not None), None)
    comparable = [row for row in history if row["ap"] is None or row["scored_by"] == scoring]
    return max(comparable, key=lambda row: (-1 if row["ap"] is None else row["ap"], row["epoch"]))["epoch"]


def write_table(path: Path, rows: list[Row]) -> None:
    table = io.StringIO()
    writer = csv.DictWriter(
        table, list({column: None for row in reversed(rows) for column in row}), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, table.getvalue().encode())


class Run:
    """The files of one training run."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser()
        """The run folder."""
        self.best = self.folder / "best.safetensors"
        """The weights of the epoch with the highest AP."""
        self.last = self.folder / "last.safetensors"
        """The weights of the last finished epoch."""
        self.curves = self.folder / "curves.png"
        self.events = self.folder / "events.out.tfevents.fastuav"
        self._config = self.folder / "config.yaml"
        self._metrics = self.folder / "metrics.csv"
        self._checkpoint = self.folder / "checkpoint.safetensors"

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            raise missing_attribute("Run", name)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @classmethod
    def create(cls, out: str | Path | None, data: Path, config: TrainConfig) -> Self:
        run = cls(results_folder(out, str(config.model)))
        run.check_unused()  # before the lock's file is added to someone else's folder
        with run.locked():
            run.check_unused()
            run.write_config(data, config)
        return run

    @property
    def resume_command(self) -> str:
        join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join  # cmd.exe knows no single quotes
        return join(["fastuav", "resume", str(self.folder)])

    @property
    def exists(self) -> bool:
        return self._config.exists()

    @property
    def started(self) -> float:
        """When its settings were written, in seconds since 1970."""
        return self._config.stat().st_mtime

    def write_config(self, data: Path, config: TrainConfig) -> None:
        record = {"format_version": FORMAT_VERSION, "data": str(data), **dataclasses.asdict(config)}
        write_atomically(self._config, yaml.safe_dump(record, sort_keys=False, allow_unicode=True).encode())

    def check_unused(self) -> None:
        for file in self._config, self._checkpoint, self._metrics, self.best, self.last, self.curves, self.events:
            if file.exists():
                raise InputError(
                    f"{self.folder} already holds a run ({file.name}); choose another --out, "
                    f"or resume that run: {self.resume_command}"
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep every other process from writing to this run. A kill frees the lock."""
        try:
            lock = filelock.FileLock(self.folder / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is training in {self.folder}; stop it, or wait for it") from None
        with lock:
            yield

    def read_config(self) -> tuple[str, TrainConfig]:
        """Where the data is, and the settings."""
        if not self._config.is_file():
            raise InputError(f"{self.folder} holds no config.yaml; name a folder that `fastuav train` made")
        record = read_settings(self._config)
        if not record.keys() >= set(RUN_KEYS):
            raise InputError(f"{self._config} lacks `format_version` or `data`, so it is not a fastuav run's")
        check_version(record["format_version"], self.folder)
        return str(record["data"]), TrainConfig.from_record(record, self._config)

    def save_checkpoint(
        self,
        state: dict[str, Tensor],
        weights: Weights,
        split: TrainingSplit,
        history: list[Row],
        pretrained: list[str],
        dtype: torch.dtype,
    ) -> None:
        description = {
            "classes": weights.classes,
            "trained_on": split.trained_on.to_json(),
            "split": split.record,
            "history": history,
            "pretrained": pretrained,
            "dtype": str(dtype),
        }
        save_tensors(self._checkpoint, "checkpoint", state, description)

    def load_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        """The updater's state and its description, or None if the run was stopped before it had any."""
        if self._checkpoint.exists():
            return load_tensors(self._checkpoint, "checkpoint")
        if self._metrics.exists() or self.last.exists():
            raise InputError(
                f"{self._checkpoint} is missing; restore it, or start a new run with --weights {self.last}"
            )
        return None

    def publish(self, weights: Weights, history: list[Row]) -> None:
        """Write the results of the checkpoint's epoch. A resumed run does it again, in case a kill came between."""
        weights.save(self.last)
        if best_epoch(history) == len(history):
            self._keep_best_of_earlier_set(history)
            write_atomically(self.best, self.last.read_bytes())
        try:
            write_table(self._metrics, history)
        except PermissionError:  # on Windows, while a spreadsheet has it open
            warn_once(
                f"{self._metrics} is locked and out of date. Close it; after the run, `resume` brings it up to date."
            )

    def _keep_best_of_earlier_set(self, history: list[Row]) -> None:
        """The first score on a changed validation set counts as the best, though an earlier epoch may be better."""
        earlier = history[best_epoch(history[:-1]) - 1] if len(history) > 1 else history[-1]
        kept = self.best.with_stem(f"best-epoch-{earlier['epoch']}")
        if earlier["scored_by"] not in (None, history[-1]["scored_by"]) and self.best.exists() and not kept.exists():
            write_atomically(kept, self.best.read_bytes())

    @property
    def history(self) -> list[Row]:
        """A row for each finished epoch, as in metrics.csv."""
        checkpoint = self.load_checkpoint()
        return checkpoint[1]["history"] if checkpoint else []
