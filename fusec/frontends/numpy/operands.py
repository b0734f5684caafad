"""Turns whatever NumPy accepts as an array into a value of the graph."""

import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, I64, DType
from fusec.dialects.errors import (
    FusecError,
    FusecOverflowError,
    FusecTypeError,
    FusecValueError,
    located,
)
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.moves import replaced, stacked
from fusec.dialects.index import Index, Indices, exact_quotient
from fusec.dialects.tensors import broadcast_shapes, normalize_axes
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid_misfit
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import Number, on_host
from fusec.frontends.numpy.positions import bounds_of_size, dynamic_size, named_length
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace, dtype_of

UNTRACED_DESTINATION = "a traced value cannot be written to this array; make it with np.zeros_like"


def is_traced(value: Any) -> bool:
    """Returns whether the value is a tracer, or a nested list that holds one."""
    if isinstance(value, list | tuple):
        return any(map(is_traced, value))
    return type(value) in (TracedArray, Number, Converted)


def weak_type(value: Any) -> type | None:
    """Returns the type of a Python number, which takes its dtype from the arrays beside it.

    Returns None for any other value.
    """
    if type(value) is Converted:
        return None if value.kind is bool else value.kind
    type_ = type(value.example) if type(value) is Number else type(value)
    return type_ if type_ in (int, float, complex) else None


def as_array(value: Any) -> TracedArray:
    if type(value) is TracedArray:
        return value
    return TracedArray.new(as_tensor(value), scalar=False)


def _require_integer(value: Any, dtype: DType) -> None:
    """Raises what Python's `int()` would for a scalar, or an error if that integer is too large."""
    if type(value) is Converted and value.kind is int:
        low, high = (
            value.bounds if value.size is None or dtype is I64 else bounds_of_size(value.size)
        )
        if dtype.limits[0] <= low and high <= dtype.limits[1]:
            return
    if type(value) in (TracedArray, Converted):
        forbid_misfit(as_tensor(value), dtype)
        return
    try:
        whole = value if weak_type(value) is int else on_host(int, value)
    except (ValueError, OverflowError) as error:
        raise located(error, None) from None
    if not dtype.limits[0] <= whole <= dtype.limits[1]:
        raise FusecOverflowError(f"the Python integer {whole} is out of bounds for {dtype.numpy}")


def require_fit(value: Any, dtype: DType) -> None:
    """Checks that a NumPy scalar fits the type.

    NumPy does so only as it stores one in an element of a signed type.
    """
    is_scalar = issubclass(value.__class__, np.number)
    if is_scalar and dtype.kind == "i" and not np.can_cast(value.dtype, dtype.numpy):
        _require_integer(value, dtype)


def as_element(value: Any, dtype: DType) -> Tensor:
    """Returns the value as NumPy stores it in an array of that type."""
    require_fit(value, dtype)
    return as_tensor(value, dtype)


def as_tensor(value: Any, dtype: DType | None = None) -> Tensor:
    """Returns the value as a tensor.

    A Python number must fit an integer type, while an array is cast to it.
    """
    trace = current_trace()
    weak = weak_type(value)
    is_integer = dtype is not None and dtype.is_integer
    if weak is complex and dtype is not None and dtype.kind not in "bc":
        raise FusecTypeError(f"a Python complex number cannot be converted to {dtype.numpy}")
    if weak is not None and dtype is not None and is_integer:
        _require_integer(value, dtype)
    if weak is int and type(value) is Number and not -(1 << 63) <= value < 1 << 63:  # type: ignore[operator]
        value = value.specialise()
    if type(value) is TracedArray or type(value) is Converted:
        tensor = value.tensor
    elif type(value) is Number:
        tensor = value.tensor()
    elif weak is not None and dtype is not None:
        if dtype.is_inexact and weak is int and abs(value) > sys.float_info.max:
            raise FusecOverflowError("the Python integer is too large to convert to a float")
        tensor = trace.builder.fill(bool(value) if dtype is BOOL else value, dtype)
    elif is_traced(value):
        common = dtype or common_type(*_leaves(value), weak=False)
        tensor = stack([as_element(item, common) for item in value], 0)
    elif isinstance(value, list | tuple) and dtype is not None and is_integer:
        tensor = trace.constant(np.asarray(value, dtype.numpy))
    else:
        if isinstance(value, np.ma.MaskedArray | np.matrix):
            raise FusecError(f"a {type(value).__name__} is not supported")
        tensor = trace.constant(np.asarray(value))
    if tensor.dtype.is_complex and dtype is not None and dtype.kind not in "bc":
        raise FusecError(f"taking complex numbers for {dtype.numpy} is not supported")
    return tensor if dtype is None else tensor.cast(dtype)


def as_mask(where: Any) -> Tensor:
    """Returns the `where` argument of a ufunc or a reduction as a boolean tensor."""
    mask = as_tensor(where)
    if mask.dtype is not BOOL and type(where) in (TracedArray, np.ndarray):
        raise FusecTypeError(f"`where` must hold booleans, not {mask.dtype.numpy}")
    return mask.cast(BOOL)


def rank_of(value: Any) -> int:
    """Returns the rank, as `np.ndim` would if it looked inside a list for tracers."""
    return 1 + rank_of(value[0]) if isinstance(value, list | tuple) and value else np.ndim(value)


