"""Tests whether an argument that is written to shares memory with another."""

from collections.abc import Callable, Collection, Iterable

import numpy as np

from fusec.dialects.dtypes import Array

_MOST_WORK = 100_000


def _share_memory(first: Array, second: Array) -> bool:
    try:
        return np.shares_memory(first, second, _MOST_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def any_overlap(
    spans: Iterable[tuple[int, int, int]],
    written: Collection[int],
    array_at: Callable[[int], Array],
) -> bool:
    """Returns whether a written argument shares memory with another. No array is read.

    A span is an argument's lowest address, its end and its position.
    """
    reaching: list[tuple[int, int]] = []
    for low, high, position in sorted(spans):
        reaching = [(end, other) for end, other in reaching if end > low]
        for _, other in reaching:
            is_written = position in written or other in written
            if is_written and _share_memory(array_at(position), array_at(other)):
                return True
        reaching.append((high, position))
    return False
