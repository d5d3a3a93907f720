"""Finding objects in a user's images and videos."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from fastuav.config import PredictConfig
from fastuav.console import Tally, notice
from fastuav.data.images import image_size, read_image, to_bgr8
from fastuav.detections import Detections
from fastuav.errors import InputError, UnreadableImagesError
from fastuav.inference.network import Rules
from fastuav.inference.predictor import Predictor
from fastuav.media.frames import Frame, Image, Source, ahead, load_frame
from fastuav.media.outputs import Entry, Writer
from fastuav.media.recent import Held, Recent
from fastuav.media.sources import Video, expand, is_listed
from fastuav.runtime.devices import pick_device
from fastuav.weights.weights import Weights

if TYPE_CHECKING:
    from fastuav.media.video import Reader, Shot

_Tag = TypeVar("_Tag")
_MAX_LIVE_BYTES = 500_000_000
_BYTES_A_RESULT, _BYTES_A_BOX = 1500, 36


def predict(
    weights: Weights,
    predictor: Predictor,
    source: Source,
    config: PredictConfig,
    out: str | Path | None,
    progress: bool = False,
) -> Generator[Detections, None, None]:
    """One result for each image or frame, written to a folder too if `out` or a format is given.

    What cannot be read is passed over, and named in an error once the rest is done. A bar is shown where files are
    written, or for `progress`.
    """
    job = _Job(weights, predictor, config.for_weights(weights.imgsz, weights.tile))
    if out is not None or config.format is not None:
        yield from job.run(source, Writer(config.format or "image", out, weights.classes, config.data), True)
    elif isinstance(source, np.ndarray):  # a caller's own loop over frames, where every microsecond shows
        pixels = to_bgr8(source)
        yield job.one(job.frame(pixels, resize_later=True), load_image=Held(pixels))
    else:
        yield from job.run(source, None, progress)


def collect(results: Generator[Detections, None, None]) -> list[Detections]:
    """All of `predict`'s results. Ctrl-C is how a live source ends, so there it gives those so far."""
    found: list[Detections] = []
    live_bytes = 0
    try:
        with closing(results):
            for each in results:
                found.append(each)
                live_bytes += each.live * (_BYTES_A_RESULT + _BYTES_A_BOX * len(each))
                if live_bytes > _MAX_LIVE_BYTES:
                    raise UnreadableImagesError(
                        f"{each.source} has not ended, and a list of its results is past {_MAX_LIVE_BYTES:,} bytes;"
                        " use `stream`, which gives one at a time"
                    )
    except UnreadableImagesError as error:
        error.results = found
        raise
    except KeyboardInterrupt:
        if not (found and found[-1].live):
            raise
    return found


