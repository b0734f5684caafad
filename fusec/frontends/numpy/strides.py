"""The strides that NumPy's arrays would have, in elements, as expressions of the sizes.

They decide whether a reshape is a view or a copy. That can differ between two sizes of one trace,
as for `x[:, :150].ravel()`, so each comparison goes through the solver, which guards its answer.
"""

import math
from collections.abc import Sequence

from fusec.dialects.index import Index, Indices, product
from fusec.dialects.solver import Solver
from fusec.dialects.tensors import Strided, dense_strides, regroups


def element_strides(array: Strided) -> list[int]:
    """Returns the strides. Any that are no multiple of an element make the unit finer."""
    unit = math.gcd(array.dtype.itemsize, *array.strides) or 1
    return [stride // unit for stride in array.strides]


def _nesting(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int, bool]]:
    found, span = [], 1
    for axis in sorted(range(len(shape)), key=lambda axis: abs(strides[axis])):
        if shape[axis] > 1:
            step = abs(strides[axis])
            found.append((axis, strides[axis] // (step or 1), step == span))
            span = step * shape[axis] or span
    return found


def nesting(array: Strided) -> list[tuple[int, int, bool]]:
    """Returns the axes that are longer than 1, fastest first.

    Each comes with the sign of its stride, and with whether it follows the last without a gap.
    """
    return _nesting(array.shape, element_strides(array))


def generalised(strides: Sequence[int], shape: Indices, solver: Solver) -> Indices:
    """Returns an input's strides for all arrays of its nesting. One with a gap stays a number."""
    found: list[Index] = list(strides)
    span: Index = 1
    for axis, sign, follows in _nesting([*map(solver.example, shape)], strides):
        if sign:
            step = span if follows else abs(strides[axis])
            found[axis], span = sign * step, step * shape[axis]
    return tuple(found)


def is_always_row_major(shape: Indices, strides: Indices) -> bool:
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(step == dense for size, step, dense in axes if size != 1)


def _runs(shape: Indices, strides: Indices, solver: Solver) -> list[tuple[Index, Index]]:
    """Returns the length and stride of each run of axes that acts as one axis, the last first."""
    if not all(solver.holds(size - 1) for size in shape):
        return []
    runs: list[tuple[Index, Index]] = []
    for size, stride in zip(shape[::-1], strides[::-1], strict=True):
        if solver.holds(size - 2):
            if runs and solver.equal(stride, product(runs[-1])):
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            else:
                runs.append((size, stride))
    return runs


def are_row_major(shape: Indices, strides: Indices, solver: Solver) -> bool:
    if is_always_row_major(shape, strides):
        return True
    runs = _runs(shape, strides, solver)
    return len(runs) < 2 and all(solver.equal(stride, 1) for _, stride in runs)


def after_reshape(old: Indices, strides: Indices, new: Indices, solver: Solver) -> Indices | None:
    """Returns the strides of a reshaped view, or None if the reshape has to copy."""
    if not regroups(old, new):
        kept = (stride for size, stride in zip(old, strides, strict=True) if size != 1)
        return tuple(1 if size == 1 else next(kept) for size in new)
    if is_always_row_major(old, strides):
        return dense_strides(new)
    *inner, (_, outermost) = _runs(old, strides, solver) or [(1, 1)]
    found: list[Index] = []
    for length, stride in inner:
        starts = reversed(range(len(new)))
        start = next((n for n in starts if solver.equal(product(new[n:]), length)), None)
        if start is None:
            return None
        new, found[:0] = new[:start], [stride * step for step in dense_strides(new[start:])]
    return (*(outermost * step for step in dense_strides(new)), *found)
