"""`math`, `cmath` and `complex()`, on scalars that are known only as the program runs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusec.dialects.dtypes import BOOL, C128, F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import special
from fusec.dialects.graph.complex import Complex
from fusec.frontends.numpy import python_complex
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import refute
from fusec.frontends.numpy.conversions import (
    Converted,
)
from fusec.frontends.numpy.operands import as_tensor
from fusec.frontends.numpy.python_arithmetic import ROUNDINGS, applied, require_defined, rounded
from fusec.frontends.numpy.trace import current_trace

_MATH = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: name for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "exp", "exp2")},
    **{name: name for name in ("expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt", "fabs")},
    **{name: name for name in ("hypot", "copysign", "fmod", "degrees", "radians")},
    **{name: name for name in ("isnan", "isinf", "isfinite")},
    "pow": "power",
}
_SPECIAL = {"erf": ew.Erf, "erfc": special.Erfc, "lgamma": special.Lgamma}


def _is_real_scalar(value: Any) -> bool:
    if type(value) is TracedArray:
        return value.ndim == 0 and value.dtype.kind in "biuf"
    return issubclass(value.__class__, int | float | np.integer | np.floating)


def math_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces one of `math`'s functions, on scalars of which some are not known yet."""
    name = function.__name__
    if not all(map(_is_real_scalar, arguments)) or current_trace().breaks is not None:
        return function(*arguments)
    if name in ROUNDINGS and len(arguments) == 1:
        return rounded(ROUNDINGS[name], *arguments)
    ufunc = getattr(np, _MATH[name]) if name in _MATH else None
    if name == "log" and len(arguments) == 2:
        top, bottom = (math_function(math.log, x) for x in arguments)
        return top / bottom
    if name not in _SPECIAL and (ufunc is None or ufunc.nin != len(arguments)):
        return function(*arguments)
    operands = [as_tensor(x, F64) for x in arguments]
    result = operands[0].apply(_SPECIAL[name]) if ufunc is None else applied(ufunc, *operands)
    if result.dtype is BOOL:
        return Converted(result, bool)
    if name == "sqrt":
        refute(operands[0] < 0, ValueError, "a negative number has no square root")
    elif name not in ("erf", "erfc", "tanh", "atan", "atan2", "asinh", "cbrt", "fabs", "copysign"):
        require_defined(result, *operands)
    return Converted(result, float)


def _is_scalar(value: Any) -> bool:
    return _is_real_scalar(value) or issubclass(value.__class__, complex | np.complexfloating)


def complex_number(*parts: Any) -> Any:
    """Traces `complex(z)` or `complex(x, y)`, for scalars of which some are not known yet."""
    if current_trace().breaks is None and len(parts) == 1 and _is_scalar(parts[0]):
        return Converted(as_tensor(parts[0], C128), complex)
    if current_trace().breaks is None and len(parts) == 2 and all(map(_is_real_scalar, parts)):
        re, im = (as_tensor(x, F64) for x in parts)
        return Converted(re.apply(Complex, im), complex)
    return complex(*parts)


def cmath_function(function: Callable[..., Any], *arguments: Any) -> Any:
    """Traces one of `cmath`'s functions, on scalars of which some are not known yet."""
    name, is_traced = function.__name__, current_trace().breaks is None
    if (
        is_traced
        and name == "rect"
        and len(arguments) == 2
        and all(map(_is_real_scalar, arguments))
    ):
        return python_complex.rect(*(as_tensor(x, F64) for x in arguments))
    if (
        is_traced
        and name in python_complex.CMATH
        and len(arguments) == 1
        and _is_scalar(*arguments)
    ):
        return python_complex.cmath_function(name, as_tensor(arguments[0], C128))
    return function(*arguments)
