"""Memory for large results and scratch, reused once its last owner has dropped it.

Fresh pages from the system cost more to touch than most kernels take to run.
"""

import ctypes
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from fusec.dialects.dtypes import Array

SMALLEST_RECYCLED = 1 << 16
IDLE_BYTES_KEPT = 1 << 26
"""Idle memory beyond this is freed before any is allocated, so recycling keeps the peak low."""
IDLE_SECONDS = 1.0
PAGE = 4096


class _Block(NamedTuple):
    memory: Array
    address: int


_idle: defaultdict[int, deque[_Block]] = defaultdict(deque)
_recently_used: set[int] = set()
_has_sweeper = False


def _release(capacity: int) -> None:
    _idle[capacity].clear()


def release_idle_memory() -> None:
    for capacity in list(_idle):
        _release(capacity)


def _sweep() -> None:
    while True:
        time.sleep(IDLE_SECONDS)
        for capacity in set(_idle) - _recently_used:
            _release(capacity)
        _recently_used.clear()


def _forget_sweeper() -> None:
    global _has_sweeper
    _has_sweeper = False


os.register_at_fork(after_in_child=_forget_sweeper)


def _new_block(capacity: int) -> _Block:
    global _has_sweeper
    if not _has_sweeper:
        _has_sweeper = True
        threading.Thread(target=_sweep, name="fusec-sweeper", daemon=True).start()
    kept = 0
    for size in sorted(_idle):
        kept += size * len(_idle[size])
        if kept > IDLE_BYTES_KEPT:
            _release(size)
    memory = np.empty(capacity + PAGE, np.uint8)
    return _Block(memory, -(-memory.ctypes.data // PAGE) * PAGE)


@cache
def _lease_type(capacity: int) -> Any:
    """The base of a recycled array. Every view keeps it alive, and its end frees the block."""
    give_back = _idle[capacity].append
    members = {"__slots__": ["block"], "__del__": lambda lease: give_back(lease.block)}
    return type("Lease", (ctypes.c_char * capacity,), members)


def _recycled(
    capacity: int, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int]
) -> Array:
    _recently_used.add(capacity)
    try:
        block = _idle[capacity].pop()
    except IndexError:
        block = _new_block(capacity)
    lease = _lease_type(capacity).from_address(block.address)
    lease.block = block
    return np.ndarray(shape, dtype, lease, 0, strides)


def borrow(size: int) -> Array:
    """Bytes for a short while, so the smallest idle block that is large enough will do."""
    fitting = (capacity for capacity in list(_idle) if capacity >= size and _idle[capacity])
    return _recycled(min(fitting, default=_capacity(size)), (size,), np.dtype(np.uint8), (1,))


def _capacity(size: int) -> int:
    granule = 1 << (size.bit_length() - 4)
    return -(-size // granule) * granule


def allocator(
    shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...]
) -> Callable[[], Array]:
    """A function that returns a new dense array. Strides are in bytes."""
    size = dtype.itemsize * math.prod(shape)
    if size >= SMALLEST_RECYCLED:
        return partial(_recycled, _capacity(size), shape, dtype, strides)
    if size == 0 or np.empty(shape, dtype).strides == strides:
        return partial(np.empty, shape, dtype)
    return lambda: np.ndarray(shape, dtype, None, 0, strides)
