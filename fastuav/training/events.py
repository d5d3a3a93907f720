"""A run's history as a TensorBoard event file."""

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

_TAGS = {
    **{name: f"train/{name}" for name in ("loss", "box_loss", "class_loss", "dfl_loss", "lr", "skipped")},
    **{name: f"val/{name}" for name in ("ap", "ap50", "precision", "recall")},
    **{name: f"speed/{name}" for name in ("seconds", "images_per_second", "val_seconds")},
}
_FRAME = 16  # a record's length in 8 bytes, and two checksums of 4


def write_events(path: Path, history: Sequence[Mapping[str, Any]]) -> None:
    """Make the file hold each epoch once, by adding those that it lacks. Without TensorBoard, do nothing.

    TensorBoard's own writers import TensorFlow where that is installed, and begin another file at each resume.
    """
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ModuleNotFoundError:
        return
    with path.open("a+b") as file:
        for epoch in range(_keep_whole_records(file, 1 + len(history)), 1 + len(history)):
            event = Event(wall_time=time.time(), step=epoch)
            if not epoch:
                event.file_version = "brain.Event:2"
            for column, tag in _TAGS.items():
                if epoch and (value := history[epoch - 1][column]) is not None:
                    event.summary.value.add(tag=tag, simple_value=value)
            RecordWriter(file).write(event.SerializeToString())


def _keep_whole_records(file: BinaryIO, most: int) -> int:
    """Cut off a record that a kill left unfinished, and any after the first `most`. Returns how many remain."""
    size, end, count = file.seek(0, os.SEEK_END), 0, 0
    while count < most:
        file.seek(end)
        length = int.from_bytes(file.read(8), "little") + _FRAME
        if end + length > size:
            break
        end, count = end + length, count + 1
    file.truncate(end)
    return count
