"""Runs Python's signal handlers during a long call, so that Ctrl-C need not wait for its end.

Between two items, the main thread looks at a clock. Ten times a second it takes the GIL and lets
Python run any handlers that are due, while the workers go on. If one raises, the call is dropped.
That is safe because launches are watched only until the first write to an argument. The back edges
of loops are watched too, and `form-segments` puts every such write after the last loop.
"""

import ctypes
import os
import threading
import time
from enum import auto

from fusec.runtime.cpu.ir_builder import Code, Fields, Variable, Word

INTERVAL_NANOSECONDS = 100_000_000
"""The time between polls. It is long, as taking the GIL from a busy thread takes 5 ms."""
RAISED, NOT_RUN = -1, 1
"""The statuses of a call that ends early: with Python's error set, or having changed nothing."""

_main_thread = ctypes.c_ulong(threading.main_thread().ident or 0)
MAIN_THREAD_ADDRESS = ctypes.addressof(_main_thread)
os.register_at_fork(after_in_child=lambda: setattr(_main_thread, "value", threading.get_ident()))


class Watch(Fields):
    THREAD_STATE = auto()
    """The result of `PyEval_SaveThread`, or 0 while the call holds the GIL."""
    DEADLINE = auto()
    """The time of the next poll for signals, or 0 if the call does not poll."""
    SECONDS = auto()
    NANOSECONDS = auto()


def now(code: Code, watch: Word) -> Word:
    code.call("clock_gettime", time.CLOCK_MONOTONIC, watch.at(Watch.SECONDS))
    return watch[Watch.SECONDS] * 1_000_000_000 + watch[Watch.NANOSECONDS]


def emit_start(code: Code, watch: Word) -> None:
    watch[Watch.DEADLINE] = now(code, watch) + INTERVAL_NANOSECONDS


def emit_poll(code: Code, watch: Word) -> Word:
    """Runs any handlers that are due. Returns 0 if the call may go on, or RAISED or NOT_RUN."""
    status = Variable(code, 0)
    with code.when(now(code, watch) > watch[Watch.DEADLINE]):
        process = code.call("getpid")
        code.call("PyEval_RestoreThread", watch[Watch.THREAD_STATE])
        has_raised = code.call("PyErr_CheckSignals") & 0xFFFFFFFF
        # The child of a handler that forks lacks the workers, and the items that they were running.
        with code.when((code.call("getpid") - process) & 0xFFFFFFFF):
            status.set(NOT_RUN)
        with code.when(has_raised):
            status.set(RAISED)
        code.call("PyEval_SaveThread")
        emit_start(code, watch)
    return status.get()
