"""Finds the arrays of a trace that may share memory.

It goes by addresses, since a view through a foreign buffer does not name the array as its base.
"""

from bisect import bisect_left, bisect_right
from operator import attrgetter
from typing import Any, NamedTuple
from weakref import WeakSet

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fusec.frontends.numpy.storage import Storage


class _Span(NamedTuple):
    start: int
    end: int
    storages: WeakSet[Storage]


class Overlaps:
    def __init__(self) -> None:
        self._spans: list[_Span] = []
        """The ranges of bytes, which are disjoint and in the order of their addresses."""

    def add(self, storage: Storage) -> list[Storage]:
        """Records a storage that holds a NumPy array, and returns the others that it overlaps."""
        array: Any = storage.example
        start, end = byte_bounds(array)
        first = bisect_right(self._spans, start, key=attrgetter("end"))
        last = bisect_left(self._spans, end, first, key=attrgetter("start"))
        if touched := self._spans[first:last]:
            start, end = min(start, touched[0].start), max(end, touched[-1].end)
        near = [other for span in touched for other in span.storages]
        self._spans[first:last] = [_Span(start, end, WeakSet([*near, storage]))]
        return [other for other in near if np.may_share_memory(array, other.example)]
