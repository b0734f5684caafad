"""Python's own arithmetic, on numbers that are known only as the program runs.

Integers stay expressions of sizes for as long as they can, so that proofs can follow them. Where
Python would raise an error, or outgrow 64 bits, a check fails and the plain function runs.
"""

import itertools
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import C128, F64, I64
from fusec.dialects.errors import FusecTypeError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex_arithmetic import Parts
from fusec.dialects.index import Index, maximum, minimum, names
from fusec.dialects.limits import MAX_INTEGER
from fusec.frontends.numpy import python_complex
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid_non_finite, refute
from fusec.frontends.numpy.conversions import (
    INT64,
    LARGEST_INTEGER,
    TYPES,
    UNBOUNDED,
    Bounds,
    Converted,
    require_small,
)
from fusec.frontends.numpy.numbers import Number, from_size
from fusec.frontends.numpy.operands import as_tensor
from fusec.frontends.numpy.positions import as_count, bounds_of_size
from fusec.frontends.numpy.trace import current_trace

LARGEST_STRIDE = 256
"""The most that is added to an integer with no check. It would take years to use up the room."""
_EXACT_IN_FLOAT = 1 << 53
_UFUNCS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_CONSTRAINTS: dict[str, Callable[[Index], Index]] = {
    "lt": lambda gap: -1 - gap,
    "le": lambda gap: -gap,
    "gt": lambda gap: gap - 1,
    "ge": lambda gap: gap,
    "eq": lambda gap: minimum(gap, -gap),
    "ne": lambda gap: maximum(gap, -gap) - 1,
}
_BITWISE = ("and", "or", "xor")


def bounds_of(value: Any) -> Bounds:
    """Returns the least and the greatest that a Python integer or bool may be."""
    if value.__class__ is bool:
        return 0, 1
    if type(value) is Converted:
        return value.bounds if value.size is None else bounds_of_size(value.size)
    if type(value) is not Number:
        return value, value
    number: Any = value
    limits = (1 << 30, LARGEST_INTEGER, MAX_INTEGER)
    return next(((-n, n) for n in limits if -n <= number <= n), (-(1 << 64), 0))


def tensor_of(value: Any) -> Tensor:
    """Returns a Python number as a bool, an i64, an f64 or a complex<f64>."""
    if type(value) is Converted:
        return value.tensor
    if value.__class__ is int and max(map(abs, bounds_of(value))) > MAX_INTEGER:
        raise current_trace().unstage("a Python integer has more than 63 bits")
    if type(value) is Number:
        return value.tensor()
    return current_trace().builder.fill(value, TYPES[type(value)])


def applied(ufunc: np.ufunc, *operands: Tensor) -> Tensor:
    return ufunc(*map(TracedArray.new, operands)).tensor  # type: ignore[no-any-return]


def from_constraint(constraint: Index) -> Any:
    answer = current_trace().shapes.decide(constraint)
    return Converted(constraint, bool) if answer is None else answer


def as_sizes(*values: Any) -> list[Index] | None:
    """Returns the integers as expressions of sizes, unless one comes from data."""
    if any((type(x) is Converted and x.size is None) or x.__class__ is not int for x in values):
        return None
    sizes = [x.size if type(x) is Converted else as_count(x) for x in values]
    return None if None in sizes else sizes  # type: ignore[return-value]


def _on_sizes(name: str, a: Index, b: Index) -> Any:
    if name in _CONSTRAINTS:
        return from_constraint(_CONSTRAINTS[name](a - b))
    shapes = current_trace().shapes
    if name in ("add", "sub", "mul") or (name in ("floordiv", "mod") and shapes.decide(b - 1)):
        size = getattr(operator, name)(a, b)
        is_data = any(x.startswith("_n") for x in names(size))
        is_safe = name in ("floordiv", "mod") or (name != "mul" and is_data)
        if len(str(size)) < 200 and (is_safe or _fits(bounds_of_size(size))):
            return from_size(size)
    return None


def _fits(bounds: Bounds, limit: int = LARGEST_INTEGER) -> bool:
    return -limit <= bounds[0] and bounds[1] <= limit


def _result_bounds(name: str, a: Bounds, b: Bounds) -> Bounds:
    if name in ("add", "sub", "mul", "lshift", "rshift"):
        b = (max(b[0], 0), min(max(b[1], 0), 64)) if "shift" in name else b
        corners = [*itertools.starmap(getattr(operator, name), itertools.product(a, b))]
        return min(corners), max(corners)
    if name == "and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name == "mod":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    most = max(map(abs, a if name == "floordiv" else (*a, *b)))
    most = most if name == "floordiv" else min((1 << most.bit_length()) - 1, LARGEST_INTEGER)
    return 0 if min(a[0], b[0]) >= 0 else -most - (most < LARGEST_INTEGER), most


