"""Traced code's versions of the functions that NumPy and `math` do not hand to a tracer."""

import builtins
import cmath
import math
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusec._private.cpython import get_frame, is_loading_callee
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.creation import UNDISPATCHED, convert_scalar, grid
from fusec.frontends.numpy.frames import Globals
from fusec.frontends.numpy.numbers import Number, is_scalar, on_host
from fusec.frontends.numpy.operands import is_traced
from fusec.frontends.numpy.python_math import cmath_function, math_function
from fusec.frontends.numpy.registry import IMPLEMENTATIONS
from fusec.frontends.numpy.selections import Selection
from fusec.frontends.numpy.trace import current_trace

_BY_IDENTITY = {id(function): IMPLEMENTATIONS[function] for function in UNDISPATCHED}


def length(value: Any) -> Any:
    return value.shape[0] if type(value) in (TracedArray, Selection) and value.ndim else len(value)


def _type(*arguments: Any) -> Any:
    return arguments[0].__class__ if len(arguments) == 1 else type(*arguments)


def _dispatched(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls a NumPy function, which would not itself look inside a list for tracers."""
    if (
        not any(type(x) is Selection for x in args)
        and is_traced(args[:1])
        and isinstance(args[0], list | tuple)
    ):
        return current_trace().numpy.function(function, args, kwargs)
    return function(*args, **kwargs)


def _math(function: Any, *arguments: Any) -> Any:
    if function is math.prod:
        return math.prod(*arguments)
    if all(map(is_scalar, arguments)):
        return on_host(function, *arguments)
    return (cmath_function if function.__module__ == "cmath" else math_function)(
        function, *arguments
    )


def substitute(value: Any, is_called: bool = False) -> Any:
    """Returns traced code's version of a NumPy or Python object, mostly the object itself."""
    if id(value) in _BY_IDENTITY:
        return _BY_IDENTITY[id(value)]
    if value is np.r_ or value is np.c_:
        return _Concatenator(value)
    if value is np.mgrid or value is np.ogrid:
        return _Grid(value)
    if type(value) is BuiltinFunctionType and value.__self__ in (math, cmath):
        return partial(_math, value)
    if is_called:
        if value is len or value is type:
            return length if value is len else _type
        if value is np.ndarray:
            return IMPLEMENTATIONS[value]
        if type(value) is type(np.sum) and value in IMPLEMENTATIONS:
            return partial(_dispatched, value)
        if isinstance(value, type) and issubclass(value, complex | float | int | np.number):
            return partial(convert_scalar, value)
    return value


class LibraryModule:
    """The tracer for a pure library's module, whose attributes `read` gives."""

    def __init__(
        self, module: ModuleType, read: Callable[[ModuleType, str, FrameType], Any]
    ) -> None:
        object.__setattr__(self, "parts", (module, read))

    def __getattribute__(self, name: str) -> Any:
        module, read = object.__getattribute__(self, "parts")
        return ModuleType if name == "__class__" else read(module, name, get_frame(1))

    def __setattr__(self, name: str, value: Any) -> None:
        current_trace().graph_break(f"changing {self.__name__}", setattr, self, name, value)


class _Concatenator:
    """The tracer for `np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        parts = tuple(x.specialise() if type(x) is Number else x for x in parts)
        return traceable_copy(type(self.real).__getitem__)(self.real, parts)


class _Grid(_Concatenator):
    """The tracer for `np.mgrid` or `np.ogrid`."""

    def __getitem__(self, key: Any) -> Any:
        return grid(self.real, key)


def _read_in_numpy(value: Any, reader: FrameType) -> Any:
    if type(value) is ModuleType and value.__name__.partition(".")[0] in ("numpy", "math"):
        return LibraryModule(value, lambda m, name, at: _read_in_numpy(getattr(m, name), at))
    return substitute(value, is_loading_callee(reader))


def traceable_copy(function: FunctionType) -> FunctionType:
    """Returns a copy of one of NumPy's Python functions that keeps tracers as they are."""
    real = function.__globals__

    def read(name: str, reader: FrameType) -> Any:
        value = _read_in_numpy(real[name] if name in real else vars(builtins)[name], reader)
        is_helper = type(value) is FunctionType and value.__module__.startswith("numpy")
        return traceable_copy(value) if is_helper else value

    globals_ = Globals(real, read)
    globals_.update({name: real[name] for name in ("__name__", "__package__") if name in real})
    copy = FunctionType(
        function.__code__, globals_, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
