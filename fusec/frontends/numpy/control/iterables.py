"""What a `for` goes over, as a count and a way to get each item, where it has those."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np

from fusec.dialects.index import Index, ceildiv, maximum, minimum, product
from fusec.dialects.limits import MAX_INTEGER
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.capture.proxies import watcher_of
from fusec.frontends.numpy.capture.trust import is_proxy
from fusec.frontends.numpy.control.forms import plain
from fusec.frontends.numpy.control.lists import GrowingList
from fusec.frontends.numpy.conversions import LARGEST_INTEGER, Converted
from fusec.frontends.numpy.numbers import Number, from_size
from fusec.frontends.numpy.positions import as_count, size_of_data
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import active_trace, current_trace

Items = tuple[Index, Callable[[Index], Any]]
"""A count, which may be negative for none, and the function that gives an item by its number."""
Recipe = tuple[Any, ...]
"""How an iterable is made, in plain values: a value alone, or a callee, recipes and keywords."""


@dataclass(frozen=True)
class Iterable:
    """A call of `range`, `zip` or the like that is put off, in case a loop makes it unnecessary."""

    real: Callable[[], Any]
    items: Callable[[], Items] | None = None
    length: int | None = None
    """The count in this call, or None if only a run can tell."""
    is_given: bool = False
    """True if the count comes from one of Python's integers that may change between calls."""
    is_private: bool = True
    """True if nothing else would notice that more items are taken than the loop needs."""
    is_range: bool = False
    is_constant: bool = False
    """True for a range whose bounds are plain numbers."""
    recipe: Recipe | None = None
    folded: Callable[[Any], Any] | None = None
    """For a generator expression, the function that gives its `sum`, `min` or `max`."""

    def rest(self) -> Iterable:
        """Returns the items after the first."""
        assert self.items is not None
        count, item = self.items()
        return replace(self, items=lambda: (count - 1, lambda number: item(number + 1)))


def _is_integer(value: Any) -> bool:
    return issubclass(value.__class__, int | np.integer) and value.__class__ is not bool


def _example(value: Any) -> int | None:
    if type(value) is TracedArray and current_trace().known_slice(value.tensor.value) is not None:
        return operator.index(value)
    if type(value) in (Converted, TracedArray):
        return None
    return operator.index(value.example if type(value) is Number else value)


def _size(value: Any) -> Index:
    if type(value) is Converted and value.size is not None:
        return value.size
    if _example(value) is None:
        return size_of_data(value.tensor)
    size = as_count(value) if type(value) is Number else None
    return operator.index(value) if size is None else size


def _range(*bounds: Any) -> Iterable | None:
    if not 1 <= len(bounds) <= 3 or not all(map(_is_integer, bounds)):
        return None
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    examples: list[Any] = [*map(_example, (start, stop, step))]
    is_endless = examples[0::2] == [0, 1] and 0 < (examples[1] or 0) <= MAX_INTEGER
    is_large = max(abs(x or 0) for x in examples) >= LARGEST_INTEGER // 2
    if examples[2] == 0 or (is_large and not is_endless):
        return None

    def items() -> Items:
        first, last = _size(start), _size(stop)
        stride = _size(step) if examples[2] is None else operator.index(step)
        if isinstance(stride, int) and stride < 0:
            count = ceildiv(first - last, -stride)
        else:
            current_trace().require(stride - 1, "the step of a range is not positive")
            count = ceildiv(last - first, stride)
        return count, lambda number: from_size(first + stride * number)

    length = None if None in examples else len(range(*examples))
    is_given = any(type(x) is Number and x.size_expression is None for x in bounds)
    is_constant = all(type(x) is int for x in bounds)
    return Iterable(lambda: range(*bounds), items, length, is_given, True, True, is_constant)


def iterable_of(value: Any) -> Iterable:
    if type(value) is Iterable:
        return value
    if type(value) is range and (counted := _range(value.start, value.stop, value.step)):
        return replace(counted, recipe=(range, ((value.start,), (value.stop,), (value.step,)), ()))
    if type(value) is GrowingList:
        return Iterable(
            lambda: value, lambda: (_size(value.count), lambda n: value.step(from_size(n)))
        )
    if type(array := plain(value)) is not TracedArray or not array.ndim:
        kind = watcher_of(value).kind if is_proxy(value) else type(value)
        return Iterable(lambda: value, is_private=not issubclass(kind, Iterator))
    rows = TracedArray(array.storage, array.node, array.symbolic_strides)
    count = rows.tensor.shape[0]
    length = None if is_bound(count) else current_trace().shapes.example(count)
    return Iterable(
        lambda: rows, lambda: (count, lambda n: rows[from_size(n)]), length, recipe=(rows,)
    )