def _operand_bounds(value: Any, tensor: Tensor) -> Bounds:
    """Returns an operand's bounds. One such as `sys.maxsize` may be compared, but not added to."""
    if not _fits(bounds := bounds_of(value)):
        require_small(tensor)
    return bounds if _fits(bounds) else UNBOUNDED


def _on_integers(name: str, left: Any, right: Any) -> Converted:
    a, b = tensor_of(left).cast(I64), tensor_of(right).cast(I64)
    (low, high), first = _operand_bounds(right, b), _operand_bounds(left, a)
    if name in ("floordiv", "mod") and low <= 0 <= high:
        refute(b.equals(0), ZeroDivisionError, "an integer is divided by zero")
    if name in ("lshift", "rshift", "pow") and low < 0:
        refute(b < 0, ValueError, "a shift or an integer's exponent is negative")
    result = a.apply(ew.Pow, b) if name == "pow" else applied(_UFUNCS[name], a, b)
    bounds = (0, 1 << 64) if name == "pow" else _result_bounds(name, first, (low, high))
    is_stride = any(_fits(each, LARGEST_STRIDE) for each in (first, (low, high)))
    if _fits(bounds) or (name in ("add", "sub") and is_stride):
        return Converted(result, int, bounds if _fits(bounds) else UNBOUNDED)
    if name == "lshift":
        require_small(a.cast(F64) * b.cast(F64).like(2).apply(ew.Pow, b.cast(F64)))
    elif name in ("mul", "pow"):
        require_small(applied(_UFUNCS[name], a.cast(F64), b.cast(F64)))
    else:
        require_small(result)
    return Converted(result, int)


def _as_float(value: Any, is_exact: bool) -> Tensor:
    tensor = tensor_of(value).cast(F64)
    if is_exact and value.__class__ is int and not _fits(bounds_of(value), _EXACT_IN_FLOAT):
        refute(~(abs(tensor) < _EXACT_IN_FLOAT), OverflowError, "an integer has too many digits")
    return tensor


def require_defined(result: Tensor, *operands: Tensor) -> None:
    """Adds the check for a NaN or an infinity that NumPy would make, and Python raises for."""
    is_infinite, is_nan = result.apply(ew.IsInf), result.apply(ew.IsNan)
    for operand in operands:
        is_infinite &= ~operand.apply(ew.IsInf)
        is_nan &= ~operand.apply(ew.IsNan)
    refute(is_infinite | is_nan, ValueError, "a math function has no finite result")


def _on_floats(name: str, left: Any, right: Any) -> Converted:
    is_exact = name == "truediv" and float not in (left.__class__, right.__class__)
    a, b = _as_float(left, is_exact), _as_float(right, is_exact)
    if name in ("truediv", "floordiv", "mod") and (type(right) is Converted or right == 0):
        low, high = (0, 0) if right.__class__ is float else bounds_of(right)
        if low <= 0 <= high:
            refute(b.equals(0), ZeroDivisionError, "a number is divided by zero")
    if name != "pow":
        return Converted(applied(_UFUNCS[name], a, b), float)
    is_square = type(right) is not Converted and right == 2
    require_defined(result := a * a if is_square else a.apply(ew.Pow, b), a, b)
    return Converted(result, float)


def _on_complex(name: str, left: Any, right: Any) -> Any:
    if name not in python_complex.OPERATORS:
        return NotImplemented
    is_exact = name in _COMPARISONS
    a, b = (
        (_as_float(x, is_exact) if x.__class__ is int else as_tensor(x)).cast(C128)
        for x in (left, right)
    )
    constant = right.specialise() if name == "pow" and _is_whole_argument(right) else right
    return python_complex.binary(name, a, b, constant if type(constant) in TYPES else None)


def _is_whole_argument(value: Any) -> bool:
    return type(value) is Number and value.__class__ is int and 2 <= value <= 4


def _binary(name: str, left: Any, right: Any) -> Any:
    kinds = {left.__class__, right.__class__}
    # NumPy's widest float is a Python float too, so a complex number on its left takes it for one.
    if complex in kinds and (
        kinds <= TYPES.keys() or (left.__class__, right.__class__) == (complex, np.float64)
    ):
        return _on_complex(name, left, right)
    ufunc = _COMPARISONS.get(name) or _UFUNCS[name]
    if not kinds <= {bool, int, float}:
        is_numpys = any(issubclass(kind, np.ndarray | np.generic) for kind in kinds)
        return ufunc(left, right) if is_numpys else NotImplemented
    if (sizes := as_sizes(left, right)) and (result := _on_sizes(name, *sizes)) is not None:
        return result
    if name in _COMPARISONS:
        a, b = (
            _as_float(x, True) if float in kinds else tensor_of(x).cast(I64) for x in (left, right)
        )
        return Converted(applied(ufunc, a, b), bool)
    if kinds == {bool} and name in _BITWISE:
        return Converted(applied(ufunc, tensor_of(left), tensor_of(right)), bool)
    is_fraction = name == "pow" and type(right) is not Converted and right < 0
    if float not in kinds and name != "truediv" and not is_fraction:
        return _on_integers(name, left, right)
    return NotImplemented if name in _BITWISE or "shift" in name else _on_floats(name, left, right)


