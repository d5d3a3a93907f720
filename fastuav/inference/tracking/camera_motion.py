"""The camera's motion between two frames, as a homography (3, 3): from their pixels, or from their boxes alone."""

import cv2
import numpy as np
from numpy.typing import NDArray

SIDE = 320  # frames are compared at this long side
_CORNERS, _MIN_INLIERS = 100, 10
_ANGLES = np.radians(np.arange(-20, 21))
_VOTERS = 24
_SAME_SCENE = 0.5  # the correlation of two frames' coarse layouts, which blur, exposure and a jerk hardly lower
_BLANK = 2  # grey levels of standard deviation


class CameraMotion:
    """Follows the background's corners by optical flow or, where that fails as in a sharp turn, by ORB features."""

    def __init__(self) -> None:
        self._last: tuple[np.ndarray, np.ndarray] | None = None
        self._followed = False
        self.scene_changed = False
        """Whether the camera was followed up to the last frame, and the newest shows something else."""

    def update(
        self, image: NDArray[np.uint8], boxes_xyxy: np.ndarray, size: tuple[int, ...] | None = None
    ) -> np.ndarray | None:
        """From the last BGR image's pixels to this one's, or None if their backgrounds cannot be matched.

        If `image` is shrunken, `size` is the width and height that the boxes and the result refer to.
        """
        grey = _thumbnail(image)
        scale = np.divide(grey.shape[::-1], size or image.shape[1::-1])
        last, self._last = self._last, (grey, _background(grey.shape, boxes_xyxy * np.tile(scale, 2)))
        if last is None or last[0].shape != grey.shape:
            self._followed = self.scene_changed = False
            return None
        warp = _by_flow(*last, grey)
        if warp is None and (guess := _by_features(*last, grey)) is not None:
            turned, mask = (cv2.warpPerspective(each, guess, grey.shape[::-1]) for each in last)
            rest = _by_flow(turned, cv2.erode(mask, np.ones((9, 9), np.uint8)), grey)
            warp = guess if rest is None else rest @ guess
        unlike = self._followed and warp is None and _are_unlike(last[0], grey)
        if unlike:  # a thermal camera may have switched between white-hot and black-hot
            warp = _by_flow(~last[0], last[1], grey)
        self.scene_changed = unlike and warp is None
        self._followed = warp is not None
        shrink = np.array([[scale[0], 0, -0.5], [0, scale[1], -0.5], [0, 0, 1]])  # OpenCV's pixel centres are integers
        return None if warp is None else np.linalg.inv(shrink) @ warp @ shrink


def _thumbnail(image: NDArray[np.uint8]) -> np.ndarray:
    """Sampled at twice the size and then averaged, since averaging every pixel takes longer than all the rest."""
    scale = min(1, SIDE / max(image.shape[:2]))
    size = [max(1, round(side * scale)) for side in image.shape[1::-1]]
    grey = cv2.cvtColor(cv2.resize(image, (2 * size[0], 2 * size[1])), cv2.COLOR_BGR2GRAY)
    return cv2.resize(grey, size, interpolation=cv2.INTER_AREA)


def _are_unlike(before: np.ndarray, after: np.ndarray) -> bool:
    """A blank frame, as in a lost signal, is unlike nothing."""
    coarse = np.array([cv2.resize(each, (8, 6), interpolation=cv2.INTER_AREA).ravel() for each in (before, after)])
    return bool(coarse.std(axis=1).min() > _BLANK and np.corrcoef(coarse)[0, 1] < _SAME_SCENE)


def _background(shape: tuple[int, ...], boxes_xyxy: np.ndarray) -> np.ndarray:
    """A mask without the objects, which may move by themselves."""
    mask = np.full(shape, 255, np.uint8)
    for left, top, right, bottom in np.add(boxes_xyxy, (-2, -2, 3, 3)).clip(0, SIDE).astype(int).tolist():
        mask[top:bottom, left:right] = 0
    return mask


