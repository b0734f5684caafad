"""Calls SciPy's BLAS from a plan, as if it were a kernel.

BLAS's own threads would spin on the cores that fusec's need next, and their number decides how a
product is cut up and so rounded. OpenBLAS is therefore held to one thread while a call is in it,
and fusec's threads share blocks of the result, whose shape depends on the sizes alone.
"""

import ctypes
import os
from collections.abc import Sequence
from enum import auto
from functools import cache, reduce
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from fusec.dialects.dtypes import F64
from fusec.extras import install_command
from fusec.runtime.bytecode import (
    Assembler,
    Number,
    Opcode,
    at_least,
    choose,
    equal,
    floordiv,
    maximum,
    product,
)
from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word
from fusec.runtime.cpu.launch import Tasks
from fusec.runtime.cpu.threads import python_api
from fusec.runtime.gemm import LARGEST_INT, Axis, Gemm, Matrix, Size, choose_axis
from fusec.targets.cpu.engine import compile_lock, function_address

MOST_CALLERS = 64
"""The most threads that call BLAS at once. OpenBLAS has working memory for a fixed number."""
LONGEST_SIDE = 512
READ_COST = 4
SMALLEST_BLOCK = 1 << 21
"""The fewest multiplications in a block. Each packs its operands again, so they are large."""
LARGEST_BLOCK = 1 << 33
"""The most multiplications in a block, since Ctrl-C waits for those that have started."""


class _Call(Fields):
    """The BLAS kernel's parameters. A `_Loop` follows for the rows, the columns and the batch."""

    FIRST = auto()
    SECOND = auto()
    RESULT = auto()
    FUNCTION = auto()
    IS_GEMV = auto()
    """If 1, there is one column, and the last two leading dimensions are the vectors' strides."""
    THREAD_LIMIT = auto()
    FIRST_TRANSPOSE = auto()
    SECOND_TRANSPOSE = auto()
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


class _Limit(Fields):
    """The record that keeps OpenBLAS to one thread. The last caller to leave restores its count."""

    LOCK = auto()
    CALLERS = auto()
    OWN_THREADS = auto()
    GET_THREADS = auto()
    SET_THREADS = auto()


def _emit_thread_limit(code: Code, limit: Word, is_entering: bool) -> None:
    with code.when(limit):
        with code.while_(lambda: limit.at(_Limit.LOCK).update_atomic("xchg", 1)):
            code.call("sched_yield")
        if is_entering:
            with code.when(limit[_Limit.CALLERS].equals(0)):
                limit[_Limit.OWN_THREADS] = code.call(limit[_Limit.GET_THREADS]) & LARGEST_INT
                code.call(limit[_Limit.SET_THREADS], 1)
        limit[_Limit.CALLERS] = limit[_Limit.CALLERS] + (1 if is_entering else -1)
        with code.when(limit[_Limit.CALLERS].equals(0)):
            code.call(limit[_Limit.SET_THREADS], limit[_Limit.OWN_THREADS])
        limit.at(_Limit.LOCK).update_atomic("xchg", 0)


def _emit_call(code: Code, call: Word, lengths: Word, a: Word, b: Word, c: Word) -> None:
    """Emits the call of gemm or gemv on one block.

    Fortran takes addresses, and that of a little-endian word serves for any narrower type.
    """
    function, transpose = call[_Call.FUNCTION], call.at(_Call.FIRST_TRANSPOSE)
    rows, depth = lengths.at(0), call.at(_Call.DEPTH)
    rest = (
        *(call.at(_Call.ONE), a, call.at(_Call.FIRST_LEADING), b, call.at(_Call.SECOND_LEADING)),
        *(call.at(_Call.ZERO), c, call.at(_Call.RESULT_LEADING)),
    )
    with code.when(call[_Call.IS_GEMV].equals(0)):
        transposes = transpose, call.at(_Call.SECOND_TRANSPOSE)
        code.call(function, *transposes, rows, lengths.at(1), depth, *rest)
    for letter, stored_shape in (("N", (rows, depth)), ("T", (depth, rows))):
        with code.when(call[_Call.IS_GEMV] & transpose[0].equals(ord(letter))):
            code.call(function, transpose, *stored_shape, *rest)


