"""Runs plans as the guest of another library: on its memory, and on its OpenMP threads.

Idle threads spin for a while. Two pools that took turns would each run beside the other's spinning.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from enum import auto
from functools import cache

import numpy as np
from llvmlite import ir

from fusec.dialects.dtypes import Array
from fusec.runtime import threads
from fusec.runtime.entry import Table, emit_overlap_test, emit_steps
from fusec.runtime.ir_builder import Code, Fields, Word
from fusec.runtime.plan import Planner
from fusec.runtime.program import CpuProgram
from fusec.runtime.recycling import allocator
from fusec.runtime.signals import NOT_RUN
from fusec.runtime.threads import LINE_WORDS, Pool
from fusec.targets.cpu.description import CACHE_LINE
from fusec.targets.cpu.engine import function_address

OpenMp = tuple[int, int]
"""The addresses of `GOMP_parallel` and `omp_get_thread_num`."""
_THREAD_NUMBER = Pool.GENERATION
"""A team has no generations, so that word of its pool holds `omp_get_thread_num`."""


class _Header(Fields):
    """What precedes the bases in a call."""

    TABLE = auto()
    ARGUMENT_COUNT = auto()
    THREADS = auto()
    PARALLEL = auto()
    THREAD_NUMBER = auto()
    MEMBER = auto()


def find_openmp(library: str) -> OpenMp | None:
    """The runtime that a shared library is linked to, if it has GNU's interface."""
    handle = ctypes.CDLL(library)
    try:
        start, number = handle.GOMP_parallel, handle.omp_get_thread_num
    except AttributeError:
        return None
    return _address(start), _address(number)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _emit_member(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 1)
    (team,) = code.arguments
    threads.emit_drain(code, team, code.call(team[_THREAD_NUMBER]) & 0xFFFFFFFF)
    code.return_()


def _emit_run(module: ir.Module, symbol: str) -> None:
    """Is called with the GIL. Gives NOT_RUN for an overlap, and else what `emit_steps` does."""
    code = Code(module, symbol, 1)
    (header,) = code.arguments
    table, count, bases = (
        header[_Header.TABLE],
        header[_Header.ARGUMENT_COUNT],
        header.at(len(_Header)),
    )
    with code.when(emit_overlap_test(code, table, bases, count)):
        code.return_(NOT_RUN)
    size, parallel = header[_Header.THREADS], header[_Header.PARALLEL]
    team = code.stack_words(size * LINE_WORDS + Pool.FIRST_SEAT)
    team[Pool.THREADS], team[_THREAD_NUMBER] = size, header[_Header.THREAD_NUMBER]

    def launch(job: Word, is_parallel: Word) -> None:
        uses_team = is_parallel & parallel.differs(0)
        with code.when(uses_team):
            threads.emit_seating(code, team, job)
            code.call(parallel, header[_Header.MEMBER], team, size, 0)
        with code.when(uses_team.equals(0)):
            # Without OpenMP, that word holds fusec's own pool.
            threads.emit_launch(code, header[_Header.MEMBER], job, is_parallel)

    code.return_(emit_steps(code, table, bases, count, launch))


@cache
def _native() -> tuple[Callable[[bytes], int], int]:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
    return prototype(function_address("guest", _emit_run)), function_address("member", _emit_member)


class GuestPlan:
    """Without OpenMP it uses fusec's own pool: all of it, unless one thread is asked for."""

    def __init__(
        self,
        program: CpuProgram,
        sizes: Mapping[str, int],
        layouts: Sequence[Array],
        thread_count: int,
        openmp: OpenMp | None,
    ) -> None:
        if openmp is None and thread_count > 1:
            thread_count = threads.thread_count()
        planner = Planner(program, sizes, layouts, thread_count)
        self._plan = table, _ = planner.plan()
        self._needs_workers = openmp is None and bool(table[Table.NEEDS_WORKERS])
        self._native, member = _native()
        team = (0, 0, threads.POOL_ADDRESS) if openmp is None else (*openmp, member)
        self._header = table.ctypes.data, len(layouts), thread_count, *team
        size = planner.scratch_bytes
        self._scratch = allocator((size,), np.dtype(np.uint8), (1,)) if size else None
        words = len(_Header) + len(layouts) + table[Table.ALLOCATOR_COUNT] + 1
        self._pack = struct.Struct(f"{words}q").pack

    def run(self, *addresses: int) -> bool:
        """Takes those of the arguments and then of the results, which the caller allocates.

        Gives False, having done nothing, if an argument that is written may overlap another,
        or in the child of a signal handler that has forked.
        """
        if self._needs_workers:
            threads.start_workers()
        if self._scratch is not None:
            scratch = self._scratch()
            addresses = *addresses, -(-scratch.ctypes.data // CACHE_LINE) * CACHE_LINE
        outcome = self._native(self._pack(*self._header, *addresses, 0))
        if outcome > NOT_RUN:
            ctypes.cast(outcome, ctypes.py_object).value()
        return not outcome
