"""What fusec needs of NumPy beyond its public API."""

from enum import IntEnum
from typing import Any

import numpy as np

NO_VALUE: Any = np._NoValue  # type: ignore[attr-defined]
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


def public_class(error: BaseException) -> type:
    """Returns the error's class or, if NumPy keeps that private, the class that it extends."""
    return next(x for x in type(error).__mro__ if not x.__module__.startswith("numpy._"))
