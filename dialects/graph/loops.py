"""Loops that stack a row from every step.

A body is called as `body(i, *states)`, and gives the new states and then the rows. A stack is a
carried tensor in which each step replaces one row, which bufferization does in place. All the rows
of a stack must have one shape, and with `is_guess` the check of that is the guard of a guess.
"""

from collections.abc import Sequence

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.moves import narrowed, updated
from fusec.dialects.index import Index, maximum, minimum

FIRST_CAPACITY = 16
"""The number of rows that a stack has room for before it first doubles."""
UNEQUAL_ROWS = "its steps give rows of different shapes"


class _Stacks:
    """A loop's stacked outputs.

    If the shape of a row is known only inside the loop, the first step is peeled to learn it.
    """

    def __init__(self, builder: GraphBuilder, states: Sequence[Tensor], body: flow.Body) -> None:
        self.builder = builder
        self.rows = flow.extra_results(builder, states, body)
        self.is_peeled = any(None in shape for shape, _ in self.rows)

    def empty(self, capacity: Index) -> list[Tensor]:
        return [
            self.builder.fill(0, dtype, (capacity, *(n or 0 for n in shape)))
            for shape, dtype in self.rows
        ]


def _as_stack(row: Tensor) -> Tensor:
    return row.reshape((1, *row.shape))


def _with_row(stack: Tensor, row: Tensor, at: Index, is_guess: bool) -> Tensor:
    if row.shape != (shape := stack.shape[1:]):
        for old, new in zip(shape, row.shape, strict=True):
            flow.require_equal(row.builder, old, new, UNEQUAL_ROWS, is_guess=is_guess)
        row = row.slice([0] * row.rank, shape)
    return updated(stack, 0, at, _as_stack(row))


def _resized(stack: Tensor, kept: Index, spare: Index = 0) -> Tensor:
    """Returns the first rows of a stack, followed by room for more."""
    stack, zeros = narrowed(stack, 0, 0, kept), (0,) * stack.rank
    return stack if spare == 0 else stack.apply(Pad, 0, before=zeros, after=(spare, *zeros[1:]))


def with_room(buffer: Tensor, filled: Index, wanted: Index) -> Tensor:
    """Returns the first `filled` elements, with room for more. The vector doubles if it must."""
    (buffer,) = flow.branch(
        buffer.builder,
        buffer.shape[0] - filled - wanted,
        lambda: [buffer],
        lambda: [_resized(buffer, filled, filled + wanted)],
    )
    return buffer


def appended(buffer: Tensor, filled: Tensor, x: Tensor) -> list[Tensor]:
    """Writes the elements of x after the first `filled` of a vector, which doubles if it must.

    It returns the vector and the new count, so a loop can collect tensors of different sizes.
    """
    at, size = flow.size_from(filled), x.spec.size
    return [updated(with_room(buffer, at, size), 0, at, x.reshape([size])), filled + size]


def scan(
    builder: GraphBuilder,
    count: Index,
    states: Sequence[Tensor],
    body: flow.Body,
    is_guess: bool = False,
) -> list[Tensor]:
    """Takes `count` steps, and returns the last states and then the stacks."""
    stacks, first = _Stacks(builder, states, body), len(states)
    done = minimum(count, 1) if stacks.is_peeled else 0

    def first_step(at: Index, *carried: Tensor) -> list[Tensor]:
        given = body(at, *carried[:first])
        return [*given[:first], *map(_as_stack, given[first:])]

    def step(number: Index, *carried: Tensor) -> list[Tensor]:
        at = flow.named(builder, number + 1) if stacks.is_peeled else number
        given = body(at, *carried[:first])
        pairs = zip(carried[first:], given[first:], strict=True)
        return [*given[:first], *(_with_row(stack, row, at, is_guess) for stack, row in pairs)]

    if stacks.is_peeled:
        start = flow.for_loop(builder, done, [*states, *stacks.empty(0)], first_step)
        start[first:] = (_resized(stack, done, count - done) for stack in start[first:])
    else:
        start = [*states, *stacks.empty(count)]
    return flow.for_loop(builder, count - done, start, step)


def scan_while(
    builder: GraphBuilder,
    states: Sequence[Tensor],
    body: flow.Body,
    has_rows: bool,
    is_guess: bool = False,
) -> list[Tensor]:
    """Takes steps while the first state is true, and returns the last states and the stacks.

    An inner loop fills the stacks, and an outer one doubles them, so a row costs constant time.
    """
    assert states[0].dtype is BOOL
    stacks, first = _Stacks(builder, states, body) if has_rows else None, len(states)

    def step(count: Tensor, *carried: Tensor) -> list[Tensor]:
        given = body(at := flow.size_from(count), *carried[:first])
        pairs = zip(carried[first:], given[first:], strict=has_rows)
        return [
            count + 1,
            *given[:first],
            *(_with_row(stack, row, at, is_guess) for stack, row in pairs),
        ]

    def first_step(count: Tensor, *carried: Tensor) -> list[Tensor]:
        given = body(flow.size_from(count), *carried[:first])
        return [count + 1, *given[:first], *map(_as_stack, given[first:])]

    def goes_on(count: Tensor, flag: Tensor, *rest: Tensor) -> Tensor:
        return flag

    start = [builder.fill(0, I64), *states]
    if stacks is None:
        return flow.while_loop(builder, start, goes_on, step)[1:]

    def double_and_fill(count: Tensor, *carried: Tensor) -> list[Tensor]:
        spare = maximum(filled := flow.size_from(count), FIRST_CAPACITY)
        grown = [_resized(stack, filled, spare) for stack in carried[first:]]
        return flow.while_loop(
            builder,
            [count, *carried[:first], *grown],
            lambda count, flag, *rest: flag & (count < filled + spare),
            step,
        )

    start += stacks.empty(0)
    if stacks.is_peeled:
        start = flow.while_loop(
            builder, start, lambda count, flag, *rest: flag & (count < 1), first_step
        )
    count, *last = flow.while_loop(builder, start, goes_on, double_and_fill)
    filled = flow.size_from(count)
    return [*last[:first], *(_resized(stack, filled) for stack in last[first:])]
