"""Recovers the element of a tensor that an access touches, from its flat address.

An address has many spellings as indices, of which one has them all in range. Typical sizes pick
it, and the conditions under which the pick is right are left for the host to test.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects import host, loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    Indices,
    calls,
    coefficient,
    exact_quotient,
    from_terms,
    names,
    substitute,
    terms,
    variable,
)
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.lowering.calls import substitute_all
from fusec.transforms.patterns import Refusal

Typical = Callable[[Index], int]
"""A function that gives the typical value of a size."""
IRREGULAR = "its steps do not read and write at fixed distances from each other"


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: Index
    high: Index


def shape_in_memory(tensor: SSAValue) -> Indices:
    """Returns the sizes of a dense tensor's long axes, the slowest first."""
    shape = spec_of(tensor).shape
    strides = tensor.owner.strides if isinstance(tensor.owner, host.Alloc) else dense_strides(shape)
    axes = sorted(range(len(shape)), key=lambda axis: -estimate(strides[axis]))
    return tuple(shape[axis] for axis in axes if shape[axis] != 1)


def interval_of(index: Index, ranges: Mapping[str, Interval]) -> Interval:
    """Returns the values that an index takes, if it is linear in these variables."""
    low = high = index
    for name in sorted(names(index) & ranges.keys()):
        slope = coefficient(index, name)
        if slope is None or not names(slope).isdisjoint(ranges):
            raise Refusal(IRREGULAR)
        if not (rises := is_nonnegative(slope, {})) and not is_nonnegative(-slope, {}):
            raise Refusal(IRREGULAR)
        first, last = ranges[name] if rises else reversed(ranges[name])
        low, high = substitute(low, {name: first}), substitute(high, {name: last})
    return Interval(low, high)


def ranges_at(op: loop.Access, typical: Typical) -> dict[str, Interval]:
    """Returns the range of each loop around an access, less where its conditions fail."""
    nest = op.parent_op()
    assert isinstance(nest, loop.Nest)
    ranges = {name: Interval(0, extent - 1) for name, extent in nest.extents.items()}
    for condition in op.when:
        loops = names(condition) & ranges.keys()
        if len(loops) != 1 or not names(condition).isdisjoint(nest.gathered):
            continue
        (name,) = loops
        slope, rest = coefficient(condition, name), substitute(condition, {name: 0})
        low, high = ranges[name]
        if slope == 1:
            ranges[name] = Interval(max(-rest, low, key=typical), high)
        elif slope == -1:
            ranges[name] = Interval(low, min(rest, high, key=typical))
    return ranges


def _whole_multiples(dividend: Index, divisor: Index) -> Index:
    """Returns the quotient of the terms that the divisor divides."""
    quotient = dividend // divisor
    rounded = {(call,) for call in calls(quotient) if call not in calls(dividend)}
    return from_terms({each: n for each, n in terms(quotient).items() if each not in rounded})


def delinearize(
    at: Index, shape: Indices, ranges: Mapping[str, Interval], typical: Typical
) -> tuple[Indices, list[Index]]:
    """Returns the index at an address, and what must be at least 0 for that to be right."""
    index: list[Index] = []
    conditions: list[Index] = []
    for stride in dense_strides(shape)[:-1]:
        moving = [name for name in sorted(names(at)) if name in ranges]
        outer = _whole_multiples(substitute(at, dict.fromkeys(moving, 0)), stride)
        for name in moving:
            if (slope := coefficient(at, name)) is None:
                raise Refusal(IRREGULAR)
            outer += (exact_quotient(slope, stride) or 0) * variable(name)
        outer += typical(interval_of(at - outer * stride, ranges).low) // max(typical(stride), 1)
        index.append(outer)
        low, high = interval_of(at := at - outer * stride, ranges)
        conditions += low, stride - 1 - high
    return (*index, at)[: len(shape)], conditions


def _split(loops: dict[str, Index], name: str, inner: Index) -> dict[str, Index]:
    split: dict[str, Index] = {}
    for each, extent in loops.items():
        parts = {f"{name}.outer": extent // inner, f"{name}.inner": inner}
        split |= parts if each == name else {each: extent}
    return split


def _split_one_loop(kernel: loop.Kernel, shapes: Sequence[Indices]) -> bool:
    for op in (use.operation for buffer in kernel.body.args for use in buffer.uses):
        if not isinstance(op, loop.Access) or not isinstance(nest := op.parent_op(), loop.Nest):
            continue
        shape = shapes[kernel.body.args.index(op.buffer)]
        sizes = dict(zip(dense_strides(shape)[1:], shape[1:], strict=True))
        for name, extent in nest.extents.items():
            inner = sizes.get(coefficient(op.at, name) or 0)
            if inner is None or exact_quotient(extent, inner) in (None, 1):
                continue
            is_shared = name in loop.by_name(kernel.grid)
            joined = variable(f"{name}.outer") * inner + variable(f"{name}.inner")
            for each in kernel.nests() if is_shared else [nest]:
                each.loops = loop.pairs(_split(each.extents, name, inner))
                for inside in each.body.ops:
                    substitute_all(inside, {name: joined})
            kernel.grid = loop.pairs(_split(loop.by_name(kernel.grid), name, inner))
            return True
    return False


def split_coalesced_loops(kernel: loop.Kernel, shapes: Sequence[Indices]) -> None:
    """Splits each loop that walks several axes of a buffer, given the buffers' shapes."""
    if all(nest.serial is None for nest in kernel.nests()):
        while _split_one_loop(kernel, shapes):
            pass
