"""NumPy's other functions: choosing, joining, padding and products."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BF16, BOOL, F32, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Pad
from fusec.frontends.tracing import operands
from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.numbers import as_size
from fusec.frontends.tracing.operands import (
    aligned,
    as_array,
    as_axes,
    as_tensor,
    common_type,
    deliver,
    type_witness,
    weak_type,
)
from fusec.frontends.tracing.registry import implements
from fusec.frontends.tracing.trace import current_trace, dtype_of


def _along(axis: int, key: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, key)


@implements(np.where)
def where(condition: Any, *branches: Any) -> Any:
    if len(branches) != 2:
        raise FusecError("np.where without both branches gives a size that is not known yet")
    dtype = common_type(*branches)
    chosen = select(*aligned(as_tensor(condition, BOOL), *(as_tensor(x, dtype) for x in branches)))
    like = [x for x in (condition, *branches) if type(x) is TracedArray]
    return TracedArray.new(chosen, like, scalar=False)


@implements(np.select)
def select_first(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    result = deliver(as_tensor(default, common_type(*choicelist, default)), None)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = where(condition, choice, result)
    return result


@implements(np.clip)
def clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    limits = {
        ew.Maximum: min if a_min is None else a_min,
        ew.Minimum: max if a_max is None else a_max,
    }
    dtype = common_type(as_array(a), *(limit for limit in limits.values() if limit is not None))
    if dtype is BF16 and all(limit is not None for limit in limits.values()):
        dtype = F32  # ml_dtypes has a maximum and a minimum, but no clip.
    x = as_tensor(a, dtype)
    for op_class, limit in limits.items():
        if weak_type(limit) is int and dtype.is_integer:
            is_idle = (
                limit <= dtype.limits[0] if op_class is ew.Maximum else limit >= dtype.limits[1]
            )
            limit = None if is_idle else limit
        if limit is not None:
            bound, x = aligned(as_tensor(limit, dtype), x)
            x = bound.apply(op_class, x)
    return deliver(x, out, [a])


@implements(np.round, np.around)
def round_(a: Any, decimals: int = 0, out: Any = None) -> Any:
    x, scale = as_array(a), 10.0 ** abs(operator.index(decimals))
    if x.tensor.dtype.is_integer and decimals >= 0:
        return deliver(x.tensor, out, [x])
    if decimals == 0:
        return np.rint(x, out=out)
    rounded = np.rint(x * scale) / scale if decimals > 0 else np.rint(x / scale) * scale
    return deliver(as_tensor(rounded, x.tensor.dtype), out, [x])


@implements(np.nan_to_num)
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    value = as_tensor(x)
    if not value.dtype.is_float:
        return deliver(value, None, [x])
    largest = float(np.finfo(value.dtype.numpy).max)
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    cases = {value.apply(ew.IsNan): nan, value.equals(math.inf): high, value.equals(-math.inf): low}
    for condition, replacement in cases.items():
        value = select(condition, as_tensor(replacement, value.dtype), value)
    return deliver(value, None, [x])


@implements(np.copyto)
def copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    value = as_tensor(src, common_type(dst, src) if weak_type(src) else None)
    if where is not True:
        old = as_tensor(dst)
        value = select(*aligned(as_tensor(where, BOOL), value.cast(old.dtype), old))
    deliver(value, dst, casting=casting)


@implements(np.result_type)
def result_type(*values: Any) -> Any:
    return np.result_type(*(type_witness(x) if operands.is_traced(x) else x for x in values))


@implements(np.iscomplexobj)
def iscomplexobj(x: Any) -> bool:
    return False


def _joined(arrays: Any, dtype: Any) -> list[Tensor]:
    arrays = list(arrays)
    common = common_type(*arrays, weak=False) if dtype is None else dtype_of(dtype)
    return [as_tensor(x, common) for x in arrays]


@implements(np.concatenate)
def concatenate(
    arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> Any:
    tensors = _joined(arrays, dtype)
    if axis is None:
        tensors, axis = [x.reshape([x.spec.size]) for x in tensors], 0
    return deliver(operands.concatenate(tensors, operator.index(axis)), out, casting=casting)


@implements(np.stack)
def stack(arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    return deliver(operands.stack(_joined(arrays, dtype), operator.index(axis)), out)


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    x = as_array(ary)
    (axis,) = as_axes(axis, x.ndim)
    if np.iterable(indices_or_sections):
        cuts = list(indices_or_sections)
    else:
        count = operator.index(indices_or_sections)
        each, longer = divmod(x.shape[axis], count)
        longer = 0 if longer == 0 else longer
        cuts = [each * n + min(n, longer) for n in range(1, count)]
    return [
        x[_along(axis, slice(*ends))] for ends in zip([None, *cuts], [*cuts, None], strict=True)
    ]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if not np.iterable(indices_or_sections):
        current_trace().shapes.divide(
            as_tensor(ary).shape[axis], operator.index(indices_or_sections)
        )
    return array_split(ary, indices_or_sections, axis)


def _listed(value: Any) -> list[Any]:
    return list(value) if np.iterable(value) else [value]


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
        if size > 0 and (by := by if -size < by < size else by % size) != 0:
            pieces = rolled[_along(along, slice(-by, None))], rolled[_along(along, slice(-by))]
            rolled = concatenate(pieces, along)
    return deliver(rolled.tensor, None, [x])


def _pairs(value: Any, rank: int) -> list[Sequence[Any]]:
    """NumPy's ways to give a (before, after) pair for each axis."""
    rows = (
        [_listed(row) for row in value]
        if np.iterable(value) and np.iterable(_listed(value)[0])
        else [_listed(value)]
    )
    pairs = [row * 2 if len(row) == 1 else row for row in (rows * rank if len(rows) == 1 else rows)]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise FusecError(f"expected a (before, after) pair for each of {rank} axes")
    return list(pairs)


