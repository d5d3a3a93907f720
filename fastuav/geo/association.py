"""Which boxes of overlapping photos are one object."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fastuav.data.groups import Groups
from fastuav.detections import Detections
from fastuav.geo.align import Alignment, project
from fastuav.geometry import duplicates, intersection, sweep

# How far apart two views of one object may be, as shares of its box. Both come to about half the distance between
# parked cars: the first for cars along an axis of the image, the second for diagonal ones, whose boxes overlap.
_OF_SIDE, _OF_LONG_SIDE = 0.6, 0.33
_MIN_TOLERANCE = 0.005  # of the image's long side: the alignment is no finer
_OTHER_CLASS = 0.3  # of the tolerance is lost where the classes differ
_MAX_SIZE_RATIO = 2.5
_SAME_AREA = 0.8  # boxes of a class that share so much of the smaller one show one object
_BORDER = 0.005  # of the image's long side: a box that comes so near to its edge is taken to be cut by it


class Objects:
    """Groups of boxes. A group never has two boxes of one photo."""

    def __init__(self, photos: Sequence[Detections]) -> None:
        self.starts = np.cumsum([0, *map(len, photos)])
        self.cut = np.concatenate([is_cut(photo) for photo in photos])
        self._deferred: list[NDArray[np.int64]] = []
        self._groups = Groups(self.starts[-1])
        self._photos: list[tuple[int, ...]] = [
            (index,) for index, photo in enumerate(photos) for _ in range(len(photo))
        ]

    def join(self, first: int, second: int, pairs: NDArray[np.int64]) -> None:
        """Merge pairs (N, 2) of boxes of two photos, in their order.

        Pairs with a cut box are less sure, so they wait until the whole boxes have formed their groups.
        """
        boxes = pairs + self.starts[[first, second]]
        has_cut = self.cut[boxes].any(axis=1)
        self._union(boxes[~has_cut])
        self._deferred.append(boxes[has_cut])

    def _union(self, pairs: NDArray[np.int64]) -> None:
        for one, other in pairs.tolist():
            one, other = self._groups.root(one), self._groups.root(other)
            if set(self._photos[one]).isdisjoint(self._photos[other]):
                self._groups.join(one, other)
                self._photos[self._groups.root(one)] = self._photos[one] + self._photos[other]

    def ids(self) -> NDArray[np.int64]:
        """For each box of all photos, its object."""
        for pairs in self._deferred:
            self._union(pairs)
        return self._groups.roots()


def match_boxes(first: Detections, second: Detections, alignment: Alignment) -> NDArray[np.int64]:
    """Pairs (N, 2) of boxes that map onto each other, best first. Each box is in one pair at most."""
    in_second, in_first = _mapped(first, alignment), _mapped(second, alignment.inverse())
    one, other = _candidates(in_second, second)
    forward, backward = _costs(in_second[one], second, other), _costs(in_first[other], first, one)
    # A box that the image's edge cuts does not tell where the whole object is in the other image.
    first_cut, second_cut = is_cut(first)[one], is_cut(second)[other]
    costs = np.select(
        [first_cut & second_cut, first_cut, second_cut],
        [np.fmin(forward, backward), backward, forward],
        np.maximum(forward, backward),
    )
    costs += _OTHER_CLASS * (first.class_ids[one] != second.class_ids[other])
    # A network may box only part of an object. Such a pair comes after all that fit in position and size.
    is_part = _nested(in_second[one], second.xyxy[other]) & _nested(in_first[other], first.xyxy[one])
    allowed = np.flatnonzero((costs < 1) | is_part & (first.class_ids[one] == second.class_ids[other]))
    pairs: dict[int, int] = {}
    taken: set[int] = set()
    for row, column in np.column_stack([one, other])[allowed[costs[allowed].argsort(kind="stable")]].tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return np.array([*pairs.items()], np.int64).reshape(-1, 2)


def without_duplicates(found: Detections) -> Detections:
    """NMS leaves a box that lies in a larger one, or has another class. Each would be counted as an object."""
    return found[~duplicates(found.xyxy, found.scores, found.class_ids, np.zeros(len(found), bool), _SAME_AREA)]


def centres(found: Detections) -> NDArray[np.float64]:
    return found.xyxy.reshape(-1, 2, 2).mean(axis=1, dtype=np.float64)


def is_cut(found: Detections) -> NDArray[np.bool_]:
    return ~(is_inside(found.xyxy[:, :2], found, _BORDER) & is_inside(found.xyxy[:, 2:], found, _BORDER))


def is_inside(points: NDArray[np.floating], found: Detections, margin: float) -> NDArray[np.bool_]:
    """Whether points (N, 2) lie in the image, by at least a share of its long side."""
    size = np.array(found.size)
    return np.asarray((np.minimum(points, size - points) > margin * size.max()).all(axis=1))


def _mapped(found: Detections, alignment: Alignment) -> NDArray[np.float64]:
    """Its boxes (N, 4) in the other image. Each is mapped as its ellipse, since a turned rectangle's box grows."""
    middle, halves = centres(found), (found.xyxy[:, 2:] - found.xyxy[:, :2]) / 2
    origin = project(alignment.homography, middle)
    reach = np.hypot(*(project(alignment.homography, middle + halves * axis) - origin for axis in np.eye(2)))
    return np.tile(alignment(middle), 2) + np.hstack([-reach, reach])


