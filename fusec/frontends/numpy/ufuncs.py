"""NumPy's universal functions. NumPy itself says which types each one works in."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, F64, I64, U64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import products, special
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.complex_arithmetic import Parts, multiply_scalars, reciprocal
from fusec.dialects.graph.lengths import hypot
from fusec.dialects.nn.activations import Sigmoid, Softplus
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid, only_where
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import Number
from fusec.frontends.numpy.operands import (
    aligned,
    as_mask,
    as_tensor,
    deliver,
    type_witness,
    weak_type,
)
from fusec.frontends.numpy.trace import current_trace, dtype_of
from fusec.frontends.numpy.views import in_order

Formula = Callable[..., Tensor]


def _op(op_class: type[GraphOp]) -> Formula:
    return lambda x, *others: x.apply(op_class, *others)


def _logical(op_class: type[GraphOp]) -> Formula:
    return lambda x, *others: x.cast(BOOL).apply(op_class, *(y.cast(BOOL) for y in others))


def _rounded_once(formula: Formula) -> Formula:
    return lambda *xs: formula(*(x.widen() for x in xs)).cast(xs[0].dtype)


def _ignoring_nan(op_class: type[GraphOp]) -> Formula:
    def formula(a: Tensor, b: Tensor) -> Tensor:
        extreme = a.apply(op_class, b)
        if not a.dtype.is_float:
            return extreme
        return select(a.apply(ew.IsNan), b, select(b.apply(ew.IsNan), a, extreme))

    return formula


def _logaddexp(a: Tensor, b: Tensor) -> Tensor:
    distance = select(a.equals(b), 0, -abs(a - b))
    return a.apply(ew.Maximum, b) + distance.apply(ew.Exp).apply(ew.Log1p)


def _conjugate(x: Tensor) -> Tensor:
    return Parts.of(x).conjugate.joined() if x.dtype.is_complex else x


def _reciprocal(x: Tensor) -> Tensor:
    if x.dtype.is_complex:
        return reciprocal(Parts.of(x)).joined()
    return 1 / x if x.dtype.is_float else (1 / x.cast(F64)).cast(x.dtype)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is BOOL:
        return _matmul(a.cast(I64), b.cast(I64)).cast(BOOL)
    return products.matmul(a, b, current_trace().shapes)


def _on_vectors(is_left: bool, is_right: bool) -> Formula:
    """Returns the formula for a matrix product in which those sides are stacks of vectors."""

    def formula(a: Tensor, b: Tensor) -> Tensor:
        rows = _conjugate(a).reshape((*a.shape[:-1], 1, *a.shape[-1:])) if is_left else a
        y = _matmul(rows, b.reshape((*b.shape, 1)) if is_right else b)
        *batch, height, width = y.shape
        return y.reshape((*batch, *[height] * (not is_left), *[width] * (not is_right)))

    return formula


def _x_log(logarithm: type[GraphOp]) -> Formula:
    return lambda x, y: select(x.equals(0) & ~y.apply(ew.IsNan), 0, x * y.apply(logarithm))


_PRODUCTS: dict[str, Formula] = {
    "matmul": _matmul,
    "vecdot": _on_vectors(True, True),
    "matvec": _on_vectors(False, True),
    "vecmat": _on_vectors(True, False),
}
_FORMULAS: dict[str, Formula] = {
    **{op.function.__name__: _op(op) for op in ew.UFUNCS if op is not ew.Erf},
    "power": _op(ew.Pow),
    "float_power": _op(ew.Pow),
    "fabs": abs,
    "positive": lambda x: x,
    "conjugate": _conjugate,
    "square": lambda x: x * x,
    "reciprocal": _reciprocal,
    "logical_and": _logical(ew.And),
    "logical_or": _logical(ew.Or),
    "logical_xor": _logical(ew.Xor),
    "logical_not": _logical(ew.Not),
    "fmax": _ignoring_nan(ew.Maximum),
    "fmin": _ignoring_nan(ew.Minimum),
    "hypot": hypot,
    "logaddexp": _rounded_once(_logaddexp),
    "heaviside": lambda x, at_zero: select(
        x.equals(0), at_zero, x.apply(ew.Sign).apply(ew.Maximum, 0)
    ),
    **dict.fromkeys(("deg2rad", "radians"), _rounded_once(lambda x: x * (math.pi / 180))),
    **dict.fromkeys(("rad2deg", "degrees"), _rounded_once(lambda x: x * (180 / math.pi))),
    # These are SciPy's.
    "erf": _op(ew.Erf),
    "erfc": _op(special.Erfc),
    "gammaln": lambda x: select(x.equals(-math.inf), x, x.apply(special.Lgamma)),
    "ndtr": _op(special.Ndtr),
    "log_ndtr": _op(special.LogNdtr),
    "expit": _op(Sigmoid),
    "log_expit": lambda x: -(-x).apply(Softplus),
    "xlogy": _x_log(ew.Log),
    "xlog1py": _x_log(ew.Log1p),
    "entr": lambda x: select(x < 0, -math.inf, select(x.equals(0), 0, -x * x.apply(ew.Log))),
}
_FOR_NON_FLOATS: dict[str, Formula] = {
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x: x),
    **dict.fromkeys(("isnan", "isinf"), lambda x: x.builder.fill(False, BOOL, x.shape)),
    "isfinite": lambda x: x.builder.fill(True, BOOL, x.shape),
}
_FOR_BOOLEANS: dict[str, Formula] = {
    **_FOR_NON_FLOATS,
    "add": _op(ew.Or),
    "multiply": _op(ew.And),
    "absolute": lambda x: x,
}
_COMPARISONS = {op.function.__name__ for op in ew.COMPARISONS}


def formula_of(name: str) -> Formula:
    """Returns the formula of the ufunc with this name, for operands of its loop's types."""
    return _FORMULAS[name]


