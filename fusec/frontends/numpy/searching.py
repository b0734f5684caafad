"""NumPy's functions that look values up in a table."""

from typing import Any

import numpy as np

from fusec.dialects.dtypes import F64, I64
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph.compaction import coordinates_at
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.positions import is_outside
from fusec.dialects.graph.searching import insertion_points, piecewise_linear, sorts_before
from fusec.dialects.index import product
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

LONGEST_SCANNED = 128
"""The most values that `isin` compares each element with. More are sorted, and searched."""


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
    found = insertion_points(table, as_tensor(v, dtype), side == "right", current_trace().shapes)
    return deliver(found.cast(I64), None)


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = as_array(bins), "left" if right else "right"
    if edges.ndim != 1:
        raise FusecValueError(f"the bins must have one axis, not {edges.ndim}")
    earlier, later = edges[:-1].tensor, edges[1:].tensor
    rises, falls = (
        deliver(sorts_before(*pair), None).any() for pair in ((earlier, later), (later, earlier))
    )
    forbid(as_tensor(rises & falls), ValueError, "the bins must only rise, or only fall")
    found = searchsorted(where(falls, edges[::-1], edges), x, side)
    return where(falls, edges.size - found, found)[()]


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    if np.iscomplexobj(fp):
        parts = (
            [None if z is None else f(z) for z in (fp, left, right)] for f in (np.real, np.imag)
        )
        return deliver(Parts(*(as_tensor(interp(x, xp, *each)) for each in parts)).joined(), None)
    at, knots, values = (as_tensor(each, F64) for each in (x, xp, fp))
    require_same_shape(knots, values, "xp and fp")
    if knots.shape == (0,):
        raise FusecValueError("xp and fp must not be empty")
    ends = [None if end is None else as_tensor(end, F64) for end in (left, right)]
    return deliver(piecewise_linear(at, knots, values, ends, current_trace().shapes), None)


@implements(np.isin)
def isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    x: Any = as_array(element)
    table: Any = as_array(test_elements).ravel()
    is_long = current_trace().shapes.decide(table.tensor.shape[0] - LONGEST_SCANNED - 1)
    if is_long is None and not current_trace().is_on_device:
        raise FusecError("the number of values to look for is not known yet")
    is_ordered = x.dtype.kind != "c" != table.dtype.kind and (
        x.dtype.kind == "f" or table.dtype.kind == "f" or common_type(x, table).kind != "f"
    )
    if not (is_ordered and is_long):
        is_found = np.any(x[..., None] == table, -1)
    else:
        table = np.sort(table)
        is_found = table[np.minimum(searchsorted(table, x), table.shape[0] - 1)] == x
    return as_array(~is_found if invert else is_found)[...]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any) -> Any:
    sizes = as_shape(shape)
    flat = as_tensor(indices)
    if flat.dtype.is_inexact:
        raise FusecTypeError("the indices must be integers")
    if not all(map(current_trace().shapes.holds, sizes)):
        raise FusecValueError("a size of the shape is negative")
    complaint = "an index is out of bounds for the shape"
    forbid(is_outside(flat, 0, product(sizes)), ValueError, complaint)
    return tuple(deliver(x, None) for x in coordinates_at(flat, sizes))
