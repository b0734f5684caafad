"""The ops that onnxruntime's quantiser and its portable optimisations write."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, swapped
from fusec.dialects.index import product
from fusec.dialects.nn.activations import Gelu, Sigmoid
from fusec.dialects.nn.quantization import quantized_dynamically, saturated, spread
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.ops import elementwise, recurrent, shapes, windowed
from fusec.frontends.onnx.ops import quantization as q
from fusec.frontends.onnx.ops.linear import gemm, matmul
from fusec.frontends.onnx.ops.registry import CONVERTERS, converts
from fusec.frontends.onnx.ops.softmax import along_axis


def biased(c: Context, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else c.apply(ew.Add, x, bias)


@converts("com.microsoft.BiasGelu")
def bias_gelu(c: Context, x: Tensor, bias: Tensor) -> Tensor:
    return biased(c, x, bias).apply(Gelu)


@converts("com.microsoft.FastGelu")
def fast_gelu(c: Context, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return biased(c, x, bias).apply(Gelu, approximate="tanh")


@converts("com.microsoft.QuickGelu")
def quick_gelu(c: Context, x: Tensor, *, alpha: float = 1.702) -> Tensor:
    return x * (x * alpha).apply(Sigmoid)


@converts("com.microsoft.FusedMatMul")
def fused_matmul(
    c: Context,
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    a, b = (moved(x, 0, x.rank - 2) if on else x for x, on in ((a, transBatchA), (b, transBatchB)))
    return matmul(c, swapped(a) if transA else a, swapped(b) if transB else b) * alpha


def _activated(c: Context, x: Tensor, name: str, numbers: Mapping[str, float]) -> list[Value]:
    return CONVERTERS[name](c, [x], numbers) if name else [x]


@converts("com.microsoft.FusedConv")
def fused_conv(
    c: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **geometry: Any,
) -> list[Value]:
    y = biased(c, windowed.conv(c, x, weight, *filter(None, [bias]), **geometry), addend)
    if activation == "Clip":
        return [clipped(y, *activation_params)]
    return _activated(
        c, y, activation, dict(zip(("alpha", "beta"), activation_params, strict=False))
    )


@converts("com.microsoft.FusedGemm")
def fused_gemm(
    c: Context, *operands: Tensor, activation: str = "", **attributes: Any
) -> list[Value]:
    own = [name for name in attributes if name.startswith("activation_")]
    numbers = {name.removeprefix("activation_"): attributes.pop(name) for name in own}
    return _activated(c, gemm(c, *operands, **attributes), activation, numbers)


@converts("com.microsoft.MatMulIntegerToFloat")
def integer_matmul_to_float(
    c: Context,
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    y = q.integer_matmul(c, a, b, a_zero, b_zero)
    factor = spread(c.sizes, a_scale, y, -1).widen() * spread(c.sizes, b_scale, y, -1).widen()
    return biased(c, (y.cast(factor.dtype) * factor).cast(a_scale.dtype), bias)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(c: Context, a: Tensor, b: Tensor, b_scale: Tensor, *rest: Tensor) -> Tensor:
    a, a_scale, a_zero = quantized_dynamically(a)
    return integer_matmul_to_float(c, a, b, a_scale, b_scale, a_zero, *rest)


@converts("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(c: Context, *operands: Any, **attributes: Any) -> list[Tensor]:
    """Converts an LSTM whose weights are transposed, with a scale per direction or column."""
    x, weights, recurrences, *rest, w_scale, w_zero, r_scale, r_zero = operands

    def real(stored: Tensor, *numbers: Tensor) -> Tensor:
        rows = (each.reshape((each.shape[0], 1, product(each.shape[1:]))) for each in numbers)
        return swapped(q.dequantize(c, stored, *rows))

    def rounded(x: Tensor) -> Tensor:
        return q.dequantize(c, *quantized_dynamically(x))

    reals = real(weights, w_scale, w_zero), real(recurrences, r_scale, r_zero)
    return recurrent.lstm(c, x, *reals, *rest, rounded=rounded, **attributes)


@converts("com.microsoft.QGemm")
def quantized_gemm(
    c: Context,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    bias: Tensor | None = None,
    *quantized: Tensor,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = swapped(a) if transA else a, swapped(b) if transB else b
    y = biased(c, q.integer_matmul(c, a, b, a_zero, b_zero), bias)
    factor = alpha * a_scale.reshape(()) * spread(c.sizes, b_scale, y, -1)
    if not quantized:
        return y.cast(factor.dtype) * factor
    scale, zero = quantized
    return saturated(y.cast(factor.dtype) * (factor / scale.reshape(())), zero, zero.dtype)


def _in_floats(
    function: Callable[..., Tensor], count: int, c: Context, *operands: Any, **attributes: Any
) -> Tensor:
    """Dequantises the operands, applies the function, and quantises its result.

    The operands are `count` triples of a tensor, its scale and its zero point, and then the
    result's scale and zero point.
    """
    reals = [q.dequantize(c, *operands[at : at + 3]) for at in range(0, 3 * count, 3)]
    if is_last := attributes.pop("channels_last", 0):
        reals = [moved(x, x.rank - 1, 1) for x in reals]
    y = function(c, *reals, **attributes)
    y = moved(y, 1, y.rank - 1) if is_last else y
    scale, zero, *_ = *operands[3 * count :], operands[0].like(0)
    return q.quantize(c, y, scale, zero)


def _softmax(c: Context, x: Tensor, *, opset: int, axis: int = -1) -> Tensor:
    c.opset = opset
    return along_axis("Softmax", c, x, axis=axis)


_IN_FLOATS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "Add": (lambda c, a, b: c.apply(ew.Add, a, b), 2),
    "Mul": (lambda c, a, b: c.apply(ew.Mul, a, b), 2),
    "Sigmoid": (lambda c, x: x.apply(Sigmoid), 1),
    "LeakyRelu": (elementwise.leaky_relu, 1),
    "Softmax": (_softmax, 1),
    "AveragePool": (windowed.average_pool, 1),
    "GlobalAveragePool": (windowed.global_average_pool, 1),
}
for _name, (_function, _count) in _IN_FLOATS.items():
    converts(f"com.microsoft.QLinear{_name}")(partial(_in_floats, _function, _count))


@converts("com.microsoft.QLinearWhere")
def quantized_where(c: Context, condition: Tensor, *operands: Tensor) -> Tensor:
    return _in_floats(lambda c, a, b: c.apply(ew.Select, condition, a, b), 2, c, *operands)


@converts("com.microsoft.QLinearConcat")
def quantized_concat(c: Context, scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return _in_floats(shapes.concat, len(parts) // 3, c, *parts, scale, zero, axis=axis)
