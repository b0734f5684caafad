"""Ops that compute each element from the same element of their broadcast operands.

Comparisons and tests give `i1`, on which the bitwise ops are logical. `div` and the math functions
take only floats. An integer divided by 0 gives 0, and `round` ties to even. An op that takes
complex numbers follows NumPy for those too.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, require_kind
from fusec.dialects.scalar import Scalar, where
from fusec.dialects.tensors import Spec, broadcast_shapes

FLOATS, NUMBERS, INTEGERS, BITS, ANY = "f", "iuf", "iu", "biu", "biuf"
INEXACT, ARITHMETIC, EVERY = FLOATS + "c", NUMBERS + "c", ANY + "c"
"""The same kinds with complex numbers, which have no order."""
DIVISION_COST, TRANSCENDENTAL_COST = 6, 20


class Elementwise(GraphOp):
    cost: ClassVar[int] = 1
    """The rough number of instructions per vector. It decides what is worth recomputing."""

    def scalar(self, *operands: Scalar) -> Scalar:
        """Builds the op's computation for one element."""
        raise NotImplementedError


class Ufunc(Elementwise):
    """An op whose operands share one type. 16-bit floats are computed in f32, then rounded."""

    function: ClassVar[Callable[..., Any]]
    formula: ClassVar[Callable[..., Scalar]]
    kinds: ClassVar[str]
    is_predicate: ClassVar[bool]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(self.kinds, *operands)
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        dtype = operands[0].dtype.real if isinstance(self, Abs) else operands[0].dtype
        return [Spec(shape, BOOL if self.is_predicate else dtype)]

    def evaluate(self, *operands: Array) -> Array:
        working = self.operand_specs[0].dtype.working.numpy
        result = type(self).function(*(operand.astype(working, copy=False) for operand in operands))
        return np.asarray(result, self.spec.dtype.numpy)

    def scalar(self, *operands: Scalar) -> Scalar:
        widened = (operand.cast(operand.dtype.working) for operand in operands)
        return type(self).formula(*widened).cast(self.spec.dtype)


class Select(Elementwise):
    """The second operand where the first is true, else the third."""

    name = "graph.select"
    arity = 3

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind("b", operands[0])
        require_kind(EVERY, *operands[1:])
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return [Spec(shape, operands[1].dtype)]

    def evaluate(self, *operands: Array) -> Array:
        return np.where(operands[0], operands[1], operands[2])

    def scalar(self, *operands: Scalar) -> Scalar:
        return where(*operands)


class Cast(Elementwise):
    """Converts to the declared element type, as NumPy's `astype` does.

    A complex number that becomes a float or an integer loses its imaginary part.
    """

    name = "graph.cast"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec(operands[0].shape, self.spec.dtype)]

    def evaluate(self, *operands: Array) -> Array:
        (source,), target = operands, self.spec.dtype
        if self.operand_specs[0].dtype.is_complex and not target.is_complex:
            source = np.asarray(source != 0) if target is BOOL else source.real
        if dtypes.BF16 in (self.operand_specs[0].dtype, target):
            source = source.astype(np.float32)
        return source.astype(target.numpy)

    def scalar(self, *operands: Scalar) -> Scalar:
        return operands[0].cast(self.spec.dtype)


class Bitcast(Elementwise):
    """The same bits as the declared element type, which must be as wide."""

    name = "graph.bitcast"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        for each in (operands[0], self.spec):
            require_kind(ANY, each)
        if operands[0].dtype.bits != self.spec.dtype.bits:
            raise FusecError(f"{operands[0]} and {self.spec} differ in width")
        return [Spec(operands[0].shape, self.spec.dtype)]

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].view(self.spec.dtype.numpy)

    def scalar(self, *operands: Scalar) -> Scalar:
        return operands[0].bitcast(self.spec.dtype)


