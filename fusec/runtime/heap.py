"""Ranges of pages, cut from a few large mappings and joined again when they come back.

The lowest range that fits is taken, so work of any mix of sizes keeps to the same few pages.
"""

import bisect
import contextlib
import ctypes
import mmap
from collections import deque
from itertools import count
from typing import NamedTuple

SMALLEST_SEGMENT = 1 << 28
_OFFSET_BITS = 48


class _Segment(NamedTuple):
    memory: mmap.mmap
    address: int


def _advise(memory: mmap.mmap, advice: str, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Not every system takes every advice.
        memory.madvise(getattr(mmap, advice), *span)


def _new_segment(size: int) -> _Segment:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    _advise(memory, "MADV_HUGEPAGE")
    return _Segment(memory, ctypes.addressof(ctypes.c_char.from_buffer(memory)))


class Heap:
    """A position is a segment's number and an offset in it, as one integer.

    Anyone may add a range to `returned` at any time. The methods need a lock.
    """

    def __init__(self) -> None:
        self.returned: deque[tuple[int, int]] = deque()
        self.highest = 0
        """The end of the highest range taken since this was last reset."""
        self._idle: list[tuple[int, int]] = []
        self._segments: dict[int, _Segment] = {}
        self._numbers = count()

    def take(self, size: int) -> tuple[tuple[int, int], int]:
        """The range, and its address."""
        self._join_returned()
        for number, (start, end) in enumerate(self._idle):
            if end - start >= size:
                self._idle[number : number + 1] = [(start + size, end)] * (end - start > size)
                self.highest = max(self.highest, start + size)
                segment, offset = divmod(start, 1 << _OFFSET_BITS)
                return (start, start + size), self._segments[segment].address + offset
        self.release_above(0)
        length, segment = max(size, SMALLEST_SEGMENT), next(self._numbers)
        self._segments[segment] = _new_segment(length)
        self._idle.append((segment << _OFFSET_BITS, (segment << _OFFSET_BITS) + length))
        return self.take(size)

    def release_above(self, position: int) -> None:
        """Gives idle pages back to the system."""
        self._join_returned()
        for start, end in [each for each in self._idle if each[1] > position]:
            first = max(start, position)
            segment, offset = divmod(first, 1 << _OFFSET_BITS)
            if end - first == len(memory := self._segments[segment].memory):
                self._idle.remove((start, end))
                del self._segments[segment]
            else:
                _advise(memory, "MADV_DONTNEED", offset, end - first)

    def _join_returned(self) -> None:
        idle = self._idle
        while self.returned:
            start, end = self.returned.pop()
            first = last = bisect.bisect(idle, (start, end))
            if first and idle[first - 1][1] == start:
                first, start = first - 1, idle[first - 1][0]
            if last < len(idle) and idle[last][0] == end:
                last, end = last + 1, idle[last][1]
            idle[first:last] = [(start, end)]
