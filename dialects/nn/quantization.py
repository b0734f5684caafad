"""Affine quantisation, in which an integer q stands for `(q - zero) * scale`."""

from fusec.dialects.dtypes import F64, I32, U8, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, repeated, replaced
from fusec.dialects.index import ceildiv
from fusec.dialects.solver import Solver
from fusec.dialects.tensors import normalize_axes


def spread(sizes: Solver, values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shapes scales or zero points to broadcast with x. They are per tensor, axis or block."""
    if values.spec.size == 1:
        return values.reshape(())
    (axis,) = normalize_axes([axis], x.rank)
    if block_size:
        count = ceildiv(x.shape[axis], block_size)
        whole = repeated(values.reshape(replaced(values.shape, axis, count)), axis, block_size)
        values = narrowed(whole, axis, 0, x.shape[axis])
    elif values.rank == 1:
        values = values.along(axis, x.rank)
    sizes.align(x.shape, values.shape)
    return values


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
    y = x.widen().apply(ew.Round).cast(F64 if dtype.bits > 16 else x.dtype.working)
    y = y if zero is None else y + zero.cast(y.dtype)
    low, high = dtype.limits
    return select(y > low, select(y < high, y, high), low).cast(dtype)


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
    ratio = x / spread(sizes, scale, x, axis, block_size).cast(x.dtype)
    return saturated(ratio, zero and spread(sizes, zero, x, axis, block_size), dtype)


def dequantized(
    sizes: Solver, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int = 0
) -> Tensor:
    """Returns the numbers that the integers stand for, in the scale's working type."""
    factor = spread(sizes, scale, x, axis, block_size).widen()
    return centered(sizes, x, zero, axis, block_size).cast(factor.dtype) * factor


def quantized_dynamically(x: Tensor) -> list[Tensor]:
    """Returns x as `u8`, and the scale and zero point that span its values and 0."""
    low = high = x.like(0)
    if x.spec.size != 0:
        low = clipped(x.reduce(reductions.Min, range(x.rank), keepdims=False), None, 0)
        high = clipped(x.max(range(x.rank)), 0, None)
    scale = select(high.equals(low), 1, (high - low) / 255)
    zero = saturated(-low / scale, None, U8)
    return [saturated(x / scale, zero, U8), scale, zero]
