"""What fusec needs of NumPy beyond its public API."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

NO_VALUE: Any = np._NoValue
"""The default of the arguments that NumPy's functions pass on only if they were given."""
WRITEABLE_FLAG = 0x400
BYTE_ORDER_OFFSET = 2
"""A dtype's header is followed by its scalar type, and this many bytes later by its byte order."""


class NumpyArray(IntEnum):
    """The words of an array that follow its header. RANK and FLAGS have 32 bits."""

    DATA = 0
    RANK = 1
    SHAPE = 2
    STRIDES = 3
    BASE = 4
    DTYPE = 5
    FLAGS = 6


NEW_FROM_DESCR, SET_BASE_OBJECT = 94, 282
"""The places of PyArray_NewFromDescr and PyArray_SetBaseObject in the table of NumPy's C API."""


@cache
def api_function(place: int) -> int:
    """Returns the address of a function of NumPy's C API."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    capsule = np._core.multiarray._ARRAY_API  # type: ignore[attr-defined]
    return int(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)[place])


def public_class(error: BaseException) -> type:
    """Returns the error's class or, if NumPy keeps that private, the class that it extends."""
    return next(x for x in type(error).__mro__ if not x.__module__.startswith("numpy._"))


@cache
def random_function(symbol: str) -> int | None:
    """Returns the address of a function of `numpy.random`'s C API, if this build exports it."""
    function = getattr(ctypes.CDLL(np.random._generator.__file__), symbol, None)
    return function and ctypes.cast(function, ctypes.c_void_p).value


def bit_generator_address(generator: Any) -> int:
    """Returns the address of the `bitgen_t` behind a Generator or a RandomState."""
    return int(generator._bit_generator.ctypes.bit_generator.value)
