"""NumPy's weighted averages and histograms."""

import operator
from typing import Any

import numpy as np

from fusec.dialects.dtypes import F64, I64
from fusec.dialects.errors import (
    FusecRuntimeError,
    FusecTypeError,
    FusecValueError,
    FusecZeroDivisionError,
)
from fusec.dialects.graph import flow
from fusec.dialects.graph.histograms import bin_totals, even_bins
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.graph.positions import is_outside
from fusec.dialects.nn.labels import SegmentSum
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid, refute
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.creation import array, full, linspace
from fusec.frontends.numpy.functions import where
from fusec.frontends.numpy.numbers import as_size
from fusec.frontends.numpy.operands import (
    as_array,
    as_axes,
    as_tensor,
    common_type,
    deliver,
    require_same_shape,
)
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.searching import searchsorted
from fusec.frontends.numpy.trace import dtype_of


def _weights_along(weights: Any, x: TracedArray, axis: Any) -> Any:
    """Returns the weights, shaped to broadcast against x."""
    w = as_array(weights)
    if w.shape == x.shape:
        return w
    if axis is None:
        raise FusecTypeError("weights of another shape than the array need an axis")
    axes = as_axes(axis, x.ndim)
    if w.shape != tuple(x.shape[each] for each in axes):
        raise FusecValueError("the weights must have the shape of the array along the axes")
    key = tuple(slice(None) if each in axes else None for each in range(x.ndim))
    return w.transpose(np.argsort(axes).tolist())[key]


