"""Aligning two overlapping photos by their pixels: SIFT features, a RANSAC homography and local corrections."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from fastuav.data.images import read_image
from fastuav.geo.camera import homogeneous
from fastuav.geometry import rank_in_group

_SIDE = 800  # photos are matched at this long side, and the distances below are in its pixels
_MAX_FEATURES = 3000
_CELL = 160
_RATIO = 0.8  # Lowe's test, which also drops what a pattern repeats, such as parking bays
_INLIER_DISTANCE = 2.5
_MAX_PARALLAX = 25
_MIN_INLIERS = 15
_MAX_SCALE = 4
_NEIGHBOURS = 7


class Features(NamedTuple):
    points: NDArray[np.float64]
    """(N, 2) pixels of the full-size photo."""
    descriptors: NDArray[np.uint8]
    pixel: float
    """The size of a matching pixel, in the photo's own."""


class Alignment(NamedTuple):
    """From the pixels of one photo to those of another."""

    homography: NDArray[np.float64]
    source: NDArray[np.float64]
    """(N, 2) tie points in the first photo; `target` has them in the second."""
    target: NDArray[np.float64]

    def __call__(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """A homography holds for one plane. The nearest tie points correct it for slopes, decks and the lens."""
        residuals = self.target - project(self.homography, self.source)
        distances = (self.source**2).sum(axis=1) - 2 * points @ self.source.T
        nearest = distances.argpartition(_NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
        return project(self.homography, points) + np.median(residuals[nearest], axis=1)

    def inverse(self) -> "Alignment":
        return Alignment(np.linalg.inv(self.homography).astype(np.float64), self.target, self.source)


NO_FEATURES = Features(np.empty((0, 2)), np.empty((0, 128), np.uint8), 1)


def find_features(path: Path, size: tuple[int, int]) -> Features:
    return features_of(read_image(path, min(_SIDE, max(size))), size)


def features_of(image: NDArray[np.uint8], size: tuple[int, int]) -> Features:
    """Of a shrunken BGR photo, whose full size is `size`."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    pixel = max(size) / max(grey.shape)
    keypoints, descriptors = cv2.SIFT.create(contrastThreshold=0.02).detectAndCompute(grey, None)
    if not keypoints:
        return NO_FEATURES
    # The strongest and largest of each cell come first, or the leaves of one wood would be all that is kept.
    strongest = np.argsort([-keypoint.response * keypoint.size for keypoint in keypoints], kind="stable")
    points = np.array([keypoint.pt for keypoint in keypoints])[strongest] + 0.5
    cells = (points // _CELL).astype(np.int64) @ (1, _SIDE)
    kept = rank_in_group(cells).argsort(kind="stable")[:_MAX_FEATURES]
    return Features(points[kept] * pixel, descriptors[strongest[kept]].astype(np.uint8), pixel)


def align(first: Features, second: Features, allowed: NDArray[np.bool_] | None = None) -> Alignment | None:
    """None unless the two clearly show the same ground. `allowed` (N, M) says which features may be matched."""
    if min(len(first.points), len(second.points)) < _MIN_INLIERS:
        return None
    source, target = _matches(first, second, allowed)
    if len(source) < _MIN_INLIERS:
        return None
    homography, inliers = cv2.findHomography(source, target, cv2.USAC_DEFAULT, _INLIER_DISTANCE * second.pixel)
    if homography is None or inliers.sum() < _MIN_INLIERS:
        return None
    # Chance gives a mapping that mirrors or collapses the image. Its Jacobian's determinant tells.
    depth = np.append(source[inliers.ravel() > 0].mean(axis=0), 1) @ homography[2]
    area_scale = np.linalg.det(homography) / depth**3 * (first.pixel / second.pixel) ** 2
    if not _MAX_SCALE**-2 < area_scale < _MAX_SCALE**2:
        return None
    oriented = homography.astype(np.float64) / depth
    ties = np.linalg.norm(project(oriented, source) - target, axis=1) < _MAX_PARALLAX * second.pixel
    return Alignment(oriented, source[ties], target[ties]) if ties.sum() >= _MIN_INLIERS else None


def project(homography: NDArray[np.float64], points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Points (N, 2) through a homography; NaN for those behind the camera."""
    mapped = homogeneous(points) @ homography.T
    return mapped[:, :2] / np.where(mapped[:, 2:] > 0, mapped[:, 2:], np.nan)


def _matches(
    first: Features, second: Features, allowed: NDArray[np.bool_] | None
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Mutual nearest neighbours that pass the ratio test, by RootSIFT. One matrix product beats OpenCV's matchers."""
    similarity = _root_sift(first.descriptors) @ _root_sift(second.descriptors).T
    if allowed is not None:
        similarity *= allowed
    rows, columns = np.arange(len(similarity)), similarity.argmax(axis=1)
    best = similarity[rows, columns]
    is_mutual = best == similarity.max(axis=0)[columns]
    similarity[rows, columns] = 0
    kept = is_mutual & (1 - best < _RATIO**2 * (1 - similarity.max(axis=1)))
    # SIFT gives a point once for each of its orientations, which would count as that many inliers.
    pairs = np.unique(np.hstack([first.points[kept], second.points[columns[kept]]]), axis=0)
    return pairs[:, :2], pairs[:, 2:]


def _root_sift(descriptors: NDArray[np.uint8]) -> NDArray[np.float32]:
    values = descriptors.astype(np.float32)
    return np.sqrt(values / np.maximum(values.sum(axis=1, keepdims=True), 1))
