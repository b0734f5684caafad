"""Tracers for Python and NumPy scalars: arguments, captured values and the sizes of arrays.

Arithmetic on them is replayed in Python on every call, so it means just what it meant unjitted.
A comparison, or a use where only a real number will do, adds a guard on its outcome.
"""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Expr, Index
from fusec.dialects.tensors import Spec
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.guards import Source, call, expression, source_of
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace, dtype_of

_ARITHMETIC = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "lshift": "<<",
    "rshift": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
}


class Number:
    """The tracer for a scalar.

    `size_expression` is set for an integer that follows from the shapes of arrays.
    """

    def __init__(self, example: Any, source: Source, size: Expr | None = None) -> None:
        self.example = example
        self.source = source
        self.size_expression = size
        self.is_specialised = False
        self.answers: dict[tuple[str, int], Any] = {}
        """The outcome of each comparison with an integer, so that it has only one guard."""
        self.offset_from: Number | None = None
        """The integer that this differs from by a constant, so that one guard covers both."""
        self.passed = source if type(example) in (int, float, complex) else call(np.asarray, source)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the real thing."""
        return type(self.example)

    def specialise(self) -> Any:
        """Returns the real value, and guards that later calls have the same."""
        trace = current_trace()
        if self.size_expression is not None:
            return trace.shapes.fix(self.size_expression)
        if self.offset_from is not None:
            self.offset_from.specialise()
        elif not self.is_specialised:
            # Floats go by their bytes, since 0.0 equals -0.0 and NaN does not equal itself.
            now, then = self.source, self.example
            if type(then) is not int:
                now, then = call(_float_bytes, now), _float_bytes(then)
            trace.guards.require(expression("{} == {}", now, then))
        self.is_specialised = True
        return self.example

    def tensor(self) -> Tensor:
        """Returns the value as an input of rank 0: f64 for a float, i64 for an int."""
        trace = current_trace()
        if self.size_expression is not None:
            return trace.builder.fill(self.size_expression, dtype_of(int))
        tensor = trace.input(self.passed, Spec((), dtype_of(type(self.example))), "scalar")
        if type(self.example) is int:
            trace.integers[tensor.value] = self
        return tensor

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.specialise(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and all(map(is_scalar, inputs)):
            return on_host(ufunc, *inputs)
        return current_trace().numpy.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if all(map(is_scalar, (*args, *kwargs.values()))):
            return on_host(function, *args, **kwargs)
        return current_trace().numpy.function(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(self.example, name)):
            return lambda *arguments: on_host(getattr(type(self.example), name), self, *arguments)
        return on_host(getattr, self, name)

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __neg__(self) -> Any:
        return on_host(operator.neg, self) if self.size_expression is None else 0 - self  # type: ignore[operator]

    def __round__(self, *digits: Any) -> Any:
        return on_host(round, self, *digits)

    def _text(self, formatter: Callable[..., str], *spec: str) -> str:
        """Returns the number as text. A loop that only prints it needs no guard on its value."""
        trace = current_trace()
        placeholder = trace.scope.parent and trace.numpy.host.placeholder(formatter, self, *spec)
        return placeholder or formatter(self.specialise(), *spec)

    def __format__(self, spec: str) -> str:
        return self._text(format, spec)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __repr__(self) -> str:
        return self._text(repr)

    def __str__(self) -> str:
        return self._text(str)

    def __hash__(self) -> int:
        return hash(self.specialise())

    def __index__(self) -> int:
        return operator.index(self.specialise())

    def __int__(self) -> int:
        return int(self.specialise())

    def __float__(self) -> float:
        return float(self.specialise())

    def __complex__(self) -> complex:
        return complex(self.specialise())

    def __abs__(self) -> Any:
        return on_host(abs, self)

    def __pos__(self) -> Any:
        return on_host(operator.pos, self)

    def __invert__(self) -> Any:
        return on_host(operator.invert, self)


def _float_bytes(value: Any) -> bytes:
    if isinstance(value, np.generic):
        return value.tobytes()
    return struct.pack("dd", value.real, value.imag)


def is_scalar(value: object) -> bool:
    return type(value) in (Number, bool, int, float, complex) or issubclass(type(value), np.generic)


def _example(value: Any) -> Any:
    return value.example if type(value) is Number else value


def _computed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function on the example values.

    The user's code may catch a failure, so the values that cause one are guarded.
    """
    try:
        return function(*map(_example, arguments))
    except Exception:
        for number in (x for x in arguments if type(x) is Number):
            number.specialise()
        raise


