"""Python's tests and comparisons that take no special method: `if x`, `is`, `min` and `max`."""

from collections.abc import Callable, Hashable
from functools import partial, reduce
from typing import Any

from fusec.dialects.dtypes import BOOL
from fusec.dialects.errors import FusecError
from fusec.dialects.index import maximum, minimum
from fusec.dialects.ranges import simplify
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.control.branches import choose, for_each_option
from fusec.frontends.numpy.control.choices import NOTHING, UNBOUND, Choice
from fusec.frontends.numpy.control.lists import GrowingList
from fusec.frontends.numpy.conversions import Converted
from fusec.frontends.numpy.numbers import from_size
from fusec.frontends.numpy.python_arithmetic import as_sizes, converted, negation
from fusec.frontends.numpy.trace import Strategy, current_trace


def is_unknown(value: Any) -> bool:
    """Returns whether the value is a scalar that only a run gives."""
    if type(value) is TracedArray:
        is_scalar = value.tensor.spec.size == 1
        return is_scalar and current_trace().known_slice(value.tensor.value) is None
    return type(value) in (Converted, Choice)


def truth_of(value: Any, site: Hashable) -> Any:
    """Returns `bool(value)`, or a tracer for it, unless the site has to have a real one."""
    trace, value = current_trace(), value.count if type(value) is GrowingList else value
    if not is_unknown(value) or not trace.is_reusable:
        return bool(value)
    if type(value) is Converted:
        truth = converted(value, bool)
    else:
        truth = Converted(value.tensor.reshape(()).cast(BOOL), bool)
    if type(truth) is Converted and truth.size is not None:
        truth = truth if (answer := trace.shapes.decide(truth.size)) is None else answer
    if type(truth) is not Converted or trace.shapes.strategies.get(site) is not Strategy.UNROLLED:
        return truth
    try:
        return bool(truth)
    except FusecError:
        raise FusecError(
            f"a branch cannot be compiled, as {trace.shapes.causes[site][0]}"
        ) from None


def identity(left: Any, right: Any) -> Any:
    """Returns `left is right`."""
    if left is right or left.__class__ is not right.__class__:
        return left is right
    if type(right) is Converted:
        left, right = right, left
    if type(left) is Converted:
        if left.kind is not bool:
            left.refuse()
        return left == right if type(right) is Converted else left if right else negation(left)
    for array in (left, right) if type(left) is TracedArray else ():
        if array.storage.site is not None:
            raise current_trace().unstage("an array's identity is tested", array.storage.site)
    return False


def is_extreme(callee: Any) -> bool:
    return type(callee) is partial and callee.func is extreme


def _is_above(a: Any, b: Any) -> Any:
    if all(x.is_float if type(x) is Choice else x.__class__ is float for x in (a, b)):
        a, b = (x.stand_in if type(x) is Choice else x for x in (a, b))
    a, b = (x.beside(y) if type(x) is Choice else x for x, y in ((a, b), (b, a)))
    if type(a) is Choice:
        return for_each_option(a, lambda option: _is_above(option, b), [None, UNBOUND])
    if type(b) is Choice:
        return for_each_option(b, lambda option: _is_above(a, option), [None, UNBOUND])
    return truth_of(a > b, None)


def extreme(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces Python's `min` or `max`, which keep the first unless a later one beats it."""
    if len(args) == 2 and type(args[0]) is Choice and any(x is NOTHING for x in args[0].options):
        return for_each_option(args[0], lambda first: extreme(function, first, args[1]), ())
    if len(args) == 2 and args[0] is NOTHING:
        return args[1]
    values = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
    is_scalar = all(type(x) is not TracedArray or is_unknown(x) or not x.ndim for x in values)
    if kwargs or len(values) < 2 or not is_scalar or not any(map(is_unknown, values)):
        return function(*args, **kwargs)
    if (sizes := as_sizes(*values)) is not None:
        decide = current_trace().shapes.decide

        def pick(a: Any, b: Any) -> Any:
            if (is_above := decide(a - b)) is None and decide(b - a) is None:
                return simplify((maximum if function is max else minimum)(a, b), {})
            return a if bool(is_above) == (function is max) else b

        return from_size(reduce(pick, sizes))

    def better(best: Any, other: Any) -> Any:
        truth = _is_above(other, best) if function is max else _is_above(best, other)
        return choose(truth, lambda: other, lambda: best, None)

    return reduce(better, values)
