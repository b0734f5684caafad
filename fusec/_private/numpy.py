"""What fusec needs of NumPy beyond its public API."""

from typing import Any

import numpy as np

NO_VALUE: Any = np._NoValue  # type: ignore[attr-defined]
"""The default of the arguments that NumPy's functions pass on only if they were given."""


def public_class(error: BaseException) -> type:
    """Returns the error's class or, if NumPy keeps that private, the class that it extends."""
    return next(x for x in type(error).__mro__ if not x.__module__.startswith("numpy._"))
