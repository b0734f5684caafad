"""Quantised tensors. Their products are ordinary ones, of 32-bit integers."""

from typing import Any

from fusec.dialects.dtypes import F32, F64, I32, U8, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, replaced
from fusec.dialects.index import ceildiv
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import element_type
from fusec.frontends.onnx.ops.elementwise import clipped
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.ops.windowed import conv


def spread(c: Context, values: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shapes scales or zero points to broadcast with x. They are per tensor, axis or block."""
    if values.spec.size == 1:
        return values.reshape(())
    axis = axis_of(x, axis)
    if block_size:
        count = ceildiv(x.shape[axis], block_size)
        blocks = values.reshape(replaced(values.shape, axis, count, 1))
        blocks = blocks.broadcast_to(replaced(values.shape, axis, count, block_size))
        whole = blocks.reshape(replaced(values.shape, axis, count * block_size))
        values = narrowed(whole, axis, 0, x.shape[axis])
    elif values.rank == 1:
        values = values.along(axis, x.rank)
    c.sizes.align(x.shape, values.shape)
    return values


def centered(c: Context, x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    if not x.dtype.is_integer:
        raise FusecError(f"needs integers, got {x.spec}")
    return (
        x.cast(I32)
        if zero is None
        else x.cast(I32) - spread(c, zero, x, axis, block_size).cast(I32)
    )


def saturated(x: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Rounds to even, adds the zero point, and clamps. NaN becomes the least value."""
    if not dtype.is_integer:
        raise FusecError(f"cannot quantise to {dtype}")
    y = x.widen().apply(ew.Round).cast(F64 if dtype.bits > 16 else x.dtype.working)
    y = y if zero is None else y + zero.cast(y.dtype)
    low, high = dtype.limits
    return select(y > low, select(y < high, y, high), low).cast(dtype)


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(
    c: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else U8
    real = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else F32
    ratio = x.cast(real) / spread(c, scale, x, axis, block_size).cast(real)
    return saturated(ratio, zero and spread(c, zero, x, axis, block_size), dtype)


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(
    c: Context,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    factor = spread(c, scale, x, axis, block_size).widen()
    y = centered(c, x, zero, axis, block_size).cast(factor.dtype) * factor
    return y.cast(element_type(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(c: Context, x: Tensor) -> list[Tensor]:
    low = high = x.like(0)
    if x.spec.size != 0:
        low = clipped(x.reduce(reductions.Min, range(x.rank), keepdims=False), None, 0)
        high = clipped(x.max(range(x.rank)), 0, None)
    scale = select(high.equals(low), 1, (high - low) / 255)
    zero = saturated(-low / scale, None, U8)
    return [saturated(x / scale, zero, U8), scale, zero]


@converts("MatMulInteger")
def integer_matmul(
    c: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(c, centered(c, a, a_zero, -2), centered(c, b, b_zero, -1))


@converts("ConvInteger")
def integer_conv(
    c: Context,
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    operands = centered(c, x, x_zero, 1), centered(c, weight, weight_zero, 0), *filter(None, [bias])
    return conv(c, *operands, **attributes)


@converts("QLinearMatMul")
def quantized_matmul(c: Context, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    y = integer_matmul(c, a, b, a_zero, b_zero)
    factor = spread(c, a_scale, y, -2).widen() * spread(c, b_scale, y, -1).widen()
    factor = factor / spread(c, scale, y, -2).widen()
    return saturated(y.cast(factor.dtype) * factor, spread(c, zero, y, -2), zero.dtype)


@converts("QLinearConv")
def quantized_conv(c: Context, *operands: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = operands
    y = integer_conv(c, x, weight, x_zero, weight_zero, *bias, **attributes)
    factor = x_scale.reshape(()) * spread(c, weight_scale, y, 1) / scale.reshape(())
    return saturated(y.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)
