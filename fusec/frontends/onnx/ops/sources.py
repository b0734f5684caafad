"""Tensors made from attributes and sizes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BY_NUMPY_NAME, I64, U32
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import above_diagonal, picked
from fusec.dialects.index import Expr, Index, ceildiv
from fusec.dialects.nn.labels import OneHot
from fusec.dialects.nn.masks import RandomBits
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import ELEMENT_TYPES, Unsupported, Weight, element_type
from fusec.frontends.onnx.ops.registry import converts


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
    """By Box and Muller's method."""
    wanted, bits = element_type(dtype), Spec(tuple(shape), U32)
    first, second = (
        (c.seed(seed).apply(RandomBits, spec=bits).cast(wanted.working) + 0.5) * 2.0**-32
        for _ in range(2)
    )
    normal = (-2 * first.apply(ew.Log)).sqrt() * (math.tau * second).apply(ew.BY_NAME["cos"])
    return (normal * scale + mean).cast(wanted)


@converts("RandomNormalLike")
def random_normal_like(c: Context, x: Tensor, *, dtype: int = 0, **moments: float) -> Tensor:
    code = dtype or next(code for code, each in ELEMENT_TYPES.items() if each is x.dtype)
    return random_normal(c, shape=x.shape, dtype=code, **moments)


def _whole(number: Index | float) -> Index | None:
    if isinstance(number, float):
        return int(number) if number.is_integer() else None
    return number


@converts("Range")
def arange(
    c: Context, start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1
) -> Tensor:
    if (step := c.number(delta)) == 0:
        raise FusecError("the step cannot be 0")
    first, last, whole_step = map(_whole, (c.scalar(start), c.scalar(limit), step))
    if first is None or last is None or whole_step is None:
        count: Index = max(math.ceil((c.number(limit) - c.number(start)) / step), 0)
    else:
        distance = last - first if step > 0 else first - last
        is_any = c.sizes.holds(distance, checked=isinstance(distance, Expr))
        count = ceildiv(distance, abs(int(step))) if is_any else 0
    values = c.iota(count, start.dtype.working)
    if step != 1:
        values = values * step
    return (values if first == 0 else values + start.widen().reshape(())).cast(start.dtype)


@converts("EyeLike")
def eye_like(c: Context, x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return above_diagonal(x).equals(k).cast(element_type(dtype) if dtype else x.dtype)


@converts("Trilu")
def triangle(c: Context, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonals, edge = above_diagonal(x), 0 if k is None else k.reshape(())
    return select(diagonals < edge if upper else diagonals > edge, 0, x)


@converts("OneHot")
def one_hot(c: Context, labels: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count = c.scalar(depth) if depth.dtype.is_integer else int(c.number(depth))
    labels = labels.cast(I64)
    labels = select(labels < 0, labels + count, labels)
    off, on = (picked(values, 0, at) for at in (0, 1))
    return c.builder.op(OneHot, labels, on, off, depth=count, axis=axis)
