"""Memory for large results, scratch and packed weights, reused once its last owner has dropped it.

Fresh pages from the system cost more to touch than most kernels take to run.
"""

import contextlib
import mmap
import os
import threading
import time
from functools import partial
from typing import Any

import numpy as np

from fusec._private.cpython import is_held_by_caller
from fusec.dialects.dtypes import Array
from fusec.heap import Heap

SMALLEST_RECYCLED = 1 << 16
IDLE_SECONDS = 1.0

_BYTE = np.dtype(np.uint8)
_heap = Heap()
_lock: Any = threading.RLock()
"""The heap's lock. It is never taken twice, but a reentrant one knows its owner."""
_has_sweeper = False


def _sweep() -> None:
    with _lock:
        _heap.sweep()


def release_idle_memory() -> None:
    if not is_held_by_caller(_lock):
        _sweep()
        _sweep()


def _keep_sweeping() -> None:
    while True:
        time.sleep(IDLE_SECONDS)
        _sweep()


def _start_sweeper() -> None:
    global _has_sweeper
    if not _has_sweeper:
        _has_sweeper = True
        # No thread can start while the interpreter exits.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_keep_sweeping, name="fusec-sweeper", daemon=True).start()


def _after_fork() -> None:
    """Resets the lock. The heap is sound at every step, so a lost thread at worst leaks a range."""
    global _has_sweeper, _lock
    _has_sweeper, _lock = False, threading.RLock()


os.register_at_fork(after_in_child=_after_fork)


class _Lease(np.ndarray):
    """The base of a recycled array. Every view keeps it alive, and its end frees the range.

    Each has a `__del__` of its own that runs no Python, since a Ctrl-C in one that does is lost.
    """

    __slots__ = ("__del__",)


def lease(size: int) -> Array:
    """Returns at least `size` bytes, which go back to the heap when nothing refers to them."""
    if not _has_sweeper:
        _start_sweeper()
    if is_held_by_caller(_lock):  # A signal handler or a finalizer has interrupted the heap.
        return np.empty(size, _BYTE)
    # The spare page keeps neighbours of round sizes from competing for the same cache sets.
    capacity = (size // mmap.PAGESIZE + 1) * mmap.PAGESIZE
    with _lock:
        taken, memory, offset = _heap.take(capacity)
    leased: Any = _Lease(capacity, _BYTE, memory, offset)
    leased.__del__ = partial(_heap.returned.append, taken)
    return leased  # type: ignore[no-any-return]
