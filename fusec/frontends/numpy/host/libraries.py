"""The library functions and objects that a host call may involve."""

import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fusec.frontends.numpy.capture.trust import is_trusted, is_value, is_within
from fusec.frontends.numpy.frames import is_library_file

_SCIPY = tuple(
    f"scipy.{name}"
    for name in (
        *("cluster", "fft", "fftpack", "integrate", "interpolate", "linalg", "ndimage"),
        *("signal", "sparse", "spatial", "special", "stats"),
    )
)
"""The packages whose functions change nothing but their arguments, and NumPy's global generator."""
_NEED_THE_ARRAY = ("byte_bounds", "isfortran", "may_share_memory", "require", "shares_memory")
"""NumPy's functions that ask about an array's memory, of which a callee may have a copy."""
_SOLVERS = "scipy.sparse.linalg"
_DRAWING = ("numpy.random", "random")
_READING_METHODS = {
    *("__call__", "__matmul__", "__rmatmul__", "__mul__", "__rmul__", "dot", "matvec", "rmatvec"),
    *("diagonal", "sum", "mean", "toarray", "solve", "query", "apply", "ev"),
    *("pdf", "logpdf", "pmf", "logpmf", "cdf", "logcdf", "sf", "logsf", "ppf", "isf"),
}
"""The methods of SciPy's objects that leave the object as it was, but for any cache."""


def home_of(function: Any) -> str:
    owner = getattr(function, "__objclass__", function)
    if owner is getattr(
        sys.modules.get(_SOLVERS), "SuperLU", NotImplemented
    ):  # It names no module.
        return _SOLVERS
    return str(getattr(owner, "__module__", ""))


def name_of(function: Any) -> str:
    """Returns the name by which users know a library's function."""
    if type(owner := getattr(function, "__self__", None)) is np.ufunc:
        return f"{owner.__name__}.{function.__name__}".removesuffix(".__call__")
    name = getattr(function, "__qualname__", function.__name__)
    if "." in name or type(function) is np.ufunc:
        return str(name.lstrip("_"))
    public = home_of(function).partition("._")[0].removesuffix(".mtrand")
    return f"{public}.{name}".removeprefix("builtins.")


def is_drawing(function: Any) -> bool:
    return is_within(home_of(function), _DRAWING)


def is_scipys(function: Any) -> bool:
    """Returns whether the function is a public one of SciPy's, or a method that only reads."""
    if not is_within(home_of(function), _SCIPY) or isinstance(function, type):
        return False
    owner, _, name = getattr(function, "__qualname__", "_").rpartition(".")
    return name in _READING_METHODS if owner else not name.startswith("_")


def is_callee(function: Any) -> bool:
    """Returns whether the function may be called on stand-ins, and again by a rerun."""
    if type(owner := getattr(function, "__self__", None)) is np.ufunc:
        return is_trusted(owner)
    is_numpys = type(function) is np.ufunc or is_within(home_of(function), ("numpy",))
    if is_numpys and is_trusted(function):
        return function.__name__ not in _NEED_THE_ARRAY
    is_draw = is_drawing(function) and not isinstance(function, type)
    return is_draw or is_scipys(function) or function is round


def is_passive(value: Any) -> bool:
    """Returns whether the value is an object of SciPy's that leads to none of the user's code."""
    if not is_within(home_of(type(value)), _SCIPY):
        return False
    pending, seen = [value], set()
    while pending:
        if id(each := pending.pop()) in seen or is_value(each) or is_trusted(each):
            continue
        seen.add(id(each))
        kind = type(each)
        if kind in (list, tuple, set, dict):
            pending += each.values() if kind is dict else each
        elif kind is FunctionType:
            # SciPy's distributions generate some methods, which belong to no module.
            if "__name__" in each.__globals__ and not is_library_file(each.__code__.co_filename):
                return False
            pending += (cell.cell_contents for cell in each.__closure__ or ())
        elif kind is MethodType:
            pending += each.__func__, each.__self__
        elif kind not in (np.ndarray, ModuleType, BuiltinFunctionType):
            if not is_within(home_of(each if isinstance(each, type) else kind), ("scipy", "numpy")):
                return False
            pending += () if isinstance(each, type) else getattr(each, "__dict__", {}).values()
    return True
