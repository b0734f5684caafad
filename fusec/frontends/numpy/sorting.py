"""NumPy's sorts, medians and quantiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, F64, I64, U8
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved
from fusec.dialects.graph.ordering import LONGEST_UNROLLED_ROW, OrderStatistics, Sorted
from fusec.dialects.graph.selection import TopK
from fusec.dialects.index import product
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.operands import (
    as_array,
    as_axes,
    as_integer,
    as_tensor,
    deliver,
    weak_type,
)
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace

LONGEST_PARTITIONED = 64
"""The longest row that is partitioned by sorting it. NumPy's selection is sooner for others."""
_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def stable_order(rows: Tensor) -> Tensor:
    """Returns the positions that sort each row, with equal elements in their own order."""
    rows = rows.cast(U8) if rows.dtype is BOOL else rows
    return rows.builder.results(TopK, rows, k=rows.shape[-1], largest=False)[1]


def _along(
    order_rows: Callable[[Tensor], Tensor],
    a: Any,
    axis: Any = -1,
    kind: Any = None,
    order: None = None,
    *,
    stable: Any = None,
) -> Any:
    if order is not None or kind not in _KINDS or None not in (kind, stable):
        raise FusecError("a sort with this `kind`, `order` or `stable` is not supported")
    if axis is None or (np.ndim(a) == 0 and order_rows is stable_order):
        a, axis = as_array(a).reshape(-1), axis or 0
    x = as_tensor(a)
    (at,), last = as_axes(as_integer(axis), x.rank), x.rank - 1
    return deliver(moved(order_rows(moved(x, at, last)), last, at), None)


sort = implements(np.sort)(partial(_along, lambda rows: rows.apply(Sorted)))
argsort = implements(np.argsort)(partial(_along, stable_order))


def _partitioned(by_sorting: Callable[..., Any], a: Any, kth: Any, axis: Any = -1) -> Any:
    x, positions = as_array(a), as_array(kth)
    length = x.size if axis is None else x.shape[as_axes(as_integer(axis), x.ndim)[0]]
    if not 0 < length <= LONGEST_PARTITIONED or positions.ndim > 1 or positions.dtype.kind != "i":
        raise FusecError(f"only rows of up to {LONGEST_PARTITIONED} elements are partitioned")
    is_outside = (positions < -length) | (positions >= length)
    forbid(as_tensor(is_outside), ValueError, "kth is out of bounds")
    return by_sorting(x, axis)


implements(np.partition)(partial(_partitioned, sort))
implements(np.argpartition)(partial(_partitioned, argsort))


class _Samples:
    """An array as rows, whose elements are those that one median or quantile is taken of."""

    def __init__(self, a: Any, axis: Any, keepdims: bool, skips_nan: bool) -> None:
        x, shapes = as_tensor(a), current_trace().shapes
        axes = as_axes(axis, x.rank)
        kept = [each for each in range(x.rank) if each not in axes]
        length = product(x.shape[each] for each in axes)
        if kept and not is_bound(length) and not shapes.holds(length - LONGEST_UNROLLED_ROW - 1):
            shapes.fix(length)
        self.rows = x.transpose([*kept, *axes]).reshape([*(x.shape[n] for n in kept), length])
        self.shape = self.rows.shape[:-1]
        if keepdims:
            self.shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape))
        self.count: Any = deliver(x.builder.fill(length, I64), None)
        self.is_undefined = self.count == 0
        if x.dtype.is_float:
            is_nan: Any = deliver(self.rows.apply(ew.IsNan), None)
            self.count = self.count - is_nan.sum(-1) if skips_nan else self.count
            self.is_undefined = self.count == 0 if skips_nan else is_nan.any(-1) | self.is_undefined

    def at(self, *ranks: Any) -> Sequence[Any]:
        """Returns the elements of these ranks, which are moved into the row if they are outside."""
        inside = (as_tensor(np.clip(rank, 0, self.count - 1), I64) for rank in ranks)
        found = self.rows.builder.results(OrderStatistics, self.rows, *inside)
        return [deliver(each, None) for each in found]

    def result(self, found: Any, out: Any) -> Any:
        if as_tensor(found).dtype.is_float:
            found = np.where(self.is_undefined, np.array(np.nan, found.dtype), found)
        y = as_tensor(found)
        return deliver(y.reshape((*y.shape[: y.rank - self.rows.rank + 1], *self.shape)), out)


