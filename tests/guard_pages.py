"""Puts arrays against pages that fault, so a kernel that steps outside one ends the process."""

import ctypes
import mmap
from contextlib import contextmanager
from functools import partial
from unittest import mock

import numpy as np

from fusec import recycling
from fusec.dialects import host
from fusec.dialects.graph.sources import Data
from fusec.programs import cpu_dispatch as dispatch
from fusec.runtime.arguments import byte_span
from fusec.runtime.cpu import plan

POISON = 0xFF
"""A byte that makes NaN in every float type, so that a read of unwritten memory shows."""
_protect = ctypes.CDLL(None).mprotect
_protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def guarded_bytes(count, at_end):
    """Returns bytes that end just before a page that faults, or else start just after one."""
    page = mmap.PAGESIZE
    size = -(-count // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for offset in (0, page + size):
        assert not _protect(memory.ctypes.data + offset, page, 0)
    inner = memory[page + (size - count if at_end else 0) :][:count]
    inner[...] = POISON
    return inner


def guarded(x, at_end):
    """Returns a copy with the same strides, whose last or first byte is next to a guard page."""
    low, high = byte_span(x) if x.size else (0, 0)
    copy = np.ndarray(x.shape, x.dtype, guarded_bytes(high - low, at_end), -low, x.strides)
    copy[...] = x
    copy.flags.writeable = x.flags.writeable
    return copy


class _GuardingTranslator(plan.CpuTranslator):
    """Gives each temporary and constant pages of its own, and never reuses any."""

    def __init__(self, *arguments, at_end):
        super().__init__(*arguments)
        self.at_end = at_end

    def _op(self, op):
        if isinstance(op, Data):
            self.code.kept.append(copy := guarded(np.array(op.evaluate(), order="C"), self.at_end))
            return [[copy.ctypes.data]]
        if isinstance(op, host.View):
            op = host.Alloc.make((), op.result_types, strides=op.strides, zeroed=op.zeroed)
        return None if isinstance(op, host.Collect) else super()._op(op)


@contextmanager
def guarded_buffers(function, at_end):
    """Puts guard pages by all memory that a jitted or compiled function allocates on the CPU.

    It yields the list of that memory.
    """
    leased = []

    def lease(size):
        leased.append(memory := guarded_bytes(size, at_end))
        return memory

    def forget_plans():
        variants = getattr(function, "_variants", None)
        owners = (
            [function._dispatcher]
            if variants is None
            else [vars(x).get("dispatcher") for x in variants]
        )
        for dispatcher in owners:
            if isinstance(dispatcher, dispatch.CpuDispatcher):
                dispatcher.plans[0] = ()

    forget_plans()
    with (
        mock.patch.object(plan, "CpuTranslator", partial(_GuardingTranslator, at_end=at_end)),
        mock.patch.multiple(recycling, lease=lease, SMALLEST_RECYCLED=0),
    ):
        yield leased
    forget_plans()
