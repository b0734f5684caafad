"""NumPy's functions that make an array.

NumPy does not dispatch most of them on their arguments, so traced code is given these in place of
the originals.
"""

import operator
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, F64, I64
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import ceildiv
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid_non_finite
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import is_scalar, on_host
from fusec.frontends.numpy.operands import (
    as_array,
    as_shape,
    as_tensor,
    broadcasted,
    is_traced,
    weak_type,
)
from fusec.frontends.numpy.positions import (
    dynamic_size,
    is_unknown_integer,
    length_between,
    named_length,
)
from fusec.frontends.numpy.python_arithmetic import converted, truncated
from fusec.frontends.numpy.python_math import complex_number
from fusec.frontends.numpy.registry import IMPLEMENTATIONS, implements
from fusec.frontends.numpy.trace import current_trace, dtype_of
from fusec.frontends.numpy.views import has_open_layout, in_order, is_row_major


def _filler(value: Any, dtype: Any) -> Tensor:
    """Returns a fill value as a tensor.

    NumPy casts any but a Python integer without checking that it fits.
    """
    if dtype is None:
        return as_tensor(value)
    wanted = dtype_of(dtype)
    is_cast = wanted.is_integer and weak_type(value) is not int
    return as_tensor(as_array(value) if is_cast else value, wanted)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Any:
    value = _filler(fill_value, dtype)
    value = broadcasted(value, as_shape(shape))
    if order == "F":
        return in_order(value, order, [], scalar=False)
    return TracedArray.new(value, scalar=False)


@implements(np.full_like)
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
) -> Any:
    model = as_array(a)
    value = _filler(fill_value, model.dtype if dtype is None else dtype)
    value = broadcasted(value, model.tensor.shape if shape is None else as_shape(shape))
    return in_order(value, order, [model], scalar=False)


def _filled(value: int, shape: Any, dtype: Any = None, order: str = "C") -> Any:
    return full(shape, value, F64.numpy if dtype is None else dtype, order)


def _filled_like(value: int, a: Any, *args: Any, **kwargs: Any) -> Any:
    return full_like(a, value, *args, **kwargs)


implements(np.zeros, np.empty)(partial(_filled, 0))
implements(np.ones)(partial(_filled, 1))
implements(np.zeros_like, np.empty_like)(partial(_filled_like, 0))
implements(np.ones_like)(partial(_filled_like, 1))


@implements(np.ndarray)
def ndarray(shape: Any, dtype: Any = None, *others: Any, order: Any = None, **named: Any) -> Any:
    if others or named:
        raise FusecError("an np.ndarray with a buffer or strides is not supported")
    return _filled(0, shape, dtype, order or "C")


def _adopted(made: Any) -> Any:
    """Returns a new array as a tracer, so that it can be indexed by one and written to."""
    is_supported = type(made) is np.ndarray and made.dtype.name in BY_NUMPY_NAME
    return as_array(made) if is_supported and made.flags.c_contiguous else made


@implements(np.array)
def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
) -> Any:
    if isinstance(copy, Enum):  # Libraries pass one of NumPy's three modes.
        copy = copy.value if type(copy.value) is bool else None
    if not is_traced(object):
        made = np.array(object, dtype, copy=copy, order=order, subok=subok, ndmin=ndmin)
        return made if isinstance(object, np.ndarray) and not copy else _adopted(made)
    if order == "F":
        flipped = array(object, dtype, copy=None, ndmin=ndmin).T
        return array(flipped, copy=copy, order="C").T
    if order not in (None, "K", "C"):
        raise FusecError(f"an array in order '{order}' is not supported")
    wanted = None if dtype is None else dtype_of(dtype)
    x = (
        object
        if type(object) is TracedArray
        else TracedArray.new(as_tensor(object, wanted), scalar=False)
    )
    if (
        copy
        or x.is_scalar
        or wanted not in (None, x.tensor.dtype)
        or (order == "C" and not is_row_major(x))
    ):
        if copy is False:
            raise FusecValueError("this array cannot be made without a copy")
        value = x.tensor.cast(wanted or x.tensor.dtype)
        if order == "C" and x.ndim > 1 and (has_open_layout(x) or not is_row_major(x)):
            value = value.apply(Copy, order=tuple(range(value.rank)))
        x = TracedArray.new(value, [] if order == "C" else [x], scalar=False)
    return x[(None,) * (ndmin - x.ndim)] if ndmin > x.ndim else x


@implements(np.asarray, np.asanyarray)
def asarray(
    a: Any, dtype: Any = None, order: str | None = None, *, copy: bool | None = None
) -> Any:
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.astype)
def astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    return as_array(x).astype(dtype, copy=copy)


@implements(np.arange)
def arange(*bounds: Any, **options: Any) -> Any:
    """Returns a range: an op if it counts from 0, and else an array that NumPy makes."""
    dtype = dtype_of(options.get("dtype") or I64.numpy)
    are_integers = all(issubclass(x.__class__, int | np.integer) for x in bounds)
    if are_integers and any(map(is_unknown_integer, bounds[:2])) and 0 not in bounds[2:]:
        start, stop = (0, *bounds[:2])[-2:]
        step = operator.index(*bounds[2:] or [1])
        ends = [dynamic_size(x, 0, 1) for x in (start, stop)][:: 1 if step > 0 else -1]
        count = named_length(ceildiv(length_between(*ends), abs(step)))
        counted = current_trace().builder.iota(count) * step + as_tensor(start, I64)
        return TracedArray.new(counted.cast(dtype))
    if (
        len(bounds) == 1
        and weak_type(bounds[0]) is int
        and options.keys() <= {"dtype"}
        and bounds[0] > 0
    ):
        return TracedArray.new(current_trace().builder.iota(as_shape(bounds)[0], dtype))
    return _made_by_numpy(np.arange, *bounds, **options)


