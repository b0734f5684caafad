"""Python's own complex arithmetic, and `cmath`, on numbers that are known only as the program runs.

Python raises errors where NumPy would make an infinity or a NaN. There a check fails, and the plain
function makes the call.
"""

from typing import Any

from fusec.dialects.graph import complex_functions as functions
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex_arithmetic import Parts, fraction, multiply_scalars
from fusec.frontends.numpy.checks import refute
from fusec.frontends.numpy.conversions import Converted

_EXACT = {"add": ew.Add, "sub": ew.Sub, "eq": ew.Equal, "ne": ew.NotEqual}
OPERATORS = (*_EXACT, "mul", "truediv", "pow")
_TESTS = {"isnan": ew.IsNan, "isinf": ew.IsInf, "isfinite": ew.IsFinite}
CMATH = (*functions.FUNCTIONS, *_TESTS, "phase", "polar")
"""The names of `cmath`'s functions of one complex number are among these."""


def _finite(result: Tensor, kind: type = complex) -> Converted:
    refute(~result.apply(ew.IsFinite), OverflowError, "a complex function has no finite result")
    return Converted(result, kind)


def _quotient(a: Parts, b: Parts) -> Parts:
    refute(b.is_zero, ZeroDivisionError, "a complex number is divided by zero")
    (re, im), denominator = fraction(a, b)
    return Parts(re / denominator, im / denominator)


def binary(name: str, a: Tensor, b: Tensor, constant: Any) -> Converted:
    """Returns an operator's result. `constant` is the second operand, if it never changes."""
    if name in _EXACT:
        return Converted(a.apply(_EXACT[name], b), bool if name in ("eq", "ne") else complex)
    x, y = Parts.of(a), Parts.of(b)
    if name != "pow":
        return Converted((multiply_scalars if name == "mul" else _quotient)(x, y).joined(), complex)
    if constant not in range(-functions.MOST_FACTORS, functions.MOST_FACTORS + 1):
        refute(x.is_zero & ~y.im.equals(0), ZeroDivisionError, "zero has no complex power")
        return _finite(a.apply(ew.Pow, b))
    power = functions.by_squaring(x, abs(count := int(constant.real)))
    return _finite((power if count > 0 else _quotient(x.like(1), power)).joined())


def absolute(z: Tensor) -> Converted:
    refute((length := abs(z)).apply(ew.IsInf), OverflowError, "a complex number is too large")
    return Converted(length, float)


def rect(length: Tensor, angle: Tensor) -> Converted:
    direction = Parts(*(angle.apply(ew.BY_NAME[name]) for name in ("cos", "sin")))
    return _finite(direction.scaled(length).joined())


def cmath_function(name: str, z: Tensor) -> Any:
    if name in _TESTS:
        return Converted(z.apply(_TESTS[name]), bool)
    if name not in ("phase", "polar"):
        return _finite(z.apply(ew.BY_NAME[name]))
    re, im = Parts.of(z)
    phase = Converted(im.apply(ew.BY_NAME["atan2"], re), float)
    return phase if name == "phase" else (absolute(z), phase)
