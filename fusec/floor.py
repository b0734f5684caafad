"""Measures the floor: the least time that some work could take on this machine."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from fusec.frontends.ir import CompiledFunction, compile
from fusec.stopwatch import seconds_per_call

_VECTOR = "tensor<?xf32, #graph.dims<N>>"
_PEAK_CHAINS, _PEAK_DEPTH = 8, 16


def _best_seconds(call: Callable[[], object]) -> float:
    return min(seconds_per_call(call, 0.04) for _ in range(4))


@cache
def _probe(body: str, result: str = _VECTOR) -> CompiledFunction:
    return compile(
        f"func.func @main(%x: {_VECTOR}) -> {result} {{ {body} func.return %y : {result} }}"
    )


@cache
def _seconds_per_byte(working_set: int) -> tuple[float, float, float]:
    """For reading, for writing, and for copying with both directions counted."""
    whole, half = (np.ones(max(working_set // share, 1), np.float32) for share in (4, 8))
    spare = np.empty_like(half)
    read = _best_seconds(partial(_probe("%y = graph.sum %x", "tensor<f32>"), whole))
    write = _best_seconds(partial(_probe(f"%y = graph.fill {{value = 1}} : {_VECTOR}"), whole))
    copies = partial(_probe("%y = graph.copy %x"), half), partial(np.copyto, spare, half)
    return (
        read / whole.nbytes,
        write / whole.nbytes,
        min(map(_best_seconds, copies)) / whole.nbytes,
    )


@cache
def _seconds_per_instruction() -> float:
    """Independent chains of multiplications and additions, on data that stays in cache."""
    lines = []
    for chain in range(_PEAK_CHAINS):
        lines += [f"%k{chain} = graph.fill {{value = {chain + 2}}} : tensor<f32>"]
        lines += [f"%c{chain}_0 = graph.sub %x, %k{chain}"]
        for step in range(_PEAK_DEPTH):
            op = "graph.add" if step % 2 else "graph.mul"
            lines += [f"%c{chain}_{step + 1} = {op} %c{chain}_{step}, %x"]
    ends = ", ".join(f"%c{chain}_{_PEAK_DEPTH}" for chain in range(_PEAK_CHAINS))
    x = np.ones(1 << 17, np.float32)
    seconds = _best_seconds(partial(_probe("\n".join([*lines, f"%y = graph.add_n {ends}"])), x))
    return seconds / (x.size * (_PEAK_CHAINS * (_PEAK_DEPTH + 2) - 1))


def floor_seconds(bytes_read: int, bytes_written: int, instructions: int = 0) -> float:
    """The longer of the time to move the bytes and the time to do the arithmetic."""
    read, write, copy = _seconds_per_byte(bytes_read + bytes_written)
    paired = min(bytes_read, bytes_written)
    moving = 2 * paired * copy + (bytes_read - paired) * read + (bytes_written - paired) * write
    return max(moving, instructions * _seconds_per_instruction())
