"""Pointwise ops. As in torch, each works in f32 or wider and rounds once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusec._private.aot_autograd import inductor_prims
from fusec.dialects.dtypes import BOOL, F16, F32, F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.arithmetic import truncated_quotient
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.nn import activations
from fusec.dialects.nn.masks import Dropout
from fusec.frontends.torch.nodes import map_nodes
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.seeds import seeded_dropout
from fusec.frontends.torch.values import DTYPES, example, value_of

_SAME_NAME = """abs neg sqrt exp exp2 expm1 log log2 log10 log1p erf sin cos tan asin acos atan
atan2 sinh cosh tanh asinh acosh atanh maximum minimum""".split()  # noqa: SIM905
_DIRECT: dict[str, type[GraphOp]] = {
    **{name: ew.BY_NAME[name] for name in _SAME_NAME},
    **{f"bitwise_{name}.Tensor|Scalar": ew.BY_NAME[name] for name in ("and", "or", "xor")},
    "bitwise_not": ew.Not,
    "copysign.Tensor|Scalar": ew.BY_NAME["copysign"],
    "div.Tensor|Scalar": ew.Div,
    "true_divide.Tensor": ew.Div,
    "prims::div": ew.Div,
    "pow.Tensor_Tensor|Scalar": ew.Pow,
}


def _direct(op: type[GraphOp], site: Site, *operands: Operand) -> Tensor:
    return site.builder.op(op, *map(site.operand, operands))


def _rounding(op: type[GraphOp], site: Site, x: Tensor) -> Tensor:
    return x.apply(op) if x.dtype.is_float else x


def _division_operands(site: Site, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    is_safe = site.spec.dtype.is_float or (isinstance(b, int) and site.spec.dtype.round(b) != 0)
    require(is_safe, "dividing an integer by zero must raise an error")
    return site.operand(a, site.spec.dtype), site.operand(b, site.spec.dtype)


def _remainder(op: type[GraphOp], site: Site, a: Operand, b: Operand) -> Tensor:
    return _direct(op, site, *_division_operands(site, a, b))


def _comparison(op: type[GraphOp], site: Site, a: Operand, b: Operand) -> Tensor:
    given = map_nodes(site.node.args, value_of)
    examples: Any = [example(x) if isinstance(x, torch.SymInt) else x for x in given]
    common = DTYPES.get(torch.result_type(*examples))
    require(common, "fusec has no complex numbers")
    return site.operand(a, common).apply(op, site.operand(b, common))


def _logical(op: type[GraphOp], site: Site, *operands: Tensor) -> Tensor:
    return site.builder.op(op, *(x.cast(BOOL) for x in operands))


def _classification(op: type[GraphOp], site: Site, x: Tensor) -> Tensor:
    return x.apply(op) if x.dtype.is_float else site.builder.fill(False, BOOL, x.shape)


def _activation(op: type[GraphOp], site: Site, x: Tensor) -> Tensor:
    return x.cast(site.spec.dtype).apply(op)


_FAMILIES: dict[Callable[..., Tensor], dict[str, type[GraphOp]]] = {
    _direct: _DIRECT,
    _rounding: {name: ew.BY_NAME[name] for name in ("floor", "ceil", "round", "trunc")},
    _remainder: {"fmod.Tensor|Scalar": ew.Fmod},
    _comparison: {f"{op.name.removeprefix('graph.')}.Tensor|Scalar": op for op in ew.COMPARISONS},
    _logical: {f"logical_{name}": ew.BY_NAME[name] for name in ("and", "or", "xor", "not")},
    _classification: {"isnan": ew.IsNan, "isinf": ew.IsInf},
    _activation: {"sigmoid": activations.Sigmoid, "silu": activations.Silu},
}
for _family, _members in _FAMILIES.items():
    for _name, _op in _members.items():
        converts(_name)(partial(_family, _op))


def _scaled(site: Site, x: Operand, alpha: Operand) -> Tensor:
    return site.operand(x) if alpha == 1 else mul(site, x, alpha)


@converts("add.Tensor|Scalar")
def add(site: Site, a: Operand, b: Operand, alpha: Operand) -> Tensor:
    dtype = site.spec.dtype
    if alpha == 1 and all(isinstance(x, Tensor) and x.dtype is dtype for x in (a, b)):
        # Without casts around it, the named fusions see a 16-bit addition too.
        return site.operand(a, dtype).apply(ew.Or if dtype is BOOL else ew.Add, b)
    return site.operand(a).apply(ew.Or if dtype is BOOL else ew.Add, _scaled(site, b, alpha))


@converts("sub.Tensor|Scalar")
def sub(site: Site, a: Operand, b: Operand, alpha: Operand) -> Tensor:
    return site.operand(a) - _scaled(site, b, alpha)


@converts("mul.Tensor|Scalar")
def mul(site: Site, a: Operand, b: Operand) -> Tensor:
    return _direct(ew.And if site.spec.dtype is BOOL else ew.Mul, site, a, b)


@converts(inductor_prims.fma)
def fma(site: Site, a: Operand, b: Operand, c: Operand) -> Tensor:
    """Converts what Dynamo makes of `add_` with a tensor for `alpha`. Eager rounds the product."""
    return add(site, mul(site, a, b), c, 1)


@converts("div.Tensor_mode|Scalar_mode")
def div(site: Site, a: Operand, b: Operand, mode: str | None) -> Tensor:
    if mode is None:
        return _direct(ew.Div, site, a, b)
    require(site.spec.dtype.working is site.spec.dtype, "torch rounds its steps to 16 bits")
    if mode == "floor":
        return _remainder(ew.FloorDiv, site, a, b)
    if site.spec.dtype.is_float:
        return _direct(ew.Div, site, a, b).apply(ew.BY_NAME["trunc"])
    return truncated_quotient(*_division_operands(site, a, b))


@converts("remainder.Tensor|Scalar")
def remainder(site: Site, a: Tensor, b: Operand) -> Tensor:
    """Converts `remainder`. A zero has the dividend's sign, where NumPy's has the divisor's."""
    y = _remainder(ew.Remainder, site, a, b)
    if not y.dtype.is_float:
        return y
    return select(y.equals(0), y.apply(ew.BY_NAME["copysign"], site.operand(a)), y)


