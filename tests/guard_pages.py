"""Puts arrays against pages that fault, so a kernel that steps outside one ends the process."""

import ctypes
import math
import mmap
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from fusec.dialects.graph.sources import Data
from fusec.runtime import dispatch, plan
from fusec.runtime.arena import storage_of, temporaries
from fusec.runtime.arguments import byte_span

POISON = 0xFF
"""NaN in every float type, so a read of memory that nothing wrote shows in the result."""
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_bytes(count, at_end):
    """Bytes that end just before a page that faults, or else start just after one."""
    page = mmap.PAGESIZE
    size = -(-count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert not _protect(memory.ctypes.data + offset, page, 0)
    inner = memory[page + (size - count if at_end else 0) :][:count]
    inner[...] = POISON
    return inner


def guarded(x, at_end):
    """A copy with the same strides, whose last or first byte is next to a page that faults."""
    low, high = byte_span(x) if x.size else (0, 0)
    copy = np.ndarray(x.shape, x.dtype, guarded_bytes(high - low, at_end), -low, x.strides)
    copy[...] = x
    copy.flags.writeable = x.flags.writeable
    return copy


def _guarded_empty(at_end, shape, dtype, strides):
    memory = guarded_bytes(math.prod(shape) * dtype.itemsize, at_end)
    return np.ndarray(shape, dtype, memory, 0, strides)


class _GuardingPlanner(plan.Planner):
    """Gives each result, temporary and constant, and the threads' scratch, pages of its own."""

    def __init__(self, *arguments, at_end):
        super().__init__(*arguments)
        self.at_end = at_end

    def _place_buffers(self, reserved):
        count = len(super()._place_buffers(reserved))
        spans = temporaries(self.program.function, self.size)
        buffers = {x: guarded_bytes(span.size, self.at_end) for x, span in spans.items()}
        for op in self.ops:
            if isinstance(op, Data):
                buffers[op.result] = guarded(np.array(op.evaluate(), order="C"), self.at_end)
        for value, buffer in buffers.items():
            self.places[value] = len(self.arguments) + count, buffer.ctypes.data
        self.kept.append(buffers)
        results = [
            partial(_guarded_empty, self.at_end, *storage_of(x, self.size)) for x in self.results
        ]
        return [*results, partial(guarded_bytes, reserved, self.at_end)][:count]


@contextmanager
def guarded_buffers(function, at_end):
    """Within it, all memory that a jitted or compiled function allocates on the CPU is guarded."""

    def forget_plans():
        variants = getattr(function, "_variants", None)
        owners = (
            [function._dispatcher]
            if variants is None
            else [vars(x).get("dispatcher") for x in variants]
        )
        for dispatcher in owners:
            if isinstance(dispatcher, dispatch.CpuDispatcher):
                dispatcher.plans.clear()

    forget_plans()
    with mock.patch.object(dispatch, "Planner", partial(_GuardingPlanner, at_end=at_end)):
        yield
    forget_plans()
