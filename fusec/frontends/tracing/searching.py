"""NumPy's functions that look values up in a table, or count them."""

import operator
from typing import Any

import numpy as np

from fusec.dialects.dtypes import F64, I32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.nn.labels import SegmentSum, never_from_the_end
from fusec.frontends.tracing.creation import linspace
from fusec.frontends.tracing.functions import where
from fusec.frontends.tracing.numbers import as_size
from fusec.frontends.tracing.operands import (
    aligned,
    as_array,
    as_shape,
    as_tensor,
    common_type,
    deliver,
)
from fusec.frontends.tracing.registry import implements
from fusec.frontends.tracing.trace import current_trace


def _sorts_before(a: Tensor, b: Tensor) -> Tensor:
    """NaN comes last."""
    return ~(a.apply(ew.GreaterEqual, b) | a.apply(ew.IsNan)) if a.dtype.is_float else a < b


def _search(table: Tensor, x: Tensor, is_right: bool) -> Tensor:
    """A binary search with no branch. One trace serves tables up to the next power of two."""
    if table.rank != 1:
        raise FusecError(f"the table must have one axis, not {table.rank}")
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
def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise FusecError(f"side must be 'left' or 'right', not {side!r}")
    dtype = common_type(a, v, weak=False)
    return deliver(
        _search(as_tensor(a, dtype), as_tensor(v, dtype), side == "right").cast(I64), None
    )


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    at, knots, values = (as_tensor(each, F64) for each in (x, xp, fp))
    aligned(knots, values)
    if knots.shape != values.shape or knots.shape == (0,):
        raise FusecError("xp and fp must have one length, and not be empty")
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
    return ~is_found if invert else is_found


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """A longer result cannot be made, so a value from `minlength` on is an error."""
    if minlength == 0:
        raise TypeError("it needs a minlength, which is then the length of its result")
    labels = as_tensor(x)
    labels = labels if labels.dtype.is_float else labels.cast(I64)
    terms = (
        labels.builder.fill(1, I64, labels.shape) if weights is None else as_tensor(weights, F64)
    )
    aligned(terms, labels)
    return deliver(terms.apply(SegmentSum, labels, segments=as_size(minlength)), None)


def _even_edges(x: Any, count: int, ends: Any) -> Any:
    low, high = (x.min(), x.max()) if ends is None else ends
    dtype = np.result_type(low, high, x)
    if ends is None:
        margin = low == high
        low, high = (where(margin, end + shift, end) for end, shift in ((low, -0.5), (high, 0.5)))
    elif low == high:
        low, high = low - 0.5, high + 0.5
    elif not low < high:
        raise FusecError("the range must run from low to high")
    return linspace(low, high, count + 1, dtype=dtype if dtype.kind == "f" else np.float64)


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x = as_array(a).ravel()
    edges = as_array(bins if np.ndim(bins) else _even_edges(x, operator.index(bins), range))
    count, is_inside = edges.size - 1, (x >= edges[0]) & (x <= edges[-1])
    labels = (searchsorted(edges, x, "right") - 1).clip(0, count - 1)
    if weights is None:
        terms = is_inside.astype(np.int64)
    else:
        terms = where(is_inside, as_array(weights).ravel(), 0)
    totals = deliver(terms.tensor.apply(SegmentSum, labels.tensor, segments=as_size(count)), None)
    widths = np.diff(edges).astype(np.float64)
    return totals / widths / totals.sum() if density else totals, edges


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    sizes = as_shape(shape)
    flat = as_tensor(indices)
    grid = flat.builder.fill(0, I64, sizes)
    lines = (grid.positions(axis, I64).broadcast_to(sizes) for axis in range(grid.rank))
    at = never_from_the_end(flat, grid.spec.size)
    return tuple(deliver(x.reshape([grid.spec.size]).apply(Gather, at), None) for x in lines)
