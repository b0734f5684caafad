"""Measures the floor, a roofline bound: the least time that some work could take on the host.

Work is counted as the cost model counts it. Only the rates differ, which are measured here.
"""

import math
import time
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
from fusec.runtime import observing
from fusec.runtime.cpu.peak import multiply_adds_per_second
from fusec.runtime.cpu.threads import thread_count
from fusec.runtime.cuda.devices import device_seconds
from fusec.runtime.cuda.host import to_device
from fusec.runtime.observing import Site
from fusec.stopwatch import Work, seconds_per_call, wall_seconds

_VECTOR = "tensor<?xf32, #graph.dims<N>>"
_PEAK_CHAINS, _PEAK_DEPTH = 8, 16
_SMALLEST_SET, _LARGEST_SET = 14, 28
"""The range of working sets that are measured, as powers of two. Rates are level beyond it."""
_FEWEST_SAMPLES, _SAMPLING_SECONDS = 5, 0.015


class _KernelClock:
    def __init__(self) -> None:
        self.seconds = 0.0

    def begin(self, site: Site) -> None:
        pass

    def end(self, site: Site, sizes: tuple[int, ...], seconds: float) -> None:
        self.seconds += seconds


def _kernel_seconds(call: Work) -> float:
    """Returns the time that a call spends in its kernels, which no profile gets to see."""
    with observing.here(clock := _KernelClock(), is_private=True):
        call()
    return clock.seconds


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


def _best_seconds(call: Work, clock: Callable[[Work], float]) -> float:
    samples = [clock(call)]
    deadline = time.perf_counter() + _SAMPLING_SECONDS
    while len(samples) < _FEWEST_SAMPLES or time.perf_counter() < deadline:
        samples.append(clock(call))
    return min(samples)


@cache
def _compiled(body: str, result: str, target: str) -> CompiledFunction:
    text = f"func.func @main(%x: {_VECTOR}) -> {result} {{ {body} func.return %y : {result} }}"
    return compile(text, target)


def _time_graph(target: str, body: str, size: int, result: str = _VECTOR) -> float:
    x = BENCHES[target].place(np.ones(size, np.float32))
    call = partial(_compiled(body, result, target), x)
    if target == "cpu":
        return _best_seconds(call, _kernel_seconds)
    with observing.here(None, is_private=True):  # Timing each launch would leave the GPU idle.
        return seconds_per_call(call, _SAMPLING_SECONDS, device_seconds)


@cache
def _measure_bytes(working_set: int, target: str) -> tuple[float, float, float]:
    """Returns the time per byte of a read, a write, and a copy with both directions counted."""
    whole, half = working_set // 4, working_set // 8
    read = _time_graph(target, "%y = graph.sum %x", whole, "tensor<f32>")
    write = _time_graph(target, f"%y = graph.fill {{value = 1}} : {_VECTOR}", whole)
    copy = _time_graph(target, "%y = graph.copy %x", half)
    if target == "cpu":
        by_numpy = partial(np.copyto, *np.ones((2, half), np.float32))
        copy = min(copy, _best_seconds(by_numpy, wall_seconds))
    return read / working_set, write / working_set, copy / working_set


def _seconds_per_byte(working_set: int, target: str) -> list[float]:
    """Interpolates between the rates at the nearest powers of two."""
    power = min(max(math.log2(max(working_set, 1)), _SMALLEST_SET), _LARGEST_SET)
    below, above = (_measure_bytes(1 << n, target) for n in (math.floor(power), math.ceil(power)))
    return [low + (high - low) * (power % 1) for low, high in zip(below, above, strict=True)]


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


@cache
def _seconds_per_multiply_add(target: str) -> float:
    """Returns the time of one term of a product.

    A CPU may have adders beside its multiply-add units, so that other operations are quicker.
    """
    if target == "cuda":
        return _seconds_per_operation(target)
    return 1 / multiply_adds_per_second(thread_count())


def _machine(target: str) -> str:
    """The floor is the machine's, so numba's kernels and torch's have that of the vector code."""
    return "cuda" if target == "cuda" else "cpu"


def fetch_seconds(nbytes: int, working_set: int, target: str) -> float:
    """Returns the time to read one part of a working set that is read over and over."""
    return nbytes and nbytes * _seconds_per_byte(working_set, _machine(target))[0]


def floor_seconds(
    bytes_read: int, bytes_written: int, operations: int, target: str, multiply_adds: int = 0
) -> float:
    """Returns the longer of the times to move the bytes and to do the arithmetic.

    `multiply_adds` says how many of the operations are the terms of products.
    """
    target, times = _machine(target), [0.0]
    if bytes_read or bytes_written:
        read, write, copy = _seconds_per_byte(bytes_read + bytes_written, target)
        both = min(bytes_read, bytes_written)
        times.append(2 * both * copy + (bytes_read - both) * read + (bytes_written - both) * write)
    if operations:
        fused = _seconds_per_multiply_add(target)
        times += multiply_adds * fused, operations * min(_seconds_per_operation(target), fused)
    return max(times)


def operations_in_call(compiled: CompiledFunction, arrays: Sequence[Array]) -> int:
    """Returns the operations of one call, with the sizes and trip counts that its data gives."""
    function, sizes = compiled.executable.source_for(arrays)
    Fuse(compiled.executable.policy, compiled.target).apply(Context(), ModuleOp([function]))
    return sum(work.operations for work in count_work(function, arrays, sizes))