def _costs(expected: NDArray[np.float64], found: Detections, rows: NDArray[np.int64]) -> NDArray[np.float64]:
    """How far some of its boxes are from where they are expected (N, 4), in tolerances. Infinite for another size."""
    size, boxes = np.array(found.size), found.xyxy[rows].astype(np.float64)
    least = _MIN_TOLERANCE * size.max()
    shown = expected.clip(0, np.tile(size, 2))
    sides, expected_sides, shown_sides = (
        np.maximum(each[:, 2:] - each[:, :2], least) for each in (boxes, expected, shown)
    )
    longest = expected_sides.max(axis=1, keepdims=True)
    tolerance = np.maximum(np.minimum(_OF_SIDE * expected_sides, _OF_LONG_SIDE * longest), least)
    # The image's edge moves a box's centre inwards, but the expected size is only an upper bound: allow for half.
    offsets = ((shown + expected) / 2 - boxes).reshape(-1, 2, 2).mean(axis=1)
    is_alike = np.abs(np.log(sides / shown_sides).mean(axis=1)) < np.log(_MAX_SIZE_RATIO)
    is_shown = (shown[:, 2:] > shown[:, :2]).all(axis=1)
    return np.where(is_alike & is_shown, np.linalg.norm(offsets / tolerance, axis=1), np.inf)


def _nested(one: NDArray[np.floating], other: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Whether, of each pair of boxes (N, 4) of a like size, one lies mostly in the other."""
    smaller, larger = np.sort([(each[:, 2:] - each[:, :2]).prod(axis=1) for each in (one, other)], axis=0)
    return (intersection(one.T, other.T) > _SAME_AREA * smaller) & (larger < _MAX_SIZE_RATIO**2 * smaller)


def _candidates(expected: NDArray[np.float64], found: Detections) -> NDArray[np.int64]:
    """The indices (2, N) of the expected boxes that come near one of its boxes, and of that box."""
    places = centres(found)
    margin = (found.xyxy[:, 2:] - found.xyxy[:, :2]).max(initial=0) / 2 + _MIN_TOLERANCE * np.array(found.size).max()
    low, high, order = expected[:, :2] - margin, expected[:, 2:] + margin, places[:, 0].argsort()
    chunks = [np.empty((2, 0), np.int64)]
    for rows, columns in sweep(places[order, 0], low[:, 0], high[:, 0]):
        y = places[order[columns], 1]
        chunks.append(np.stack([rows, order[columns]])[:, (low[rows, 1] < y) & (y < high[rows, 1])])
    return np.hstack(chunks)
