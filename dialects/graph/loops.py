"""Loops that stack a row from every step.

A body is called as `body(i, *states)`, and gives the new states and then the rows. A stack is a
carried tensor in which each step replaces one row, which bufferization does in place.
"""

from collections.abc import Sequence

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import Concat, Pad
from fusec.dialects.graph.moves import narrowed, updated
from fusec.dialects.index import Index, maximum

FIRST_CAPACITY = 16
"""The number of rows that a stack has room for before it first doubles."""


class _Stacks:
    """A loop's stacked outputs. Rows of known shape are written in place, and others appended."""

    def __init__(self, builder: GraphBuilder, states: Sequence[Tensor], body: flow.Body) -> None:
        self.builder = builder
        self.rows = flow.extra_results(builder, states, body)
        self.in_place = [None not in shape for shape, _ in self.rows]

    def empty(self, capacity: Index) -> list[Tensor]:
        return [
            self.builder.fill(0, dtype, (capacity if in_place else 0, *(n or 0 for n in shape)))
            for (shape, dtype), in_place in zip(self.rows, self.in_place, strict=True)
        ]

    def with_rows(
        self, stacks: Sequence[Tensor], rows: Sequence[Tensor], at: Index
    ) -> list[Tensor]:
        rows = [row.reshape((1, *row.shape)) for row in rows]
        return [
            updated(stack, 0, at, row) if in_place else _appended(stack, row, at)
            for stack, row, in_place in zip(stacks, rows, self.in_place, strict=True)
        ]

    def resized(self, stacks: Sequence[Tensor], kept: Index, spare: Index = 0) -> list[Tensor]:
        """Returns the first rows of each stack, followed by room for more."""

        def resized(stack: Tensor) -> Tensor:
            stack, zeros = narrowed(stack, 0, 0, kept), (0,) * stack.rank
            return (
                stack
                if spare == 0
                else stack.apply(Pad, 0, before=zeros, after=(spare, *zeros[1:]))
            )

        pairs = zip(stacks, self.in_place, strict=True)
        return [resized(stack) if in_place else stack for stack, in_place in pairs]


def _appended(stack: Tensor, row: Tensor, at: Index) -> Tensor:
    for old, new in zip(stack.shape[1:], row.shape[1:], strict=True):
        flow.require_equal(
            row.builder, at * old, at * new, "its steps give rows of different shapes"
        )
    earlier = narrowed(stack.reshape([stack.spec.size]), 0, 0, at * row.spec.size)
    return earlier.reshape((at, *row.shape[1:])).apply(Concat, row)


def scan(
    builder: GraphBuilder, count: Index, states: Sequence[Tensor], body: flow.Body
) -> list[Tensor]:
    """Takes `count` steps, and returns the last states and then the stacks."""
    stacks, first = _Stacks(builder, states, body), len(states)

    def step(at: Index, *carried: Tensor) -> list[Tensor]:
        given = body(at, *carried[:first])
        return [*given[:first], *stacks.with_rows(carried[first:], given[first:], at)]

    last = flow.for_loop(builder, count, [*states, *stacks.empty(count)], step)
    return [*last[:first], *(narrowed(stack, 0, 0, count) for stack in last[first:])]


def scan_while(
    builder: GraphBuilder, states: Sequence[Tensor], body: flow.Body, has_rows: bool
) -> list[Tensor]:
    """Takes steps while the first state is true, and returns the last states and the stacks.

    An inner loop fills the stacks, and an outer one doubles them, so a row costs constant time.
    """
    assert states[0].dtype is BOOL
    stacks, first = _Stacks(builder, states, body) if has_rows else None, len(states)

    def step(count: Tensor, *carried: Tensor) -> list[Tensor]:
        given = body(at := flow.size_from(count), *carried[:first])
        rows = stacks.with_rows(carried[first:], given[first:], at) if stacks else []
        return [count + 1, *given[:first], *rows]

    def goes_on(count: Tensor, flag: Tensor, *rest: Tensor) -> Tensor:
        return flag

    start = [builder.fill(0, I64), *states]
    if stacks is None:
        return flow.while_loop(builder, start, goes_on, step)[1:]

    def double_and_fill(count: Tensor, *carried: Tensor) -> list[Tensor]:
        spare = maximum(filled := flow.size_from(count), FIRST_CAPACITY)
        grown = stacks.resized(carried[first:], filled, spare)
        return flow.while_loop(
            builder,
            [count, *carried[:first], *grown],
            lambda count, flag, *rest: flag & (count < filled + spare),
            step,
        )

    count, *last = flow.while_loop(builder, [*start, *stacks.empty(0)], goes_on, double_and_fill)
    return [*last[:first], *stacks.resized(last[first:], flow.size_from(count))]
