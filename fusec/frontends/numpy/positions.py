"""Python integers as positions and sizes, which may change from call to call with no new trace.

For a position, the guard function checks the bounds and gives the graph a scalar. For a size, it
gives the graph an array of that length, which has no memory and is never read.
"""

import math
import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import I64, U8, U64
from fusec.dialects.graph import flow
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.elementwise import Add, Cast, Mul, Sub
from fusec.dialects.graph.movement import Reshape, Slice
from fusec.dialects.graph.sources import Fill
from fusec.dialects.index import (
    Call,
    Index,
    calls,
    exact_quotient,
    from_terms,
    is_variable,
    maximum,
    names,
    terms,
    variable,
)
from fusec.dialects.tensors import Spec
from fusec.frontends.numpy.conversions import Converted, require_small, site_behind
from fusec.frontends.numpy.guards import Source, expression
from fusec.frontends.numpy.numbers import Number, as_size, from_size, on_host
from fusec.frontends.numpy.shapes import LONGEST_CHANGING, is_bound
from fusec.frontends.numpy.trace import current_trace

LONGEST_WINDOW = 32
"""The longest slice with a dynamic position.

A longer one is specialised to its bounds, since only then are its rows shared among threads.
"""
NEGATIVE_SIZE = "a bound of a slice or a range is negative"
_OPERATORS: dict[type, Any] = {Add: operator.add, Sub: operator.sub, Mul: operator.mul}
_BLANK = np.broadcast_to(np.uint8(0), LONGEST_CHANGING)


@dataclass(frozen=True)
class Position:
    """The first of `length` positions along an axis, counted from the front and in bounds."""

    given: Source
    """The user's integer. Positions from the same one are equal, so `x[k] += y` writes once."""
    length: int
    source: Source = field(compare=False)
    example: int = field(compare=False)

    @property
    def tensor(self) -> Tensor:
        """Returns the position as an unsigned integer, which no op tries to count from the end."""
        trace = current_trace()
        tensor = trace.input(self.source, Spec((), I64), "position")
        trace.positions[tensor.value] = self.source, self.example
        return tensor.cast(U64)


def _may_change(value: Any) -> bool:
    """Returns whether the value is an integer that neither a guard nor a size determines."""
    if type(value) is not Number or value.is_specialised or value.size_expression is not None:
        return False
    return isinstance(value.example, int | np.integer)


def is_unknown_integer(value: Any) -> bool:
    """Returns whether the value is a Python or NumPy integer that only a run gives."""
    kind = value.__class__
    if type(value) is Number or kind is bool or not issubclass(kind, int | np.integer):
        return False
    if type(value) is Converted or type(value) is kind:
        return type(value) is Converted
    return current_trace().known_slice(value.tensor.value) is None


def _formula(value: SSAValue, depth: int = 6) -> Hashable:
    """Returns a key that is equal for two loads of one element, such as `starts[i]`."""
    if not depth or not isinstance(op := value.owner, Slice | Reshape | Cast | Fill):
        return value
    return (
        op.name,
        *op.properties.items(),
        value.type,
        *(_formula(x, depth - 1) for x in op.operands),
    )


def _bound_size(x: Tensor) -> Index:
    if x.dtype is U64:
        require_small(x)
    if current_trace().shapes.is_signed:
        return flow.step_from(x.cast(I64))
    if is_variable(size := flow.size_from(x)):
        flow.require(x.builder, size, NEGATIVE_SIZE)
    return size


def size_of_data(x: Tensor) -> Index:
    """Binds an integer as a size. Sums are taken apart, so that `x[i : i + 4]` keeps its length."""
    trace, op = current_trace(), x.value.owner
    if isinstance(op, Fill) and x.dtype.is_integer:
        return op.value  # type: ignore[return-value]
    if x.value in trace.integers and (size := as_count(trace.integers[x.value])) is not None:
        return size
    parts = [Tensor(x.builder, each) for each in op.operands] if isinstance(op, GraphOp) else []
    has_known = any(
        isinstance(each.value.owner, Fill) or each.value in trace.integers for each in parts
    )
    if x.dtype is I64 and type(op) in _OPERATORS and has_known:
        return _OPERATORS[type(op)](*map(size_of_data, parts))  # type: ignore[no-any-return]
    if (key := _formula(x.value)) not in trace.scope.bound:
        trace.scope.bound[key] = size = _bound_size(x)
        if (site := site_behind(x)) is not None:  # Unrolled, that loop makes a number of `2**i`.
            trace.sites.update(dict.fromkeys(names(size), site))
    return trace.scope.bound[key]


def named_length(length: Index) -> Index:
    """Returns a length under a name of its own, if it is clamped, so that it can equal another."""
    trace = current_trace()
    if not any(is_bound(from_terms({(call,): 1})) for call in calls(length)):
        return length
    if length not in trace.scope.bound:
        trace.scope.bound[length] = named = flow.named(trace.builder, length)
        if (site := trace.site_behind(length)) is not None:
            trace.sites |= dict.fromkeys(names(named), site)
    return trace.scope.bound[length]


def length_between(start: Index, stop: Index) -> Index:
    """Returns how many integers lie from the one up to the other."""
    is_ordered = current_trace().shapes.decide(stop - start)
    return named_length({True: stop - start, False: 0, None: maximum(stop - start, 0)}[is_ordered])