def negation(truth: Converted) -> Converted:
    return Converted(~truth.tensor if truth.size is None else -1 - truth.size, bool)


def truncated(x: Tensor) -> Converted:
    """Returns `int(x)`. Outside loops and branches it may have any size, as it may be a result."""
    if x.dtype is I64:
        return Converted(x, int, INT64)
    if current_trace().scope.parent is None:
        forbid_non_finite(x)
        return Converted(x, int)
    return Converted(x if not x.dtype.is_float else Converted(x, int).tensor, int)


def converted(value: Converted, kind: type) -> Any:
    """Returns `bool(value)`, `int(value)` or `float(value)`."""
    if kind is value.kind:
        return value
    if kind is bool:
        return _binary("ne", value, 0)
    if value.kind is complex:
        raise FusecTypeError(f"a complex number cannot be converted to {kind.__name__}")
    return truncated(value.tensor) if kind is int else Converted(value.tensor, kind)


def _negative(x: Converted) -> Any:
    return Converted(-x.tensor, x.kind) if x.kind in (float, complex) else 0 - x  # type: ignore[operator]


def _absolute(x: Converted) -> Any:
    if x.kind is complex:
        return python_complex.absolute(x.tensor)
    if x.kind is int and x.size is not None:
        return from_size(maximum(x.size, -x.size))
    x = converted(x, int) if x.kind is bool else x
    if x.kind is int and x.bounds[0] < -MAX_INTEGER:
        require_small(x.tensor)
    return Converted(abs(x.tensor), x.kind, (0, max(map(abs, x.bounds))))


def rounded(ufunc: np.ufunc, x: Any, digits: Any = None) -> Any:
    if digits is not None and x.__class__ is float:  # Python rounds the exact decimal.
        return current_trace().graph_break("round() to digits", round, x, digits)
    if digits is not None or x.__class__ is complex:
        x.refuse()
    if type(x) is Converted and x.kind is not float:
        return converted(x, int)
    return truncated(applied(ufunc, x.tensor) if x.tensor.dtype.is_float else x.tensor)


ROUNDINGS = {"round": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}


def _part(number: int) -> property:
    def read(x: Converted) -> Any:
        if x.kind is complex:
            return Converted(Parts.of(x.tensor)[number], float)
        whole = converted(x, int) if x.kind is bool else x
        return whole.kind(0) if number else whole

    return property(read)


def _conjugate(x: Converted) -> Any:
    return (
        Converted(Parts.of(x.tensor).conjugate.joined(), complex) if x.kind is complex else x.real
    )


def _after_python_complex(name: str) -> Callable[..., Any]:
    usual = getattr(TracedArray, f"__r{name}__")

    def method(self: TracedArray, other: Any) -> Any:
        is_pythons = other.__class__ is complex and self.__class__ is np.float64
        return _on_complex(name, other, self) if is_pythons else usual(self, other)

    return method


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: function(self, *others)


def _reflected(name: str) -> Callable[..., Any]:
    return lambda self, other: _binary(name, other, self)


for _name in (*_UFUNCS, *_COMPARISONS):
    setattr(Converted, f"__{_name}__", _method(partial(_binary, _name)))
for _name in _UFUNCS:
    setattr(Converted, f"__r{_name}__", _reflected(_name))
for _name in python_complex.OPERATORS:
    if _name in _UFUNCS:
        setattr(TracedArray, f"__r{_name}__", _after_python_complex(_name))
for _name, _member in {"real": _part(0), "imag": _part(1), "conjugate": _conjugate}.items():
    setattr(Converted, _name, _member)
for _name, _function in {
    **{name: partial(rounded, ufunc) for name, ufunc in ROUNDINGS.items()},
    "neg": _negative,
    "abs": _absolute,
    "invert": lambda x: -1 ^ x,
    "pos": lambda x: x if x.kind is complex else x * 1,
    "divmod": lambda a, b: (a // b, a % b),
    "rdivmod": lambda b, a: (a // b, a % b),
}.items():
    setattr(Converted, f"__{_name}__", _method(_function))  # type: ignore[arg-type]
