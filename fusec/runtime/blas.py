"""BLAS on the CPU: SciPy's, called from a plan's table as a kernel is.

BLAS's own threads would spin on the cores that fusec's need next, and their number decides how a
product is cut up and so rounded. OpenBLAS is therefore held to one thread while a call is in it,
and fusec's threads share blocks of the result, whose shape depends on the sizes alone.
"""

import ctypes
import math
import os
from collections.abc import Sequence
from enum import auto
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fusec.dialects.dtypes import F64
from fusec.dialects.errors import FusecError
from fusec.extras import install_command
from fusec.runtime.gemm import LARGEST_INT, Axis, Gemm, Matrix
from fusec.runtime.ir_builder import WORD_BYTES, Code, Fields, Variable, Word
from fusec.runtime.threads import Tasks, python_api
from fusec.targets.cpu.engine import compile_lock, function_address

MOST_CALLERS = 64
"""OpenBLAS has working memory for a fixed number of threads."""
LONGEST_SIDE = 512
READ_COST = 4
SMALLEST_BLOCK = 1 << 21
"""In multiplications. Each block packs its operands again, so blocks are few and large."""
LARGEST_BLOCK = 1 << 33
"""Ctrl-C waits for the blocks that have been started."""


class _Call(Fields):
    """A kernel's parameters. A `_Loop` for each axis follows: the rows, the columns, the batch."""

    FIRST_BASE = auto()
    FIRST_OFFSET = auto()
    SECOND_BASE = auto()
    SECOND_OFFSET = auto()
    RESULT_BASE = auto()
    RESULT_OFFSET = auto()
    FUNCTION = auto()
    IS_GEMV = auto()
    """If so there is one column, and the last two leading dimensions step along the vectors."""
    HOLD = auto()
    FIRST_FORM = auto()
    SECOND_FORM = auto()
    DEPTH = auto()
    FIRST_LEADING = auto()
    SECOND_LEADING = auto()
    RESULT_LEADING = auto()
    ONE = auto()
    ZERO = auto()
    LOOP_COUNT = auto()


class _Loop(Fields):
    EXTENT = auto()
    BLOCK = auto()
    FIRST_STEP = auto()
    SECOND_STEP = auto()
    RESULT_STEP = auto()


class _Hold(Fields):
    """Holds OpenBLAS to one thread. The last caller to leave gives it its own number back."""

    LOCK = auto()
    CALLERS = auto()
    OWN_THREADS = auto()
    GET_THREADS = auto()
    SET_THREADS = auto()


def _emit_hold(code: Code, hold: Word, is_entering: bool) -> None:
    with code.when(hold):
        with code.while_(lambda: hold.at(_Hold.LOCK).update_atomic("xchg", 1)):
            code.call("sched_yield")
        if is_entering:
            with code.when(hold[_Hold.CALLERS].equals(0)):
                hold[_Hold.OWN_THREADS] = code.call(hold[_Hold.GET_THREADS]) & LARGEST_INT
                code.call(hold[_Hold.SET_THREADS], 1)
        hold[_Hold.CALLERS] = hold[_Hold.CALLERS] + (1 if is_entering else -1)
        with code.when(hold[_Hold.CALLERS].equals(0)):
            code.call(hold[_Hold.SET_THREADS], hold[_Hold.OWN_THREADS])
        hold.at(_Hold.LOCK).update_atomic("xchg", 0)


def _emit_call(code: Code, call: Word, lengths: Word, a: Word, b: Word, c: Word) -> None:
    """Fortran takes addresses, and that of a little-endian word serves for any narrower type."""
    function, form = call[_Call.FUNCTION], call.at(_Call.FIRST_FORM)
    rows, depth = lengths.at(0), call.at(_Call.DEPTH)
    rest = (
        *(call.at(_Call.ONE), a, call.at(_Call.FIRST_LEADING), b, call.at(_Call.SECOND_LEADING)),
        *(call.at(_Call.ZERO), c, call.at(_Call.RESULT_LEADING)),
    )
    with code.when(call[_Call.IS_GEMV].equals(0)):
        code.call(function, form, call.at(_Call.SECOND_FORM), rows, lengths.at(1), depth, *rest)
    for letter, stored_shape in (("N", (rows, depth)), ("T", (depth, rows))):
        with code.when(call[_Call.IS_GEMV] & form[0].equals(ord(letter))):
            code.call(function, form, *stored_shape, *rest)


