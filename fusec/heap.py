"""A best-fit allocator of page ranges, which it cuts from a few large mappings and coalesces.

The smallest range that fits is taken. The lowest would let a training step's gradients split the
space that its activations leave.
"""

import bisect
import contextlib
import mmap
from collections import deque
from itertools import count

SMALLEST_SEGMENT = 1 << 28
_OFFSET_BITS = 48
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
Range = tuple[int, int]


def _advise(memory: mmap.mmap, advice: str, *span: int) -> None:
    with contextlib.suppress(AttributeError, OSError):  # Not every system takes every advice.
        memory.madvise(getattr(mmap, advice), *span)


def _new_segment(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    _advise(memory, "MADV_HUGEPAGE")
    return memory


class Heap:
    """The free ranges. A position is a segment's number and an offset in it, as one integer.

    Anyone may add a range to `returned` at any time. The methods need a lock.
    """

    def __init__(self) -> None:
        self.returned: deque[Range] = deque()
        self._idle: list[Range] = []
        self._recent: set[Range] = set()
        self._segments: dict[int, mmap.mmap] = {}
        self._numbers = count()

    def take(self, size: int) -> tuple[Range, mmap.mmap, int]:
        """Returns a range, the mapping that holds it, and its offset in that."""
        # A loop that asks for what it has just dropped gets that, which is still in cache.
        start, end = taken = self.returned.pop() if self.returned else self._cut(size)
        if end - start != size:
            self.returned.append(taken)
            start, end = taken = self._cut(size)
        return taken, self._segments[start >> _OFFSET_BITS], start & _OFFSET_MASK

    def _cut(self, size: int) -> Range:
        self._join_returned()
        best, least = -1, 1 << _OFFSET_BITS
        for number, (start, end) in enumerate(self._idle):
            if size <= end - start < least:
                best, least = number, end - start
        if best < 0:
            self._grow(size)
            return self._cut(size)
        start, end = self._idle[best]
        self._idle[best : best + 1] = [(start + size, end)] * (least > size)
        return start, start + size

    def _grow(self, size: int) -> None:
        self._recent.clear()
        self.sweep()
        length, segment = max(size, SMALLEST_SEGMENT), next(self._numbers)
        self._segments[segment] = _new_segment(length)
        self._idle.append((segment << _OFFSET_BITS, (segment << _OFFSET_BITS) + length))

    def sweep(self) -> None:
        """Gives the system the pages that have been idle since the last sweep."""
        self._join_returned()
        recent, self._recent = sorted(self._recent), set()
        for start, end in list(self._idle):
            for low, high in recent:
                if low < end and high > start:
                    self._release(start, low)
                    start = high
            self._release(start, end)

    def _release(self, start: int, end: int) -> None:
        segment, offset = divmod(start, 1 << _OFFSET_BITS)
        if end - start == len(memory := self._segments[segment]):
            self._idle.remove((start, end))
            del self._segments[segment]
        elif start < end:
            _advise(memory, "MADV_DONTNEED", offset, end - start)

    def _join_returned(self) -> None:
        idle = self._idle
        while self.returned:
            start, end = self.returned.pop()
            self._recent.add((start, end))
            first = last = bisect.bisect(idle, (start, end))
            if first and idle[first - 1][1] == start:
                first, start = first - 1, idle[first - 1][0]
            if last < len(idle) and idle[last][0] == end:
                last, end = last + 1, idle[last][1]
            idle[first:last] = [(start, end)]