class Saturate(Elementwise):
    """A float rounded to even, plus an integer, and clamped to that integer's type.

    NaN becomes the least value.
    """

    name = "graph.saturate"
    arity = 2
    cost = 5

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, offset = operands
        require_kind(FLOATS, x)
        require_kind(INTEGERS, offset)
        if offset.dtype.bits > 32:
            raise FusecError(f"takes integers of up to 32 bits, got {offset}")
        return [Spec(broadcast_shapes(x.shape, offset.shape), offset.dtype)]

    def evaluate(self, *operands: Array) -> Array:
        (x, offset), (low, high) = operands, self.spec.dtype.limits
        y = np.rint(x.astype(np.float64)) + offset
        return np.asarray(np.fmin(np.fmax(y, low), high), self.spec.dtype.numpy)

    def scalar(self, *operands: Scalar) -> Scalar:
        (x, offset), dtype = operands, self.spec.dtype
        x = x.cast(dtypes.F64 if dtype.bits > 16 else x.dtype.working)
        low, high = (limit - offset.cast(x.dtype) for limit in dtype.limits)
        x = where(x > low, x, low)
        x = where(x < high, x, high)
        # Adding a number whose last bit is worth 1 rounds x, and leaves the integer in the low
        # bits. An odd offset cannot go with that number, as it would turn ties the other way.
        odd, shift = offset & 1, 3 << (x.dtype.precision - 2)
        rounded = x + ((offset - odd).cast(x.dtype) + shift)
        whole = dtypes.BY_NAME[f"i{x.dtype.bits}"]
        rest = odd.cast(whole) - x.like(shift).bitcast(whole)
        return (rounded.bitcast(whole) + rest).fitted(dtype)


UFUNCS: list[type[Ufunc]] = []


def _ufunc(
    name: str,
    function: Any,
    kinds: str,
    formula: Callable[..., Scalar],
    cost: int = 1,
    predicate: bool = False,
) -> type[Ufunc]:
    library = "NumPy's" if hasattr(np, function.__name__) else "C's"
    members = {
        "name": f"graph.{name}",
        "__module__": __name__,
        "__doc__": f"{library} `{function.__name__.removesuffix(' (vectorized)')}`.",
        "arity": function.nin,
        "function": function,
        "formula": formula,
        "kinds": kinds,
        "cost": cost,
        "is_predicate": predicate,
    }
    UFUNCS.append(type(name.title().replace("_", ""), (Ufunc,), members))
    return UFUNCS[-1]


def _math(name: str, function: Any, cost: int = TRANSCENDENTAL_COST, op: str = "") -> type[Ufunc]:
    """Defines an elementwise op for a float function of the `math` dialect."""
    kinds = INEXACT if "D->D" in function.types else FLOATS
    return _ufunc(name, function, kinds, lambda x, *y: x.apply(f"math.{op or name}", *y), cost)


def _divisor(a: Scalar, b: Scalar) -> Scalar:
    """Returns `b`, or 1 where the machine's division would trap."""
    if (b.integer or 0) > 0:
        return b
    traps = b.equals(0)
    if a.dtype.kind == "i":
        traps = traps | (b.equals(-1) & a.equals(a.dtype.limits[0]))
    return where(traps, 1, b, rare=True)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    if a.dtype.is_float:
        return a.apply("loop.remf", b)
    return a.apply("arith.remsi" if a.dtype.kind == "i" else "arith.remui", _divisor(a, b))


def _signs_differ(rest: Scalar, b: Scalar) -> Scalar:
    return rest.differs(0) & ((rest < 0) ^ (b < 0)) & ~rest.is_nan()


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = _fmod(a, b)
    if a.dtype.is_float:
        rest = where(rest.equals(0), rest.apply("math.copysign", b), rest)
    # A predicted branch takes the repair off the long path through an integer division.
    is_divided = not a.dtype.is_float and b.integer is None
    return where(_signs_differ(rest, b), rest + b, rest, rare=is_divided)


