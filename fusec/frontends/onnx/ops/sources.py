"""Tensors made from attributes and sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, F64, I64, U32, U64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import above_diagonal, picked, triangle
from fusec.dialects.graph.positions import from_the_front
from fusec.dialects.index import Expr, Index, ceildiv
from fusec.dialects.nn.labels import OneHot
from fusec.dialects.nn.masks import RandomBits
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import TYPE_CODES, Unsupported, Weight, element_type
from fusec.frontends.onnx.ops.registry import converts
from fusec.frontends.onnx.statics import Unknown


@converts("Constant")
def constant(c: Context, **attributes: Any) -> Tensor:
    ((kind, value),) = attributes.items()
    if isinstance(value, Weight):
        return c.weight(value)
    if "string" in kind:
        raise Unsupported("unsupported types: string")
    return c.constant(np.array(value, np.float32 if "float" in kind else np.int64))


@converts("ConstantOfShape")
def constant_of_shape(c: Context, shape: Tensor, *, value: Weight | None = None) -> Tensor:
    if value is not None and value.packed:
        raise Unsupported(f"unsupported types: {value.packed[0].name} in ConstantOfShape")
    element = np.zeros((), np.float32) if value is None else value.read()
    dtype = BY_NUMPY_NAME[element.dtype.name]
    return c.builder.fill(element.item(), dtype, tuple(c.indices(shape)))


@converts("Shape")
def shape_of(c: Context, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    sizes = x.shape[start:end]
    return c.literal(list(sizes), Spec((len(sizes),), I64))


@converts("Size")
def size_of(c: Context, x: Tensor) -> Tensor:
    return c.literal([x.spec.size], Spec((), I64))


@converts("RandomNormal")
def random_normal(
    c: Context,
    *,
    shape: Sequence[Index],
    dtype: int = 1,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """Draws normal noise by the Box-Muller transform."""
    wanted, bits = element_type(dtype), Spec(tuple(shape), U32)
    first, second = (
        (c.seed(seed).apply(RandomBits, spec=bits).cast(wanted.working) + 0.5) * 2.0**-32
        for _ in range(2)
    )
    normal = (-2 * first.apply(ew.Log)).sqrt() * (math.tau * second).apply(ew.BY_NAME["cos"])
    return (normal * scale + mean).cast(wanted)


@converts("RandomNormalLike")
def random_normal_like(c: Context, x: Tensor, *, dtype: int = 0, **moments: float) -> Tensor:
    return random_normal(c, shape=x.shape, dtype=dtype or TYPE_CODES[x.dtype], **moments)


def _whole(number: Any) -> Any:
    """Returns a number or a size as an `Index`, or None if it is not one."""
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    return None if isinstance(number, Unknown) else number


def _range_length(c: Context, start: Tensor, limit: Tensor, delta: Tensor) -> Index:
    if c.known(delta) is None:
        c.check(delta.apply(ew.NotEqual, 0), "the step cannot be 0")
    if start.dtype.is_float:
        count = ((limit.cast(F64) - start.cast(F64)) / delta.cast(F64)).apply(ew.Ceil)
        return flow.size_from(count.apply(ew.Maximum, 0))
    low, high = select(delta > 0, start, limit), select(delta > 0, limit, start)
    # Only an unsigned integer holds every distance between two signed ones.
    distance, stride = high.cast(U64) - low.cast(U64), abs(delta.cast(I64)).cast(U64)
    return flow.size_from(select(low < high, (distance - 1).apply(ew.FloorDiv, stride) + 1, 0))


@converts("Range")
def arange(
    c: Context, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    first, last, step = map(c.scalar, (start, limit, delta))
    if step == 0:
        raise FusecError("the step cannot be 0")
    dtype, operands = start.dtype, [x.widen().reshape(()) for x in (start, limit, delta)]
    if all(isinstance(each, int | float) for each in (first, last, step)) and dtype.is_float:
        count: Index = max(math.ceil((last - first) / step), 0)
    elif None in (whole := [*map(_whole, (first, last, step))]) or isinstance(step, Expr):
        count = c.once(("range", first, last, step), lambda: _range_length(c, *operands))
    else:
        distance = whole[1] - whole[0] if step > 0 else whole[0] - whole[1]
        if c.sizes.is_bound(distance):
            distance = c.sizes.named(c.sizes.maximum(distance, 0))
        is_any = c.sizes.holds(distance, is_usual=True)
        count = ceildiv(distance, abs(int(step))) if is_any else 0
    values = c.iota(c.sizes.resolved(count), dtype.working)
    values = values if step == 1 else values * operands[2]
    return (values if first == 0 else values + operands[0]).cast(dtype)


@converts("EyeLike")
def eye_like(c: Context, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return above_diagonal(x).equals(k).cast(element_type(dtype) if dtype else x.dtype)


@converts("Trilu")
def trilu(c: Context, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return triangle(x, 0 if k is None else k.reshape(()), bool(upper))


@converts("OneHot")
def one_hot(c: Context, labels: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    (count,) = c.indices(depth.cast(I64))
    labels = from_the_front(labels.cast(I64), count)
    off, on = (picked(values, 0, at) for at in (0, 1))
    return c.builder.op(OneHot, labels, on, off, depth=count, axis=axis)
