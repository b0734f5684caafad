"""Matches arrays against a function's argument types, and describes their layout."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index, Indices, coefficient, names, substitute, variable
from fusec.dialects.tensors import Spec, dense_strides

LONGEST_FIXED_STEP = 4
NO_SPAN = 1 << 62, -(1 << 62)


class Strided(Protocol):
    """What an array in any memory says of itself, in NumPy's words."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def flags(self) -> Any: ...


def solve_sizes(declared: Sequence[tuple[Index, int]]) -> dict[str, int]:
    """The values of the symbols that the (size, actual size) pairs determine, first come first."""
    sizes: dict[str, int] = {}
    known = -1
    while known < len(sizes):
        known = len(sizes)
        for size, actual in declared:
            rest = substitute(size, sizes)
            if len(names(rest)) == 1:
                (name,) = names(rest)
                slope, offset = coefficient(rest, name), substitute(rest, {name: 0})
                if isinstance(slope, int) and isinstance(offset, int):
                    sizes[name] = max((actual - offset) // slope, 0)
    return sizes


def bind_sizes(
    specs: Sequence[Spec], arrays: Sequence[Strided], labels: Sequence[str]
) -> dict[str, int]:
    """The symbolic sizes, or an error that names the argument that does not fit."""

    def mismatch(label: str, spec: Spec, array: Strided, detail: str = "") -> FusecError:
        return FusecError(f"{label} must be {spec}{detail}, got {array.dtype}{list(array.shape)}")

    arguments = list(zip(labels, specs, arrays, strict=True))
    for label, spec, array in arguments:
        if array.dtype != spec.dtype.numpy or len(array.shape) != spec.rank:
            raise mismatch(label, spec, array)
    sizes = solve_sizes(
        [pair for _, spec, array in arguments for pair in zip(spec.shape, array.shape, strict=True)]
    )
    for label, spec, array in arguments:
        if tuple(substitute(size, sizes) for size in spec.shape) != array.shape:
            used = sorted({name for size in spec.shape for name in names(size)})
            values = ", ".join(f"{name} = {sizes.get(name, 'undetermined')}" for name in used)
            raise mismatch(label, spec, array, f" with {values}" if used else "")
    return sizes


def describe_strides(array: Strided, shape: Indices, sizes: dict[str, int]) -> Indices:
    """Strides in terms of the shape, so that one kernel serves all arrays laid out alike.

    Where an axis does not follow on from the next faster one, the gap is added to `sizes`.
    """
    if array.flags.c_contiguous:
        return dense_strides(shape)
    steps = [stride // array.dtype.itemsize for stride in array.strides]
    strides: list[Index] = [0] * len(array.shape)
    following: Index = 1
    following_now = 1
    for axis in sorted(
        range(len(array.shape)), key=lambda a: (array.shape[a] == 1, abs(steps[a]), -a)
    ):
        step = following_now if array.shape[axis] == 1 else steps[axis]
        if step == 0:
            continue
        if following == 1 and abs(step) <= LONGEST_FIXED_STEP:
            following = abs(step)
        elif abs(step) != following_now:
            gap = f"gap.{len(sizes)}"
            sizes[gap] = abs(step) - following_now
            following += variable(gap)
        strides[axis] = following if step > 0 else -following
        following, following_now = following * shape[axis], abs(step) * array.shape[axis]
    return tuple(strides)


def is_addressable(array: Strided) -> bool:
    """Whether kernels can use the array as it is: whole elements apart, in native byte order."""
    steps = zip(array.strides, array.shape, strict=True)
    is_uneven = any(stride % array.dtype.itemsize for stride, size in steps if size > 1)
    return array.dtype.isnative and (0 in array.shape or not is_uneven)


def overlaps_itself(array: Strided) -> bool:
    """False only if no two elements share memory."""
    covered = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in array.shape
        covered += stride * (size - 1)
    return False


def byte_span(array: Strided) -> tuple[int, int]:
    """Where the array's memory starts and ends, from its first element."""
    if 0 in array.shape:
        return NO_SPAN
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + array.dtype.itemsize
