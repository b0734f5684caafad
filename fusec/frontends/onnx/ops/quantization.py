"""Quantised tensors. Their products are ordinary ones, of 32-bit integers."""

from typing import Any

from fusec.dialects.dtypes import F32, U8
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.nn.quantization import (
    centered,
    dequantized,
    quantized,
    quantized_dynamically,
    saturated,
    spread,
)
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import NARROW_TYPES, element_type
from fusec.frontends.onnx.narrow import Narrow, clamped
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import converts
from fusec.frontends.onnx.ops.windowed import conv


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
    narrow = zero.type if isinstance(zero, Narrow) else NARROW_TYPES.get(output_dtype)
    typed = narrow or zero
    dtype = typed.dtype if typed else element_type(output_dtype) if output_dtype else U8
    real = element_type(precision) if precision else scale.dtype if scale.dtype.is_float else F32
    q = quantized(c.sizes, x.cast(real), scale, zero, dtype, axis, block_size)
    return clamped(q, narrow) if narrow else q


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
    y = dequantized(c.sizes, x, scale, zero, axis, block_size)
    return y.cast(element_type(output_dtype) if output_dtype else scale.dtype)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(c: Context, x: Tensor) -> list[Tensor]:
    return quantized_dynamically(x)


@converts("MatMulInteger")
def integer_matmul(
    c: Context, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return matmul(c, centered(c.sizes, a, a_zero, -2), centered(c.sizes, b, b_zero, -1))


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
    operands = (
        centered(c.sizes, x, x_zero, 1),
        centered(c.sizes, weight, weight_zero, 0),
        *filter(None, [bias]),
    )
    return conv(c, *operands, **attributes)


@converts("QLinearMatMul")
def quantized_matmul(c: Context, *operands: Tensor) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = operands
    y = integer_matmul(c, a, b, a_zero, b_zero)
    factor = spread(c.sizes, a_scale, y, -2).widen() * spread(c.sizes, b_scale, y, -1).widen()
    factor = factor / spread(c.sizes, scale, y, -2).widen()
    return saturated(y.cast(factor.dtype) * factor, spread(c.sizes, zero, y, -2), zero.dtype)


@converts("QLinearConv")
def quantized_conv(c: Context, *operands: Tensor, **attributes: Any) -> Tensor:
    x, x_scale, x_zero, weight, weight_scale, weight_zero, scale, zero, *bias = operands
    y = integer_conv(c, x, weight, x_zero, weight_zero, *bias, **attributes)
    factor = x_scale.reshape(()) * spread(c.sizes, weight_scale, y, 1) / scale.reshape(())
    return saturated(y.cast(factor.dtype) * factor, zero.reshape(()), zero.dtype)