def _leaves(value: Any) -> list[Any]:
    is_list = isinstance(value, list | tuple)
    return [leaf for item in value for leaf in _leaves(item)] if is_list else [value]


def type_witness(value: Any) -> Any:
    """Returns what NumPy's promotion needs of a value: its dtype, or a Python number like it."""
    if (weak := weak_type(value)) is not None:
        return weak(0)
    if type(value) is Number:
        return value.example.dtype
    return as_array(value).dtype if is_traced(value) else np.asarray(value).dtype


def common_type(*values: Any, weak: bool = True) -> DType:
    witnesses = [type_witness(value) for value in values]
    return dtype_of(np.result_type(*(w if weak else np.result_type(w) for w in witnesses)))


def aligned(*tensors: Tensor) -> Sequence[Tensor]:
    """Returns the tensors, after relating their sizes so that they broadcast together."""
    current_trace().shapes.align(*(tensor.shape for tensor in tensors))
    return tensors


def require_same_shape(first: Tensor, second: Tensor, names: str) -> None:
    shapes = current_trace().shapes
    shapes.match(first.shape, second.shape)
    if first.shape != second.shape:
        listed = " and ".join(str([*map(shapes.example, x.shape)]) for x in (first, second))
        raise FusecValueError(f"{names} must have one shape, not {listed}")


def broadcasted(tensor: Tensor, shape: Indices) -> Tensor:
    shapes = current_trace().shapes
    shapes.align(tensor.shape, shape)
    for size, wanted in zip(tensor.shape[::-1], shape[::-1], strict=False):
        if wanted == 1:
            shapes.unify(size, 1)
    if broadcast_shapes(tensor.shape, shape) != shape:
        have, want = (list(map(shapes.example, each)) for each in (tensor.shape, shape))
        raise FusecValueError(f"the shape {have} does not broadcast to {want}")
    return tensor.broadcast_to(shape)


def without_leading_ones(tensor: Tensor, rank: int) -> Tensor:
    """Drops leading axes of length 1 from a value that has too many, as an assignment does."""
    while tensor.rank > rank:
        current_trace().shapes.unify(tensor.shape[0], 1)
        if tensor.shape[0] != 1:
            break
        tensor = tensor.reshape(tensor.shape[1:])
    return tensor


def concatenate(tensors: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = tensors
    (axis,) = normalize_axes([axis], first.rank)
    for other in others:
        current_trace().shapes.match(replaced(first.shape, axis), replaced(other.shape, axis))
    return first.apply(Concat, *others, axis=axis)


def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
    for other in tensors[1:]:
        current_trace().shapes.match(tensors[0].shape, other.shape)
    return stacked(tensors, normalize_axes([axis], tensors[0].rank + 1)[0])


def divided(total: Index, divisor: Index) -> Index:
    """Returns the exact quotient, as for the -1 of a reshape."""
    shapes = current_trace().shapes
    if is_bound(total) or is_bound(divisor):
        quotient = exact_quotient(total, divisor)
        return shapes.fix(total * divisor) if quotient is None else quotient
    count, by = shapes.example(total), shapes.example(divisor)
    if by == 0 or count % by:
        raise FusecValueError(f"{count} elements do not divide by {by}")
    return shapes.divide(total, divisor)


def _unless_bool(value: Any) -> Any:
    if type(value) is bool:
        raise FusecTypeError(f"a size or an axis must be an integer, not {value}")
    return value


def as_integer(value: Any) -> int:
    """Returns an axis or a length. Unlike Python, NumPy takes no bool for one."""
    return operator.index(_unless_bool(value))


def as_shape(shape: Any) -> Indices:
    """Returns the sizes. A negative one is a number, which is an error or the -1 of a reshape."""
    given, shapes = list(shape) if np.iterable(shape) else [shape], current_trace().shapes
    sizes = (dynamic_size(_unless_bool(size), axis, len(given)) for axis, size in enumerate(given))
    shape = tuple(sizes)
    for size in filter(is_bound, shape):
        current_trace().require(size, "a size is negative")
    return tuple(named_length(size) if shapes.holds(size) else shapes.fix(size) for size in shape)


def as_axes(axis: Any, rank: int) -> tuple[int, ...]:
    if axis is None:
        return tuple(range(rank))
    return normalize_axes([*map(as_integer, axis if np.iterable(axis) else [axis])], rank)


def deliver(
    value: Tensor,
    out: Any,
    like: Sequence[Any] = (),
    casting: Any = "same_kind",
    broadcasts: bool = False,
) -> TracedArray:
    """Returns a result: a new array laid out like its operands, or `out` once written."""
    if out is None or (type(out) is TracedArray and out.is_scalar):
        return TracedArray.new(value, [x for x in like if type(x) is TracedArray])
    if type(out) is not TracedArray:
        raise FusecError(UNTRACED_DESTINATION)
    if not np.can_cast(value.dtype.numpy, out.dtype, casting):
        raise FusecTypeError(f"cannot cast the result from {value.dtype.numpy} to {out.dtype}")
    if not broadcasts:
        require_same_shape(value, out.tensor, "the result and `out`")
    out.overwrite(broadcasted(value.cast(out.tensor.dtype), out.tensor.shape))
    return out
