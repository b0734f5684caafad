"""Packs a call's temporaries into one block, reusing the space of those that are dead."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fusec.dialects import host
from fusec.dialects.errors import FusecError
from fusec.dialects.function import return_op
from fusec.dialects.index import Index
from fusec.dialects.tensors import spec_of

MAX_TENSOR_BYTES = 1 << 47
Storage = tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]]
"""A shape, a type, and strides in bytes."""


class Lifetime(NamedTuple):
    first: int
    last: int
    size: int


def temporaries(function: FuncOp, size: Callable[[Index], int]) -> dict[SSAValue, Lifetime]:
    """The storage that a host program allocates and does not return."""
    results = set(return_op(function).operands)
    spans: dict[SSAValue, Lifetime] = {}
    for time, op in enumerate(function.body.ops):
        if isinstance(op, host.Alloc):
            if (nbytes := size(spec_of(op.result).nbytes)) > MAX_TENSOR_BYTES:
                raise FusecError(f"{spec_of(op.result)} is too large for any memory", op.location)
            if op.result not in results:
                spans[op.result] = Lifetime(time, time, nbytes)
        for used in (x for inner in op.walk() for x in inner.operands if x in spans):
            spans[used] = spans[used]._replace(last=time)
    return spans


def storage_of(result: SSAValue, size: Callable[[Index], int]) -> Storage:
    spec, alloc = spec_of(result), result.owner
    assert isinstance(alloc, host.Alloc)
    strides = tuple(size(stride) * spec.dtype.numpy.itemsize for stride in alloc.strides)
    return tuple(map(size, spec.shape)), spec.dtype.numpy, strides


def pack(lifetimes: Sequence[Lifetime], start: int, alignment: int) -> tuple[list[int], int]:
    """Each one's offset, in the lowest gap that fits, and the end of the block."""
    offsets = [start] * len(lifetimes)
    end = start
    live: list[tuple[int, int, int]] = []
    for number in sorted(
        range(len(lifetimes)), key=lambda n: (lifetimes[n].first, -lifetimes[n].size)
    ):
        first, last, size = lifetimes[number]
        size += -size % alignment
        live = sorted(entry for entry in live if entry[2] >= first)
        offset = start
        for low, high, _ in live:
            if offset + size <= low:
                break
            offset = max(offset, high)
        live.append((offset, offset + size, last))
        offsets[number], end = offset, max(end, offset + size)
    return offsets, end
