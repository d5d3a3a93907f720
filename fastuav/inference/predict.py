"""The prediction pipeline: read the sources, detect, run the steps, write the results."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from fastuav.checkpoints.model_info import ModelInfo
from fastuav.console import PredictionBars, notice
from fastuav.data.contrast import ArrayRange, Ranges, VideoRange
from fastuav.data.images import is_orthomosaic, read_image, report_unread_parts, to_bgr8
from fastuav.detections import Detections
from fastuav.errors import InputError, UnreadableImagesError
from fastuav.inference.backends import Backend
from fastuav.inference.config import PredictConfig
from fastuav.inference.predictor import Predictor
from fastuav.inference.steps import Step, build_steps, run_steps
from fastuav.inference.tracking.step import in_frame_order
from fastuav.io.addresses import Video
from fastuav.io.frame_cache import FrameCache, HeldImage
from fastuav.io.frames import Entry, Frame, Image, Result, decoded_bytes, load_in_clip
from fastuav.io.prefetch import THREADS, prefetch
from fastuav.io.reader import Reader
from fastuav.io.sources import Item, Source, expand, is_listed, is_one_image
from fastuav.io.writers import Writer, create_writer

Results = Generator[Detections, None, None]
_Tag = TypeVar("_Tag")

_MAX_LIVE_BYTES = 500_000_000
_BYTES_PER_RESULT, _BYTES_PER_BOX = 1500, 36
_PREVIEW_SIDE = 8192
_MUCH_SHRUNK = 4  # times; an object of 30 px is then under 8


def predict(
    backend: Backend,
    info: ModelInfo,
    source: Source,
    config: PredictConfig,
    out: str | Path | None,
    progress: bool = False,
    frame_by_frame: Step | None = None,
    ranges: ArrayRange | None = None,
) -> Results:
    """One result for each image or frame, also written to a folder if `out` or a format is given.

    What cannot be read is skipped, and named in an error once the rest is done. A progress bar is shown if files are
    written, or for `progress`. If the source is one image, `frame_by_frame` tracks it on from earlier calls.
    `ranges` likewise keeps the contrast of 16-bit and float arrays.
    """
    max_det = config.max_det if config.classes is None else None  # boxes of other classes must not use it up
    if not (config.batch or backend.on_gpu or is_listed(source)):  # a generator may be a camera, so keep its lag short
        config = replace(config, batch=1)
    predictor = Predictor(backend, info, config, every_class=config.every_class, max_det=max_det)
    steps = build_steps(config, info.classes, frame_by_frame if config.track and is_one_image(source) else None)
    if out is not None or config.format is not None:
        writer = create_writer(config.format or "image", out, info.classes, config.data)
        yield from _Pipeline(predictor, source, config, ranges, progress=True).run(steps, writer)
    elif isinstance(source, np.ndarray):  # a caller's own loop over frames, where overhead shows
        pixels = to_bgr8(source, predictor.rendering, ranges)
        [found] = predictor([predictor.load(pixels)])
        results = iter([Result(Entry(pixels), replace(found, load_image=HeldImage(pixels)))])
        yield from (result.found for result in run_steps(steps, results))
    else:
        yield from _Pipeline(predictor, source, config, ranges, progress).run(steps, None)


def collect(results: Results) -> list[Detections]:
    """All of `predict`'s results. Ctrl-C is how a live source ends, so there it returns those so far."""
    found: list[Detections] = []
    live_bytes = 0
    try:
        with closing(results):
            for each in results:
                found.append(each)
                live_bytes += each.live * (_BYTES_PER_RESULT + _BYTES_PER_BOX * len(each))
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


