"""Branches, loops, sequences and optionals. None of them is left once a model is imported."""

import itertools
from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import picked, replaced, stacked
from fusec.dialects.tensors import Spec, normalize_axes
from fusec.frontends.onnx.context import Context, Subgraph, Value
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.ops.shapes import concat, cut

MOST_STEPS = 1024
Tensors = tuple[Tensor, ...]


def unrolled(count: int) -> range:
    if count > MOST_STEPS:
        raise Unsupported(f"unsupported ops: loops of more than {MOST_STEPS} steps")
    return range(count)


@converts("If")
def branch(c: Context, test: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Any]:
    return (then_branch if c.number(test) else else_branch)()


def _stacked(parts: Sequence[Tensor], axis: int) -> Tensor:
    return stacked(parts, normalize_axes([axis], parts[0].rank + 1)[0])


def _no_steps(x: Tensor, axis: int) -> Tensor:
    """What is stacked up by a loop that never runs, given what one step would give."""
    shape = list(x.shape)
    shape.insert(normalize_axes([axis], x.rank + 1)[0], 0)
    return x.builder.fill(0, x.dtype, tuple(shape))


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

    state, count = list(initial), len(initial)
    steps: list[list[Tensor]] = []
    for number in itertools.count() if limit is None else range(c.number(limit)):
        if condition is not None and not c.number(condition):
            break
        unrolled(number + 1)
        goes_on, *results = step(number, state)
        condition, state = condition and goes_on, results[:count]
        steps.append(results[count:])
    if not steps and c.output_count > count:
        return [*state, *(_no_steps(x, 0) for x in step(0, state)[1 + count :])]
    return [*state, *(stacked(parts, 0) for parts in zip(*steps, strict=True))]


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
    count, zeros = len(operands) - num_scan_inputs, itertools.repeat(0)
    state = list(operands[:count])
    given = zip(
        operands[count:], scan_input_axes or zeros, scan_input_directions or zeros, strict=False
    )
    scanned = [(x, axis_of(x, axis), is_reversed) for x, axis, is_reversed in given]
    lengths = {c.sizes.fix(x.shape[axis]) for x, axis, _ in scanned}
    if len(lengths) != 1:
        raise FusecError(f"the scanned inputs have the lengths {sorted(lengths)}")
    length = lengths.pop()
    steps: list[list[Tensor]] = []
    for at in unrolled(length):
        rows = (picked(x, axis, length - 1 - at if back else at) for x, axis, back in scanned)
        results = body(*state, *rows)
        state = results[:count]
        steps.append(results[count:])
    if not steps:
        blanks = (c.builder.fill(0, x.dtype, replaced(x.shape, axis)) for x, axis, _ in scanned)
        blank = zip(body(*state, *blanks)[count:], scan_output_axes or zeros, strict=False)
        return [*state, *itertools.starmap(_no_steps, blank)]
    made = zip(
        zip(*steps, strict=True),
        scan_output_axes or zeros,
        scan_output_directions or zeros,
        strict=False,
    )
    return [*state, *(_stacked(parts[::-1] if back else parts, axis) for parts, axis, back in made)]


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