@converts("reciprocal")
def reciprocal(site: Site, x: Tensor) -> Tensor:
    return 1 / site.operand(x)


@converts("rsqrt")
def rsqrt(site: Site, x: Tensor) -> Tensor:
    return 1 / site.operand(x).sqrt()


@converts("sign")
def sign(site: Site, x: Tensor) -> Tensor:
    """Converts `sign`, which is 0 at NaN."""
    return x if x.dtype is BOOL else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


_POWERS: dict[Operand, Callable[[Tensor], Tensor]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.sqrt(),
    -0.5: lambda x: 1 / x.sqrt(),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
"""The exponents that torch treats apart."""


@converts("pow.Tensor_Scalar")
def power(site: Site, x: Tensor, exponent: Operand) -> Tensor:
    require(x.dtype is not BOOL, "torch traces another type than it gives")
    is_plain_root = site.spec.dtype is F16 and exponent in (0.5, -0.5)
    if exponent in _POWERS and not is_plain_root:
        return _POWERS[exponent](site.operand(x))
    return _direct(ew.Pow, site, x, exponent)


@converts("where.self")
def where(site: Site, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return select(condition.cast(BOOL), a.cast(site.spec.dtype), b.cast(site.spec.dtype))


@converts("clamp.|Tensor", "hardtanh")
def clamp(site: Site, x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """Converts `clamp`.

    Of two equal zeros it gives x if the bound is a number, and else the bound.
    """
    for op, bound in (ew.Maximum, low), (ew.Minimum, high):
        if bound is not None:
            x = _direct(op, site, *((x, bound) if isinstance(bound, Tensor) else (bound, x)))
    return x


@converts("clamp_min.|Tensor")
def clamp_min(site: Site, x: Tensor, low: Operand) -> Tensor:
    return clamp(site, x, low, None)


@converts("clamp_max.|Tensor")
def clamp_max(site: Site, x: Tensor, high: Operand) -> Tensor:
    return clamp(site, x, None, high)


@converts("relu")
def relu(site: Site, x: Tensor) -> Tensor:
    return x.apply(activations.Relu) if x.dtype.is_float else x.apply(ew.Maximum, 0)


@converts("threshold_backward")
def threshold_backward(site: Site, dy: Tensor, x: Tensor, threshold: Operand) -> Tensor:
    if threshold == 0 and dy.spec == x.spec and x.dtype.is_float:
        return dy.apply(activations.ReluGrad, x, passes_nan=True)
    return select(x.apply(ew.LessEqual, threshold), 0, dy)


@converts("gelu")
def gelu(site: Site, x: Tensor, approximate: str) -> Tensor:
    return x.apply(activations.Gelu, approximate=approximate)


@converts("gelu_backward")
def gelu_backward(site: Site, dy: Tensor, x: Tensor, approximate: str) -> Tensor:
    return site.operand(dy).apply(activations.GeluGrad, site.operand(x), approximate=approximate)


@converts("_to_copy", "prims::convert_element_type", "clone", "lift_fresh_copy")
def copy(site: Site, x: Tensor, *_: Any) -> Tensor:
    """Converts a copy to its operand, since a part lays its results out as torch expects."""
    require(not site.node.kwargs.get("pin_memory"), "fusec does not pin memory")
    is_rounded_twice = x.dtype is F64 and site.spec.dtype.working is F32
    return x.cast(F32) if is_rounded_twice else x


@converts("copy", "copy_")
def overwritten(site: Site, destination: Tensor, source: Operand, *_: Any) -> Tensor:
    return site.operand(source, destination.dtype).broadcast_to(destination.shape)


@converts(seeded_dropout)
def dropout(site: Site, x: Tensor, seed: Tensor, rate: float) -> list[Tensor]:
    """Converts dropout.

    torch multiplies by the mask, so a NaN or an infinity that is dropped gives NaN.
    """
    _, mask = site.builder.results(Dropout, x, seed, rate=rate)
    return [dropout_backward(site, x, mask, 1 / (1 - rate) if rate < 1 else 0), mask]


@converts("native_dropout_backward")
def dropout_backward(site: Site, dy: Tensor, mask: Tensor, scale: Operand) -> Tensor:
    return site.operand(dy) * select(mask.cast(BOOL), site.operand(scale), 0)