def _loop_types(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any, casting: Any) -> Sequence[Any]:
    given = tuple(weak_type(x) or type_witness(x) for x in inputs)
    signature = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    return ufunc.resolve_dtypes((*given, None), signature=signature, casting=casting)[:-1]


def _compare_integers(name: str, inputs: Sequence[Any]) -> Tensor:
    """Compares integers exactly, where no one type holds both operands."""
    a, b = (as_tensor(x) for x in inputs)
    a, b = aligned(*(x if x.dtype is U64 else x.cast(I64) for x in (a, b)))
    if a.dtype is b.dtype:
        return _FORMULAS[name](a, b)
    by_sign = _FORMULAS[name](a.cast(F64), b.cast(F64))
    return select(
        (b if a.dtype is U64 else a) < 0, by_sign, _FORMULAS[name](a.cast(U64), b.cast(U64))
    )


def _compare_out_of_range(ufunc: np.ufunc, inputs: Sequence[Any]) -> Tensor:
    """Compares an array with a Python integer that its type cannot hold, so only a sign matters."""
    signs = [(1 if x > 0 else -1) if weak_type(x) else 0 for x in inputs]
    array = as_tensor(inputs[signs.index(0)])
    return array.builder.fill(bool(ufunc(*signs)), BOOL, array.shape)


def _power(base: Tensor, exponent: Tensor, written: Any, is_scalar: bool) -> Tensor:
    """Returns the power. The commonest Python exponents are specialised to cheaper ops."""
    is_number = weak_type(written) is not None and type(written) is not Converted
    if is_number and any(written == special for special in (2, 0.5, -1, 3, 4)):
        exponent = base.like(written.specialise() if type(written) is Number else written)
        if written == 0.5 and not is_scalar:  # A square root differs at -0.0 and at -inf.
            return base.apply(ew.Sqrt)
        if base.dtype.is_complex and not is_scalar and written in (2, -1):
            return base * base if written == 2 else _reciprocal(base)
    if type(written) is Converted and written.kind is float and base.rank and base.dtype.is_float:
        return select(written.tensor.equals(0.5), base.sqrt(), base.apply(ew.Pow, exponent))
    if base.dtype.kind == "i" and base.spec.size != 0 and not (is_number and written >= 0):
        forbid(exponent < 0, ValueError, "an integer cannot be raised to a negative integer power")
    return base.apply(ew.Pow, exponent)


def _result(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any, casting: Any) -> Tensor:
    name = ufunc.__name__
    if name not in _FORMULAS and name not in _PRODUCTS:
        raise FusecError(f"the ufunc {name} is not supported")
    types = [dtype_of(each) for each in _loop_types(ufunc, inputs, dtype, casting)]
    if name in _COMPARISONS and types[0].is_integer:
        low, high = types[0].limits
        if types[0] is not types[1] or Converted in map(type, inputs):
            return _compare_integers(name, inputs)
        has_integers = any(not weak_type(x) and type_witness(x).kind != "b" for x in inputs)
        if has_integers and any(weak_type(x) and not low <= x <= high for x in inputs):
            return _compare_out_of_range(ufunc, inputs)
    operands = [as_tensor(x, each) for x, each in zip(inputs, types, strict=True)]
    if name in _PRODUCTS:
        return _PRODUCTS[name](*operands)
    aligned(*operands)
    if ufunc is np.power:
        return _power(operands[0], operands[1], inputs[1], isinstance(inputs[0], np.generic))
    are_scalars = all(weak_type(x) or isinstance(x, np.generic) for x in inputs)
    if ufunc is np.multiply and types[0].is_complex and are_scalars:
        return multiply_scalars(*map(Parts.of, operands)).joined()
    by_type = _FOR_BOOLEANS if types[0] is BOOL else {} if types[0].is_inexact else _FOR_NON_FLOATS
    return by_type.get(name, _FORMULAS[name])(*operands)


def call_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Sequence[Any] = (None,),
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    axis: int = -1,
) -> Any:
    if axis != -1:  # Only vecdot takes one.
        inputs = tuple(np.moveaxis(x, axis, -1) for x in inputs)
    if ufunc is np.divmod:
        options: Any = {"where": where, "dtype": dtype, "casting": casting, "order": order}
        before = [TracedArray.new(x.tensor, [x]) if type(x) is TracedArray else x for x in inputs]
        parts = (np.floor_divide, out[0]), (np.remainder, out[-1])
        return tuple(call_ufunc(part, *before, out=[to], **options) for part, to in parts)
    if where is True:
        result = _result(ufunc, inputs, dtype, casting)
    else:
        with only_where(mask := as_mask(where)):
            result = _result(ufunc, inputs, dtype, casting)
        old = result if out[0] is None else as_tensor(out[0])
        if np.can_cast(result.dtype.numpy, old.dtype.numpy, casting):  # type: ignore[arg-type]
            result = select(*aligned(mask, result.cast(old.dtype), old))
    if out[0] is None and order != "K":
        return in_order(result, order, inputs)
    return deliver(result, out[0], () if ufunc.signature else inputs, casting, broadcasts=True)