def _combined(
    real: Callable[..., Any],
    values: Sequence[Any],
    items: Callable[[list[Items]], Items],
    length: Callable[[list[int]], int],
) -> Iterable:
    parts = [*map(iterable_of, values)]
    counters = [x.items for x in parts if x.items is not None]
    lengths = [x.length for x in parts if x.length is not None]
    return Iterable(
        lambda: real(*(part.real() for part in parts)),
        (lambda: items([each() for each in counters])) if len(counters) == len(parts) else None,
        length(lengths) if len(lengths) == len(parts) else None,
        any(part.is_given for part in parts),
        all(part.is_private for part in parts),
    )


def _enumerate(iterable: Any, start: Any = 0) -> Iterable | None:
    def items(parts: list[Items]) -> Items:
        return parts[0][0], lambda n: (from_size(n) + start, parts[0][1](n))

    made = _combined(lambda x: enumerate(x, start), [iterable], items, min)
    return made if start.__class__ is int else None


def _zip(*iterables: Any, strict: Any = False) -> Iterable | None:
    def items(parts: list[Items]) -> Items:
        counts, trace = [count for count, _ in parts], current_trace()
        for a, b in itertools.pairwise(counts) if strict else ():
            trace.require(minimum(a - b, b - a), "the arguments of zip() differ in length")
        return reduce(minimum, counts), lambda n: tuple(item(n) for _, item in parts)

    return (
        _combined(lambda *x: zip(*x, strict=strict), iterables, items, min) if iterables else None
    )


def _reversed(sequence: Any, /) -> Iterable | None:
    def items(parts: list[Items]) -> Items:
        count, item = parts[0]
        return count, lambda n: item(count - 1 - n)

    is_sequence = type(sequence) is not Iterable or sequence.is_range
    return _combined(reversed, [sequence], items, min) if is_sequence else None


def _product(*ranges: Any) -> Iterable | None:
    def items(parts: list[Items]) -> Items:
        decide = current_trace().shapes.decide
        counts = [count if decide(count) else maximum(count, 0) for count, _ in parts]
        units = [product(counts[axis + 1 :]) for axis in range(len(parts))]
        axes = list(zip(parts, counts, units, strict=True))
        return product(counts), lambda n: tuple(x[1](n // unit % size) for x, size, unit in axes)

    are_ranges = ranges and all(type(x) is Iterable and x.is_range for x in ranges)
    return _combined(itertools.product, ranges, items, math.prod) if are_ranges else None


def _ndindex(*shape: Any) -> Iterable | None:
    sizes = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    return _product(*map(_range, sizes))


_PUT_OFF: dict[int, Callable[..., Iterable | None]] = {
    id(range): _range,
    id(enumerate): _enumerate,
    id(zip): _zip,
    id(reversed): _reversed,
    id(itertools.product): _product,
    id(np.ndindex): _ndindex,
}
_KEYWORDS = {id(enumerate): "start", id(zip): "strict"}


def put_off(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterable | None:
    """Returns the iterable for a call that makes one of the kinds that are known here."""
    real = watcher_of(callee).real if is_proxy(callee) else callee
    if type(real) is type and real.__name__ == "prange" and real.__module__.startswith("numba."):
        real = range
    if id(real) not in _PUT_OFF or not kwargs.keys() <= {_KEYWORDS.get(id(real))}:
        return None
    most = {id(enumerate): 2 - len(kwargs), id(reversed): 1}.get(id(real), len(args))
    made = _PUT_OFF[id(real)](*args, **kwargs) if 1 <= len(args) <= most else None
    recipes = tuple(x.recipe if type(x) is Iterable else (x,) for x in args)
    recipe = (real, recipes, tuple(kwargs.items())) if all(recipes) else None
    return made and replace(made, recipe=recipe)


def made_from(recipe: Recipe) -> Any:
    """Returns the iterable, which in a trace is put off again."""
    if len(recipe) == 1:
        return recipe[0]
    callee, args, kwargs = recipe[0], [*map(made_from, recipe[1])], dict(recipe[2])
    return (active_trace() and put_off(callee, args, kwargs)) or callee(*args, **kwargs)