def _emit_block(code: Code, call: Word, task: Word, lengths: Word) -> None:
    starts = [Variable(code, call[place]) for place in (_Call.FIRST, _Call.SECOND, _Call.RESULT)]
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
    frame, parameters, begin, end, _ = code.arguments
    count = frame[parameters[_Call.LOOP_COUNT]] * len(_Loop) + len(_Call)
    call = code.stack_words(count)
    with code.count(count) as i:
        call[i] = frame[parameters[i]]
    lengths = code.stack_words(call[_Call.LOOP_COUNT])
    _emit_thread_limit(code, call[_Call.THREAD_LIMIT], is_entering=True)
    with code.count(end, start=begin) as task:
        _emit_block(code, call, task, lengths)
    _emit_thread_limit(code, call[_Call.THREAD_LIMIT], is_entering=False)
    code.return_()


def _release_in_child(limit: Any) -> None:
    """Lifts the limit in a forked process, which lacks the threads that were in BLAS."""
    if limit[_Limit.CALLERS]:
        ctypes.CFUNCTYPE(None, ctypes.c_int)(limit[_Limit.SET_THREADS])(limit[_Limit.OWN_THREADS])
    limit[_Limit.LOCK] = limit[_Limit.CALLERS] = 0


def _thread_limit_of(library: ctypes.CDLL) -> int:
    """Returns a new `_Limit`'s address, or 0 if the BLAS has no process-wide thread count."""
    for prefix in ("scipy_openblas_", "openblas_"):
        names = "get_parallel", "get_num_threads", "set_num_threads"
        threading, *controls = (getattr(library, prefix + name, None) for name in names)
        uses_openmp = 2
        if threading is not None and all(controls) and threading() != uses_openmp:
            address = python_api("PyMem_RawCalloc", len(_Limit), WORD_BYTES)
            limit = (ctypes.c_int64 * len(_Limit)).from_address(address)
            for field, control in enumerate(controls, _Limit.GET_THREADS):
                limit[field] = ctypes.c_int64.from_buffer_copy(control).value  # type: ignore[arg-type]
            os.register_at_fork(after_in_child=lambda: _release_in_child(limit))  # noqa: B023
            return address
    return 0


class _Blas(NamedTuple):
    functions: dict[str, int]
    thread_limit: int


def _load() -> _Blas:
    with compile_lock:  # Two limits would each take the other's one thread for OpenBLAS's own.
        return _load_once()


@cache
def _load_once() -> _Blas:
    module = import_module("scipy.linalg.cython_blas")

    def address_of(name: str) -> int:
        capsule = id(module.__pyx_capi__[name])
        return python_api("PyCapsule_GetPointer", capsule, python_api("PyCapsule_GetName", capsule))

    functions = {name: address_of(name) for name in ("sgemm", "dgemm", "sgemv", "dgemv")}
    return _Blas(functions, _thread_limit_of(ctypes.CDLL(module.__file__)))


def absence() -> str | None:
    try:
        _load()
    except ImportError:
        return f"fusec calls SciPy's BLAS, which is not installed; run: {install_command('blas')}"
    return None


def _work(rows: Size, columns: Size, depth: Size) -> Size:
    """Returns the work of a product. A thin one takes as long as reading its operands does."""
    return (rows * columns + (rows + columns) * READ_COST) * depth


def _as_one_column(gemm: Gemm) -> Gemm:
    """Makes a product of one row into one of one column, with its operands swapped."""
    swaps = equal(gemm.rows.extent, 1)

    def axis(kept: Axis, other: Axis) -> Axis:
        first, second, result = other.steps
        return choose_axis(swaps, Axis(other.extent, (second, first, result)), kept)

    def matrix(kept: Matrix, other: Matrix) -> Matrix:
        is_transposed = choose(swaps, 1 - other.is_transposed, kept.is_transposed)
        return Matrix(is_transposed, choose(swaps, other.leading, kept.leading))

    return gemm._replace(
        rows=axis(gemm.rows, gemm.columns),
        columns=axis(gemm.columns, gemm.rows),
        batch=tuple(axis(each, each) for each in gemm.batch),
        first=matrix(gemm.first, gemm.second),
        second=matrix(gemm.second, gemm.first),
    )


