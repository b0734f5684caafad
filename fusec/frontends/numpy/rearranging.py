"""NumPy's functions that join, split, pad, repeat and pick elements."""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import (
    FusecError,
    FusecIndexError,
    FusecLimitError,
    FusecTypeError,
    FusecValueError,
)
from fusec.dialects.graph import flow, padding
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.elementwise import Remainder
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, repeated, replaced, sliding, tiled, triangle
from fusec.dialects.index import maximum
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.frontends.numpy import operands
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.creation import arange
from fusec.frontends.numpy.numbers import as_size, on_host
from fusec.frontends.numpy.operands import (
    as_array,
    as_axes,
    as_element,
    as_integer,
    as_tensor,
    common_type,
    deliver,
    divided,
    weak_type,
)
from fusec.frontends.numpy.positions import dynamic_size, is_unknown_integer
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.trace import current_trace, dtype_of
from fusec.frontends.numpy.view_steps import Derived
from fusec.frontends.numpy.views import derived


def _along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


def _joined(arrays: Any, dtype: Any, casting: Any) -> list[Tensor]:
    arrays = [x if weak_type(x) else as_array(x) for x in arrays]
    common = common_type(*arrays) if dtype is None else dtype_of(dtype)
    for x in arrays:
        if not weak_type(x) and not np.can_cast(x.dtype, common.numpy, casting):
            raise FusecTypeError(f"cannot cast {x.dtype} to {common.numpy} by the rule {casting!r}")
    return [as_tensor(x, common) for x in arrays]


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    tensors = _joined(arrays, dtype, casting)
    if axis is None:
        tensors, axis = [x.reshape([x.spec.size]) for x in tensors], 0
    return deliver(operands.concatenate(tensors, as_integer(axis)), out, casting=casting)


