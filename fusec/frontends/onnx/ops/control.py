"""Branches and loops."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow, loops
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.moves import moved, narrowed, picked, stacked
from fusec.dialects.index import Index, product
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.context import Context, OpenSequence, Subgraph, Value
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.sizes import NeedsValue
from fusec.frontends.onnx.statics import Unknown

ALWAYS_UNROLLED = 2
"""The most steps that are always unrolled. So few have about as many kernels either way."""
MOST_UNROLLED = 1024

Step = Callable[..., Sequence[Any]]
"""A function from a step's number and the states, to new states and the rows of results."""


def _in_ir(c: Context, build: Callable[[], list[Tensor]]) -> list[Tensor] | None:
    """Builds control flow in the IR, or returns None if it must be decided at compile time."""
    if (place := c.builder.location) in c.unrolled:
        return None
    try:
        return build()
    except (NeedsValue, FusecError):  # If the model is at fault, unrolling gives the error again.
        c.builder.location = place
        return None


def _nested(c: Context, body: Step, *arguments: Any, count: Index | None = None) -> list[Tensor]:
    """Builds a branch, which takes no arguments, or a step, whose first is its number."""
    with c.sizes.nested(arguments[0] if arguments else None, count):
        results = list(body(*arguments))
    if not all(isinstance(x, Tensor) for x in results):
        raise NeedsValue
    return results


