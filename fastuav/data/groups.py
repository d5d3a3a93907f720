"""Disjoint sets that grow one link at a time, where a link may be refused for what the sets already hold."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Link(NamedTuple):
    """Two images, by index, that belong on one side of a split."""

    strength: float
    first: int
    second: int


class Groups:
    """Disjoint sets of the indices below `count` (union-find)."""

    def __init__(self, count: int, links: Iterable[Link] = ()) -> None:
        self._parents, self._sizes = list(range(count)), [1] * count
        for link in links:
            self.join(link.first, link.second)

    def root(self, index: int) -> int:
        while (parent := self._parents[index]) != index:
            self._parents[index] = index = self._parents[parent]
        return index

    def size(self, index: int) -> int:
        return self._sizes[self.root(index)]

    def join(self, first: int, second: int, max_size: float = np.inf) -> None:
        small, large = sorted((self.root(first), self.root(second)), key=self._sizes.__getitem__)
        if small != large and self._sizes[small] + self._sizes[large] <= max_size:
            self._parents[small] = large
            self._sizes[large] += self._sizes[small]

    def roots(self) -> NDArray[np.int64]:
        return np.array([self.root(index) for index in range(len(self._parents))], np.int64)
