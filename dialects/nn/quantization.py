"""Affine quantisation, in which an integer q stands for `(q - zero) * scale`."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fusec.dialects.dtypes import I8, I32, U8, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.base import require_kind
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.moves import narrowed, repeated, replaced
from fusec.dialects.index import Indices, ceildiv
from fusec.dialects.op import INTEGER, param
from fusec.dialects.solver import Solver
from fusec.dialects.tensors import Spec, broadcast_index, normalize_axes


def broadcastable(values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shapes scales or zero points to broadcast with x. They are per tensor, axis or block."""
    if values.spec.size == 1:
        return values.reshape(())
    (axis,) = normalize_axes([axis], x.rank)
    if not block_size:
        return values.along(axis, x.rank) if values.rank == 1 else values
    if values.rank != x.rank:
        raise FusecError(f"the scales and zero points of blocks of {x.spec} need its rank")
    count = ceildiv(x.shape[axis], block_size)
    whole = repeated(values.reshape(replaced(values.shape, axis, count)), axis, block_size)
    return narrowed(whole, axis, 0, x.shape[axis])


def spread(sizes: Solver, values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Does `broadcastable`, and makes the sizes that must agree equal."""
    values = broadcastable(values, x, axis, block_size)
    sizes.align(x.shape, values.shape)
    return values


class Scaled(Composite):
    """The operands are a tensor, a scale, and a zero point that may be left out.

    A scale or zero point has one element, is a vector along `axis`, or has the tensor's rank and
    broadcasts. With a `block_size`, it has an entry for each block of that many along `axis`.
    """

    arity = range(2, 4)
    kinds: ClassVar[str]
    axis = param(INTEGER, 1)
    block_size = param(INTEGER, 0)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, scale, *zero = operands
        require_kind(self.kinds, x)
        require_kind(ew.FLOATS, scale)
        for each in zero:
            require_kind(ew.INTEGERS, each)
        if self.block_size < 0:
            raise FusecError(f"'block_size' cannot be negative, got {self.block_size}")
        (result,) = super().infer(*operands)
        if result.shape != x.shape:
            raise FusecError(f"the scale and zero point must broadcast to {x}")
        return [result]

    def parameter_index(self, operand: int, index: Indices) -> Indices:
        """Returns where the scale or the zero point of one element is."""
        spec = self.operand_specs[operand]
        if spec.size == 1:
            return (0,) * spec.rank
        if self.block_size:
            index = replaced(index, self.axis, index[self.axis] // self.block_size)
        return broadcast_index((index[self.axis],) if spec.rank == 1 else index, spec.shape)

    def beside(self, x: Tensor, values: Tensor) -> Tensor:
        return broadcastable(values, x, self.axis, self.block_size)


class Dequantize(Scaled):
    """`(q - zero) * scale`, in the scale's working type."""

    name = "nn.dequantize"
    kinds = ew.INTEGERS

    def centered(self, *operands: Tensor) -> Tensor:
        """Returns `q - zero`, as `i32`."""
        q, _, *zero = operands
        return q.cast(I32) - self.beside(q, *zero).cast(I32) if zero else q.cast(I32)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        scale = self.beside(*operands[:2]).widen()
        return [self.centered(*operands).cast(scale.dtype) * scale]


class Quantize(Scaled):
    """`round(x / scale) + zero`, clamped to the declared integer type.

    The division is in the type of x. Ties round to even, and NaN becomes the least value.
    """

    name = "nn.quantize"
    kinds = ew.FLOATS
    declares_type = True

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x = operands[0]
        scale, *zero = (self.beside(x, each) for each in operands[1:])
        return [saturated(x / scale.cast(x.dtype), zero[0] if zero else None, self.spec.dtype)]


def centered(
    sizes: Solver, x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0
) -> Tensor:
    """Returns the integers less their zero points, as `i32`."""
    if not x.dtype.is_integer:
        raise FusecError(f"needs integers, got {x.spec}")
    return (
        x.cast(I32)
        if zero is None
        else x.cast(I32) - spread(sizes, zero, x, axis, block_size).cast(I32)
    )


def saturated(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds to even, adds the zero point, and clamps. NaN becomes the least value."""
    if not dtype.is_integer:
        raise FusecError(f"cannot quantise to {dtype}")
    if zero is not None and zero.dtype is not dtype:
        raise FusecError(f"a zero point for {dtype} cannot be {zero.spec}")
    return x.apply(ew.Saturate, x.builder.fill(0, dtype) if zero is None else zero)


def _aligned(
    sizes: Solver, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> list[Tensor]:
    """Returns the scale and any zero point, having made their sizes agree with those of x."""
    given = [scale] if zero is None else [scale, zero]
    for values in given:
        spread(sizes, values, x, axis, block_size)
    return given


def quantized(
    sizes: Solver,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: DType,
    axis: int,
    block_size: int = 0,
) -> Tensor:
    """Returns the integers that stand for x. The division by the scale is in the type of x."""
    scale = scale if scale.dtype.is_float else scale.cast(x.dtype)
    given = _aligned(sizes, x, scale, zero, axis, block_size)
    return x.apply(Quantize, *given, spec=Spec(x.shape, dtype), axis=axis, block_size=block_size)


def dequantized(
    sizes: Solver, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int = 0
) -> Tensor:
    """Returns the numbers that the integers stand for, in the scale's working type."""
    given = _aligned(sizes, x, scale, zero, axis, block_size)
    return x.apply(Dequantize, *given, axis=axis, block_size=block_size)


def rounded_in_blocks(x: Tensor, block_size: int) -> Tensor:
    """Returns x rounded to `i8` times a scale for each block of its last axis.

    The largest magnitude in a block becomes 127. A block with NaN or an infinity becomes NaN.
    """
    *others, length = x.shape
    count = ceildiv(length, block_size)
    blocks = x.widen().pad_last(count * block_size - length, 0)
    blocks = blocks.reshape((*others, count, block_size))
    largest = abs(blocks).max([-1], keepdims=True)
    # The reciprocal of a subnormal scale could overflow.
    least = 127 * float(np.finfo(blocks.dtype.numpy).tiny)
    largest = select(largest > 0, largest.apply(ew.Maximum, least), largest)
    q = saturated(blocks * select(largest > 0, 127 / largest, 0), None, I8)
    q = narrowed(q.reshape((*others, count * block_size)), -1, 0, length)
    scale = (largest / 127).reshape((*others, count))
    return q.apply(Dequantize, scale, axis=-1, block_size=block_size)


def quantized_dynamically(x: Tensor) -> list[Tensor]:
    """Returns x as `u8`, and the scale and zero point that span its values and 0."""
    low = high = x.like(0)
    if x.spec.size != 0:
        low = clipped(x.reduce(reductions.Min, range(x.rank), keepdims=False), None, 0)
        high = clipped(x.max(range(x.rank)), 0, None)
    scale = select(high.equals(low), 1, (high - low) / 255)
    zero = saturated(-low / scale, None, U8)
    return [saturated(x / scale, zero, U8), scale, zero]


OPS = (Dequantize, Quantize)
