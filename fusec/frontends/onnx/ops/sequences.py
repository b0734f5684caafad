"""Sequences and optionals, which exist only while a model is imported."""

from dataclasses import replace
from functools import partial
from typing import Any

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import flow
from fusec.dialects.graph.arithmetic import accumulated
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, narrowed, picked, replaced, stacked, taken
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.index import Index, ceildiv, exact_quotient, minimum
from fusec.dialects.tensors import Spec, normalize_axes
from fusec.frontends.onnx.context import (
    Context,
    Items,
    OpenSequence,
    SplitSequence,
    Subgraph,
    Value,
)
from fusec.frontends.onnx.ops.control import loop
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.ops.shapes import concat, cut

Tensors = tuple[Tensor, ...]


def _parts(items: Tensors | OpenSequence) -> list[Tensor]:
    """Returns the items in runs, each of which has them along its first axis."""
    if not isinstance(items, OpenSequence):
        return [stacked([x], 0) for x in items]
    if items.rows is None or items.is_guess or items.joined:
        raise items.refusal()
    return [*_parts(items.first), items.rows, *_parts(items.last)]


def _for_concat(c: Context, items: OpenSequence, axis: int, new_axis: bool) -> OpenSequence:
    """Returns the items as rows of one shape that have the same concatenation, if it can."""
    if items.joined is None or (lengths := items.rows) is None:
        return replace(items, is_guess=False) if new_axis else items
    along, whole = items.joined
    if new_axis:
        count, others = lengths.shape[0], (*items.first, *items.last)
        each = others[0].shape[along] if others else c.sizes.named(whole.shape[along] // count)
        c.check((~lengths.equals(each)).cast(I64).sum([0]).equals(0), "its items differ in shape")
        rows = narrowed(whole, along, 0, count * each)
        rows = moved(rows.reshape(replaced(whole.shape, along, count, each)), along, 0)
    elif axis_of(whole, axis) == along:
        rows = stacked([whole], 0)
    else:
        return items
    return replace(items, rows=rows, joined=None, is_guess=False)


def _length(items: Items) -> Index:
    if isinstance(items, OpenSequence):
        if items.rows is None or items.is_guess:
            raise items.refusal()
        return len(items.first) + items.rows.shape[0] + len(items.last)
    return len(items) if isinstance(items, tuple) else items.length


def _require(c: Context, constraint: Index, message: str) -> None:
    """Checks a constraint, even one on the inputs' sizes alone, for which no op has a guard."""
    if isinstance(constraint, int):
        c.require(constraint, message)
    elif not c.sizes.proves(constraint):
        flow.require(c.builder, constraint, message)


def _position(c: Context, length: Index, at: Index) -> Index:
    """Returns the position of an item, counted from the front."""
    is_known = isinstance(at, int) and isinstance(length, int)
    message = f"there is no position {at} in a sequence of {length}" if is_known else None
    for margin in (at + length, length - 1 - at):
        _require(c, margin, message or "the position is outside the sequence")
    return c.sizes.named(at + c.sizes.if_negative(at, length, 0))


@converts("SequenceConstruct")
def sequence(c: Context, *items: Tensor) -> Tensors:
    return items


@converts("SequenceEmpty")
def empty_sequence(c: Context, *, dtype: int = 1) -> Tensors:
    return ()


@converts("SequenceLength")
def sequence_length(c: Context, items: Items) -> Tensor:
    return c.literal([_length(items)], Spec((), I64))


@converts("SequenceAt")
def sequence_at(c: Context, items: Items, at: Tensor) -> Tensor:
    if isinstance(items, OpenSequence):
        newest = items.last[-1] if items.last else items.previous
        if newest is not None and (known := c.known(at)) is not None and known.item() == -1:
            return c.conformed(newest)
        if len({run.shape[1:] for run in _parts(items)}) > 1:
            raise items.refusal()
        return taken(concat(c, *_parts(items), axis=0), 0, at.reshape(()))
    if isinstance(items, SplitSequence):
        return items.item(_position(c, items.length, *c.offsets(at)))
    if c.numbers(at) is None and len({x.spec for x in items}) == 1:
        return picked(stacked(items, 0), 0, _position(c, len(items), *c.offsets(at)))
    return items[c.sizes.fix(_position(c, len(items), c.number(at)))]


@converts("SequenceInsert")
def sequence_insert(
    c: Context, items: Tensors | OpenSequence, x: Tensor, at: Tensor | None = None
) -> Value:
    if isinstance(items, OpenSequence):
        if at is not None:
            raise items.refusal()
        return replace(items, last=(*items.last, x))
    position = len(items) if at is None else c.number(at)
    if abs(position) > len(items):
        raise FusecError(f"there is no position {position} in a sequence of {len(items)}")
    return (*items[:position], x, *items[position:])


@converts("SequenceErase")
def sequence_erase(c: Context, items: Tensors, at: Tensor | None = None) -> Tensors:
    return replaced(items, c.sizes.fix(_position(c, len(items), c.number(at) if at else -1)))


@converts("SequenceMap")
def sequence_map(c: Context, *operands: Items | Tensor, body: Subgraph) -> list[Any]:
    count, sequences = c.output_count, [x for x in operands if not isinstance(x, Tensor)]
    length = _length(sequences[0])
    for other in map(_length, sequences):
        _require(c, minimum(length - other, other - length), "its sequences differ in length")

    def step(number: Tensor, flag: Tensor, *results: Tensors | OpenSequence) -> list[Value]:
        made = body(*(x if isinstance(x, Tensor) else sequence_at(c, x, number) for x in operands))
        return [flag, *map(partial(sequence_insert, c), results, made)]

    results: list[Any] = [()] * count
    if not all(isinstance(x, tuple) for x in sequences):
        return loop(c, c.literal([length], Spec((), I64)), None, *results, body=step)
    for number in range(c.sizes.fix(length)):
        _, *results = step(at := c.literal([number], Spec((), I64)), at, *results)
    return results


def _listed_parts(c: Context, x: Tensor, axis: int, lengths: Tensor) -> SplitSequence:
    """Returns the parts that have these lengths."""
    starts = accumulated(CumSum, lengths, 0, exclusive=True, reverse=False)
    parts = cut(c, x, axis, c.indices(lengths)) if isinstance(lengths.shape[0], int) else None
    if parts is None:
        is_whole = lengths.sum([0]).equals(x.shape[axis]) & (lengths < 0).cast(I64).sum([0]).equals(
            0
        )
        c.check(is_whole, f"its parts do not make up axis {axis}")

    def item(at: Index) -> Tensor:
        if parts and isinstance(at, int):
            return c.conformed(parts[at])
        start, length = (flow.size_from(picked(each, 0, at)) for each in (starts, lengths))
        return narrowed(c.conformed(x), axis, start, length)

    return SplitSequence(lengths.shape[0], item)


@converts("SplitToSequence")
def split_to_sequence(
    c: Context, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> SplitSequence:
    axis = axis_of(x, axis)
    if split is not None and split.rank:
        return _listed_parts(c, x, axis, split)
    total, (each,) = x.shape[axis], c.indices([1] if split is None else split)
    _require(c, each - 1, "a part must have a length of at least 1")
    # Unlike the standard, onnxruntime heeds `keepdims` beside `split` too.
    drops_axis = not keepdims and c.sizes.guess_one(each)

    def item(at: Index) -> Tensor:
        if drops_axis:
            return c.conformed(picked(x, axis, at))
        is_even = exact_quotient(total, each) is not None
        length = each if is_even else c.sizes.named(minimum(each, total - at * each))
        return c.conformed(narrowed(x, axis, at * each, length))

    return SplitSequence(ceildiv(total, each), item)


@converts("ConcatFromSequence")
def concat_sequence(
    c: Context, items: Tensors | OpenSequence, *, axis: int, new_axis: int = 0
) -> Tensor:
    if isinstance(items, OpenSequence):
        items = _for_concat(c, items, axis, bool(new_axis))
    if not (runs := _parts(items)):
        raise FusecError("the sequence is empty")
    (axis,) = normalize_axes([axis], runs[0].rank - (not new_axis))
    runs = [moved(run, 0, axis) for run in runs]
    if not new_axis:
        runs = [
            x.reshape((*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]))
            for x in runs
        ]
    return concat(c, *runs, axis=axis)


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
