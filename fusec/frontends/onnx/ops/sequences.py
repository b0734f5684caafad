"""Sequences and optionals, which exist only while a model is imported."""

from dataclasses import replace

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import moved, picked, replaced, stacked, taken
from fusec.dialects.limits import MAX_OPS, require_within
from fusec.dialects.tensors import Spec, normalize_axes
from fusec.frontends.onnx.context import Context, OpenSequence, Subgraph, Value
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.frontends.onnx.ops.shapes import concat, cut

Tensors = tuple[Tensor, ...]


def _parts(items: Tensors | OpenSequence, needs_one_shape: bool = False) -> list[Tensor]:
    """Returns the items in runs, each of which has them along its first axis.

    A guess that the items have one shape is kept only for a reader that needs them to.
    """
    if not isinstance(items, OpenSequence):
        return [stacked([x], 0) for x in items]
    if items.rows is None or (items.is_guess and not needs_one_shape):
        raise items.refusal()
    return [*_parts(items.first), items.rows, *_parts(items.last)]


def _position(c: Context, items: Tensors, at: Tensor | None) -> int:
    """Returns the position of an item, counted from the front. The default is the last item."""
    position = -1 if at is None else int(c.number(at))
    if not -len(items) <= position < len(items):
        raise FusecError(f"there is no position {position} in a sequence of {len(items)}")
    return position % len(items)


@converts("SequenceConstruct")
def sequence(c: Context, *items: Tensor) -> Tensors:
    return items


@converts("SequenceEmpty")
def empty_sequence(c: Context, *, dtype: int = 1) -> Tensors:
    return ()


@converts("SequenceLength")
def sequence_length(c: Context, items: Tensors | OpenSequence) -> Tensor:
    return c.literal([sum(run.shape[0] for run in _parts(items))], Spec((), I64))


@converts("SequenceAt")
def sequence_at(c: Context, items: Tensors | OpenSequence, at: Tensor) -> Tensor:
    if isinstance(items, OpenSequence):
        newest = items.last[-1] if items.last else items.previous
        if newest is not None and (known := c.known(at)) is not None and known.item() == -1:
            return c.conformed(newest)
        if len({run.shape[1:] for run in _parts(items)}) > 1:
            raise items.refusal()
        return taken(concat(c, *_parts(items), axis=0), 0, at.reshape(()))
    return items[_position(c, items, at)]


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
    return replaced(items, _position(c, items, at))


@converts("SequenceMap")
def sequence_map(
    c: Context, items: Tensors, *others: Tensors | Tensor, body: Subgraph
) -> list[Tensors]:
    count = c.output_count
    columns = [items, *(x if isinstance(x, tuple) else (x,) * len(items) for x in others)]
    if len(lengths := set(map(len, columns))) > 1:
        raise FusecError(f"its sequences have the lengths {sorted(lengths)}")
    results = [body(*arguments) for arguments in zip(*columns, strict=True)]
    return [tuple(given[number] for given in results) for number in range(count)]


@converts("SplitToSequence")
def split_to_sequence(
    c: Context, x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1
) -> Tensors:
    axis = axis_of(x, axis)
    if split is not None and split.rank:
        return tuple(cut(c, x, axis, c.indices(split)))
    total, each = c.sizes.fix(x.shape[axis]), 1 if split is None else c.number(split)
    if each < 1:
        raise FusecError(f"a part cannot have the length {each}")
    require_within(total // each, MAX_OPS // 2, "the length of the sequence")
    if each == 1 and not keepdims:  # Unlike the standard, onnxruntime heeds it beside `split` too.
        return tuple(picked(x, axis, at) for at in range(total))
    return tuple(cut(c, x, axis, [min(each, total - at) for at in range(0, total, each)]))


@converts("ConcatFromSequence")
def concat_sequence(
    c: Context, items: Tensors | OpenSequence, *, axis: int, new_axis: int = 0
) -> Tensor:
    runs = _parts(items, needs_one_shape=bool(new_axis))
    if not runs:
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
