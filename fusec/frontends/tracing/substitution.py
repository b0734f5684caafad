"""Runs a Python function with other values in place of its globals."""

import builtins
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from types import CellType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.frontends.tracing.array import TracedArray
from fusec.frontends.tracing.creation import UNDISPATCHED, convert_scalar
from fusec.frontends.tracing.frames import is_loading_callee
from fusec.frontends.tracing.numbers import Number, is_scalar, on_host
from fusec.frontends.tracing.operands import is_traced
from fusec.frontends.tracing.registry import IMPLEMENTATIONS
from fusec.frontends.tracing.selections import Selection
from fusec.frontends.tracing.trace import current_trace

RANDOMNESS = "random numbers would be drawn only once, while tracing; pass them as an argument"
_BY_IDENTITY = {id(function): IMPLEMENTATIONS[function] for function in UNDISPATCHED}
_SEEDED = ("default_rng", "RandomState", "Random", "PCG64", "MT19937", "Philox")


def _len(value: Any) -> Any:
    return value.shape[0] if type(value) is TracedArray and value.ndim else len(value)


def _type(*arguments: Any) -> Any:
    return arguments[0].__class__ if len(arguments) == 1 else type(*arguments)


def _dispatched(function: Any, *args: Any, **kwargs: Any) -> Any:
    """NumPy does not look inside a list for arrays of another kind."""
    if (
        not any(type(x) is Selection for x in args)
        and is_traced(args[:1])
        and isinstance(args[0], list | tuple)
    ):
        return current_trace().numpy.function(function, args, kwargs)
    return function(*args, **kwargs)


def _math(function: Callable[..., Any], *arguments: Any) -> Any:
    if function is math.prod:
        return math.prod(*arguments)
    return on_host(function, *arguments) if all(map(is_scalar, arguments)) else function(*arguments)


def _seeded_only(constructor: Callable[..., Any], *seed: Any, **options: Any) -> Any:
    if all(value is None for value in (*seed, *options.values())):
        raise FusecError(RANDOMNESS)
    return constructor(*(np.asarray(value).tolist() for value in seed), **options)


def library_stand_in(value: Any, reader: FrameType | None) -> Any:
    """What traced code gets for something of NumPy's or Python's own; mostly the thing itself."""
    if type(value) is ModuleType and value.__name__.partition(".")[0] in (
        "numpy",
        "math",
        "random",
    ):
        return _LibraryModule(value)
    if id(value) in _BY_IDENTITY:
        return _BY_IDENTITY[id(value)]
    if value is np.r_ or value is np.c_:
        return _Concatenator(value)
    owner = getattr(value, "__self__", None) if callable(value) else None
    if owner is math:
        return partial(_math, value)
    if any(
        kind.__module__.startswith(("numpy.random", "random"))
        for kind in (type(value), type(owner))
    ):
        raise FusecError(RANDOMNESS)
    if reader is not None and callable(value) and is_loading_callee(reader):
        if value is len or value is type:
            return _len if value is len else _type
        if type(value) is type(np.sum) and value in IMPLEMENTATIONS:
            return partial(_dispatched, value)
        if isinstance(value, type) and issubclass(value, float | int | np.number):
            return partial(convert_scalar, value)
        if getattr(value, "__name__", "") in _SEEDED and "random" in value.__module__:
            return partial(_seeded_only, value)
    return value


class _LibraryModule:
    def __init__(self, module: ModuleType) -> None:
        self.__module = module

    def __getattr__(self, name: str) -> Any:
        return library_stand_in(getattr(self.__module, name), sys._getframe(1))


class _Concatenator:
    """`np.r_` or `np.c_`."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        parts = tuple(x.fixed() if type(x) is Number else x for x in parts)
        return as_numpy_wrote_it(type(self.real).__getitem__)(self.real, parts)


class Globals(dict[str, Any]):
    """Python asks this for each global that the function reads, and stores into it directly."""

    def __init__(
        self,
        real: Mapping[str, Any],
        read: Callable[[str, FrameType], Any],
        own_builtins: Mapping[str, Any] = {},
    ) -> None:
        self.real = real
        self.read = read
        self.builtins = vars(builtins) | dict(own_builtins)
        super().__init__({name: real[name] for name in ("__name__", "__package__") if name in real})

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            return self.read(name, sys._getframe(1))
        return library_stand_in(self.builtins[name], sys._getframe(1))

    def stores(self) -> dict[str, Any]:
        return {name: value for name, value in self.items() if not name.startswith("__")}


def with_globals(
    function: FunctionType, globals_: Globals, closure: tuple[CellType, ...] | None = None
) -> FunctionType:
    copy = FunctionType(
        function.__code__,
        globals_,
        function.__name__,
        function.__defaults__,
        closure or function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def as_numpy_wrote_it(function: FunctionType) -> FunctionType:
    """One of NumPy's functions that is written in Python, made to keep stand-ins as they are."""

    def read(name: str, reader: FrameType) -> Any:
        value = library_stand_in(function.__globals__[name], reader)
        is_helper = type(value) is FunctionType and value.__module__.startswith("numpy")
        return as_numpy_wrote_it(value) if is_helper else value

    return with_globals(function, Globals(function.__globals__, read))
