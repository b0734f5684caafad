"""Draws of one number, which take less time in NumPy than a call of Python does.

A plan makes those of the standard distributions through NumPy's C functions. Others are shifts and
scalings of those, just as NumPy computes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec._private.numpy import bit_generator_address, random_function
from fusec.dialects.dtypes import F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.borrowing import Filler
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.host.running import current_run
from fusec.frontends.numpy.operands import as_tensor

_New, _Legacy = np.random.Generator, np.random.RandomState
_SYMBOLS: dict[Any, str] = {
    **dict.fromkeys(
        (_New.random, _Legacy.rand, _Legacy.random, _Legacy.random_sample),
        "random_standard_uniform_fill",
    ),
    _New.standard_normal: "random_standard_normal_fill",
    _New.standard_exponential: "random_standard_exponential_fill",
}
_STANDARD: dict[Any, tuple[Any, Callable[..., tuple[Any, Any]]]] = {
    _New.normal: (_New.standard_normal, lambda loc=0.0, scale=1.0: (loc, scale)),
    _New.uniform: (_New.random, lambda low=0.0, high=1.0: (low, high)),
    _Legacy.uniform: (_Legacy.random, lambda low=0.0, high=1.0: (low, high)),
}
"""Maps a distribution to its standard form, and to a function that binds its parameters."""


def _address_of_object(place: int) -> int:
    return bit_generator_address(current_run.get().objects[place])


def filler_for(function: Any, place: int) -> Filler | None:
    """Returns the native form of a draw with no arguments, from the run's object at that place."""
    address = random_function(_SYMBOLS[function]) if function in _SYMBOLS else None
    return Filler(address, partial(_address_of_object, place)) if address else None


def from_standard(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], draw: Callable[[Any], Any]
) -> Converted | None:
    """Returns a draw of one number as arithmetic on `draw` of its standard form, if it has one."""
    if function not in _STANDARD:
        return None
    standard, parameters = _STANDARD[function]
    try:
        given = parameters(*args, **kwargs)
    except TypeError:
        return None
    if not all(isinstance(x, int | float | np.integer | np.float32) for x in given):
        return None
    shift, scale = (as_tensor(x, F64) for x in given)
    if function is not _New.normal:
        scale -= shift
    # The plain function decides about parameters that NumPy may refuse.
    is_odd = (1 / scale < 0) | scale.apply(ew.IsInf) | scale.apply(ew.IsNan)
    forbid(is_odd, ValueError, "a distribution's width is negative or not finite")
    return Converted(shift + scale * draw(standard).tensor, float)
