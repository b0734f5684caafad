"""Matches arrays against a function's argument types, and describes their layout."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fusec.dialects.errors import FusecError
from fusec.dialects.index import Index, Indices, coefficient, maximum, names, substitute, variable
from fusec.dialects.tensors import Spec, dense_strides
from fusec.dialects.tensors import Strided as Strided

LONGEST_FIXED_STEP = 4
NO_SPAN = 1 << 62, -(1 << 62)


class Solution(NamedTuple):
    """The formula for a size name: `(actual - offset) // slope`, for the size at `position`."""

    name: str
    position: int
    slope: Index
    offset: Index


def solutions(declared: Sequence[Index], known: Iterable[str] = ()) -> list[Solution]:
    """Returns how to find the names in the declared sizes, each from the first that decides it."""
    found: list[Solution] = []
    solved, count = set(known), -1
    while count < (count := len(found)):
        for position, size in enumerate(declared):
            if len(unknown := names(size) - solved) == 1:
                (name,) = unknown
                if (slope := coefficient(size, name)) is not None:
                    found.append(Solution(name, position, slope, substitute(size, {name: 0})))
                    solved.add(name)
    return found


def solve_sizes(declared: Sequence[tuple[Index, int]]) -> dict[str, int]:
    """Returns the values of the names that the (size, actual size) pairs determine."""
    sizes: dict[str, int] = {}
    known = -1
    while known < (known := len(sizes)):
        remaining = [substitute(size, sizes) for size, _ in declared]
        for name, position, slope, offset in solutions(remaining):
            slope, offset = substitute(slope, sizes), substitute(offset, sizes)
            if isinstance(slope, int) and isinstance(offset, int) and slope:
                sizes[name] = max((declared[position][1] - offset) // slope, 0)
    return sizes


def bind_sizes(
    specs: Sequence[Spec], arrays: Sequence[Strided], labels: Sequence[str]
) -> dict[str, int]:
    """Returns the symbolic sizes, or raises an error that names the argument at fault."""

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


class Layout(NamedTuple):
    strides: Indices
    constraints: tuple[Index, ...] = ()
    """Expressions that are at least 0 for every array that these symbolic strides describe."""


def describe_layout(
    array: Strided, shape: Indices, sizes: dict[str, int], is_assigned: bool
) -> Layout:
    """Returns strides in terms of the shape, so that one kernel serves all arrays laid out alike.

    Where an axis does not follow on from the next faster one, the gap is added to `sizes`.
    """
    if array.flags.c_contiguous:
        return Layout(dense_strides(shape))
    steps = [stride // array.dtype.itemsize for stride in array.strides]
    strides: list[Index] = [0] * len(array.shape)
    constraints = [size - 2 for size, actual in zip(shape, array.shape, strict=True) if actual > 1]
    following: Index = 1
    previous: Index = 1
    covered: Index = 1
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
            gap = variable(f"gap.{len(sizes)}")
            sizes[gap.text] = abs(step) - following_now
            least = LONGEST_FIXED_STEP + 1 if following == 1 else previous
            constraints += maximum(gap, -gap) - 1, following + gap - least
            following += gap
            constraints += [following - covered] * is_assigned
        strides[axis] = following if step > 0 else -following
        previous, covered = following, covered + following * (shape[axis] - 1)
        following, following_now = following * shape[axis], abs(step) * array.shape[axis]
    return Layout(tuple(strides), tuple(constraints))


def is_addressable(array: Strided) -> bool:
    """Returns whether the strides are whole elements and the byte order is native."""
    steps = zip(array.strides, array.shape, strict=True)
    is_uneven = any(stride % array.dtype.itemsize for stride, size in steps if size > 1)
    return array.dtype.isnative and (0 in array.shape or not is_uneven)


def overlaps_itself(array: Strided) -> bool:
    """Returns whether two elements may share memory. Only False is certain."""
    covered = array.dtype.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < covered:
            return 0 not in array.shape
        covered += stride * (size - 1)
    return False


def byte_span(array: Strided) -> tuple[int, int]:
    """Returns the start and end of the array's memory, in bytes from its first element."""
    if 0 in array.shape:
        return NO_SPAN
    reaches = [stride * (size - 1) for stride, size in zip(array.strides, array.shape, strict=True)]
    return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches) + array.dtype.itemsize