def _floor_divide(a: Scalar, b: Scalar) -> Scalar:
    rest = _fmod(a, b)
    borrow = _signs_differ(rest, b).cast(a.dtype)
    if not a.dtype.is_float:
        quotient = a.apply("arith.divsi" if a.dtype.kind == "i" else "arith.divui", _divisor(a, b))
        return where(b.equals(0), 0, quotient - borrow)
    # The division is exact but for rounding, so it is snapped to the nearest whole number.
    nearly = (a - rest) / b - borrow
    whole = nearly.apply("math.floor")
    whole = where(nearly - whole > 0.5, whole + 1, whole)
    signed = where(nearly.equals(0), nearly.apply("math.copysign", a / b), whole)
    return where(b.equals(0), a / b, signed)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if base.dtype.kind == "u":
        # `ipowi` reads the top bit as a sign. Wrapped powers repeat with a period that divides
        # half of that bit, so a smaller exponent, still large, gives the same result.
        top = 1 << (base.dtype.bits - 1)
        exponent = where(exponent < top, exponent, (exponent - top) | (top // 2))
    return base.apply("math.powf" if base.dtype.is_float else "math.ipowi", exponent)


def _reference_power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind in "fc":
        # NumPy takes a square root for a lone exponent of 0.5, which differs at -0.0 and -inf.
        base, exponent = (np.array(each, ndmin=1) for each in np.broadcast_arrays(base, exponent))
    elif (exponent < 0).any():
        truncated = np.where(np.abs(base) == 1, base ** (exponent & 1), 0)
        return np.where(exponent < 0, truncated, base ** np.maximum(exponent, 0))
    return np.power(base, exponent)


def _sign(x: Scalar) -> Scalar:
    return where(x > 0, 1, where(x < 0, -1, where(x.equals(0), 0, x)))


def _shift_left(x: Scalar, count: Scalar) -> Scalar:
    if count.integer in range(x.dtype.bits):
        return x << count
    inside = (count >= 0) & (count < x.dtype.bits)
    return where(inside, x << (count & (x.dtype.bits - 1)), 0)


def _shift_right(x: Scalar, count: Scalar) -> Scalar:
    if count.integer in range(x.dtype.bits):
        return x >> count
    inside = (count >= 0) & (count < x.dtype.bits)
    return where(inside, x >> (count & (x.dtype.bits - 1)), -(x < 0).cast(x.dtype))


def _sign_bit(x: Scalar) -> Scalar:
    return x.bitcast(dtypes.BY_NAME[f"i{x.dtype.bits}"]) < 0


Add = _ufunc("add", np.add, ARITHMETIC, operator.add)
Sub = _ufunc("sub", np.subtract, ARITHMETIC, operator.sub)
Mul = _ufunc("mul", np.multiply, ARITHMETIC, operator.mul)
Div = _ufunc("div", np.divide, INEXACT, operator.truediv, DIVISION_COST)
Neg = _ufunc("neg", np.negative, ARITHMETIC, operator.neg)
Abs = _ufunc("abs", np.absolute, ARITHMETIC, operator.abs)
Sign = _ufunc("sign", np.sign, ARITHMETIC, _sign, 3)
Maximum = _ufunc("maximum", np.maximum, ANY, Scalar.maximum)
Minimum = _ufunc("minimum", np.minimum, ANY, Scalar.minimum)
FloorDiv = _ufunc("floor_div", np.floor_divide, NUMBERS, _floor_divide, TRANSCENDENTAL_COST)
Remainder = _ufunc("remainder", np.remainder, NUMBERS, _remainder, TRANSCENDENTAL_COST)
Fmod = _ufunc("fmod", np.fmod, NUMBERS, _fmod, TRANSCENDENTAL_COST)

And = _ufunc("and", np.bitwise_and, BITS, operator.and_)
Or = _ufunc("or", np.bitwise_or, BITS, operator.or_)
Xor = _ufunc("xor", np.bitwise_xor, BITS, operator.xor)
Not = _ufunc("not", np.invert, BITS, operator.invert)
ShiftLeft = _ufunc("shift_left", np.left_shift, INTEGERS, _shift_left, 3)
ShiftRight = _ufunc("shift_right", np.right_shift, INTEGERS, _shift_right, 3)

Equal = _ufunc("eq", np.equal, EVERY, Scalar.equals, predicate=True)
NotEqual = _ufunc("ne", np.not_equal, EVERY, Scalar.differs, predicate=True)
Less = _ufunc("lt", np.less, ANY, operator.lt, predicate=True)
LessEqual = _ufunc("le", np.less_equal, ANY, operator.le, predicate=True)
Greater = _ufunc("gt", np.greater, ANY, operator.gt, predicate=True)
GreaterEqual = _ufunc("ge", np.greater_equal, ANY, operator.ge, predicate=True)
COMPARISONS = (Equal, NotEqual, Less, LessEqual, Greater, GreaterEqual)
IsNan = _ufunc("is_nan", np.isnan, INEXACT, Scalar.is_nan, predicate=True)
IsFinite = _ufunc("is_finite", np.isfinite, INEXACT, Scalar.is_finite, predicate=True)
IsInf = _ufunc("is_inf", np.isinf, INEXACT, lambda x: abs(x).equals(math.inf), predicate=True)
_ufunc("sign_bit", np.signbit, FLOATS, _sign_bit, predicate=True)

Sqrt = _math("sqrt", np.sqrt, DIVISION_COST)
Round = _math("round", np.rint, 1, op="roundeven")
Floor = _math("floor", np.floor, 1)
Ceil = _math("ceil", np.ceil, 1)
Trunc = _math("trunc", np.trunc, 1)
_math("copysign", np.copysign, 1)
Exp = _math("exp", np.exp)
Log = _math("log", np.log)
Log1p = _math("log1p", np.log1p)
Tanh = _math("tanh", np.tanh)
Erf = _math("erf", np.frompyfunc(math.erf, 1, 1))
_math("exp2", np.exp2)
_math("expm1", np.expm1)
_math("log2", np.log2)
_math("log10", np.log10)
_math("cbrt", np.cbrt)
_math("sin", np.sin)
_math("cos", np.cos)
_math("tan", np.tan)
_math("asin", np.arcsin)
_math("acos", np.arccos)
_math("atan", np.arctan)
_math("atan2", np.arctan2)
_math("sinh", np.sinh)
_math("cosh", np.cosh)
_math("asinh", np.arcsinh)
_math("acosh", np.arccosh)
_math("atanh", np.arctanh)


class Pow(Ufunc):
    """C's `pow` for floats. Integers wrap, and a negative exponent truncates towards zero."""

    name = "graph.pow"
    arity = 2
    kinds = ARITHMETIC
    is_predicate = False
    cost = 2 * TRANSCENDENTAL_COST
    function = _reference_power
    formula = _power

    def evaluate(self, *operands: Array) -> Array:
        return (
            super().evaluate(*operands).reshape(np.broadcast_shapes(*(x.shape for x in operands)))
        )


def _reference_fma(*operands: Array) -> Array:
    """Splits the factors in halves, whose products a long double holds exactly."""
    a, b, c = (x.astype(np.longdouble) for x in operands)
    bits = (x.astype(np.float64).view(np.int64) & -(1 << 27) for x in (a, b))
    a_high, b_high = (np.asarray(x).view(np.float64).astype(np.longdouble) for x in bits)
    a_low, b_low = a - a_high, b - b_high
    exact = a_high * b_high + c + a_high * b_low + a_low * b_high + a_low * b_low
    return np.where(np.isfinite(exact) & (exact != 0), exact, a * b + c)


class Fma(Ufunc):
    """C's `fma`: the product of the first two operands plus the third, rounded once."""

    name = "graph.fma"
    arity = 3
    kinds = FLOATS
    is_predicate = False
    function = _reference_fma
    formula = Scalar.fma


BY_NAME = {op.name.removeprefix("graph."): op for op in UFUNCS}
OPS: tuple[type[GraphOp], ...] = (Select, Cast, Bitcast, Saturate, Pow, Fma, *UFUNCS)
