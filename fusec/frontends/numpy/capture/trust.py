"""The constants and the library code that a traced function may be given as they are."""

import builtins
import collections
import dataclasses
import datetime
import random
import re
from enum import Enum
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GenericAlias,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    UnionType,
)
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import Operation

from fusec._private.numpy import NO_VALUE

_PURE_PACKAGES = (
    *("abc", "bisect", "cmath", "contextlib", "copy", "copyreg", "dataclasses", "functools"),
    *("heapq", "itertools", "math", "operator", "re", "typing", "numpy", "ml_dtypes"),
    *("fusec.dialects", "fusec.extend", "fusec.api.jit", "fusec.api.loop_calls", "fusec.nn"),
)
"""The packages whose code reads nothing but its arguments, and changes nothing else."""
_IMPURE_PACKAGES = (
    *("numpy.ctypeslib", "numpy.lib.format", "numpy.lib.npyio", "numpy.random", "numpy.testing"),
    *("numpy.ma", "numpy.polynomial"),
)
_IMPURE_NAMES = {
    *("chdir", "_RedirectStream", "redirect_stderr", "redirect_stdout"),
    *("poly1d", "vectorize"),
    *("fromfile", "fromregex", "genfromtxt", "load", "loadtxt", "memmap"),
    *("save", "savetxt", "savez", "savez_compressed"),
    *("getbufsize", "geterr", "geterrcall", "setbufsize", "seterr", "seterrcall"),
    *("array2string", "array_repr", "array_str", "get_printoptions", "printoptions"),
    *("set_printoptions", "datetime64", "info", "show_config", "show_runtime"),
}
"""The names in pure packages that touch outside state, or whose instances hold code or state."""
_IMPURE_BUILTINS = {"breakpoint", "eval", "exec", "globals", "input", "open", "print"}
_PURE_ELSEWHERE = {
    id(value): value
    for value in (
        *(
            value
            for name, value in vars(builtins).items()
            if type(value) in (type, BuiltinFunctionType) and value.__module__ == "builtins"
            if name not in _IMPURE_BUILTINS and not name.startswith("_")
        ),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
        datetime.timedelta,
        *(np.r_, np.c_, np.s_, np.index_exp, np.mgrid, np.ogrid, NO_VALUE),
    )
}

TupleField = type(vars(NamedTuple("Pair", [("first", int)]))["first"])
_VALUES = (
    *(bool, int, float, complex, str, bytes, range, datetime.timedelta),
    *(type(None), type(...), type(NotImplemented)),
)
_IMMUTABLE = (
    *(CodeType, GenericAlias, UnionType, GetSetDescriptorType, MemberDescriptorType, TupleField),
    *(np.finfo, np.iinfo, re.Pattern),
)
_ROUTINES = (BuiltinFunctionType, type(np.sum))
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9

QUIET_MODES = ("ignore", "warn", None)
"""The modes of `np.errstate` that change no result. Kernels report no floating-point errors."""
SEEDED = (
    *(np.random.Generator, np.random.RandomState, np.random.SeedSequence),
    *(np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64),
    random.Random,
)
"""The classes of random generators, which give the same numbers on every call for one seed."""


class ProxyType(type):
    """The metaclass of proxies.

    It identifies a proxy without an attribute read, which would be guarded.
    """


def is_proxy(value: object) -> bool:
    return is_instance_proxy(value) or issubclass(type(value), ProxyType)


def is_instance_proxy(value: object) -> bool:
    return isinstance(type(value), ProxyType)


def is_within(module: object, packages: tuple[str, ...]) -> bool:
    return type(module) is str and f"{module.removeprefix('_')}.".startswith(
        tuple(f"{package}." for package in packages)
    )


def _is_pure_module(name: object) -> bool:
    return is_within(name, _PURE_PACKAGES) and not is_within(name, _IMPURE_PACKAGES)


def is_library_module(value: object) -> bool:
    """Returns whether the value is a module whose attributes are taken never to be replaced."""
    return type(value) is ModuleType and (
        value.__name__ == "fusec" or _is_pure_module(value.__name__)
    )


def is_native(kind: type) -> bool:
    """Returns whether the class is not written in Python, so that its attributes cannot change."""
    return kind.__flags__ & (_IMMUTABLE_TYPE | _HEAP_TYPE) != _HEAP_TYPE


def is_value(value: object) -> bool:
    """Returns whether an object is immutable, and any equal one of its type would do as well."""
    kind = type(value)
    if kind in (tuple, frozenset):
        return all(map(is_value, value))  # type: ignore[call-overload]
    if type(value) is slice:
        return is_value((value.start, value.stop, value.step))
    if issubclass(kind, np.generic | np.dtype):
        return kind is not np.void and _is_pure_module(kind.__module__)
    return kind in _VALUES


def _has_only_constants(kind: type) -> bool:
    """Returns whether the user's part of an enum or exception class has no code and no state."""
    return all(
        (type(member) is kind and is_value(member._value_))  # type: ignore[attr-defined]
        or (name[0] == name[-1] == "_" and not _is_users_code(member))
        or type(member).__module__ == "enum"
        for base in kind.__mro__
        if not is_native(base) and base.__module__ != "enum"
        for name, member in vars(base).items()
    )


def _is_users_code(member: object) -> bool:
    member = member.__func__ if isinstance(member, classmethod | staticmethod) else member
    return type(member) is FunctionType and member.__module__ != "enum"


def _is_pure_function(function: FunctionType) -> bool:
    """Returns whether a function is pure library code.

    A closure of the standard library's, as for `singledispatch`, may hold the user's code.
    """
    home = function.__globals__.get("__name__")
    may_close = is_within(home, ("numpy", "fusec"))
    return _is_pure_module(home) and (may_close or not function.__closure__)


def is_trusted(value: Any) -> bool:
    """Returns whether the object has no state, and can lead to no code with effects of its own."""
    kind = type(value)
    if is_proxy(value):
        return False
    if id(value) in _PURE_ELSEWHERE or kind in _IMMUTABLE:
        return True
    if kind is np.ufunc:
        return any("O" not in loop for loop in value.types)  # Not one from `frompyfunc`.
    if kind is FunctionType and not _is_pure_function(value):
        return False
    if kind is FunctionType or kind in _ROUTINES or issubclass(kind, type):
        if _is_pure_module(value.__module__):
            return value.__qualname__.partition(".")[0] not in _IMPURE_NAMES
        if not issubclass(kind, type):
            return False
        if issubclass(value, Enum | BaseException):
            return value.__module__ != "enum" and _has_only_constants(value)
        return issubclass(value, Operation)
    if issubclass(kind, Enum):
        return _has_only_constants(kind)
    return kind.__module__ in ("typing", "operator", dataclasses.__name__)


def is_named_tuple(value: object) -> bool:
    """Returns whether the value is a real named tuple, with nothing but its fields."""
    is_tuple = issubclass(type(value), tuple)
    return is_tuple and hasattr(value, "_make") and not getattr(value, "__dict__", None)


def is_constant(value: object) -> bool:
    return is_value(value) or is_trusted(value)


def is_random(value: Any) -> bool:
    """Returns whether the value is a random generator, or one of its functions.

    They touch nothing else.
    """
    is_code = issubclass(type(value), type) or type(value).__name__.endswith(("function", "method"))
    modules = [type(value).__module__]
    if is_code:
        modules = [getattr(value, "__module__", ""), type(getattr(value, "__self__", 0)).__module__]
    return any(is_within(module, ("random", "numpy.random")) for module in modules)
