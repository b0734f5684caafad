"""Packs a call's temporaries into one block, reusing the space of those that are dead."""

from collections.abc import Sequence
from typing import NamedTuple

from fusec.lowering.cpu.machine import CACHE_LINE


class Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def pack(lifetimes: Sequence[Lifetime], start: int = 0) -> tuple[list[int], int]:
    """Each one's offset, in the lowest gap that fits, and the end of the block."""
    offsets = [start] * len(lifetimes)
    end = start
    live: list[tuple[int, int, int]] = []
    for number in sorted(
        range(len(lifetimes)), key=lambda n: (lifetimes[n].first, -lifetimes[n].size)
    ):
        first, last, size = lifetimes[number]
        size += -size % CACHE_LINE
        live = sorted(entry for entry in live if entry[2] >= first)
        offset = start
        for low, high, _ in live:
            if offset + size <= low:
                break
            offset = max(offset, high)
        live.append((offset, offset + size, last))
        offsets[number], end = offset, max(end, offset + size)
    return offsets, end