class _Pipeline:
    def __init__(
        self, predictor: Predictor, source: Source, config: PredictConfig, ranges: ArrayRange | None, progress: bool
    ) -> None:
        self._predictor, self._config = predictor, config
        self._errors: list[InputError] = []
        self._items = expand(source, self._errors.append, predictor.rendering, ranges)
        self._listed, stills = is_listed(source), None
        if self._listed:  # refuse before any work
            known = in_frame_order(self._items) if config.track else list(self._items)
            if any(isinstance(item, Video) and item.camera for item in known[:-1]):
                raise InputError("a camera never ends, so no source can follow it; run one command for each camera")
            self._items, stills = iter(known), sum(not isinstance(item, Video) for item in known)
            progress &= len(known) > 1 or not stills or self._by_window(known[0])
            report_unread_parts((item for item in known if isinstance(item, Path)), predictor.rendering)
        else:
            self._items = map(self._reported, self._items)
        self._threaded = stills != 1  # for one image, a thread costs more than it saves
        self._ranges: dict[Path, Ranges] = defaultdict(lambda: ranges if ranges and stills == 1 else VideoRange())
        """With `track`, for each folder of frames. A call with one frame continues the earlier calls."""
        self._bars = PredictionBars(stills, shown=progress)

    def run(self, steps: list[Step], writer: Writer | None) -> Results:
        entries: Iterable[Entry] = map(Entry, self._items)
        if writer:
            entries = writer.claim_all(list(self._items)) if self._listed else map(writer.claim, self._items)
        images = objects = longest = 0
        try:
            with self._bars, closing(FrameCache()) as cache, ExitStack() as stages:
                results = run_steps(steps, stages.enter_context(closing(self._detect(entries))))
                if writer:
                    results = stages.enter_context(closing(writer.write(results, self._errors.append)))
                for entry, found, *_ in results:
                    # Nobody else holds a video's frames or a generator's arrays, so their memory needs a bound.
                    if isinstance(found.load_image, HeldImage) and (isinstance(entry.item, Video) or not self._listed):
                        cache.add(found.load_image)
                    images, objects = images + 1, objects + len(found)
                    if (length := max(found.size or (0,))) > longest and not self._by_window(entry.item):
                        longest = length
                    self._bars.advance(in_video=found.frame is not None)
                    yield found
        except BaseException:  # the caller stopped early, or something else went wrong
            if self._errors:
                notice("\n".join(map(str, self._errors)))
            raise
        finally:
            if writer and images:
                noun = "boxes" if self._config.track else "objects"
                notice(f"Found {objects:,} {noun} in {images:,} images; results are in {writer.folder}")
                side = self._predictor.config.long_side
                if side and longest > _MUCH_SHRUNK * side and self._config.tile is None:
                    notice(f"Images of {longest:,} px were shrunk to {side:,}. For small objects, try --tile.")
        if self._errors:
            raise UnreadableImagesError("\n".join(map(str, self._errors)))

    def _detect(self, entries: Iterable[Entry]) -> Generator[Result, None, None]:
        def alone(entry: Entry) -> bool:
            return isinstance(entry.item, Video) or self._by_window(entry.item)

        for one_by_one, group in itertools.groupby(entries, alone):
            if one_by_one:
                for entry in group:
                    yield from self._video(entry) if isinstance(entry.item, Video) else self._orthomosaic(entry)
            else:
                tagged = (((entry, frame), frame) for entry, frame in self._readable(group))
                yield from (self._still(entry, found, frame) for (entry, frame), found in self._in_batches(tagged))

    def _reported(self, item: Item) -> Item:
        report_unread_parts([item] if isinstance(item, Path) else [], self._predictor.rendering)
        return item

    def _by_window(self, item: Item) -> bool:
        return self._config.tile is not False and isinstance(item, Path) and is_orthomosaic(item)

    def _still(self, entry: Entry, found: Detections, frame: Frame | None = None) -> Result:
        image = _image(entry)
        if not isinstance(image, Path):
            return Result(entry, replace(found, load_image=HeldImage(image)))
        assert found.size
        load = partial(read_image, image.absolute(), rendering=(frame or self._predictor).rendering)
        is_large = max(found.size) > _PREVIEW_SIDE and is_orthomosaic(image)
        preview = partial(load, _PREVIEW_SIDE) if is_large else None
        decoded = frame.pixels if frame and (self._config.track or self._config.with_positions) else None
        return Result(entry, replace(found, load_image=load, load_preview=preview), decoded=decoded)

    def _orthomosaic(self, entry: Entry) -> Iterator[Result]:
        assert isinstance(entry.item, Path)
        try:
            found = self._predictor.by_window(entry.item, None, partial(self._bars.track_tiles, entry.item.name))
        except InputError as error:
            self._errors.append(error)
        else:
            yield self._still(entry, found)

    def _in_batches(self, tagged: Iterable[tuple[_Tag, Frame]]) -> Iterator[tuple[_Tag, Detections]]:
        """Each frame's tag, with its detections."""
        tags: deque[_Tag] = deque()

        def frames() -> Iterator[Frame]:
            for tag, frame in tagged:
                tags.append(tag)
                yield frame

        return ((tags.popleft(), found) for found in self._predictor(frames()))

    def _readable(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Frame]]:
        predictor, track = self._predictor, self._config.track

        def read(entry: Entry) -> tuple[Entry, Frame | InputError]:
            try:
                if track and isinstance(path := entry.item, Path):
                    ranges = self._ranges[path.parent]
                    return entry, load_in_clip(path, predictor.config.long_side, predictor.rendering, ranges)
                return entry, predictor.load(_image(entry), prefetched=True)
            except InputError as error:
                return entry, InputError(str(error))  # its traceback would keep the file's bytes alive

        outcomes: Iterator[tuple[Entry, Frame | InputError]] = map(read, entries)
        if self._threaded:
            threads = 1 if track else THREADS  # frames are scaled in their order
            outcomes = prefetch(read, entries, predictor.batch, lambda entry: decoded_bytes(_image(entry)), threads)
        for entry, outcome in outcomes:
            if isinstance(outcome, InputError):
                self._errors.append(outcome)
            else:
                yield entry, outcome

    def _video(self, entry: Entry) -> Iterator[Result]:
        from fastuav.io.video import open_video, read_again, read_frames  # late: it imports FFmpeg

        video, predictor, stride = entry.item, self._predictor, self._config.vid_stride
        assert isinstance(video, Video)
        try:
            reader = open_video(video, predictor.rendering)
        except InputError as error:
            self._errors.append(error)
            return
        if not isinstance(reader, Reader):  # the URL of an image
            [found] = predictor([predictor.load(reader)])
            yield Result(entry, replace(found, source=video.name, load_image=HeldImage(reader)))
            return

        reader.stride = stride
        self._bars.begin_video(video.name, reader.length and math.ceil(reader.length / stride))
        on_disk = video._replace(address=video.path.absolute()) if video.path else None
        load = partial(predictor.load, prefetched=not reader.live)
        with closing(read_frames(reader, load, predictor.batch, self._errors.append)) as frames:
            # A live frame does not wait for a batch to fill.
            runs: Iterable[Iterable] = ([pair] for pair in frames) if reader.live else [frames]
            for frame, found in itertools.chain.from_iterable(map(self._in_batches, runs)):
                again = partial(read_again, on_disk, frame.number, frame.pts, frame.rendering) if on_disk else None
                found = replace(
                    found,
                    path=video.path,
                    source=None if video.path else video.name,
                    frame=frame.number,
                    time=float(frame.time),
                    live=reader.live,
                    load_image=HeldImage(frame.pixels, again),
                )
                yield Result(entry, found, frame, reader)


def _image(entry: Entry) -> Image:
    assert not isinstance(entry.item, Video)
    return entry.item