def _by_flow(before: np.ndarray, mask: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    corners = cv2.goodFeaturesToTrack(before, _CORNERS, 0.005, max(before.shape) / 25, mask=mask)
    if corners is None:
        return None
    stop = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03
    moved, status, _ = cv2.calcOpticalFlowPyrLK(before, after, corners, corners.copy(), winSize=(13, 13), criteria=stop)
    followed = np.flatnonzero(status)
    return _fit(corners[followed], moved[followed], 1.0, 0.4 * len(followed), before.size)


def _by_features(before: np.ndarray, mask: np.ndarray, after: np.ndarray) -> np.ndarray | None:
    if min(before.shape) < 48:  # no room inside ORB's border
        return None
    orb = cv2.ORB.create(400, nlevels=3, edgeThreshold=16, fastThreshold=10)
    (old, old_bits), (new, new_bits) = orb.detectAndCompute(before, mask), orb.detectAndCompute(after, None)
    if not (old and new):
        return None
    matches = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True).match(old_bits, new_bits)
    pairs = np.array([(old[each.queryIdx].pt, new[each.trainIdx].pt) for each in matches], np.float32)
    return _fit(pairs[:, 0], pairs[:, 1], 2.5, 0.15 * len(pairs), before.size)


def _fit(old: np.ndarray, new: np.ndarray, tolerance: float, min_inliers: float, area: int) -> np.ndarray | None:
    """A homography by RANSAC or, from points that are too few or too close together to fix one, a similarity."""
    min_inliers = max(min_inliers, _MIN_INLIERS)
    if len(old) < min_inliers:
        return None
    warp, inliers = cv2.findHomography(old, new, cv2.RANSAC, tolerance, maxIters=300)
    agreed = old[:0] if warp is None else old[inliers.ravel() > 0]
    if len(agreed) >= max(min_inliers, 2 * _MIN_INLIERS) and cv2.contourArea(cv2.convexHull(agreed)) > area / 5:
        return warp
    return _similarity(old, new, tolerance, min_inliers)


def _similarity(old: np.ndarray, new: np.ndarray, tolerance: float, min_inliers: float) -> np.ndarray | None:
    warp, inliers = cv2.estimateAffinePartial2D(old.copy(), new.copy(), ransacReprojThreshold=tolerance)
    if warp is None or inliers.sum() < min_inliers or not 0.5 < np.hypot(*warp[0, :2]) < 2:
        return None
    return np.vstack([warp, (0, 0, 1)])


def align_points(old: np.ndarray, new: np.ndarray, tolerance: float, size: np.ndarray) -> np.ndarray | None:
    """The turn and shift that lay most of the points `old` (N, 2) on any of `new` (M, 2), if at least three agree.

    A Hough transform: at each angle, every pair of an old and a new point votes for its shift.
    """
    if min(len(old), len(new)) < 3:
        return None
    old = old[:: -(-len(old) // _VOTERS)]
    cell = max(tolerance, size.max() / 120)
    reach = int(size.max() / 3 / cell) + 1
    start, end = ((points - old.mean(0)) @ (1, 1j) / cell for points in (old, new))
    most = 0
    for angle in sorted(_ANGLES, key=abs):
        shifts = end - start[:, None] * np.exp(1j * angle) + reach * (1 + 1j)
        x, y = (np.floor(part).clip(-1, 2 * reach).astype(int) + 1 for part in (shifts.real, shifts.imag))
        side = 2 * reach + 2  # the outermost cells collect what is out of reach
        votes = np.bincount((y * side + x).ravel(), minlength=side**2).reshape(side, side)[1:-1, 1:-1]
        votes = votes[1:, 1:] + votes[1:, :-1] + votes[:-1, 1:] + votes[:-1, :-1]
        if votes.max() > most:
            most, (row, column) = votes.max(), np.unravel_index(votes.argmax(), votes.shape)
            voters = np.nonzero((abs(y - row - 1.5) < 1) & (abs(x - column - 1.5) < 1))
    return _similarity(old[voters[0]], new[voters[1]], tolerance / 2, 3) if most >= 3 else None