def host_source(value: Any) -> Source:
    return value.source if type(value) is Number else source_of(value)


def _outcome(example: Any, source: Source) -> Any:
    """Returns a tracer for a computed number or array.

    Any other result, such as a truth value, is guarded by its value.
    """
    if type(example) in (int, float, complex) or isinstance(example, np.number):
        # Even if nothing uses it, working it out may raise an error.
        current_trace().guards.check(source, "type({}) is {}", type(example))
        return Number(example, source)
    if isinstance(example, np.ndarray):
        return current_trace().numpy.input_array(example, source)
    if type(example) is tuple:
        return tuple(_outcome(item, source.item(n)) for n, item in enumerate(example))
    current_trace().guards.require(expression("{} == {}", source, example))
    return example


def on_host(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls a pure function of numbers now, and has each later call repeat that."""
    if keywords:
        return on_host(
            partial(_with_keywords, function, tuple(keywords)), *arguments, *keywords.values()
        )
    example = _computed(function, *arguments)
    if Number not in map(type, arguments):
        return example
    return _outcome(example, call(function, *map(host_source, arguments)))


def _with_keywords(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


def _size_in(value: Any) -> Index | None:
    return value.size_expression if type(value) is Number else value if type(value) is int else None


def as_size(value: Any) -> Index:
    """Returns an integer as a size or a position. Only sizes of arrays stay symbolic."""
    size = value.size if type(value) is Converted and value.kind is int else _size_in(value)
    return operator.index(value) if size is None else size


def from_size(size: Index) -> Any:
    if isinstance(size, int):
        return size
    if is_bound(size):
        return Converted(size, int)
    trace = current_trace()
    return Number(trace.shapes.example(size), trace.size_source(size), size)


def _with_array(method: str, number: Number, other: Any) -> Any:
    is_array = type(other) is np.ndarray
    return getattr(NDArrayOperatorsMixin, method)(number, other) if is_array else NotImplemented


def _arithmetic(name: str, symbol: str, swap: bool) -> Callable[[Number, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Number, other: Any) -> Any:
        if not is_scalar(other):
            return _with_array(f"__{'r' * swap}{name}__", self, other)
        if self.is_specialised:
            return function(other, self.example) if swap else function(self.example, other)
        left, right = (other, self) if swap else (self, other)
        example = _computed(function, left, right)
        source = expression(f"{{}} {symbol} {{}}", host_source(left), host_source(right))
        a, b = _size_in(left), _size_in(right)
        if name in ("add", "sub") and type(other) is type(self.example) is int and None in (a, b):
            shifted = Number(example, source)
            shifted.offset_from = self if self.offset_from is None else self.offset_from
            return shifted
        if a is None or b is None or name not in ("add", "sub", "mul", "floordiv", "mod"):
            return _outcome(example, source)
        if name in ("floordiv", "mod") and not current_trace().shapes.holds(b - 1):
            return _outcome(example, source)
        size = current_trace().shapes.kept_short(function(a, b))
        return size if isinstance(size, int) else Number(example, source, size)

    return method


def _comparison(name: str) -> Callable[[Number, Any], Any]:
    def method(self: Number, other: Any) -> Any:
        if not is_scalar(other):
            return _with_array(f"__{name}__", self, other)
        if type(other) is float and other != other:  # `in` finds a NaN by its identity.
            current_trace().guards.require(expression("{} is not {}", self.source, other))
        a, b = _size_in(self), _size_in(other)
        if a is None or b is None:
            if type(other) is not int:
                return on_host(getattr(operator, name), self, other)
            if (name, other) not in self.answers:
                self.answers[name, other] = on_host(getattr(operator, name), self, other)
            return self.answers[name, other]
        shapes = current_trace().shapes
        if name in ("eq", "ne"):
            return shapes.equal(a, b) == (name == "eq")
        return shapes.holds({"lt": b - a - 1, "le": b - a, "gt": a - b - 1, "ge": a - b}[name])

    return method


for _name, _symbol in _ARITHMETIC.items():
    setattr(Number, f"__{_name}__", _arithmetic(_name, _symbol, swap=False))
    setattr(Number, f"__r{_name}__", _arithmetic(_name, _symbol, swap=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Number, f"__{_name}__", _comparison(_name))
