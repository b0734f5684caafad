"""Models calls of `numba.njit` functions on scalars, and of `numba.vectorize` functions.

Code without loops becomes elementwise ops, and other code a `graph.call_scalar`. Any other call,
as on whole arrays or of a function with effects, is not traced.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np

from fusec._private.numba import callable_classes
from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, U64, DType
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.scalar_calls import CallScalar
from fusec.dialects.scalar_functions import FAILED
from fusec.dialects.tensors import broadcast_shapes
from fusec.frontends.numpy.capture.natives import models
from fusec.frontends.numpy.capture.proxies import graph_break, watcher_of
from fusec.frontends.numpy.checks import refute
from fusec.frontends.numpy.njit import compiling, importing
from fusec.frontends.numpy.operands import aligned, as_tensor, deliver, weak_type
from fusec.frontends.numpy.trace import current_trace, dtype_of


class _NotInlined(Exception):
    """The call is left to numba's own dispatcher."""


def _by_numba(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls into numba, whose errors the real call then raises."""
    try:
        with current_trace().suspended():
            result = function(*arguments)
    except (numba.NumbaError, TypeError):
        raise _NotInlined from None
    if result is None:
        raise _NotInlined
    return result


def _dtype(value: Any) -> DType:
    kind = value.__class__
    if kind not in (bool, int, float) and not issubclass(kind, np.generic | np.ndarray):
        raise _NotInlined
    return _by_numba(compiling.dtype_of_type, np.dtype(getattr(value, "dtype", kind)).name)  # type: ignore[no-any-return]


def _from_bits(bits: Tensor, dtype: DType) -> Tensor:
    if not dtype.is_float:
        return bits.cast(dtype)
    return bits.cast(dtypes.BY_NAME[f"ui{dtype.bits}"]).bitcast(dtype)


def _inlined(call: Any, name: str, operands: Sequence[Tensor]) -> Tensor:
    trace, dtype = current_trace(), _by_numba(compiling.dtype_of_type, compiling.result_type(call))
    module = _by_numba(compiling.flattened, call)
    may_raise, function = compiling.may_raise(module), module.get_function(compiling.ENTRY)
    if not operands or (may_raise and not trace.is_reusable):
        raise _NotInlined
    shape = broadcast_shapes(*(x.shape for x in aligned(*operands)))
    if (blocks := importing.straight_order(function)) is not None:
        value, status = importing.imported(trace.builder, function, blocks, operands)
        value, failed = value.cast(dtype), status.cast(BOOL)
    elif trace.is_on_device:
        raise _NotInlined
    else:
        callee = _by_numba(compiling.registered, call, name, dtype)
        bits = trace.builder.op(CallScalar, *operands, callee=callee)
        value, failed = _from_bits(bits, dtype), bits.equals(trace.builder.fill(FAILED, U64))
    if may_raise:
        refute(failed.broadcast_to(shape), ValueError, f"{name} raised an exception")
    return value.broadcast_to(shape)


def _call_on_scalars(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a `numba.njit` function, which gives Python's numbers, or a tuple of them."""
    values = [*args, *kwargs.values()]
    if any(isinstance(x, np.ndarray) for x in values) or not all(map(str.isidentifier, kwargs)):
        raise _NotInlined
    parameters = tuple(map(_dtype, values))
    call = _by_numba(compiling.typed_call, function, parameters, tuple(kwargs))
    operands = [*map(as_tensor, values, parameters)]

    def number(call: Any) -> Any:
        return deliver(_inlined(call, function.__name__, operands), None).item()

    if not isinstance(returned := compiling.result_type(call), numba.types.BaseAnonymousTuple):
        return number(call)
    return tuple(number(_by_numba(compiling.item_of, call, n)) for n in range(len(returned)))


def _call_on_arrays(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Traces a `numba.vectorize` function. A call on empty arrays gives it a loop for the types."""
    inputs, (out, *_) = args[: function.nin], (*args[function.nin :], kwargs.get("out"))
    if kwargs.keys() - {"out"} or type(out) is tuple or len(args) > function.nargs:
        raise _NotInlined
    given = [weak_type(x) or _dtype(x).numpy for x in inputs]
    if all(each in (int, float) and type(each) is type for each in given):
        given = [*map(np.dtype, given)]
    _by_numba(function, *(each(1) if type(each) is type else np.empty(0, each) for each in given))
    *types, result = map(dtype_of, _by_numba(function.ufunc.resolve_dtypes, (*given, None)))
    call = _by_numba(compiling.typed_call, function, tuple(types), ())
    value = _inlined(call, function.__name__, [*map(as_tensor, inputs, types)])
    return deliver(value.cast(result), out, inputs, broadcasts=True)


@models("__call__", *callable_classes())
def _call(proxy: Any, /, *args: Any, **kwargs: Any) -> Any:
    watcher = watcher_of(proxy)
    watcher.captures.trace.guards.require_same(watcher.source, function := watcher.real)
    traced = _call_on_scalars if numba.extending.is_jitted(function) else _call_on_arrays
    try:
        return traced(function, args, kwargs)
    except _NotInlined:
        pass
    return graph_break("calling", operator.call, proxy, *args, **kwargs)
