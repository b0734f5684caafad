"""Draws of one number, which take less time in NumPy than a call of Python does.

A kernel makes those of the standard distributions through NumPy's C functions. Others are shifts
and scalings of those, just as NumPy computes them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation

from fusec._private.numpy import bit_generator_address, random_function
from fusec.dialects.control import LOOPS, host_ops, inner_blocks
from fusec.dialects.dtypes import F64, I64, Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.borrowing import Borrower, NativeCall
from fusec.dialects.graph.control import HOST_FUNCTIONS, CallHost, pattern_of
from fusec.dialects.graph.movement import Movement
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Fill
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.checks import forbid
from fusec.frontends.numpy.conversions import Converted, require_small
from fusec.frontends.numpy.host.running import GENERATORS, current_run
from fusec.frontends.numpy.host.templates import Template
from fusec.frontends.numpy.numbers import Number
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
    _New.exponential: (_New.standard_exponential, lambda scale=1.0: (0.0, scale)),
    _New.uniform: (_New.random, lambda low=0.0, high=1.0: (low, high)),
    _Legacy.uniform: (_Legacy.random, lambda low=0.0, high=1.0: (low, high)),
}
"""Maps a distribution to its standard form, and to a function that binds its parameters."""
_IS_MASKED = {_New.integers: False, _Legacy.randint: True}
"""For each draw of an integer, whether it rejects under a mask, and not by Lemire's method."""


def _addresses(function: int, place: int) -> Sequence[Array]:
    state = bit_generator_address(current_run.get().objects[place])
    return [np.array([function, state], np.int64)]


def _native(symbol: str, place: int, arguments: Callable[..., Any]) -> NativeCall | None:
    if not (address := random_function(symbol)):
        return None
    name = f"addresses of {symbol} and generator {place}"
    HOST_FUNCTIONS.setdefault(name, Borrower(partial(_addresses, address, place)))
    return NativeCall(name, arguments)


def native_draw(template: Template, place: int) -> NativeCall | None:
    """Returns the native form of a standard draw, from the run's object at that place."""
    function, kinds = template.function, [x.kind for x in template.operands]
    if function in _SYMBOLS and template.argument_count == 1:
        return _native(_SYMBOLS[function], place, lambda: [1])
    if function not in _IS_MASKED or template.text != "k0(objects[0], p0)" or kinds != [np.int64]:
        return None
    is_masked = int(_IS_MASKED[function])
    return _native("random_bounded_uint64_fill", place, lambda count: [0, count - 1, 1, is_masked])


def _bounds(low: Any, high: Any = None) -> tuple[Any, Any]:
    return (0, low) if high is None else (low, high)


def _integer(args: Sequence[Any], kwargs: dict[str, Any], draw: Callable[..., Any]) -> Any:
    """Returns a draw of one integer as an offset from `draw(count)`, if it has plain bounds."""
    try:
        bounds = _bounds(*args, **kwargs)
    except TypeError:
        return None
    examples = [x.example if type(x) is Number else x for x in bounds]
    if not all(issubclass(x.__class__, int | np.signedinteger) for x in bounds) or any(
        type(x) is int and abs(x) >> 62 for x in examples
    ):
        return None
    low, high = (as_tensor(x, I64) for x in bounds)
    forbid((high < low) | (high - low < 1), ValueError, "a range of integers is empty or too wide")
    drawn = draw(TracedArray.new(high - low))
    number = low + drawn.tensor
    if type(drawn) is not Converted:
        return TracedArray.new(number)
    require_small(number)
    return Converted(number, int)


def from_standard(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], draw: Callable[..., Any]
) -> Any:
    """Returns a draw of one number as arithmetic on `draw` of its standard form, if it has one."""
    if function in _IS_MASKED:
        return _integer(args, kwargs, partial(draw, function))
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
    if function in (_New.uniform, _Legacy.uniform):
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
    return is_draw and isinstance(callee, Borrower) and callee.native is None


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
