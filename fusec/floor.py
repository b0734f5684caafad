"""Measures the floor, a roofline bound: the least time that some work could take on the host.

Work is counted as the cost model counts it. Only the rates differ, which are measured here.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp

from fusec.api.compiled import CompiledFunction, compile
from fusec.dialects.dtypes import Array
from fusec.explain.work import count_work
from fusec.pipelines import Fuse
from fusec.runtime.cuda.devices import device_seconds
from fusec.runtime.cuda.host import to_device
from fusec.stopwatch import Work, seconds_per_call, wall_seconds

_VECTOR = "tensor<?xf32, #graph.dims<N>>"
_PEAK_CHAINS, _PEAK_DEPTH = 8, 16


@dataclass(frozen=True)
class Bench:
    """The way that work is timed on a target."""

    place: Callable[[Array], Any]
    """A function that puts an array in the target's memory."""
    clock: Callable[[Work], float]
    peak_elements: int
    """A number of elements that keeps every core busy, and still fits in cache."""


BENCHES = {
    "cpu": Bench(np.asarray, wall_seconds, 1 << 17),
    "cuda": Bench(to_device, device_seconds, 1 << 24),
}
BENCHES["numba"] = BENCHES["cpu"]


def _best_seconds(call: Work, target: str) -> float:
    return min(seconds_per_call(call, 0.04, BENCHES[target].clock) for _ in range(4))


@cache
def _compiled(body: str, result: str, target: str) -> CompiledFunction:
    text = f"func.func @main(%x: {_VECTOR}) -> {result} {{ {body} func.return %y : {result} }}"
    return compile(text, target)


def _time_graph(target: str, body: str, size: int, result: str = _VECTOR) -> float:
    x = BENCHES[target].place(np.ones(size, np.float32))
    return _best_seconds(partial(_compiled(body, result, target), x), target)


@cache
def _seconds_per_byte(working_set: int, target: str) -> tuple[float, float, float]:
    """Returns the time per byte of a read, a write, and a copy with both directions counted."""
    whole, half = (max(working_set // share, 1) for share in (4, 8))
    read = _time_graph(target, "%y = graph.sum %x", whole, "tensor<f32>")
    write = _time_graph(target, f"%y = graph.fill {{value = 1}} : {_VECTOR}", whole)
    copy = _time_graph(target, "%y = graph.copy %x", half)
    if target == "cpu":
        copy = min(copy, _best_seconds(partial(np.copyto, *np.ones((2, half), np.float32)), target))
    return read / (4 * whole), write / (4 * whole), copy / (4 * whole)


@cache
def _seconds_per_operation(target: str) -> float:
    """Returns the time of one operation, in independent chains of multiplies and adds."""
    lines = []
    for chain in range(_PEAK_CHAINS):
        lines += [f"%k{chain} = graph.fill {{value = {chain + 2}}} : tensor<f32>"]
        lines += [f"%c{chain}_0 = graph.sub %x, %k{chain}"]
        for step in range(_PEAK_DEPTH):
            op = "graph.add" if step % 2 else "graph.mul"
            lines += [f"%c{chain}_{step + 1} = {op} %c{chain}_{step}, %x"]
    ends = ", ".join(f"%c{chain}_{_PEAK_DEPTH}" for chain in range(_PEAK_CHAINS))
    size = BENCHES[target].peak_elements
    seconds = _time_graph(target, "\n".join([*lines, f"%y = graph.add_n {ends}"]), size)
    return seconds / (size * (_PEAK_CHAINS * (_PEAK_DEPTH + 2) - 1))


def floor_seconds(bytes_read: int, bytes_written: int, operations: int, target: str) -> float:
    """Returns the longer of the times to move the bytes and to do the arithmetic.

    The floor is the machine's, so the numba target has that of the vector code.
    """
    target = "cpu" if target == "numba" else target
    read, write, copy = _seconds_per_byte(bytes_read + bytes_written, target)
    paired = min(bytes_read, bytes_written)
    moving = 2 * paired * copy + (bytes_read - paired) * read + (bytes_written - paired) * write
    return max(moving, operations * _seconds_per_operation(target))


def operations_in_call(compiled: CompiledFunction, arrays: Sequence[Array]) -> int:
    """Returns the operations of one call, with the sizes and trip counts that its data gives."""
    function, sizes = compiled.executable.source_for(arrays)
    Fuse(compiled.executable.policy, compiled.target).apply(Context(), ModuleOp([function]))
    return sum(work.operations for work in count_work(function, arrays, sizes))