def _made_by_numpy(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    def real(value: Any) -> Any:
        return np.asarray(value) if type(value) is TracedArray else value

    return _adopted(on_host(function, *map(real, args), **{k: real(x) for k, x in kwargs.items()}))


@implements(np.linspace)
def linspace(start: Any, stop: Any, num: Any = 50, *args: Any, **kwargs: Any) -> Any:
    if {TracedArray, Converted}.isdisjoint((type(start), type(stop))):
        return _made_by_numpy(np.linspace, start, stop, num, *args, **kwargs)
    return _between_arrays(start, stop, operator.index(num), *args, **kwargs)


def _between_arrays(
    start: Any, stop: Any, num: int, endpoint: bool = True, *, dtype: Any = None
) -> Any:
    if num < 0:
        raise FusecValueError(f"the number of points, {num}, cannot be negative")
    working = np.result_type(start, stop, 1.0)
    delta = np.subtract(stop, start, dtype=working)
    counts = as_array(arange(num, dtype=working))[(..., *[None] * delta.ndim)]
    y = np.add(counts * (delta / max(num - bool(endpoint), 1)), start, dtype=working)
    if endpoint and num > 1:
        y[-1] = stop
    return (
        y if dtype is None else (np.floor(y) if np.dtype(dtype).kind in "iu" else y).astype(dtype)
    )


def _grid(maker: Any, is_tuple: bool, *bounds: Any) -> Any:
    slices = tuple(slice(*bounds[n : n + 3]) for n in range(0, len(bounds), 3))
    return maker[slices if is_tuple else slices[0]]


def grid(maker: Any, key: Any) -> Any:
    """Traces `np.mgrid[key]` or `np.ogrid[key]`: as ops if it counts in ones, or else in NumPy."""
    slices = key if type(key) is tuple else (key,)
    bounds = [x for each in slices for x in (each.start or 0, each.stop, each.step)]
    ranges = [*zip(bounds[::3], bounds[1::3], bounds[2::3], strict=True)]
    if not all(weak_type(a) is weak_type(b) is int and step is None for a, b, step in ranges):
        made = _made_by_numpy(_grid, maker, type(key) is tuple, *bounds)
        return tuple(map(_adopted, made)) if type(made) is tuple else made
    axes = [arange(stop - start) + start for start, stop, _ in ranges]
    if type(key) is not tuple:
        return axes[0]
    # `np.meshgrid` of constants would give real arrays, which a traced one cannot index.
    parts = [
        as_array(x)[(None,) * n + (...,) + (None,) * (len(axes) - 1 - n)]
        for n, x in enumerate(axes)
    ]
    shape = [x.shape[0] for x in axes]
    return tuple(parts) if maker.sparse else np.stack([np.broadcast_to(x, shape) for x in parts])


_MADE_BY_NUMPY: list[Any] = [
    np.tri,
    np.hanning,
    np.hamming,
    np.blackman,
    np.bartlett,
    np.kaiser,
    np.indices,
    np.fft.fftfreq,
    np.fft.rfftfreq,
]
for _function in _MADE_BY_NUMPY:
    IMPLEMENTATIONS[_function] = partial(_made_by_numpy, _function)


@implements(np.eye)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, **options: Any) -> Any:
    if options or not any(map(is_unknown_integer, (N, M, k))):
        return _made_by_numpy(np.eye, N, M, k, dtype, **options)
    rows, columns = (current_trace().builder.iota(n) for n in as_shape((N, N if M is None else M)))
    is_on_diagonal = (rows.along(0, 2) + as_tensor(k, I64)).equals(columns)
    return TracedArray.new(is_on_diagonal.cast(dtype_of(dtype)))


@implements(np.identity)
def identity(n: Any, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype or float)


UNDISPATCHED: set[object] = {
    *(np.zeros, np.ones, np.empty, np.full, np.arange, np.linspace),
    *(np.eye, np.identity, *_MADE_BY_NUMPY),
    *(np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.asfortranarray),
}


def convert_scalar(scalar_type: type, *values: Any) -> Any:
    """Traces `np.float32(x)`, `float(x)` and the like, with no guard on the value of x."""
    if scalar_type is complex and not all(map(is_scalar, values)):
        return complex_number(*values)
    if len(values) == 1 and type(values[0]) is TracedArray and issubclass(scalar_type, np.generic):
        if values[0].ndim and values[0].dtype == scalar_type:
            return values[0]
        return TracedArray.new(values[0].tensor.cast(dtype_of(scalar_type)), values)
    if len(values) == 1 and type(values[0]) is TracedArray and scalar_type in (bool, int, float):
        if scalar_type is int and values[0].ndim == 0 and current_trace().scope.parent:
            return truncated(values[0].tensor)
        if scalar_type is int and values[0].ndim == 0:
            forbid_non_finite(values[0].tensor)
        return values[0].converted(scalar_type)
    if len(values) == 1 and type(values[0]) is Converted and scalar_type in (bool, int, float):
        return converted(values[0], scalar_type)
    if len(values) == 1 and type(values[0]) is Converted and issubclass(scalar_type, np.generic):
        return TracedArray.new(as_tensor(values[0], dtype_of(scalar_type)))
    if scalar_type is int and len(values) == 1 and weak_type(values[0]) is int:
        return values[0]
    return on_host(scalar_type, *values) if all(map(is_scalar, values)) else scalar_type(*values)
