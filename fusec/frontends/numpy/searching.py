"""NumPy's functions that look values up in a table."""

from typing import Any

import numpy as np

from fusec.dialects.dtypes import F64, I32, I64
from fusec.dialects.errors import FusecTypeError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.positions import is_outside
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.functions import where
from fusec.frontends.numpy.operands import (
    as_array,
    as_shape,
    as_tensor,
    common_type,
    deliver,
    require_same_shape,
)
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.trace import current_trace


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    """Returns whether each `a` sorts before `b`, with NaN last."""
    return ~(a.apply(ew.GreaterEqual, b) | a.apply(ew.IsNan)) if a.dtype.is_float else a < b


def _search(table: Tensor, x: Tensor, is_right: bool) -> Tensor:
    """Returns insertion points, by a branchless binary search.

    One trace serves tables up to the next power of two.
    """
    if table.rank != 1:
        raise FusecValueError(f"the table must have one axis, not {table.rank}")
    (length,), shapes = table.shape, current_trace().shapes
    bits = shapes.example(length).bit_length()
    shapes.holds((1 << bits) - 1 - length)
    found = x.builder.fill(0, I32 if bits < 31 else I64, x.shape)
    for bit in reversed(range(bits)):
        further = found + (1 << bit)
        entry = table.apply(Gather, further - 1, clamp=True)
        is_passed = ~_sorts_before(x, entry) if is_right else _sorts_before(entry, x)
        found = select(is_passed, further, found)
    return found.apply(ew.Minimum, length)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if side not in ("left", "right"):
        raise FusecValueError(f"side must be 'left' or 'right', not {side!r}")
    dtype = common_type(a, v, weak=False)
    table = as_tensor(a, dtype)
    if sorter is not None:
        if not (order := as_tensor(sorter)).dtype.is_integer:
            raise FusecTypeError("the sorter must hold integers")
        require_same_shape(table, order, "the table and its sorter")
        forbid(is_outside(order, 0, table.spec.size), ValueError, "the sorter is out of range")
        table = table.apply(Gather, order)
    return deliver(_search(table, as_tensor(v, dtype), side == "right").cast(I64), None)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = as_array(bins), "left" if right else "right"
    if edges.ndim != 1:
        raise FusecValueError(f"the bins must have one axis, not {edges.ndim}")
    earlier, later = edges[:-1].tensor, edges[1:].tensor
    rises, falls = (
        deliver(_sorts_before(*pair), None).any() for pair in ((earlier, later), (later, earlier))
    )
    forbid(as_tensor(rises & falls), ValueError, "the bins must only rise, or only fall")
    found = searchsorted(where(falls, edges[::-1], edges), x, side)
    return where(falls, edges.size - found, found)[()]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, values = (as_tensor(each, F64) for each in (x, xp, fp))
    require_same_shape(knots, values, "xp and fp")
    if knots.shape == (0,):
        raise FusecValueError("xp and fp must not be empty")
    after = _search(knots, at, is_right=True)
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
    y = select(after.equals(0), y0 if left is None else as_tensor(left, F64), y)
    y = select(at > x1, y1 if right is None else as_tensor(right, F64), y)
    return deliver(y if knots.shape == (1,) else select(at.apply(ew.IsNan), at, y), None)


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    is_found = np.any(as_array(element)[..., None] == as_array(test_elements).ravel(), -1)
    return as_array(~is_found if invert else is_found)[...]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    sizes = as_shape(shape)
    flat = as_tensor(indices)
    if flat.dtype.is_float:
        raise FusecTypeError("the indices must be integers")
    grid = flat.builder.fill(0, I64, sizes)
    lines = (grid.positions(axis, I64).broadcast_to(sizes) for axis in range(grid.rank))
    at = flat.cast(I64)
    forbid(is_outside(at, 0, grid.spec.size), ValueError, "an index is out of bounds for the shape")
    return tuple(deliver(x.reshape([grid.spec.size]).apply(Gather, at), None) for x in lines)
