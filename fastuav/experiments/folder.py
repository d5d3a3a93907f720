"""An ablation's folder, and the record that keeps runs with different settings out of one table."""

import dataclasses
import glob
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import yaml

from fastuav.checkpoints.tensor_file import FORMAT_VERSION, check_version
from fastuav.data.dataset import Dataset, Sample
from fastuav.errors import InputError
from fastuav.io.files import refuse_existing, results_folder, write_atomically
from fastuav.runtime.devices import pick_dtype
from fastuav.training.config import TrainConfig
from fastuav.training.run import Run

Terms = dict[str, Any]
"""The settings and hashes that decide a result, as plain values."""

_DO_NOT_MATTER = "device", "plots", "plot_format", "cuda_graph"
_HASHED = {"data": "other images or labels", "weights": "other starting weights", "teacher": "another teacher"}


def terms_of(config: TrainConfig) -> Terms:
    """The settings that are compared as they are written. `inputs_of` has the others."""
    left_out = *_DO_NOT_MATTER, *_HASHED, "precision"
    return {name: value for name, value in dataclasses.asdict(config).items() if name not in left_out}


def inputs_of(config: TrainConfig, device: torch.device) -> Terms:
    """The settings that are compared by what they stand for, so that a file may move."""
    return {
        "weights": config.weights and _digest_of_file(config.weights),
        "teacher": config.teacher and _digest_of_file(config.teacher),
        "precision": str(pick_dtype(config.precision, device, training=True)).removeprefix("torch."),
    }


def digest_of_data(dataset: Dataset, *splits: Sequence[Sample]) -> str:
    """Changes with the classes, the labels, and the images' names and sizes in bytes, but not with their folder."""
    digest = hashlib.sha256(ascii((dataset.classes, dataset.protocol, *map(len, splits))).encode())
    for sample in (sample for samples in splits for sample in samples):
        digest.update(ascii((sample.path.name, sample.path.stat().st_size, sample.width, sample.height)).encode())
        for labels in sample.boxes_xyxy, sample.class_ids, sample.ignored_xyxy, sample.ignored_class_ids:
            digest.update(labels.astype("<f8").tobytes() + b"|")
    return digest.hexdigest()[:16]


def _digest_of_file(path: str) -> str:
    if not Path(path).is_file():
        raise InputError(f"{path} is not a file; name a weights file")
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class AblationFolder:
    path: Path

    @property
    def markdown(self) -> Path:
        return self.path / "results.md"

    @property
    def csv(self) -> Path:
        return self.path / "results.csv"

    @property
    def _record(self) -> Path:
        return self.path / "ablation.yaml"

    @classmethod
    def find(cls, out: str | Path | None, name: str, terms: Callable[[int], Terms]) -> Self | None:
        """The one that was begun on `terms(its format version)`: `out`, which must hold no other, or a runs/NAME*."""
        folders = sorted(Path("runs").glob(f"{glob.escape(name)}*")) if out is None else [Path(out).expanduser()]
        for folder in (folder for folder in map(cls, folders) if folder._record.exists()):
            if not (difference := _difference(folder._read()["terms"], terms(folder.format_version))):
                return folder
            if out is not None:
                raise InputError(
                    f"{folder.path} holds an ablation {difference}; give it the same, or choose another --out"
                )
        return None

    @classmethod
    def create(
        cls, out: str | Path | None, name: str, terms: Terms, rows: Sequence[str], sizes: dict[str, int]
    ) -> Self:
        folder = cls(results_folder(out, name))
        for path in folder.markdown, folder.csv, *(folder.path / row for row in rows):
            refuse_existing(path)
        folder._write({"format_version": FORMAT_VERSION, "sizes": sizes, "terms": terms})
        return folder

    @property
    def format_version(self) -> int:
        return self._read()["format_version"]

    @property
    def sizes(self) -> dict[str, int]:
        """The `batch` and `nominal_batch` that the rows share, as they were decided at the start."""
        return self._read()["sizes"]

    def run(self, row: str, config: TrainConfig, inputs: Terms) -> Run:
        """The run of this row and seed. Every run of the row that has begun must have had `config` and `inputs`."""
        record, wanted = self._read(), terms_of(config) | inputs
        recorded = record.setdefault("rows", {}).get(row, inputs)
        for begun in (run for run in map(Run, sorted((self.path / row).glob("seed-*"))) if run.exists):
            if difference := _difference(terms_of(begun.read_config()[1]) | recorded | {"seed": config.seed}, wanted):
                raise InputError(
                    f"{begun.folder} holds a run {difference}; rename the row, or move its runs away to train it again"
                )
        if record["rows"].get(row) != inputs:
            self._write(record | {"rows": record["rows"] | {row: inputs}})
        return Run(self.path / row / f"seed-{config.seed}")

    def _write(self, record: dict[str, Any]) -> None:
        write_atomically(self._record, yaml.safe_dump(record, sort_keys=False).encode())

    def _read(self) -> dict[str, Any]:
        try:
            record = yaml.safe_load(self._record.read_bytes())
        except yaml.YAMLError:
            record = None
        if isinstance(record, dict) and "format_version" in record:
            check_version(record["format_version"], self._record)
            if all(
                isinstance(part, dict) for part in (record.get("terms"), record.get("sizes"), record.get("rows", {}))
            ):
                return record
        raise InputError(f"{self._record} is not the record of an ablation; move it away, or choose another --out")


def _difference(recorded: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """The first one, as a phrase. A setting that a later release added counts as having had its default."""
    recorded = terms_of(TrainConfig(optimizer="sgd")) | dict(recorded)
    for name, value in wanted.items():
        if recorded.get(name) != value:
            return f"made with {_HASHED.get(name, f'{name} {recorded.get(name)}, not {value}')}"
    return None
