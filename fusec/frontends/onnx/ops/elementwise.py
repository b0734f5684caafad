"""Arithmetic, comparisons, casts and activations."""

import math
from functools import partial, reduce

import ml_dtypes

from fusec.dialects.dtypes import BOOL, F64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.arithmetic import clipped, truncated_quotient
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import AddN
from fusec.dialects.nn import activations
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.model import NARROW_TYPES, Unsupported, element_type
from fusec.frontends.onnx.narrow import Narrow, widened, wrapped
from fusec.frontends.onnx.ops.registry import converts

_SAME_NAMES = """Abs Acos Acosh Add And Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor Log
    Log1p Mul Neg Not Or Round Sign Sin Sinh Sqrt Sub Tan Tanh Xor"""
_DIRECT: dict[str, type[GraphOp]] = {
    **{name: ew.BY_NAME[name.lower()] for name in _SAME_NAMES.split()},
    **{f"Bitwise{name}": ew.BY_NAME[name.lower()] for name in ("And", "Or", "Xor", "Not")},
    "Equal": ew.Equal,
    "Less": ew.Less,
    "LessOrEqual": ew.LessEqual,
    "Greater": ew.Greater,
    "GreaterOrEqual": ew.GreaterEqual,
    "IsNaN": ew.IsNan,
    "Erf": ew.Erf,
    "Where": ew.Select,
    "Sum": AddN,
    "Sigmoid": activations.Sigmoid,
    "Softplus": activations.Softplus,
}


def _direct(op_class: type[GraphOp], c: Context, *operands: Tensor) -> Tensor:
    return c.apply(op_class, *operands)


for _name, _op_class in _DIRECT.items():
    converts(_name)(partial(_direct, _op_class))


@converts("Identity")
def identity(c: Context, x: Value = None) -> Value:
    return x


@converts("Cast")
def cast(c: Context, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "") -> Tensor:
    """Converts the elements. `saturate` and `round_mode` matter only to 8-bit floats."""
    return wrapped(x, NARROW_TYPES[to]) if to in NARROW_TYPES else widened(x).cast(element_type(to))


@converts("CastLike")
def cast_like(
    c: Context, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = ""
) -> Tensor:
    return wrapped(x, like.type) if isinstance(like, Narrow) else widened(x).cast(like.dtype)


@converts("BitCast")
def bit_cast(c: Context, x: Tensor, *, to: int) -> Tensor:
    dtype = element_type(to)
    if BOOL in (x.dtype, dtype) and dtype.numpy.itemsize == x.dtype.numpy.itemsize:
        return x.cast(dtype)
    return x.bitcast(dtype)


@converts("Div")
def divide(c: Context, a: Tensor, b: Tensor) -> Tensor:
    """Divides, and truncates a quotient of integers."""
    a, b = c.aligned(a, b)
    if a.dtype.is_float:
        return a / b
    return truncated_quotient(a, b)


@converts("Mod")
def modulo(c: Context, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return c.apply(ew.Fmod if fmod else ew.Remainder, a, b)


@converts("Pow")
def power(c: Context, base: Tensor, exponent: Tensor) -> Tensor:
    if base.dtype is exponent.dtype:
        return c.apply(ew.Pow, base, exponent)
    is_rounded = base.dtype.is_integer and exponent.dtype.is_float
    common = F64 if is_rounded else base.dtype.working
    return c.apply(ew.Pow, base.cast(common), exponent.cast(common)).cast(base.dtype)


@converts("BitShift")
def shift(c: Context, x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return c.apply({"LEFT": ew.ShiftLeft, "RIGHT": ew.ShiftRight}[direction], x, count)


@converts("Reciprocal")
def reciprocal(c: Context, x: Tensor) -> Tensor:
    return 1 / x


@converts("Max")
def greatest(c: Context, *operands: Tensor) -> Tensor:
    return reduce(partial(c.apply, ew.Maximum), operands)


@converts("Min")
def least(c: Context, *operands: Tensor) -> Tensor:
    return reduce(partial(c.apply, ew.Minimum), operands)


@converts("Mean")
def mean(c: Context, *operands: Tensor) -> Tensor:
    total = c.apply(AddN, *(x.widen() for x in operands))
    return (total / len(operands)).cast(operands[0].dtype)


@converts("IsInf")
def is_inf(c: Context, x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    if detect_negative and detect_positive:
        return x.apply(ew.IsInf)
    if detect_negative or detect_positive:
        return x.equals(math.inf if detect_positive else -math.inf)
    return c.builder.fill(False, BOOL, x.shape)


@converts("Clip")
def clip(c: Context, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """Clamps x. A bound that is left out is the largest number, so no infinity gets through."""
    if not x.dtype.is_float:
        return clipped(x, low, high)
    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    return clipped(x, -largest if low is None else low, largest if high is None else high)


@converts("Relu")
def relu(c: Context, x: Tensor) -> Tensor:
    return x.apply(activations.Relu) if x.dtype.is_float else x.apply(ew.Maximum, 0)


@converts("Gelu", "com.microsoft.Gelu")
def gelu(c: Context, x: Tensor, *, approximate: str = "none") -> Tensor:
    return x.apply(activations.Gelu, approximate=approximate)


@converts("LeakyRelu")
def leaky_relu(c: Context, x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return select(x < 0, x * alpha, x)


@converts("PRelu")
def parametric_relu(c: Context, x: Tensor, slope: Tensor) -> Tensor:
    return select(x < 0, c.apply(ew.Mul, x, slope), x)


@converts("Elu")
def elu(c: Context, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return select(x < 0, alpha * x.widen().apply(ew.BY_NAME["expm1"]), x.widen()).cast(x.dtype)


@converts("Selu")
def selu(
    c: Context, x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805
) -> Tensor:
    return (gamma * elu(c, x.widen(), alpha=alpha)).cast(x.dtype)


@converts("HardSigmoid")
def hard_sigmoid(c: Context, x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clipped(x.widen() * alpha + beta, 0, 1).cast(x.dtype)


@converts("Softsign")
def softsign(c: Context, x: Tensor) -> Tensor:
    return x / (1 + abs(x))


@converts("ThresholdedRelu")
def thresholded_relu(c: Context, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return select(x > alpha, x, 0)


@converts("Shrink")
def shrink(c: Context, x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = x.widen() if x.dtype.is_float else x.cast(F64)
    return select(wide < -lambd, wide + bias, select(wide > lambd, wide - bias, 0)).cast(x.dtype)


@converts("Dropout")
def dropout(
    c: Context,
    x: Tensor,
    ratio: Tensor | float = 0.5,
    training: Tensor | None = None,
    *,
    seed: int = 0,
) -> list[Tensor]:
    if not x.dtype.is_float:
        raise FusecError(f"takes floats, got {x.spec}")
    is_training = training is not None and c.number(training)
    if is_training and (not isinstance(ratio, Tensor) or c.number(ratio) != 0):
        raise Unsupported("unsupported ops: Dropout in training mode")
    return [x, c.builder.fill(True, BOOL, x.shape)]
