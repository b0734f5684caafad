"""Python's tests and comparisons that take no special method: `if x`, `is`, `min` and `max`."""

from collections.abc import Callable, Hashable
from functools import reduce
from typing import Any

from fusec.dialects.dtypes import BOOL
from fusec.dialects.index import maximum, minimum
from fusec.dialects.ranges import simplify
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.control.branches import choose
from fusec.frontends.numpy.control.choices import Choice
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
    trace = current_trace()
    if not is_unknown(value) or not trace.is_reusable:
        return bool(value)
    if type(value) is Converted:
        truth = converted(value, bool)
    else:
        truth = Converted(value.tensor.reshape(()).cast(BOOL), bool)
    if type(truth) is Converted and truth.size is not None:
        truth = truth if (answer := trace.shapes.decide(truth.size)) is None else answer
    return bool(truth) if trace.shapes.strategies.get(site) is Strategy.UNROLLED else truth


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


def extreme(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Traces Python's `min` or `max`, which keep the first unless a later one beats it."""
    values = args[0] if len(args) == 1 and type(args[0]) in (list, tuple) else args
    if kwargs or len(values) < 2 or not any(map(is_unknown, values)):
        return function(*args, **kwargs)
    if (sizes := as_sizes(*values)) is not None:
        decide = current_trace().shapes.decide

        def pick(a: Any, b: Any) -> Any:
            if (is_above := decide(a - b)) is None and decide(b - a) is None:
                return simplify((maximum if function is max else minimum)(a, b), {})
            return a if bool(is_above) == (function is max) else b

        return from_size(reduce(pick, sizes))

    def better(best: Any, other: Any) -> Any:
        truth = truth_of(other > best if function is max else other < best, None)
        return choose(truth, lambda: other, lambda: best, None)

    return reduce(better, values)