def _margins(x: TracedArray, axis: int, before: Any, after: Any, mode: str) -> list[TracedArray]:
    size = x.shape[axis]
    if mode == "edge":
        ends = (x[_along(axis, slice(1))], before), (x[_along(axis, slice(-1, None))], after)
        shape = x.shape
        return [np.broadcast_to(end, (*shape[:axis], n, *shape[axis + 1 :])) for end, n in ends]  # type: ignore[misc]
    skip = int(mode == "reflect")
    if before + skip > size or after + skip > size:
        positions = np.pad(np.arange(int(size)), (int(before), int(after)), mode)  # type: ignore[call-overload]
        return [x[_along(axis, part)] for part in (positions[:before], positions[before + size :])]
    if mode == "wrap":
        return [x[_along(axis, slice(size - before, None))], x[_along(axis, slice(after))]]
    parts = slice(skip, before + skip), slice(size - after - skip, size - skip)
    return [np.flip(x[_along(axis, part)], axis) for part in parts]


@implements(np.pad)
def pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    x = as_array(array)
    widths = _pairs(pad_width, x.ndim)
    if any(width < 0 for pair in widths for width in pair):
        raise FusecError("a width of padding cannot be negative")
    if mode == "constant" and not np.iterable(constant_values):
        before, after = (tuple(as_size(pair[side]) for pair in widths) for side in (0, 1))
        filler = as_tensor(constant_values, x.tensor.dtype)
        return deliver(x.tensor.apply(Pad, filler, before=before, after=after), None)
    if mode not in ("constant", "edge", "wrap", "reflect", "symmetric"):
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
        else:
            low, high = _margins(x, axis, before, after, mode)
            x = concatenate([low, x, high], axis)
    return deliver(x.tensor, None)


def _flat_unless(a: Any, axis: Any) -> TracedArray:
    x = as_array(a)
    return x.reshape(-1) if axis is None or x.ndim == 0 else x


@implements(np.take)
def take(a: Any, indices: Any, axis: Any = None) -> Any:
    x = _flat_unless(a, axis)
    return x[_along(0 if axis is None else as_axes(axis, x.ndim)[0], as_array(indices))]


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    x = _flat_unless(arr, axis)
    (axis,) = as_axes(axis or 0, x.ndim)
    key = (
        indices if a == axis else deliver(x.tensor.positions(a, I64), None) for a in range(x.ndim)
    )
    return x[tuple(key)]


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x = _flat_unless(a, axis).tensor
    (axis,) = as_axes(axis or 0, x.rank)
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    count = as_size(repeats)
    copies = x.reshape((*before, size, 1, *after)).broadcast_to((*before, size, count, *after))
    return deliver(copies.reshape((*before, size * count, *after)), None)


@implements(np.tile)
def tile(A: Any, reps: Any) -> Any:
    x, counts = as_tensor(A), operands.as_shape(reps)
    rank = max(x.rank, len(counts))
    axes = list(
        zip((1,) * (rank - len(counts)) + counts, (1,) * (rank - x.rank) + x.shape, strict=True)
    )
    copies = x.reshape([n for _, size in axes for n in (1, size)])
    copies = copies.broadcast_to([n for axis in axes for n in axis])
    return deliver(copies.reshape([count * size for count, size in axes]), None)


def _below_diagonal(x: TracedArray, k: Any) -> Any:
    rows, columns = (deliver(x.tensor.positions(axis, I64), None) for axis in (-2, -1))
    return columns - rows <= k


@implements(np.tril)
def tril(m: Any, k: Any = 0) -> Any:
    return where(_below_diagonal(x := as_array(m), k), x, x.dtype.type(0))


@implements(np.triu)
def triu(m: Any, k: Any = 0) -> Any:
    return where(_below_diagonal(x := as_array(m), k - 1), x.dtype.type(0), x)


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    x = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    line = deliver(as_tensor(x[..., : min(x.shape[-2:])]).positions(-1, I64), None)
    return x[..., line, line]


@implements(np.diag)
def diag(v: Any) -> Any:
    x = as_array(v)
    return diagonal(x) if x.ndim == 2 else tril(triu(np.broadcast_to(x, (*x.shape, *x.shape))))


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Any:
    windows = as_array(x)
    axes = as_axes(axis, windows.ndim)
    for along, length in zip(axes, map(operator.index, _listed(window_shape)), strict=True):
        count = windows.shape[along] - length + 1
        if count < 1:
            raise FusecError(f"a window of {length} is longer than axis {along}")
        windows = stack([windows[_along(along, slice(n, n + count))] for n in range(length)], -1)
    return windows


@implements(np.trace)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    return diagonal(a, offset, axis1, axis2).sum(-1)


@implements(np.cross)
def cross(a: Any, b: Any) -> Any:
    (ax, ay, az), (bx, by, bz) = (np.moveaxis(x, -1, 0) for x in (a, b))
    return stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx], -1)


@implements(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    x, y = as_array(a), as_array(b)
    if 0 in (x.ndim, y.ndim):
        return np.multiply(x, y, out=out)
    product = np.matmul(x, y) if y.ndim <= 2 else np.tensordot(x, y, ([-1], [-2]))
    return deliver(as_tensor(product), out)


@implements(np.inner)
def inner(a: Any, b: Any) -> Any:
    return np.tensordot(a, b, ([-1], [-1]))[()] if np.ndim(a) and np.ndim(b) else dot(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Any:
    return dot(as_array(a).ravel(), as_array(b).ravel())