def _median(
    skips_nan: bool,
    a: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Any:
    samples = _Samples(a, axis, keepdims, skips_nan)
    dtype = samples.rows.dtype if samples.rows.dtype.is_float else F64
    middles = samples.at((samples.count - 1) // 2, samples.count // 2)
    low, high = (each.astype(dtype.working.numpy) for each in middles)
    middle = np.where(samples.count % 2 == 1, low, (low + high) / 2)
    return samples.result(middle.astype(dtype.numpy), out)


implements(np.median)(partial(_median, False))
implements(np.nanmedian)(partial(_median, True))


def _plotting_position(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _closest_observation(n: Any, q: Any) -> Any:
    below = np.floor(position := n * q - 1 - 0.5)
    return np.where((position == below) & (below % 2 == 1), below, below + 1)


_RANKS: dict[str, Callable[[Any, Any], Any]] = {
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": _closest_observation,
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
}
"""For the methods that pick one of n elements, its rank. The names are Hyndman and Fan's."""
_POSITIONS: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "averaged_inverted_cdf": lambda n, q: n * q - 1,
    "midpoint": lambda n, q: 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q)),
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}
"""For the methods that interpolate, the position between two ranks."""


def _interpolated(samples: _Samples, position: Any, method: str, is_weak: bool) -> Any:
    """Returns the values between two ranks, measured from the nearer one as NumPy's are."""
    if samples.rows.dtype is BOOL:
        raise FusecTypeError("booleans cannot be interpolated")
    below = np.floor(position)
    low, high = samples.at(below, below + 1)
    share = position - below
    if method == "averaged_inverted_cdf":
        share = np.where(share == 0, 0.5, np.ones_like(share))
    dtype = np.result_type(low.dtype, 0.5 if is_weak else share.dtype)
    gap, rise, fall = (each.astype(dtype) for each in (high - low, share, 1 - share))
    return np.where(share >= 0.5, high - gap * fall, low + gap * rise)


def _quantile(
    whole: int,
    skips_nan: bool,
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> Any:
    if method not in _RANKS and method not in _POSITIONS:
        raise FusecValueError(f"{method!r} is not a method for quantiles")
    shares = as_array(q) if whole == 1 else as_array(q) / whole
    if weights is not None or shares.ndim > 1 or (skips_nan and not as_tensor(a).dtype.is_float):
        raise FusecError("these quantiles are not supported")
    forbid(as_tensor(~((shares >= 0) & (shares <= 1))), ValueError, f"q must be from 0 to {whole}")
    samples = _Samples(a, axis, keepdims, skips_nan)
    if not skips_nan:
        forbid(as_tensor(samples.count == 0), IndexError, "an empty array has no quantiles")
    shares = shares[(..., *[None] * (samples.rows.rank - 1))]
    are_whole = not shares.tensor.dtype.is_float
    count = samples.count.astype(np.float64 if are_whole else shares.dtype)
    if method in _RANKS or (are_whole and method == "linear"):
        (found,) = samples.at(_RANKS.get(method, _RANKS["lower"])(count, shares))
    else:
        position = _POSITIONS[method](count, shares)
        found = _interpolated(samples, position, method, weak_type(q) is not None)
    return samples.result(found, out)


implements(np.quantile)(partial(_quantile, 1, False))
implements(np.nanquantile)(partial(_quantile, 1, True))
implements(np.percentile)(partial(_quantile, 100, False))
implements(np.nanpercentile)(partial(_quantile, 100, True))
