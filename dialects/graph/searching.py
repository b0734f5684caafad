"""Binary search in a sorted table, and the interpolation that rests on it."""

from collections.abc import Sequence

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.errors import FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.solver import Solver


def sorts_before(a: Tensor, b: Tensor) -> Tensor:
    """Returns whether each `a` sorts before `b`, with NaN last."""
    return ~(a.apply(ew.GreaterEqual, b) | a.apply(ew.IsNan)) if a.dtype.is_float else a < b


def insertion_points(table: Tensor, x: Tensor, is_right: bool, sizes: Solver) -> Tensor:
    """Returns where each element belongs in a sorted table, by a branchless binary search.

    The same ops serve tables up to the next power of two.
    """
    if table.rank != 1:
        raise FusecValueError(f"the table must have one axis, not {table.rank}")
    (length,) = table.shape
    bits = sizes.bit_length(length)
    found = x.builder.fill(0, I32 if bits < 31 else I64, x.shape)
    for bit in reversed(range(bits)):
        further = found + (1 << bit)
        entry = table.apply(Gather, further - 1, clamp=True)
        is_passed = ~sorts_before(x, entry) if is_right else sorts_before(entry, x)
        found = select(is_passed, further, found)
    return found.apply(ew.Minimum, length)


def piecewise_linear(
    at: Tensor, knots: Tensor, values: Tensor, ends: Sequence[Tensor | None], sizes: Solver
) -> Tensor:
    """Returns the line through the points `(knots, values)` at `at`, as NumPy's `interp` does.

    `ends` are the results before the first knot and after the last, by default the nearest value.
    """
    left, right = ends
    after = insertion_points(knots, at, is_right=True, sizes=sizes)
    x0, y0, x1, y1 = (
        table.apply(Gather, position, clamp=True)
        for position in (after - 1, after)
        for table in (knots, values)
    )
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (at - x0) + y0
    # As NumPy does for infinite values, it tries from the other end, and then for a level line.
    y = select(y.apply(ew.IsNan), slope * (at - x1) + y1, y)
    y = select((y.apply(ew.IsNan) & y0.equals(y1)) | at.equals(x0), y0, y)
    y = select(after.equals(0), y0 if left is None else left, y)
    y = select(at > x1, y1 if right is None else right, y)
    return y if knots.shape == (1,) else select(at.apply(ew.IsNan), at, y)