def as_count(value: Any) -> Index | None:
    """Returns an integer as a size that is symbolic from the start, or None if it is too large."""
    if not _may_change(value):
        return as_size(value)
    root = value if value.offset_from is None else value.offset_from
    if root.is_specialised or abs(int(root.example)) > LONGEST_CHANGING:
        return as_size(value) if root.is_specialised else None
    return dynamic_size(root, 0, 1, is_count=True) + (int(value.example) - int(root.example))


def bounds_of_size(size: Index) -> tuple[int, int]:
    """Returns bounds on a size. It guards on the arguments' growing less than a thousandfold."""
    trace = current_trace()

    def most(factor: str) -> int:
        if isinstance(factor, Call):
            return max(abs(x) for side in (factor.left, factor.right) for x in bounds_of_size(side))
        if factor[0] != "_":
            trace.shapes.assume(
                (limit := 1024 << trace.shapes.examples[factor].bit_length()) - variable(factor)
            )
            return limit
        limits = (1 << bits for bits in (20, 30, 44))
        return next((n for n in limits if trace.shapes.decide(n - variable(factor))), 1 << 62)

    spans = [scale * math.prod(map(most, each)) for each, scale in terms(size).items() if each]
    start = terms(size).get((), 0)
    if calls(size):
        return start - sum(map(abs, spans)), start + sum(map(abs, spans))
    return start + sum(min(x, 0) for x in spans), start + sum(max(x, 0) for x in spans)


def dynamic_size(value: Any, axis: int, rank: int, is_count: bool = False) -> Index:
    """Returns an integer as a length or a slice's bound on an axis, symbolic if it changes."""
    trace = current_trace()
    if is_unknown_integer(value) and trace.is_reusable:
        is_size = type(value) is Converted and value.size is not None
        return value.size if is_size else size_of_data(value.tensor)
    if not _may_change(value) or trace.is_on_device:
        return as_size(value)
    example = int(value.example)
    if isinstance(size := trace.shapes.for_integer(example, axis, rank, is_count), int):
        return as_size(value)
    if (first := trace.size_integers.get(example)) is None:
        trace.size_integers[example] = value.source
        length = expression("int({})" if example > 0 else "-int({})", value.source)
        trace.guards.require(expression("0 < {} <= {}", length, LONGEST_CHANGING))
        blank, shape = expression("{}[:{}]", _BLANK, length), (size if example > 0 else -size,)
        trace.declare_sizes(blank, shape)
        trace.input(blank, Spec(shape, U8), "size")
    elif first is not value.source:
        trace.guards.require(expression("{} == {}", value.source, first))
    return size


def dynamic_quotient(total: Index, divisor: Index, axis: int, rank: int) -> Index | None:
    """Returns the -1 of a reshape whose other sizes have a changing integer, or else None.

    No formula gives that quotient, so each call works it out, as one more changing integer.
    """
    shapes = current_trace().shapes
    count, by = shapes.example(total), shapes.example(divisor)
    if by <= 0 or count % by or is_bound(total * divisor):
        return None
    if shapes.changing.isdisjoint(names(divisor)):
        if by in shapes.specialised:  # A later trace can then tell whether the quotient changed.
            shapes.specialised.add(count // by)
        return None
    if isinstance(exact := exact_quotient(total, divisor), int) or isinstance(total, int):
        return exact
    quotient = on_host(operator.floordiv, from_size(total), from_size(divisor))
    return dynamic_size(quotient, axis, rank)


def _distance(start: Any, stop: Any) -> int:
    return int(stop) - int(start)


def dynamic_bounds(key: slice, axis: int, rank: int) -> list[Index | None]:
    """Returns a slice's start and stop. The length of one that only moves stays a number."""
    if not (_may_change(key.start) and _may_change(key.stop)):
        return [None if x is None else dynamic_size(x, axis, rank) for x in (key.start, key.stop)]
    distance = on_host(_distance, key.start, key.stop)
    start = dynamic_size(key.start, 0, 1)  # No loop is the quicker for knowing where it starts.
    return [start, start + dynamic_size(distance, axis, rank)]


def _guarded(start: Number, length: int, extent: Index, is_slice: bool) -> Position | None:
    trace, at = current_trace(), int(start.example)
    size = trace.shapes.example(extent)
    # A slice that ends at 0 is empty, where an index of -1 is the last.
    low, high = (0, size - length) if at >= 0 else (-size, -length - is_slice)
    if not low <= at <= high:
        return None
    given, now = expression("int({})", start.source), trace.size_source(extent)
    template = "0 <= {0} <= {1} - {2} or -{1} <= {0} <= -{3}"
    trace.guards.require(expression(template, given, now, length, length + is_slice))
    return Position(start.source, length, expression("{} % {}", given, now), at % size)


def dynamic_index(key: Any, extent: Index) -> Position | None:
    """Returns the position for an integer that may change, unless it is out of bounds."""
    return _guarded(key, 1, extent, is_slice=False) if _may_change(key) else None


def dynamic_window(key: slice, extent: Index) -> Position | None:
    """Returns the position of a short slice such as `n : n + 4`, unless it has to be clamped."""
    if key.step is not None or not (_may_change(key.start) and _may_change(key.stop)):
        return None
    length = _distance(key.start.example, key.stop.example)
    if not 0 < length <= LONGEST_WINDOW:
        return None
    if (position := _guarded(key.start, length, extent, is_slice=True)) is not None:
        ends = key.stop.source, key.start.source
        current_trace().guards.require(expression("int({}) - int({}) == {}", *ends, length))
    return position
