"""Branches, loops, sequences and optionals."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, picked, replaced, stacked
from fusec.dialects.limits import MAX_INTEGER, MAX_OPS, require_within
from fusec.dialects.tensors import Spec, normalize_axes
from fusec.frontends.onnx.context import Context, DependsOnStep, Subgraph, Value
from fusec.frontends.onnx.ops import steps
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.ops.shapes import concat, cut

Tensors = tuple[Tensor, ...]


@converts("If")
def branch(c: Context, test: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    return (then_branch if c.number(test) else else_branch)()


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    return stacked(parts, normalize_axes([axis], parts[0].rank + 1)[0])


def _as_loop(
    c: Context,
    body: Subgraph,
    limit: Tensor | None,
    condition: Tensor | None,
    initial: Sequence[Value],
) -> list[Tensor] | None:
    """None if it is better unrolled, or has to be, as when it stacks an unknown number of rows."""
    yes, stacks = c.literal([True], Spec((), BOOL)), c.output_count > len(initial)
    if limit is not None and (stacks or c.known(limit) is not None):
        if not steps.is_long(c, length := c.scalar(limit)):
            return None
    elif stacks or not c.keeps_loops or (limit is None and condition is None):
        return None
    else:
        length = 0
    if stacks and condition is not None and not c.number(condition):
        return None

    def step(_: Tensor, number: Tensor, *carried: Tensor) -> list[Any]:
        goes_on, *results = body(number, yes, *carried)
        goes_on = yes if condition is None else goes_on.reshape(())
        if stacks and not c.number(goes_on):
            raise DependsOnStep
        return [goes_on, number + 1, *(results if stacks else results[: len(initial)])]

    count = c.literal([MAX_INTEGER], Spec((), I64)) if limit is None else limit.reshape(())
    states = [(condition or yes).reshape(()), c.literal([0], Spec((), I64)), *initial]
    is_conditional = condition is not None and not stacks
    results = steps.repeated(c, step, count, states, (), length, is_conditional)
    return results and results[2:]


def _any_step(c: Context, body: Subgraph, states: Sequence[Value]) -> list[Any]:
    """For the types of its results. A step that never runs need not have its indices in range."""
    first, yes = c.literal([0], Spec((), I64)), c.literal([True], Spec((), BOOL))
    with suppress(DependsOnStep), c.stepping([first.spec]) as (number,):
        return body(number, yes, *states)
    return body(first, yes, *states)


@converts("Loop")
def loop(
    c: Context,
    limit: Tensor | None = None,
    condition: Tensor | None = None,
    *initial: Value,
    body: Subgraph,
) -> list[Any]:
    def step(number: int, carried: Sequence[Value]) -> list[Any]:
        return body(c.literal([number], Spec((), I64)), c.literal([True], Spec((), BOOL)), *carried)

    state, count, output_count = list(initial), len(initial), c.output_count
    if (looped := _as_loop(c, body, limit, condition, initial)) is not None:
        return looped
    rows: list[list[Tensor]] = []
    for number in itertools.count() if limit is None else range(c.number(limit)):
        if condition is not None and not c.number(condition):
            break
        steps.unrolled(number + 1)
        goes_on, *results = step(number, state)
        condition, state = condition and goes_on, results[:count]
        rows.append(results[count:])
    if not rows and output_count > count:
        return [*state, *map(steps.no_steps, _any_step(c, body, state)[1 + count :])]
    return [*state, *(stacked(parts, 0) for parts in zip(*rows, strict=True))]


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
    scanned = [steps.ordered(moved(x, axis_of(x, axis), 0), back) for x, axis, back in given]
    results = steps.scan(c, body, operands[:count], scanned)
    made = zip(
        results[count:], scan_output_axes or zeros, scan_output_directions or zeros, strict=False
    )
    stacks = (moved(steps.ordered(x, back), 0, axis_of(x, axis)) for x, axis, back in made)
    return [*results[:count], *stacks]


@converts("SequenceConstruct")
def sequence(c: Context, *items: Tensor) -> Tensors:
    return items


@converts("SequenceEmpty")
def empty_sequence(c: Context, *, dtype: int = 1) -> Tensors:
    return ()


@converts("SequenceLength")
def sequence_length(c: Context, items: Tensors) -> Tensor:
    return c.literal([len(items)], Spec((), I64))


@converts("SequenceAt")
def sequence_at(c: Context, items: Tensors, at: Tensor) -> Tensor:
    return items[int(c.number(at))]


@converts("SequenceInsert")
def sequence_insert(c: Context, items: Tensors, x: Tensor, at: Tensor | None = None) -> Tensors:
    position = len(items) if at is None else c.number(at)
    if abs(position) > len(items):
        raise FusecError(f"there is no position {position} in a sequence of {len(items)}")
    return (*items[:position], x, *items[position:])


@converts("SequenceErase")
def sequence_erase(c: Context, items: Tensors, at: Tensor | None = None) -> Tensors:
    return replaced(items, range(len(items))[-1 if at is None else c.number(at)])


@converts("SplitToSequence")
def split_to_sequence(
    c: Context, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = axis_of(x, axis)
    if split is not None and split.rank:
        return tuple(cut(c, x, axis, c.indices(split)))
    total, each = c.sizes.fix(x.shape[axis]), 1 if split is None else c.number(split)
    require_within(total // each, MAX_OPS // 2, "the length of the sequence")
    if split is None and not keepdims:
        return tuple(picked(x, axis, at) for at in range(total))
    return tuple(cut(c, x, axis, [min(each, total - at) for at in range(0, total, each)]))


@converts("ConcatFromSequence")
def concat_sequence(c: Context, items: Tensors, *, axis: int, new_axis: int = 0) -> Tensor:
    if not new_axis:
        return concat(c, *items, axis=axis)
    for x in items:
        c.sizes.match(items[0].shape, x.shape)
    return _stacked(items, axis)


@converts("Optional")
def optional(c: Context, x: Value = None, *, type: object = None) -> Value:
    return x


@converts("OptionalHasElement")
def has_element(c: Context, x: Value = None) -> Tensor:
    return c.literal([x is not None], Spec((), BOOL))


@converts("OptionalGetElement")
def get_element(c: Context, x: Value = None) -> Value:
    if x is None:
        raise FusecError("the optional is empty")
    return x
