"""Patterns that look like the graphs that they match.

    x = Var()
    Match(Mul, x, Match(Sigmoid, x))        x * sigmoid(x), or sigmoid(x) * x

Matching backtracks, so every way of binding the variables is tried in turn.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from xdsl.ir import OpResult, SSAValue

from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.tensors import spec_of
from fusec.transforms.guards import readers, source_op
from fusec.transforms.patterns import unordered
from fusec.transforms.simplify import uniform_value

COMMUTATIVE = (ew.Add, ew.Mul, ew.And, ew.Or, ew.Xor, ew.Maximum, ew.Minimum, ew.Equal, ew.NotEqual)

Bindings: TypeAlias = "dict[Var | Run | Match, Any]"
"""Maps each Var to a value or parameter, each Run to its items' bindings, each Match to an op."""


class Var:
    """Any value, or any parameter, of which `where` is true. It is the same wherever it occurs."""

    def __init__(self, where: Callable[[Any], bool] = lambda _: True) -> None:
        self.where = where

    def bind(self, value: Any, bound: Bindings) -> Iterator[Bindings]:
        if self in bound:
            if bound[self] == value:
                yield bound
        elif self.where(value):
            yield bound | {self: value}


class Run:
    """Any number of operands in a row, at least `fewest`, that each match `each`.

    Variables that are not bound before it are bound afresh for each operand. Where the run itself
    occurs twice, it is the same operands.
    """

    def __init__(self, each: Var | Match | None = None, fewest: int = 0) -> None:
        self.each = Var() if each is None else each
        self.fewest = fewest

    def bind(self, values: Sequence[SSAValue], bound: Bindings) -> Iterator[Bindings]:
        items = [next(self.each.bind(value, bound), None) for value in values]
        found = [item for item in items if item is not None]
        if len(found) < max(self.fewest, len(items)):
            return
        if self not in bound:
            yield bound | {self: found}
        elif [item[self.each] for item in found] == [item[self.each] for item in bound[self]]:
            yield bound


class Match:
    """Result number `result` of an op of this class, of which `where` is true.

    An operand may be a number, which matches a fill. A parameter may be a Var. One that is not
    mentioned must have its default.
    """

    def __init__(
        self,
        op_class: type[GraphOp],
        *operands: Var | Run | Match | float,
        result: int = 0,
        where: Callable[[Any], bool] = lambda _: True,
        **params: Any,
    ) -> None:
        self.op_class = op_class
        self.operands = operands
        self.result = result
        self.where = where
        for name in sorted(params.keys() - op_class.params.keys()):
            raise FusecError(f"{op_class.name} has no parameter '{name}' to match")
        self.params = {name: tuple(x) if isinstance(x, list) else x for name, x in params.items()}

    def bind(self, value: SSAValue, bound: Bindings) -> Iterator[Bindings]:
        source = unordered(value)[0]
        if isinstance(source, OpResult) and source.index == self.result:
            yield from self.bind_op(source_op(value, GraphOp), bound)

    def bind_op(self, op: GraphOp | None, bound: Bindings) -> Iterator[Bindings]:
        if self in bound:
            if bound[self] is op:
                yield bound
            return
        if op is None or type(op) is not self.op_class or not self.where(op):
            return
        options = [bound | {self: op}]
        for name, wanted in self.params.items():
            actual = getattr(op, name)
            if isinstance(wanted, Var):
                options = [found for each in options for found in wanted.bind(actual, each)]
            elif wanted != actual:
                return
        orders = [list(op.operands), *([list(op.operands)[::-1]] * isinstance(op, COMMUTATIVE))]
        for option in options:
            for order in orders:
                yield from _bind_operands(self.operands, order, option)

    def bind_anywhere(self, bound: Bindings) -> Iterator[Bindings]:
        """Searches among the readers of what is bound already."""
        for op in dict.fromkeys(self._candidates(bound)):
            yield from self.bind_op(op, bound)

    def _candidates(self, bound: Bindings) -> list[GraphOp]:
        if self in bound:
            return [bound[self]]
        for operand in self.operands:
            values: list[SSAValue] = []
            if isinstance(operand, Var) and operand in bound:
                values = [bound[operand]]
            elif isinstance(operand, Match):
                values = [op.results[operand.result] for op in operand._candidates(bound)]
            if values:
                found = (op for value in values for op in readers(value))
                return [op for op in found if isinstance(op, self.op_class)]
        return []


def _bind_operands(
    patterns: Sequence[Var | Run | Match | float], values: Sequence[SSAValue], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        if not values:
            yield bound
        return
    first, *rest = patterns
    if isinstance(first, Run):
        has_more_runs = any(isinstance(each, Run) for each in rest)
        longest = len(values) - sum(not isinstance(each, Run) for each in rest)
        for count in range(longest, -1 if has_more_runs else max(longest - 1, -1), -1):
            for found in first.bind(values[:count], bound):
                yield from _bind_operands(rest, values[count:], found)
    elif values:
        if isinstance(first, Var | Match):
            options = list(first.bind(values[0], bound))
        else:
            options = [bound] * _is_fill_of(values[0], first)
        for found in options:
            yield from _bind_operands(rest, values[1:], found)


def _is_fill_of(value: SSAValue, number: float) -> bool:
    """Returns whether the value is a fill of the number, which only a float type rounds.

    Floats are compared as text, so that 0.0 and -0.0 differ.
    """
    found, dtype = uniform_value(value), spec_of(value).dtype
    return repr(found) == repr(dtype.round(number)) if dtype.is_float else found == number


def matched_ops(bound: Bindings) -> dict[GraphOp, Match]:
    found: dict[GraphOp, Match] = {}
    for pattern, value in bound.items():
        if isinstance(pattern, Match):
            found[value] = pattern
        elif isinstance(pattern, Run):
            for item in value:
                found |= matched_ops(item)
    return found


def values_of(pattern: Var | Run, bound: Bindings) -> list[SSAValue]:
    """Returns a Run's operands, or a Var's value. A Var inside a Run has one for each item."""
    if isinstance(pattern, Run):
        if not isinstance(pattern.each, Var):
            raise TypeError("only a Run of a Var can be an operand; name the Var inside it instead")
        pattern = pattern.each
    if pattern in bound:
        return [bound[pattern]]
    items = (item for run, value in bound.items() if isinstance(run, Run) for item in value)
    return [item[pattern] for item in items if pattern in item]