class _Job:
    """One call of `predict`."""

    def __init__(self, weights: Weights, predictor: Predictor, config: PredictConfig) -> None:
        self._predictor, self._config, self._category_ids = predictor, config, weights.category_ids
        self._rules = Rules(config.conf, config.iou, config.every_class, config.max_det)
        self._faults: list[str] = []
        self._recent = Recent()

    def frame(self, image: Image, resize_later: bool) -> Frame:
        return load_frame(image, self._config.long_side, resize_later)

    def one(self, frame: Frame, **facts: Any) -> Detections:
        [found] = self._predictor([frame], self._config, self._rules)
        return replace(found, size=(frame.width, frame.height), category_ids=self._category_ids, **facts)

    def run(self, source: Source, writer: Writer | None, progress: bool) -> Iterator[Detections]:
        listed, items = is_listed(source), expand(source, self._fail)
        claim: Callable[[Any], Entry] = writer.claim if writer else Entry
        entries: Iterable[Entry] = map(claim, items)
        stills = None
        if listed:  # refuse before any work
            known = list(items)
            if any(isinstance(item, Video) and item.camera for item in known[:-1]):
                raise InputError("a camera never ends, so no source can follow it; run one command for each camera")
            entries, stills = [claim(item) for item in known], sum(not isinstance(item, Video) for item in known)
            progress &= len(known) > 1 or not stills
        images = objects = 0
        finished = False
        try:
            with ExitStack() as stack:
                tally = stack.enter_context(Tally(stills, shown=progress))
                stack.callback(self._recent.close)
                if writer:
                    stack.callback(writer.close)
                for results in self._parts(entries, writer, listed, stills == 1, tally):
                    with closing(results):
                        for found in results:
                            images, objects = images + 1, objects + len(found)
                            tally.advance(found.frame is not None)
                            yield found
            finished = True
        finally:  # what was found is kept when the caller stops early too
            if writer and images:
                notice(f"Found {objects:,} objects in {images:,} images; results are in {writer.folder}")
            if self._faults and not finished:
                notice("\n".join(self._faults))
        if self._faults:
            raise UnreadableImagesError("\n".join(self._faults))

    def _fail(self, error: InputError) -> None:
        self._faults.append(str(error))

    def _parts(
        self, entries: Iterable[Entry], writer: Writer | None, listed: bool, alone: bool, tally: Tally
    ) -> Iterator[Generator[Detections, None, None]]:
        """The results of each video, and of each run of images between them."""
        for is_video, group in itertools.groupby(entries, lambda entry: isinstance(entry.item, Video)):
            if is_video:
                yield from (self._video(entry, writer, tally) for entry in group)
            else:
                yield self._stills(group, writer, listed, alone)

    def _detect(self, tagged: Iterable[tuple[_Tag, Frame]]) -> Iterator[tuple[_Tag, Detections]]:
        waiting: deque[tuple[_Tag, tuple[int, int]]] = deque()

        def frames() -> Iterator[Frame]:
            for tag, frame in tagged:
                waiting.append((tag, (frame.width, frame.height)))
                yield frame

        for found in self._predictor(frames(), self._config, self._rules):
            tag, size = waiting.popleft()
            yield tag, replace(found, size=size, category_ids=self._category_ids)

    def _resize_later(self) -> bool:
        """A card resizes in no time. For a CPU, the threads that read do it while the network runs."""
        return pick_device(self._config.device).type != "cpu"

    def _stills(
        self, entries: Iterable[Entry], writer: Writer | None, listed: bool, alone: bool
    ) -> Generator[Detections, None, None]:
        resize_later = self._resize_later()

        def read(entry: Entry) -> tuple[Entry, Frame | InputError]:
            assert not isinstance(entry.item, Video)
            try:
                return entry, self.frame(entry.item, resize_later)
            except InputError as error:
                return entry, error

        def readable() -> Iterator[tuple[Entry, Frame]]:
            for entry, outcome in map(read, entries) if alone else ahead(read, entries, self._predictor.batch, _bytes):
                if isinstance(outcome, InputError):
                    self._fail(outcome)
                else:
                    yield entry, outcome

        def write(result: tuple[Entry, Detections]) -> tuple[Entry, Detections]:
            entry, found = result
            assert not isinstance(entry.item, Video)
            load = partial(read_image, entry.item.absolute()) if isinstance(entry.item, Path) else Held(entry.item)
            found = replace(found, load_image=load)
            if writer:
                writer.add(entry, found)
            return entry, found

        results = self._detect(readable())
        draws = writer and writer.kind == "image" and not alone
        for entry, found in ahead(write, results, 0, lambda each: _bytes(each[0])) if draws else map(write, results):
            if isinstance(entry.item, np.ndarray) and not listed:  # nobody else holds a generator's images
                found = replace(found, load_image=self._recent.add(entry.item))
            yield found

    def _video(self, entry: Entry, writer: Writer | None, tally: Tally) -> Generator[Detections, None, None]:
        from fastuav.media.video import open_video, read_again  # late: it imports FFmpeg

        video, write = entry.item, None
        assert isinstance(video, Video)
        try:
            reader = open_video(video)
        except InputError as error:
            return self._fail(error)
        tally.begin_video(video.name, reader.length)
        on_disk = video._replace(address=video.path.absolute()) if video.path else None
        with ExitStack() as stack:
            frames = stack.enter_context(closing(self._frames(reader)))
            # A live frame goes through alone, at once.
            results = ((shot, self.one(frame)) for shot, frame in frames) if reader.live else self._detect(frames)
            for shot, found in results:
                again = partial(read_again, on_disk, shot.number, shot.pts) if on_disk else None
                found = replace(
                    found,
                    path=video.path,
                    source=None if video.path else video.name,
                    frame=shot.number,
                    time=float(shot.time),
                    live=reader.live,
                    load_image=self._recent.add(shot.pixels, again),
                )
                if writer:
                    write = write or stack.enter_context(writer.video(entry, reader, shot))
                    write(shot, found)
                yield found

    def _frames(self, reader: "Reader") -> Generator[tuple["Shot", Frame], None, None]:
        """A video's frames, decoded on a thread of their own."""
        from fastuav.media.video import newest

        shots, resize_later = reader.shots(), self._resize_later()

        def read(_: None) -> tuple["Shot", Frame] | None:
            shot = next(shots, None)
            return shot and (shot, self.frame(shot.pixels, resize_later))

        try:
            if reader.live:
                with closing(newest(shots)) as latest:
                    yield from ((shot, self.frame(shot.pixels, True)) for shot in latest)
            else:
                decoded = ahead(read, itertools.repeat(None), self._predictor.batch, lambda _: reader.frame_bytes, 1)
                with closing(shots), closing(decoded):
                    yield from iter(decoded.__next__, None)
        except InputError as error:
            self._fail(error)


def _bytes(entry: Entry) -> int:
    """What an image takes once it is decoded."""
    if isinstance(entry.item, np.ndarray):
        return entry.item.nbytes
    assert isinstance(entry.item, Path)
    try:
        width, height = image_size(entry.item)
    except InputError:  # the thread that reads it says so
        return 0
    return 3 * width * height
