"""The ops that onnxruntime's quantiser and its portable optimisations write."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, swapped
from fusec.dialects.nn.activations import Gelu, Sigmoid
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops import elementwise, norms, shapes, windowed
from fusec.frontends.onnx.ops import quantization as q
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.registry import converts
from fusec.frontends.onnx.ops.softmax import along_axis


def _biased(c: Context, x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else c.apply(ew.Add, x, bias)


@converts("com.microsoft.BiasGelu")
def bias_gelu(c: Context, x: Tensor, bias: Tensor) -> Tensor:
    return _biased(c, x, bias).apply(Gelu)


@converts("com.microsoft.FastGelu")
def fast_gelu(c: Context, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return _biased(c, x, bias).apply(Gelu, approximate="tanh")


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


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    c: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = _biased(c, c.apply(ew.Add, x, skip), bias)
    return [*norms.layer_norm(c, total, *filter(None, [gamma, beta]), epsilon=epsilon), total]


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
    factor = q.spread(c, a_scale, y, -1).widen() * q.spread(c, b_scale, y, -1).widen()
    return _biased(c, (y.cast(factor.dtype) * factor).cast(a_scale.dtype), bias)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(c: Context, a: Tensor, b: Tensor, b_scale: Tensor, *rest: Tensor) -> Tensor:
    a, a_scale, a_zero = q.quantize_dynamically(c, a)
    return integer_matmul_to_float(c, a, b, a_scale, b_scale, a_zero, *rest)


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
    y = _biased(c, q.integer_matmul(c, a, b, a_zero, b_zero), bias)
    factor = alpha * a_scale.reshape(()) * q.spread(c, b_scale, y, -1)
    if not quantized:
        return y.cast(factor.dtype) * factor
    scale, zero = quantized
    return q.saturated(y.cast(factor.dtype) * (factor / scale.reshape(())), zero, zero.dtype)


def _in_floats(
    function: Callable[..., Tensor], count: int, c: Context, *operands: Any, **attributes: Any
) -> Tensor:
    """The operands are `count` quantised tensors, as triples, and the result's scale and zero."""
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


_REAL_FORMS: dict[str, tuple[Callable[..., Tensor], int]] = {
    "Add": (lambda c, a, b: c.apply(ew.Add, a, b), 2),
    "Mul": (lambda c, a, b: c.apply(ew.Mul, a, b), 2),
    "Sigmoid": (lambda c, x: x.apply(Sigmoid), 1),
    "LeakyRelu": (elementwise.leaky_relu, 1),
    "Softmax": (_softmax, 1),
    "AveragePool": (windowed.average_pool, 1),
    "GlobalAveragePool": (windowed.global_average_pool, 1),
}
for _name, (_function, _count) in _REAL_FORMS.items():
    converts(f"com.microsoft.QLinear{_name}")(partial(_in_floats, _function, _count))


@converts("com.microsoft.QLinearConcat")
def quantized_concat(c: Context, scale: Tensor, zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    return _in_floats(shapes.concat, len(parts) // 3, c, *parts, scale, zero, axis=axis)