def _emit_block_shape(module: ir.Module, symbol: str) -> None:
    """Emits the function that chooses the sides of a block.

    It halves the longer side until there are a few blocks, and further while they stay large. Its
    operands are the two sides, which it sets, the extents, the depth and the batch.
    """
    code = Code(module, symbol, 2)
    frame, operands = code.arguments
    rows, columns, depth, blocks = (Variable(code, frame[operands[n]]) for n in range(2, 6))

    def is_large() -> Word:
        least = (blocks.get() < MOST_CALLERS).choose(2 * SMALLEST_BLOCK, LARGEST_BLOCK)
        longest = (blocks.get() < 4).choose(LONGEST_SIDE // 4, LONGEST_SIDE)
        has_work = _work(rows.get(), columns.get(), 1) > (least - 1) // depth.get().at_least(1)
        return has_work & (rows.get().at_least(columns.get()) > longest)  # type: ignore[no-any-return]

    with code.while_(is_large):
        is_tall = rows.get() > columns.get()
        for side, is_halved in (rows, is_tall), (columns, is_tall.equals(0)):
            side.set(is_halved.choose((side.get() + 31) // 32 * 16, side.get()))
        blocks.set(blocks.get() * 2)
    frame[operands[0]], frame[operands[1]] = rows.get(), columns.get()
    code.return_()


def tasks_of(gemm: Gemm, addresses: Sequence[Number], code: Assembler) -> tuple[Tasks, Number]:
    """Returns the call of BLAS on the operands and the result, and whether BLAS takes its sizes."""
    blas, itemsize = _load(), gemm.dtype.numpy.itemsize
    first, second, result = addresses
    swaps, gemm = equal(gemm.rows.extent, 1), _as_one_column(gemm)
    parameters = [choose(swaps, second, first), choose(swaps, first, second), result]
    is_gemv, letter = equal(gemm.columns.extent, 1), "d" if gemm.dtype is F64 else "s"
    function = choose(is_gemv, blas.functions[f"{letter}gemv"], blas.functions[f"{letter}gemm"])
    increments = gemm.second.steps[0], gemm.rows.steps[2]
    pairs = zip(increments, (gemm.second.leading, gemm.result_leading), strict=True)
    sizes = gemm.depth, gemm.first.leading, *(choose(is_gemv, *pair) for pair in pairs)
    extents = gemm.rows.extent, gemm.columns.extent
    sides: Sequence[Number] = extents
    if blas.thread_limit:
        shape, batch = (
            function_address("blocks", _emit_block_shape),
            product(x.extent for x in gemm.batch),
        )
        sides = code.variable(), code.variable()
        code.emit(Opcode.CALL_NATIVE, shape, *sides, *extents, gemm.depth, batch)
    axes = [gemm.rows, gemm.columns, *reversed(gemm.batch)]
    loops = list(zip(axes, [*sides, *(1 for _ in gemm.batch)], strict=True))
    transposes = (choose(x.is_transposed, ord("T"), ord("N")) for x in (gemm.first, gemm.second))
    one = int.from_bytes(np.ones((), gemm.dtype.numpy).tobytes(), "little")
    parameters += [function, is_gemv, blas.thread_limit, *transposes, *sizes, one, 0, len(loops)]
    for axis, block in loops:
        parameters += [axis.extent, block, *(step * itemsize for step in axis.steps)]
    count = product(floordiv(axis.extent + block - 1, block) for axis, block in loops)
    work = count * _work(sides[0], sides[1], gemm.depth)
    threads = MOST_CALLERS if blas.thread_limit else 1
    tasks = Tasks(function_address("gemm", _emit_kernel), parameters, count, work, threads)
    return tasks, at_least(LARGEST_INT, reduce(maximum, (*sizes, *extents)))