@converts("If")
def branch(c: Context, test: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    # The sizes of a call decide what they can, since its variant is specialised anyway.
    is_open = isinstance(c.scalar(test), Unknown) if c.sizes.has_examples else c.known(test) is None
    sides = (partial(_nested, c, side) for side in (then_branch, else_branch))
    if is_open and (results := _in_ir(c, lambda: flow.branch(c.builder, test, *sides))):
        return results
    # A saved model could not follow a wrong guess, and a loop's steps would refute either.
    if isinstance(c.scalar(test), Unknown) and not (c.sizes.is_final or c.sizes.scope.counters):
        (flag,) = c.indices(test.cast(I64))
        usual = not isinstance(beneath_views(test.value).owner, ew.Equal)
        surprise = "these inputs take the other branch"
        return (then_branch if c.sizes.guess(flag - 1, usual, surprise) else else_branch)()
    return (then_branch if c.number(test) else else_branch)()


def _unrolled(
    c: Context, step: Step, states: Sequence[Any], has_rows: bool, goes_on: Callable[..., object]
) -> list[Any]:
    """Builds a copy of the step for as long as `goes_on(number, *states)` is true."""
    rows: list[Sequence[Tensor]] = []
    while goes_on(len(rows), *states):
        if len(rows) == MOST_UNROLLED:
            cause = f"loops of more than {MOST_UNROLLED} steps that have to be unrolled"
            raise Unsupported(f"unsupported ops: {cause}")
        given = step(len(rows), *states)
        states = given[: len(states)]
        rows.append(given[len(states) :])
    if rows or not has_rows:
        return [*states, *(stacked(parts, 0) for parts in zip(*rows, strict=True))]

    def blank_rows(number: Index) -> list[Tensor]:
        return list(step(number, *states)[len(states) :])

    shapes = flow.extra_results(c.builder, [], partial(_nested, c, blank_rows))
    return [*states, *(c.builder.fill(0, t, (0, *(n or 0 for n in shape))) for shape, t in shapes)]


def _is_short(count: object) -> bool:
    return isinstance(count, int) and count <= ALWAYS_UNROLLED


def _native_loop(
    c: Context,
    step: Step,
    limit: Tensor | None,
    states: list[Tensor],
    has_rows: bool,
    is_guess: bool,
) -> list[Tensor]:
    """Builds a loop whose first state is its condition. If that never changes, it is counted."""
    flag, yes = states[0], c.literal([True], Spec((), BOOL))
    stays_true: list[bool] = []

    def counted(number: Index, *carried: Tensor) -> Sequence[Tensor]:
        goes_on, *results = step(number, yes, *carried)
        stays_true.append((known := c.known(goes_on)) is not None and known.item() is True)
        return results

    def tested(number: Index, *carried: Tensor) -> list[Tensor]:
        goes_on, *results = step(number, *carried)
        return [goes_on if limit is None else goes_on & (limit > number + 1), *results]

    if limit is not None:
        flow.extra_results(c.builder, states[1:], partial(_nested, c, counted))
    if limit is None or not all(stays_true):
        first = flag if limit is None else flag & (limit > 0)
        return loops.scan_while(
            c.builder, [first, *states[1:]], partial(_nested, c, tested), has_rows, is_guess
        )
    count = c.scalar(limit) if (known := c.known(flag)) is not None and known.item() else None
    if count is None or isinstance(count, Unknown):
        count = flow.size_from(select(flag, limit.apply(ew.Maximum, 0), 0))
    count = c.sizes.named(c.sizes.maximum(count, 0))
    body = partial(_nested, c, counted, count=count)
    if has_rows:
        return [flag, *loops.scan(c.builder, count, states[1:], body, is_guess)]
    return [flag, *flow.for_loop(c.builder, count, states[1:], body)]


def _collected(
    c: Context, step: Step, limit: Tensor | None, states: list[Tensor], has_rows: bool, count: int
) -> tuple[list[Any], list[OpenSequence]]:
    """Builds a loop whose last `count` rows are items of sequences, which may differ in shape.

    Items that could differ along one axis are joined along it. Others are guessed not to differ.
    """
    if not count:
        return _native_loop(c, step, limit, states, has_rows, is_guess=False), []
    types = flow.extra_results(c.builder, states, partial(_nested, c, step))
    shapes = {at: types[at][0] for at in range(-count, 0)}
    axes = {at: shape.index(None) for at, shape in shapes.items() if shape.count(None) == 1}
    is_guess = any(shape.count(None) > 1 for shape in shapes.values())
    if is_guess and c.sizes.refutations(loops.UNEQUAL_ROWS):
        raise NeedsValue
    first = len(states)

    def joining(number: Index, *carried: Tensor) -> list[Tensor]:
        given, buffers, grown = list(step(number, *carried[:first])), iter(carried[first:]), []
        for at, axis in axes.items():
            grown += loops.appended(next(buffers), next(buffers), moved(given[at], axis, 0))
            given[at] = c.builder.fill(given[at].shape[axis], I64)
        return [*given[:first], *grown, *given[first:]]

    fill = c.builder.fill
    empty = [x for at in axes for x in (fill(0, types[at][1], (0,)), fill(0, I64))]
    results = _native_loop(c, joining, limit, [*states, *empty], True, is_guess)
    made = [OpenSequence((), rows, is_guess=is_guess) for rows in results[-count:]]
    for (at, axis), buffer in zip(axes.items(), results[first::2], strict=False):
        shape = (flow.size_from(results[at].sum([0])), *(n for n in shapes[at] if n is not None))
        whole = narrowed(buffer, 0, 0, product(shape)).reshape(shape)
        made[at] = replace(made[at], joined=(axis, moved(whole, 0, axis)))
    return [*results[:first], *results[first + len(empty) : -count]], made


def _loop_with_sequences(
    c: Context,
    step: Step,
    limit: Tensor | None,
    states: list[Any],
    has_rows: bool,
    looks_back: bool,
) -> list[Any]:
    """Stacks, as rows, the items of each sequence to which a step only appends one.

    With `looks_back`, the last item of each is carried too, so that a step may read it.
    """
    growing = [at for at, x in enumerate(states) if isinstance(x, tuple)]
    tensors = [x for x in states if not isinstance(x, tuple)]
    if not all(isinstance(x, Tensor) for x in tensors):
        raise NeedsValue
    recalled = [at for at in growing if looks_back and states[at]]
    count = len(tensors)
    tensors += (states[at][-1] for at in recalled)

    def on_tensors(number: Index, *carried: Tensor) -> list[Tensor]:
        rest, previous = iter(carried), dict(zip(recalled, carried[count:], strict=True))
        inputs: list[Any] = [
            OpenSequence(x, None, previous=previous.get(at)) if at in growing else next(rest)
            for at, x in enumerate(states)
        ]
        given = list(step(number, *inputs))
        for old, new in ((inputs[at], given[at]) for at in growing):
            if (
                not isinstance(new, OpenSequence)
                or new.origin is not old.origin
                or len(new.last) != 1
            ):
                raise NeedsValue
        kept = [x for at, x in enumerate(given) if at not in growing]
        kept[count:count] = (given[at].last[0] for at in recalled)
        return [*kept, *(given[at].last[0] for at in growing)]

    place = c.builder.location
    results, made = _collected(c, on_tensors, limit, tensors, has_rows, len(growing))
    del results[count : len(tensors)]
    for at, items in zip(growing, made, strict=True):
        results.insert(at, replace(items, first=states[at], place=place))
    return results


@converts("Loop")
def loop(
    c: Context,
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
) -> list[Any]:
    yes, has_rows = c.literal([True], Spec((), BOOL)), c.output_count > len(initial)
    if limit is None and condition is None:
        raise FusecError("it has neither a trip count nor a condition, so it never ends")
    limit = limit and limit.reshape(())

    def step(number: Index, _: Tensor, *carried: Value) -> list[Any]:
        goes_on, *results = body(c.literal([number], Spec((), I64)), yes, *carried)
        flag = yes if condition is None else goes_on.reshape(())
        return [flag, *(results if has_rows else results[: len(initial)])]

    def goes_on(number: int, flag: Tensor, *carried: Value) -> object:
        return (limit is None or number < c.number(limit)) and c.number(flag)

    states: list[Any] = [(condition or yes).reshape(()), *initial]
    count = None if limit is None or (known := c.known(limit)) is None else known.item()
    build = partial(_loop_with_sequences, c, step, limit, states, has_rows)
    if condition or not _is_short(count):
        has_items = any(isinstance(x, tuple) and x for x in initial)
        for looks_back in (False, True) if has_items else (False,):
            if results := _in_ir(c, partial(build, looks_back)):
                return results[1:]
    return _unrolled(c, step, states, has_rows, goes_on)[1:]


def scanned(
    c: Context, body: Step, states: Sequence[Tensor], inputs: Sequence[Tensor]
) -> list[Tensor]:
    """Calls `body(*states, *rows)` along the first axis, and returns the states and the stacks."""
    for x in inputs:
        c.sizes.unify(inputs[0].shape[0], x.shape[0])
    if len(lengths := {x.shape[0] for x in inputs}) != 1:
        raise FusecError(f"the scanned inputs have the lengths {sorted(lengths, key=str)}")
    (length,) = lengths

    def step(number: Index, *carried: Tensor) -> Sequence[Tensor]:
        if length == 0:
            return body(*carried, *(c.builder.fill(0, x.dtype, x.shape[1:]) for x in inputs))
        return body(*carried, *(picked(x, 0, number) for x in inputs))

    build = partial(loops.scan, c.builder, length, states, partial(_nested, c, step, count=length))
    if not _is_short(length) and (results := _in_ir(c, build)):
        return results
    return _unrolled(c, step, states, True, lambda number, *_: number < c.sizes.fix(length))


def ordered(x: Tensor, is_reversed: object) -> Tensor:
    """Returns the tensor, or its reverse along the first axis."""
    return x.apply(Flip, axes=(0,)) if is_reversed else x


@converts("Scan")
def scan(
    c: Context,
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    if not 0 < num_scan_inputs <= len(operands):
        raise FusecError(f"cannot scan {num_scan_inputs} of {len(operands)} inputs")
    count, zeros = len(operands) - num_scan_inputs, itertools.repeat(0)
    given = zip(
        operands[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
    )
    inputs = [ordered(moved(x, axis_of(x, axis), 0), back) for x, axis, back in given]
    results = scanned(c, body, operands[:count], inputs)
    made = zip(
        results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
    )
    stacks = (moved(ordered(x, back), 0, axis_of(x, axis)) for x, axis, back in made)
    return [*results[:count], *stacks]
