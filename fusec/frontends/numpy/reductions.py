"""NumPy's reductions and scans."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, F64, I64, U8, U64, DType
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph import composites, reductions
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.graph.movement import Pad
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.operands import (
    as_array,
    as_axes,
    as_element,
    as_integer,
    as_mask,
    as_tensor,
    broadcasted,
    deliver,
)
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import dtype_of

_REDUCTIONS: dict[np.ufunc, type[reductions.Reduction]] = {
    np.add: reductions.Sum,
    np.multiply: reductions.Prod,
    np.maximum: reductions.Max,
    np.minimum: reductions.Min,
    np.logical_or: reductions.AnyTrue,
    np.logical_and: reductions.AllTrue,
}
_SCANS: dict[np.ufunc, type[reductions.Scan]] = {
    np.add: reductions.CumSum,
    np.multiply: reductions.CumProd,
    np.maximum: reductions.CumMax,
    np.minimum: reductions.CumMin,
}
_ARITHMETIC = (np.add, np.multiply)


def _accumulator_type(x: Tensor, dtype: Any, out: Any) -> DType:
    if dtype is not None:
        return dtype_of(dtype)
    if out is not None:
        return dtype_of(np.result_type(x.dtype.numpy, out.dtype))
    return x.dtype if x.dtype.is_inexact else U64 if x.dtype.kind == "u" else I64


def reduce(
    ufunc: np.ufunc,
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    if ufunc not in _REDUCTIONS:
        raise FusecError(f"{ufunc.__name__}.reduce is not supported")
    op_class, x = _REDUCTIONS[ufunc], as_tensor(a)
    if ufunc in _ARITHMETIC:
        x = x.cast(_accumulator_type(x, dtype, out))
    elif op_class.kinds == "b":
        x = x.cast(BOOL)
    elif where is not True and initial is None:
        raise FusecValueError(f"a {ufunc.__name__} with `where` needs an `initial` value")
    elif dtype is not None:
        x = x.cast(dtype_of(dtype))
    identity = op_class.reducer.identity(x.dtype)
    if where is not True:
        x = select(broadcasted(as_mask(where), x.shape), x, identity)
    axes = as_axes(None if x.rank == 0 and axis in (0, -1) else axis, x.rank)
    if initial is not None and any(x.shape[each] == 0 for each in axes):
        x = x.builder.fill(
            identity, x.dtype, tuple(1 if a in axes else n for a, n in enumerate(x.shape))
        )
    elif initial is not None and any(is_bound(x.shape[each]) for each in axes):
        extra = tuple(int(a in axes and is_bound(n)) for a, n in enumerate(x.shape))
        x = x.apply(Pad, identity, before=(0,) * x.rank, after=extra)  # The axis may be empty.
    total = x.reduce(op_class, axes, bool(keepdims))
    if initial is not None:
        total = as_tensor(ufunc(deliver(as_element(initial, x.dtype), None), deliver(total, None)))
    return deliver(total, out, casting="unsafe")


def accumulate(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Any:
    if ufunc not in _SCANS:
        raise FusecError(f"{ufunc.__name__}.accumulate is not supported")
    x = as_tensor(a)
    if axis is None and x.rank != 1:
        raise FusecValueError(f"{ufunc.__name__}.accumulate needs one axis")
    axis = axis or 0
    x = x.cast(_accumulator_type(x, dtype, out)) if ufunc in _ARITHMETIC or dtype else x
    if x.dtype is BOOL:
        scan = _SCANS[np.maximum if ufunc in (np.add, np.maximum) else np.minimum]
        running = x.cast(U8).apply(scan, axis=as_integer(axis)).cast(BOOL)
    else:
        running = x.apply(_SCANS[ufunc], axis=as_integer(axis))
    return deliver(running, out, [a], "unsafe")


def _running(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    x = as_array(a)
    flat = x.reshape(-1) if axis is None or x.ndim == 0 else x
    return accumulate(ufunc, flat, axis, *args, **kwargs)


def _without_dtype(ufunc: np.ufunc) -> Callable[..., Any]:
    def implementation(a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        return reduce(ufunc, a, axis, None, *args, **kwargs)

    return implementation


implements(np.sum)(partial(reduce, np.add))
implements(np.prod)(partial(reduce, np.multiply))
implements(np.cumsum)(partial(_running, np.add))
implements(np.cumprod)(partial(_running, np.multiply))
implements(np.max, np.amax)(_without_dtype(np.maximum))
implements(np.min, np.amin)(_without_dtype(np.minimum))
implements(np.any)(_without_dtype(np.logical_or))
implements(np.all)(_without_dtype(np.logical_and))


def _as_floats(a: Any, dtype: Any) -> Tensor:
    x = as_tensor(a)
    return x.cast(dtype_of(dtype) if dtype is not None else x.dtype if x.dtype.is_inexact else F64)


@implements(np.mean)
def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Any:
    x = _as_floats(a, dtype)
    axes = as_axes(axis, x.rank)
    if where is True:
        return deliver(x.reduce(composites.Mean, axes, bool(keepdims)), out)
    mask = broadcasted(as_mask(where), x.shape)
    total = select(mask, x.widen(), 0).sum(axes, bool(keepdims))
    count = mask.cast(I64).sum(axes, bool(keepdims))
    return deliver((total / count.cast(total.dtype)).cast(x.dtype), out)


@implements(np.var)
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: int = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    correction: int | None = None,
) -> Any:
    x, lost = _as_floats(a, dtype), operator.index(ddof if correction is None else correction)
    axes = as_axes(axis, x.rank)
    if as_tensor(a).dtype.is_complex:
        if dtype is not None:
            raise FusecError("the variance of complex numbers in another type is not supported")
        options: Any = {"ddof": lost, "keepdims": keepdims, "where": where}
        re, im = (as_tensor(var(deliver(part, None), axes, **options)) for part in Parts.of(x))
        return deliver(re + im, out)
    if where is True:
        return deliver(x.apply(composites.Var, axes=axes, keepdims=bool(keepdims), ddof=lost), out)
    wide, mask = deliver(x.widen(), None), broadcasted(as_mask(where), x.shape)
    deviation = as_tensor(wide - mean(wide, axes, keepdims=True, where=where))
    squares = select(mask, deviation * deviation, 0).sum(axes, bool(keepdims))
    count = (mask.cast(I64).sum(axes, bool(keepdims)) - lost).apply(ew.Maximum, 0)
    return deliver((squares / count.cast(squares.dtype)).cast(x.dtype), out)


@implements(np.std)
def std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if as_tensor(a).dtype.is_complex:
        return np.sqrt(var(a, axis, dtype, None, *args, **kwargs), out=out)
    x = _as_floats(a, dtype)
    variance = var(deliver(x.widen(), None), axis, None, None, *args, **kwargs)
    return deliver(as_tensor(variance).apply(ew.Sqrt).cast(x.dtype), out)


def _arg_extreme(
    op_class: type[composites.ArgExtreme],
    a: Any,
    axis: Any = None,
    out: Any = None,
    *,
    keepdims: bool = False,
) -> Any:
    x = as_tensor(a)
    axes = as_axes(axis if axis is None else as_integer(axis), x.rank)
    if out is not None and not np.can_cast(out.dtype, np.intp):
        raise FusecTypeError(f"positions cannot be stored in an array of {out.dtype}")
    return deliver(x.reduce(op_class, axes, bool(keepdims)), out)


implements(np.argmax)(partial(_arg_extreme, composites.ArgMax))
implements(np.argmin)(partial(_arg_extreme, composites.ArgMin))


@implements(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a != 0, axis, keepdims=keepdims)


@implements(np.ptp)
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _skipping_nan(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    x = as_array(a)
    return function(x, *args, where=(x == x) & kwargs.pop("where", True), **kwargs)


def _nan_spread(
    function: Callable[..., Any],
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: int = 0,
    keepdims: bool = False,
) -> Any:
    """Returns `nanvar` or `nanstd`.

    With too few numbers these are NaN, where `var` and `std` are infinite.
    """
    spread = _skipping_nan(function, a, axis, dtype, ddof=ddof, keepdims=keepdims)
    if ddof == 0 or not as_tensor(a).dtype.is_inexact:
        return spread
    has_enough = count_nonzero(np.equal(a, a), axis, keepdims=keepdims) > ddof
    return deliver(select(as_tensor(has_enough), as_tensor(spread), np.nan), None)


def _without_nan(ufunc: np.ufunc, a: Any) -> Any:
    """Returns the array with each NaN replaced by the identity of the maximum or minimum."""
    x = as_tensor(a)
    identity = _REDUCTIONS[ufunc].reducer.identity(x.dtype)
    return deliver(select(x.equals(x), x, identity), None, [a])


def _nan_extreme(ufunc: np.ufunc, a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    if not as_tensor(a).dtype.is_float:
        return reduce(ufunc, a, axis, keepdims=keepdims)
    result = reduce(ufunc, _without_nan(ufunc, a), axis, keepdims=keepdims)
    has_any = np.any(np.equal(a, a), axis, keepdims=keepdims)
    return deliver(select(as_tensor(has_any), as_tensor(result), np.nan), None)


def _nan_arg_extreme(ufunc: np.ufunc, a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
    if as_tensor(a).dtype.is_float and as_tensor(a).spec.size != 0:
        forbid(as_tensor(np.isnan(a).all(axis)), ValueError, "a slice holds nothing but NaN")
        a = _without_nan(ufunc, a)
    return (np.argmax if ufunc is np.maximum else np.argmin)(a, axis, *args, **kwargs)


implements(np.nanmean)(partial(_skipping_nan, mean))
implements(np.nanvar)(partial(_nan_spread, var))
implements(np.nanstd)(partial(_nan_spread, std))
implements(np.nansum)(partial(_skipping_nan, partial(reduce, np.add)))
implements(np.nanprod)(partial(_skipping_nan, partial(reduce, np.multiply)))
implements(np.nanmax)(partial(_nan_extreme, np.maximum))
implements(np.nanmin)(partial(_nan_extreme, np.minimum))
implements(np.nanargmax)(partial(_nan_arg_extreme, np.maximum))
implements(np.nanargmin)(partial(_nan_arg_extreme, np.minimum))


@implements(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    values: Any = deliver(_as_floats(x, None), None)
    count = len(as_axes(axis, values.ndim))
    is_vector = count == 1
    if count not in (1, 2) and (axis is not None or ord is not None):
        raise FusecValueError(f"a norm is taken along one axis or two, not {count}")
    if is_vector and isinstance(ord, str):
        raise FusecValueError(f"a vector has no norm of order {ord!r}")
    if ord is None or ord in ([2] if is_vector else ["fro", "f"]):
        squares = values.real * values.real
        squares = squares + values.imag * values.imag if values.dtype.kind == "c" else squares
        return np.sqrt(np.sum(squares, axis, keepdims=keepdims))
    values = np.abs(values)
    if not is_vector:
        if ord not in (1, -1, np.inf, -np.inf):
            raise FusecError(f"a matrix's norm of order {ord} needs its singular values")
        summed, other = as_axes(axis, values.ndim)[:: 1 if ord in (1, -1) else -1]
        totals = values.sum(summed, keepdims=True)
        return (np.max if ord > 0 else np.min)(totals, (summed, other), keepdims=keepdims)
    if ord in (np.inf, -np.inf):
        extreme: Any = partial(np.max, initial=0) if ord > 0 else np.min
        return extreme(values, axis, keepdims=keepdims)
    if ord == 0:
        return count_nonzero(values, axis, keepdims=keepdims).astype(values.dtype)
    powers = (values**ord).astype(values.dtype)
    return (np.sum(powers, axis, keepdims=keepdims) ** (1 / ord)).astype(values.dtype)
