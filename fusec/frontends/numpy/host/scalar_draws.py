"""Draws of one number, which take less time in NumPy than a call of Python does.

A plan makes those of the standard distributions through NumPy's C functions. Others are shifts and
scalings of those, just as NumPy computes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from fusec._private.numpy import bit_generator_address, random_function
from fusec.dialects.control import LOOPS, host_ops, inner_blocks
from fusec.dialects.dtypes import F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.borrowing import Borrower, Filler
from fusec.dialects.graph.control import HOST_FUNCTIONS, CallHost, pattern_of
from fusec.dialects.graph.movement import Movement
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Fill
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.host.running import GENERATORS, current_run
from fusec.frontends.numpy.operands import as_tensor

OPS_PER_CALL = 16
"""The operations on numbers that Python makes in the time that a plan takes to call it."""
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


def _is_slow_draw(op: Operation) -> bool:
    if not isinstance(op, CallHost) or any(pattern_of(x.type)[0] for x in op.results):
        return False
    callee = HOST_FUNCTIONS.get(op.callee)
    is_draw = op.callee.startswith(tuple(f"{kind.__name__}." for kind in GENERATORS))
    return is_draw and isinstance(callee, Borrower) and callee.filler is None


def slowing_draw(body: Block) -> Operation | None:
    """Returns a draw whose calls would cost more than the plain function takes, if there is one.

    That is so only where every loop makes such draws, and does little else.
    """
    found = None
    if any(isinstance(op, GraphOp) and not _is_scalar_work(op) for op in host_ops(body)):
        return None
    for loop in (op for op in host_ops(body) if isinstance(op, LOOPS)):
        ops = [op for block in inner_blocks(loop) for op in host_ops(block)]
        draws = [*filter(_is_slow_draw, ops)]
        # One of Python's operations may be many ops, which share its place.
        work = len({op.location for op in ops})
        work += OPS_PER_CALL // 2 * sum(isinstance(op, CallHost) and op not in draws for op in ops)
        if work >= OPS_PER_CALL * len(draws):
            return None
        found = draws[0]
    return found


def _is_scalar_work(op: GraphOp) -> bool:
    return isinstance(op, Movement | Fill | Scatter) or all(x.rank == 0 for x in op.operand_specs)