@implements(np.average)
def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    x, axes = as_array(a), as_axes(axis, np.ndim(a))
    if weights is None:
        result = np.mean(x, axes, keepdims=keepdims)
        if result.size == 0:
            raise FusecZeroDivisionError("there are no averages to take")
        total = deliver(as_tensor(x.size // result.size, result.tensor.dtype), None)
    else:
        w = _weights_along(weights, x, axis)
        dtype = np.result_type(
            x.dtype, w.dtype, *([] if x.tensor.dtype.is_inexact else [np.float64])
        )
        total = w.sum(axes, dtype, keepdims=keepdims)
        forbid(total.tensor.equals(0), ZeroDivisionError, "the weights sum to zero")
        result = np.multiply(x, w, dtype=dtype).sum(axes, keepdims=keepdims) / total
    if not returned:
        return result
    return result, total if result.ndim == 0 else full(result.shape, total)


def _observations(m: Any, rowvar: bool, dtype: Any, is_second: bool) -> Any:
    """Returns a matrix with a row for each variable."""
    if np.ndim(m) > 2:
        raise FusecValueError(f"the observations have {np.ndim(m)} axes, not one or two")
    rows = array(as_array(m), dtype, ndmin=2)
    is_one_variable = rows.shape[0] == 1 if is_second else np.ndim(m) == 1
    return rows if rowvar or is_one_variable else rows.T


def _checked_weights(weights: Any, rows: Any, are_counts: bool) -> Any:
    w = as_array(weights).astype(np.float64)
    if are_counts:
        forbid(as_tensor(w != np.rint(w)), TypeError, "fweights must be whole numbers")
    if w.shape != rows.shape[1:]:
        raise FusecRuntimeError("there must be one weight for each observation")
    forbid(as_tensor(w < 0), ValueError, "a weight cannot be negative")
    return w


@implements(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    if ddof is not None and ddof != int(ddof):
        raise FusecValueError("ddof must be a whole number")
    given, lost = [m] if y is None else [m, y], int(not bias) if ddof is None else ddof
    dtype = dtype or np.result_type(*(as_array(x).dtype for x in given), np.float64)
    parts = [_observations(x, rowvar, dtype, number > 0) for number, x in enumerate(given)]
    if parts[0].shape[0] == 0:
        return full((0, 0), 0.0)
    rows = np.concatenate(parts)
    counts = None if fweights is None else _checked_weights(fweights, rows, are_counts=True)
    trust = None if aweights is None else _checked_weights(aweights, rows, are_counts=False)
    weights = trust if counts is None else counts if trust is None else counts * trust
    rows -= average(rows, 1, weights, keepdims=True)
    if weights is None:
        total, weighted = as_array(rows.shape[1]), rows
    else:
        total, weighted = weights.sum(), rows * weights
    if trust is not None and lost != 0:
        lost = lost * np.sum(weights * trust) / total
    products = np.dot(rows, weighted.T.conj())
    products *= 1 / np.maximum(total - lost, 0)
    return products.squeeze()


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    """Takes a `minlength` for the result's length. The plain function makes a call with more."""
    if as_tensor(x).dtype.is_float:
        raise FusecTypeError("the values to count must be integers")
    labels, length = as_tensor(x, I64), as_size(minlength)
    if labels.rank != 1:
        raise FusecValueError(f"the values to count must have one axis, not {labels.rank}")
    terms = (
        labels.builder.fill(1, I64, labels.shape) if weights is None else as_tensor(weights, F64)
    )
    require_same_shape(labels, terms, "the values and their weights")
    if length == 0:
        forbid(labels < 0, ValueError, "a value to count is negative")
        length = flow.size_from(as_tensor(np.max(deliver(labels, None), initial=-1)) + 1)
        totals = terms.apply(SegmentSum, labels, segments=length + 1)  # It needs a segment.
        return deliver(narrowed(totals, 0, 0, length), None)
    complaint = "a value to count is out of bounds: it is negative, or not below the minlength"
    refute(is_outside(labels, 0, length), ValueError, complaint)
    return deliver(terms.apply(SegmentSum, labels, segments=length), None)


def _even_edges(x: Any, count: int, ends: Any) -> Any:
    if count < 1:
        raise FusecValueError("there must be at least one bin")
    low, high = (
        ends if ends is not None else (x.min(), x.max()) if 0 not in x.tensor.shape else (0, 1)
    )
    is_valid = np.isfinite(low) & np.isfinite(high) & (low <= high)
    complaint = "the range of a histogram must be finite, and run from low to high"
    forbid(~as_tensor(is_valid), ValueError, complaint)
    dtype = np.result_type(low, high, x)
    if {TracedArray, Converted}.intersection((type(low), type(high))):
        margin = low == high
        low, high = (where(margin, end + shift, end) for end, shift in ((low, -0.5), (high, 0.5)))
    elif low == high:
        low, high = low - 0.5, high + 0.5
    edges = linspace(low, high, count + 1, dtype=dtype if dtype.kind == "f" else np.float64)
    complaint = f"the range is too narrow for {count} bins"
    forbid(as_tensor(edges[:-1] >= edges[1:]), ValueError, complaint)
    return edges


def _given_edges(bins: Any) -> Any:
    if (edges := as_array(bins)).ndim != 1:
        raise FusecValueError(f"the bins must have one axis, not {edges.ndim}")
    forbid(as_tensor(edges[:-1] > edges[1:]), ValueError, "the edges of the bins must not fall")
    return edges


@implements(np.histogram)
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    if weights is not None:
        require_same_shape(as_tensor(a), as_tensor(weights), "the values and their weights")
    x = as_array(a).reshape(-1)
    x = x.astype(np.uint8) if x.dtype == bool else x
    edges = _given_edges(bins) if np.ndim(bins) else _even_edges(x, operator.index(bins), range)
    count, is_inside = edges.size - 1, (x >= edges[0]) & (x <= edges[-1])
    if np.ndim(bins):
        found = as_tensor(searchsorted(edges, x, "right") - 1)
    else:
        found = even_bins(*(as_tensor(each, common_type(x, edges)) for each in (x, edges)))
    terms = as_tensor(1 if weights is None else as_array(weights).reshape(-1))
    terms = terms.cast(dtype_of(np.result_type(terms.dtype.numpy, np.int64))).broadcast_to(
        found.shape
    )
    totals = deliver(bin_totals(terms, found, as_tensor(is_inside), as_size(count)), None)
    totals = totals if weights is None else totals.astype(as_array(weights).dtype)
    widths = np.diff(edges).astype(np.float64)
    return totals / widths / totals.sum() if density else totals, edges