@implements(np.stack)
def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    tensors = _joined(map(as_array, arrays), dtype, casting)
    return deliver(operands.stack(tensors, operator.index(axis)), out, casting=casting)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    x = as_array(ary)
    (axis,) = as_axes(axis, x.ndim)
    if np.iterable(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        count = operator.index(indices_or_sections)
        if count < 1:
            raise FusecValueError("there must be at least one section")
        require_within(count, MAX_OPS, "the number of sections", FusecLimitError)
        each, longer = divmod(x.shape[axis], count)
        longer = 0 if longer == 0 else longer
        cuts = [each * n + min(n, longer) for n in range(1, count)]
    return [
        x[_along(axis, slice(*ends))] for ends in zip([None, *cuts], [*cuts, None], strict=True)
    ]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if not np.iterable(indices_or_sections):
        divided(as_tensor(ary).shape[axis], operator.index(indices_or_sections))
    return array_split(ary, indices_or_sections, axis)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    x = _flat_unless(arr, axis)
    (axis,) = as_axes(axis or 0, x.ndim)
    if is_unknown_integer(obj):
        x[_along(axis, obj)]  # This checks the position.
        kept = arange(x.shape[axis] - 1)
        return take(x, kept + (kept >= obj % x.shape[axis]), axis)
    gone = obj if type(obj) is slice else np.asarray(obj).tolist()
    return take(x, np.delete(np.arange(int(x.shape[axis])), gone), axis)


@implements(np.insert)
def insert(arr: Any, obj: int, values: Any, axis: Any = None) -> Any:
    x, at = _flat_unless(arr, axis), operator.index(obj)
    (axis,) = as_axes(axis or 0, x.ndim)
    if not -x.shape[axis] <= at <= x.shape[axis]:
        raise FusecIndexError(f"index {at} is out of bounds for axis {axis}")
    new: Any = deliver(as_tensor(values, x.tensor.dtype), None)
    new = np.moveaxis(new[(None,) * (x.ndim - new.ndim)], 0, axis)
    new = np.broadcast_to(new, replaced(x.shape, axis, new.shape[axis]))
    return concatenate([x[_along(axis, slice(at))], new, x[_along(axis, slice(at, None))]], axis)


def _listed(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) else [value]


def _rolled(x: Tensor, axis: int, shift: Tensor) -> Tensor:
    """Returns x rolled by an integer that only a run gives."""
    size = x.shape[axis]
    length = x.builder.fill(maximum(size, 1), I64)
    by = flow.size_from(shift.cast(I64).apply(Remainder, length))
    current_trace().require(size - by, "a shift is longer than its axis")
    return narrowed(x, axis, size - by, by).apply(
        Concat, narrowed(x, axis, 0, size - by), axis=axis
    )


@implements(np.roll)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts, axes = _listed(shift), _listed(axis)
    count = max(len(shifts), len(axes))
    rolled = x
    for by, along in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        (along,) = as_axes(along, x.ndim)
        size = x.shape[along]
        if (is_unknown_integer(by) or is_unknown_integer(size)) and current_trace().is_reusable:
            rolled = TracedArray.new(_rolled(rolled.tensor, along, as_tensor(by)))
        elif size > 0 and (by := by if -size < by < size else by % size) != 0:
            pieces = rolled[_along(along, slice(-by, None))], rolled[_along(along, slice(-by))]
            rolled = concatenate(pieces, along)
    return deliver(rolled.tensor, None, [x])


def _pairs(value: Any, rank: int) -> list[Sequence[Any]]:
    """Returns a (before, after) pair for each axis, from any of NumPy's ways to give them."""
    rows = (
        [_listed(row) for row in value]
        if np.iterable(value) and np.iterable(_listed(value)[0])
        else [_listed(value)]
    )
    pairs = [row * 2 if len(row) == 1 else row for row in (rows * rank if len(rows) == 1 else rows)]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise FusecValueError(f"expected a (before, after) pair for each of {rank} axes")
    return list(pairs)


def _as_numpy_scalar(value: Any) -> Any:
    if type(value) in (TracedArray, Converted):
        return as_array(value)[()]
    return on_host(np.dtype(kind).type, value) if (kind := weak_type(value)) else value


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x = as_array(array)
    if isinstance(pad_width, dict):
        given = {as_axes(axis, x.ndim)[0]: width for axis, width in pad_width.items()}
        pad_width = [_pairs(given.get(axis, 0), 1)[0] for axis in range(x.ndim)]
    widths = _pairs(pad_width, x.ndim)
    if any(width < 0 for pair in widths for width in pair):
        raise FusecValueError("a width of padding cannot be negative")
    if mode == "constant" and not np.iterable(constant_values):
        before, after = (operands.as_shape([pair[side] for pair in widths]) for side in (0, 1))
        filler = as_element(_as_numpy_scalar(constant_values), x.tensor.dtype)
        return TracedArray.new(
            x.tensor.apply(Pad, filler, before=before, after=after), scalar=False
        )
    if mode != "constant" and (np.iterable(constant_values) or constant_values != 0):
        raise FusecValueError(f"np.pad takes no constant_values in mode '{mode}'")
    if mode not in ("constant", *padding.MODES):
        raise FusecError(f"np.pad's mode '{mode}' is not supported")
    for axis, (before, after) in enumerate(widths):
        if before == 0 and after == 0:
            continue
        if mode == "constant":
            values = _pairs(constant_values, x.ndim)[axis]
            for width, value in zip(((before, 0), (0, after)), values, strict=True):
                x = pad(
                    x,
                    [width if a == axis else (0, 0) for a in range(x.ndim)],
                    constant_values=value,
                )
        elif x.shape[axis] == 0:
            raise FusecValueError(f"an empty axis cannot be padded in mode '{mode}'")
        else:
            low, high = (0 if n == 0 else dynamic_size(n, axis, x.ndim) for n in (before, after))
            holds = current_trace().shapes.holds
            x = TracedArray.new(padding.extended(x.tensor, axis, low, high, mode, holds))
    return deliver(x.tensor, None)


def _flat_unless(a: Any, axis: Any) -> TracedArray:
    x = as_array(a)
    return x.reshape(-1) if axis is None or x.ndim == 0 else x


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    x, at = _flat_unless(a, axis), as_array(indices)
    (axis,) = as_axes(axis or 0, x.ndim)
    if at.tensor.dtype.is_complex or (at.tensor.dtype.is_float and isinstance(indices, np.ndarray)):
        raise FusecTypeError("the indices must be integers")
    if mode not in ("raise", "wrap", "clip"):
        raise FusecValueError(f"the mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    at = at if at.tensor.dtype.is_integer else at.astype(np.int64)
    if 0 in x.tensor.shape[:axis]:  # NumPy then looks at no index.
        shape = (*x.tensor.shape[:axis], *at.tensor.shape, *x.tensor.shape[axis + 1 :])
        return deliver(current_trace().builder.fill(0, x.tensor.dtype, shape), out)
    if mode != "raise":
        wide, size = at.astype(np.int64), x.shape[axis]
        at = as_array({"wrap": wide % size, "clip": wide.clip(0, size - 1)}[mode])
    return deliver(x[_along(axis, at)].tensor, out)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = _flat_unless(arr, axis)
    (axis,) = as_axes(axis or 0, x.ndim)
    if np.ndim(indices) != x.ndim:
        raise FusecValueError("the indices must have as many axes as the array")
    if not as_tensor(indices).dtype.is_integer:
        raise FusecIndexError("the indices must be integers")
    key = (
        indices if a == axis else deliver(x.tensor.positions(a, I64), None) for a in range(x.ndim)
    )
    return x[tuple(key)]


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = _flat_unless(a, axis).tensor
    (axis,) = as_axes(axis or 0, x.rank)
    if np.ndim(repeats):
        positions = np.arange(current_trace().shapes.fix(x.shape[axis])).repeat(np.asarray(repeats))
        return take(deliver(x, None), positions, axis)
    return deliver(repeated(x, axis, as_size(repeats)), None)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    return TracedArray.new(tiled(as_tensor(A), operands.as_shape(reps)), scalar=False)


def _triangle(m: Any, k: Any, is_upper: bool) -> Any:
    x = as_tensor(m)
    matrix = x.broadcast_to(x.shape * 2) if x.rank == 1 else x
    return deliver(triangle(matrix, as_tensor(k, I64), is_upper), None)


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    return _triangle(m, k, is_upper=False)


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    return _triangle(m, k, is_upper=True)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    k, first, second = map(operator.index, (offset, axis1, axis2))

    def derive(whole: Tensor) -> Tensor:
        x: Any = deliver(whole, None)
        x = np.moveaxis(x, (first, second), (-2, -1))[..., max(-k, 0) :, max(k, 0) :]
        line = deliver(as_tensor(x[..., : min(x.shape[-2:])]).positions(-1, I64), None)
        return as_tensor(x[..., line, line])

    take = partial(np.diagonal, offset=k, axis1=first, axis2=second)
    return derived(as_array(a), Derived("diagonal", derive, take))


@implements(np.diag)
def diag(v: Any, k: int = 0) -> Any:
    x = as_array(v)
    if x.ndim == 2:
        return diagonal(x, k)
    if x.ndim != 1:
        raise FusecValueError(f"np.diag takes one axis or two, not {x.ndim}")
    square = tril(triu(x))
    return square if k == 0 else pad(square, [(max(-k, 0), max(k, 0)), (max(k, 0), max(-k, 0))])


@implements(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and any(size != a.shape[0] for size in a.shape)):
        raise FusecValueError("a diagonal needs two axes, or more that are equally long")
    line = deliver(current_trace().builder.iota(as_size(min(a.shape))), None)
    val = deliver(as_tensor(val, a.tensor.dtype), None)
    if val.size != 0:
        a[(line,) * a.ndim] = val.reshape(()) if val.size == 1 else take(val, line, mode="wrap")


@implements(np.block)
def block(arrays: Any) -> Any:
    def depth(part: Any) -> int:
        depths = {1 + depth(each) for each in part} if isinstance(part, list) else {0}
        if len(depths) != 1:
            raise FusecValueError("the lists of blocks must be nested equally deep, and not empty")
        return depths.pop()

    def rank(part: Any) -> int:
        return max(map(rank, part)) if isinstance(part, list) else np.ndim(part)

    def joined(part: Any) -> Any:
        if isinstance(part, list):
            return concatenate([*map(joined, part)], -depth(part))
        return as_array(part)[(None,) * (max(depth(arrays), rank(arrays)) - np.ndim(part))]

    return joined(arrays)[...].copy()


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    whole = as_array(x)
    axes, sizes = as_axes(axis, whole.ndim), tuple(map(as_integer, _listed(window_shape)))
    for along, length in zip(axes, sizes, strict=True):
        if whole.shape[along] < length:
            raise FusecValueError(f"a window of {length} is longer than axis {along}")
    take = partial(np.lib.stride_tricks.sliding_window_view, window_shape=sizes, axis=axes)
    return derived(whole, Derived("sliding_window_view", lambda t: sliding(t, axes, sizes), take))
