"""The tracker: it follows the camera, matches boxes with tracks, and starts and ends tracks."""

from collections import Counter
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuav.data.images import to_bgr8
from fastuav.detections import Detections
from fastuav.errors import InputError
from fastuav.geometry import duplicates
from fastuav.inference.tracking.association import Matches, associate
from fastuav.inference.tracking.camera_motion import SIDE, CameraMotion, align_points
from fastuav.inference.tracking.tracks import TRACK, corrected, from_boxes, predict, sides, warped
from fastuav.io.frames import Result
from fastuav.io.reader import USUAL_RATE

_CONFIRMING_EVIDENCE, _FIRST_FRAME_EVIDENCE = 0.6, 0.3
_START_SCORE = 0.25  # a weaker box can only continue a track, as in ByteTrack (Zhang et al., 2022)
_DUPLICATE = 0.6  # the overlap from which a box starts no track of its own
_UNSEEN_JERK = 0.05  # its standard deviation, as a share of the frame
_MEMORY_SECONDS = 5.0
_MEMORY_FRAMES = 3  # all that an unconfirmed track gets, and the least for any


class _Scene(NamedTuple):
    """What a cut interrupted: its last frame, and its tracks."""

    camera: CameraMotion
    tracks: np.ndarray


class Tracker:
    """Gives each object of one video an id, and counts the objects. Make a new one for each video."""

    def __init__(self) -> None:
        self._tracks = np.zeros(0, TRACK)
        self._camera = CameraMotion()
        self._camera_lost = False
        self._paused: list[_Scene] = []
        self._ended: Counter[int] = Counter()
        self._frames = self._last_id = 0
        self._time: float | None = None
        self._size: tuple[int, ...] | None = None

    def update(self, found: Detections, image: NDArray[np.uint8] | None = None) -> Detections:
        """The next frame's detections, with `track_ids`, `track_counts`, and a `frame` number if they had none.

        The camera's motion is taken from the BGR `image`, by default `found`'s own, or else from the boxes. Frames
        with no `time` are taken to be 1/30 s apart.
        """
        if not isinstance(found, Detections):
            raise InputError(
                f"a tracker takes one frame's Detections; got {type(found).__name__}."
                " `predict` returns a list, so write `[found] = detector.predict(frame)`"
            )
        if image is None and found.load_image and not found.load_preview:
            image = found.load_image()
        image = None if image is None else to_bgr8(image)
        size = found.size if image is None else image.shape[1::-1]
        if found.size not in (None, size):
            raise InputError(f"the boxes belong to an image of {found.size} pixels, not {size}; give that one")
        return self._update(found, image, size)

    def _update(self, found: Detections, image: NDArray[np.uint8] | None, size: tuple[int, ...] | None) -> Detections:
        seconds = self._seconds_until(found.time)
        if size and self._size not in (None, size):  # a stream may change its resolution
            scaling = np.diag([*np.divide(size, self._size), 1])
            self._tracks = warped(self._tracks, scaling)
            self._paused = [scene._replace(tracks=warped(scene.tracks, scaling)) for scene in self._paused]
        self._size = size or self._size

        xyxy = found.xyxy.reshape(-1, 4).astype(float)
        valid = np.isfinite(xyxy).all(1) & np.isfinite(found.scores)
        before = copy(self._camera)
        motion = None if image is None else self._camera.update(image, xyxy[valid], size)
        if image is not None and motion is None:
            motion = self._resume(before, image, xyxy[valid])
        self._camera_lost = image is not None and motion is None
        self._age(seconds)
        track_ids = np.full(len(found), -1, np.int64)
        track_ids[valid] = self._step(xyxy[valid], found.scores[valid], found.class_ids[valid], motion, before)
        frame = self._frames if found.frame is None else found.frame
        self._frames += 1
        return replace(found, track_ids=track_ids, track_counts=self._counts(found.classes), frame=frame)

    def _counts(self, classes: tuple[str, ...]) -> dict[str, int]:
        tracks = np.concatenate([self._tracks, *(scene.tracks for scene in self._paused)])
        counts = self._ended + Counter(tracks["class_id"][tracks["id"] >= 0].tolist())
        return {classes[i] if 0 <= i < len(classes) else str(i): count for i, count in counts.most_common()}

    def _seconds_until(self, time: float | None) -> float:
        last, self._time = self._time, time
        if time is None or last is None or time == last:
            return float(1 / USUAL_RATE)
        if time < last:
            self._time = last
            raise InputError(f"a frame at {time:g} s follows one at {last:g} s; make a new Tracker for each video")
        return time - last

    def _resume(self, before: CameraMotion, image: NDArray[np.uint8], xyxy: np.ndarray) -> np.ndarray | None:
        """If `image` shows a paused scene, as after a corrupt frame, swap its tracks in. Returns the motion since."""
        for place, scene in enumerate(self._paused):
            camera = copy(scene.camera)
            if (motion := camera.update(image, xyxy, self._size)) is not None:
                self._paused[place] = _Scene(before, self._tracks)
                self._camera, self._tracks = camera, scene.tracks
                return motion
        return None

    def _age(self, seconds: float) -> None:
        for tracks in self._tracks, *(scene.tracks for scene in self._paused):
            predict(tracks, seconds)
        paused = [scene._replace(tracks=self._without_ended(scene.tracks)) for scene in self._paused]
        self._paused = [scene for scene in paused if len(scene.tracks)]

    def _step(
        self,
        xyxy: np.ndarray,
        scores: np.ndarray,
        class_ids: np.ndarray,
        motion: np.ndarray | None,
        before: CameraMotion,
    ) -> np.ndarray:
        """Each box's id. `before` is the camera as of the last frame."""
        boxes = from_boxes(xyxy, scores, class_ids)
        expected = self._without_ended(self._tracks if motion is None else warped(self._tracks, motion))
        tracks, matches = self._match(expected, boxes)
        if self._camera_lost and self._camera.scene_changed:
            has_id = tracks["id"] >= 0
            if (has_id[matches.tracks] & matches.close).sum() < max(3, len(boxes) / 2):  # a cut
                self._paused.append(_Scene(before, expected))
                tracks, matches = self._match(tracks[:0], boxes)
        tracks[matches.tracks] = corrected(tracks[matches.tracks], boxes[matches.boxes])

        owners = np.full(len(boxes), -1)
        owners[matches.boxes] = matches.tracks
        new = (owners < 0) & (scores >= _START_SCORE) & ~duplicates(xyxy, scores, class_ids, owners >= 0, _DUPLICATE)
        owners[new] = len(tracks) + np.arange(new.sum())
        self._tracks = tracks = np.concatenate([tracks, boxes[new]])

        needed = _CONFIRMING_EVIDENCE if self._frames else _FIRST_FRAME_EVIDENCE
        confirmed = np.flatnonzero((tracks["id"] < 0) & (tracks["evidence"] >= needed))
        tracks["id"][confirmed] = self._last_id + 1 + np.arange(len(confirmed))
        self._last_id += len(confirmed)
        return np.append(tracks["id"], -1)[owners]

    def _without_ended(self, tracks: np.ndarray) -> np.ndarray:
        confirmed = tracks["id"] >= 0
        kept = (tracks["missed"] <= _MEMORY_FRAMES) | confirmed & (tracks["lost_for"] <= _MEMORY_SECONDS)
        kept &= (abs(tracks["centre"]) < 1e6).all(1)
        self._ended.update(tracks["class_id"][confirmed & ~kept].tolist())
        return tracks[kept]

    def _match(self, tracks: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, Matches]:
        """If most objects are not where they were expected, look for a camera motion that explains the boxes."""
        matches = associate(tracks, boxes, self._size)
        recent = (tracks["id"] >= 0) & (tracks["missed"] <= _MEMORY_FRAMES)
        explained = (recent[matches.tracks] & matches.close).sum()
        if explained >= min(recent.sum(), len(boxes)) / 2:
            return tracks, matches
        size = np.array(self._size or boxes["centre"].max(0))
        if self._camera_lost and max(recent.sum(), len(boxes)) < 3:  # too few to vote, or to be mixed up
            tracks["centre_var"][recent] += (_UNSEEN_JERK * size.max()) ** 2
            return tracks, associate(tracks, boxes, self._size)
        jerk = align_points(tracks["centre"][recent], boxes["centre"], float(np.median(sides(boxes))), size)
        if jerk is not None:
            moved = warped(tracks, jerk)
            again = associate(moved, boxes, self._size)
            if (recent[again.tracks] & again.close).sum() >= max(2 * explained, 3, min(recent.sum(), len(boxes)) / 2):
                return moved, again
        return tracks, matches


def follow(tracker: Tracker, result: Result) -> Result:
    """`Tracker.update` inside prediction, which has the frame at hand, if only at the network's size."""
    return result._replace(found=tracker._update(result.found, result.pixels(SIDE), result.found.size))