def _emit_block(code: Code, bases: Word, call: Word, task: Word, lengths: Word) -> None:
    places = _Call.FIRST_BASE, _Call.SECOND_BASE, _Call.RESULT_BASE
    starts = [Variable(code, bases[call[place]] + call[place + 1]) for place in places]
    rest = Variable(code, task)
    with code.count(call[_Call.LOOP_COUNT]) as number:
        loop = call.at(number * len(_Loop) + len(_Call))
        extent, block = loop[_Loop.EXTENT], loop[_Loop.BLOCK]
        blocks = (extent + block - 1) // block
        position = rest.get() % blocks * block
        rest.set(rest.get() // blocks)
        lengths[number] = block
        with code.when(position + block > extent):
            lengths[number] = extent - position
        for step, start in enumerate(starts, _Loop.FIRST_STEP):
            start.set(start.get() + position * loop[step])
    _emit_call(code, call, lengths, *(start.get() for start in starts))


def _emit_kernel(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 5)
    bases, call, begin, end, _ = code.arguments
    lengths = code.stack_words(call[_Call.LOOP_COUNT])
    _emit_hold(code, call[_Call.HOLD], is_entering=True)
    with code.count(end, start=begin) as task:
        _emit_block(code, bases, call, task, lengths)
    _emit_hold(code, call[_Call.HOLD], is_entering=False)
    code.return_()


def _release_in_child(hold: Any) -> None:
    """The callers were other threads, which a forked process lacks."""
    if hold[_Hold.CALLERS]:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(hold[_Hold.SET_THREADS])(hold[_Hold.OWN_THREADS])
    hold[_Hold.LOCK] = hold[_Hold.CALLERS] = 0


def _hold_on(library: ctypes.CDLL) -> int:
    """The address of a `_Hold`, or 0 for a BLAS whose threads cannot be set for all callers."""
    for prefix in ("scipy_openblas_", "openblas_"):
        names = "get_parallel", "get_num_threads", "set_num_threads"
        threading, *controls = (getattr(library, prefix + name, None) for name in names)
        uses_openmp = 2
        if threading is not None and all(controls) and threading() != uses_openmp:
            address = python_api("PyMem_RawCalloc", len(_Hold), WORD_BYTES)
            hold = (ctypes.c_int64 * len(_Hold)).from_address(address)
            for field, control in enumerate(controls, _Hold.GET_THREADS):
                hold[field] = ctypes.c_int64.from_buffer_copy(control).value  # type: ignore[arg-type]
            os.register_at_fork(after_in_child=lambda: _release_in_child(hold))  # noqa: B023
            return address
    return 0


class _Blas(NamedTuple):
    functions: dict[str, int]
    hold: int


def _load() -> _Blas:
    with compile_lock:  # Two holds would each take the other's one thread for OpenBLAS's own.
        return _load_once()


@cache
def _load_once() -> _Blas:
    module = import_module("scipy.linalg.cython_blas")

    def address_of(name: str) -> int:
        capsule = id(module.__pyx_capi__[name])
        return python_api("PyCapsule_GetPointer", capsule, python_api("PyCapsule_GetName", capsule))

    functions = {name: address_of(name) for name in ("sgemm", "dgemm", "sgemv", "dgemv")}
    return _Blas(functions, _hold_on(ctypes.CDLL(module.__file__)))


def absence() -> str | None:
    try:
        _load()
    except ImportError:
        return f"fusec calls SciPy's BLAS, which is not installed; run: {install_command('blas')}"
    return None


def _work(sides: Sequence[int], depth: int) -> int:
    """A thin product takes as long as reading its operands does."""
    return (math.prod(sides) + READ_COST * sum(sides)) * depth


def _transposed(gemm: Gemm) -> Gemm:
    """A product of one row as one of one column, with its operands swapped."""

    def swapped(axis: Axis) -> Axis:
        first, second, result = axis.steps
        return Axis(axis.extent, (second, first, result))

    first, second = (Matrix(not x.is_transposed, x.leading) for x in (gemm.second, gemm.first))
    rows, columns, *batch = map(swapped, (gemm.columns, gemm.rows, *gemm.batch))
    return gemm._replace(rows=rows, columns=columns, batch=tuple(batch), first=first, second=second)


def _block_shape(gemm: Gemm) -> list[int]:
    """Halves the longer side until there are a few blocks, and more while they stay large."""
    sides = [gemm.rows.extent, gemm.columns.extent]
    blocks = math.prod(axis.extent for axis in gemm.batch)
    while _work(sides, gemm.depth) >= (
        2 * SMALLEST_BLOCK if blocks < MOST_CALLERS else LARGEST_BLOCK
    ):
        longer = int(sides[1] >= sides[0])
        if sides[longer] <= (LONGEST_SIDE if blocks >= 4 else LONGEST_SIDE // 4):
            break
        sides[longer] = -(-sides[longer] // 32) * 16
        blocks *= 2
    return sides


def tasks_of(gemm: Gemm, places: Sequence[tuple[int, int]]) -> Tasks:
    """`places` has the base and the offset of each operand and of the result."""
    blas, itemsize = _load(), gemm.dtype.numpy.itemsize
    if gemm.rows.extent == 1:
        gemm, places = _transposed(gemm), [places[1], places[0], places[2]]
    is_gemv = gemm.columns.extent == 1
    function = blas.functions[("d" if gemm.dtype is F64 else "s") + ("gemv" if is_gemv else "gemm")]
    axes = [gemm.rows, gemm.columns, *reversed(gemm.batch)]
    increments = gemm.second.steps[0], gemm.rows.steps[2]
    leading = increments if is_gemv else (gemm.second.leading, gemm.result_leading)
    sizes = gemm.depth, gemm.first.leading, *leading
    if (largest := max(*sizes, gemm.rows.extent, gemm.columns.extent)) > LARGEST_INT:
        raise FusecError(f"BLAS takes no size or stride as large as {largest}; place it natively")
    sides = _block_shape(gemm) if blas.hold else [gemm.rows.extent, gemm.columns.extent]
    loops = list(zip(axes, [*sides, *(1 for _ in gemm.batch)], strict=True))
    forms = (ord("T" if matrix.is_transposed else "N") for matrix in (gemm.first, gemm.second))
    one = int.from_bytes(np.ones((), gemm.dtype.numpy).tobytes(), "little")
    parameters = [word for place in places for word in place]
    parameters += [function, is_gemv, blas.hold, *forms, *sizes, one, 0, len(loops)]
    for axis, block in loops:
        parameters += [axis.extent, block, *(step * itemsize for step in axis.steps)]
    tasks = math.prod(-(-axis.extent // block) for axis, block in loops)
    return Tasks(
        function_address("gemm", _emit_kernel),
        parameters,
        tasks,
        work=tasks * _work(sides, gemm.depth),
        most_threads=MOST_CALLERS if blas.hold else 1,
    )
