"""Turns an update of part of a tensor into a store, which costs only what it touches.

    %y = graph.update_slice %x, %v          %w = graph.slice %x
                                     -->    graph.assign %w, %v
                                            %y = graph.fence %x

Front ends spell an update of a view as an update of a copy, which is then put back. Those steps
become the views that the store goes through.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.control import Fence
from fusec.dialects.graph.elementwise import Bitcast, Cast
from fusec.dialects.graph.movement import (
    Broadcast,
    Gather,
    Reshape,
    Slice,
    Transpose,
    UpdateSlice,
    View,
)
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.graph.scatters import AssignAt, Scatter
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.index import Indices, product, variable
from fusec.dialects.ranges import simplify
from fusec.dialects.target import target_of
from fusec.dialects.tensors import broadcast_shapes, spec_of
from fusec.transforms import remarks
from fusec.transforms.control.batches import independent_axes
from fusec.transforms.patterns import producer


def rearranged(value: SSAValue) -> tuple[SSAValue, list[View]]:
    """Returns the tensor beneath the value's transposes and reshapes, and those ops, last first."""
    views: list[View] = []
    while (op := producer(value, View)) is not None and isinstance(op, Transpose | Reshape):
        views.append(op)
        value = op.operands[0]
    return value, views


def cancel(views: Sequence[View]) -> bool:
    """Returns whether the views, listed from the last, leave every element where it was."""
    if not views:
        return True
    shape = views[0].spec.shape
    extents = {f"i.{axis}": size for axis, size in enumerate(shape)}
    start: Indices = tuple(0 if size == 1 else variable(name) for name, size in extents.items())
    index = start
    for view in views:
        index = tuple(simplify(at, extents) for at in view.source(index))
    return index == start and views[-1].operand_specs[0].shape == shape


@dataclass
class Update:
    """An update, by `op`, of the view of `base` that `views` lead to. They are listed last first.

    `outer` gives the updated tensor, in the form of the last `kept` views. `steps` are the ops from
    `op` to `outer`.
    """

    op: UpdateSlice | Scatter
    base: SSAValue
    views: list[View]
    kept: int
    steps: list[Operation]

    @classmethod
    def of(cls, op: UpdateSlice | Scatter) -> "Update":
        base, views = rearranged(op.operands[0])
        update = cls(op, base, views, len(views), [op])
        while update._widen():
            pass
        return update

    @property
    def outer(self) -> Operation:
        return self.steps[-1]

    def _widen(self) -> bool:
        """Absorbs the `update_slice` that puts the result back where the base was sliced from."""
        if (window := producer(self.base, Slice)) is None:
            return False
        path: list[View] = []
        user = self.outer.results[0].get_user_of_unique_use()
        while isinstance(user, Transpose | Reshape):
            path.append(user)
            user = user.result.get_user_of_unique_use()
        if not isinstance(user, UpdateSlice) or user.parent is not self.op.parent:
            return False
        if user.operands[0] is not window.operands[0] or user.axes != window.axes:
            return False
        if not cancel([*reversed(path), *self.views[len(self.views) - self.kept :]]):
            return False
        self.base, views = rearranged(window.operands[0])
        self.views, self.kept = [*self.views, window, *views], len(views)
        self.steps += [*path, user]
        return True


def builder_before(op: Operation) -> GraphBuilder:
    return GraphBuilder(lambda new: Rewriter.insert_op(new, InsertPoint.before(op)), op.location)


def through(views: Sequence[View], base: SSAValue, builder: GraphBuilder) -> SSAValue:
    for view in reversed(views):
        builder.insert(copy := view.clone({view.operands[0]: base}))
        base = copy.result
    return base


def fenced(value: SSAValue, builder: GraphBuilder) -> SSAValue:
    builder.insert(fence := Fence.make([value], [value.type], builder.location))
    return fence.result


def _distinct(x: Tensor) -> Tensor:
    """Returns the elements without their broadcast copies, from casts of their own.

    A cast that checks and stores shared would go to memory, since fences come between them.
    """
    if (op := producer(x, Broadcast)) is not None:
        return _distinct(Tensor(x.builder, op.operands[0]))
    if (cast := producer(x, Cast) or producer(x, Bitcast)) is None:
        return x
    source = _distinct(Tensor(x.builder, cast.operands[0]))
    return source.cast(x.dtype) if isinstance(cast, Cast) else source.bitcast(x.dtype)


def split_check(op: Gather | Scatter) -> None:
    """Makes the op's test of its positions a `graph.check`, which can come before any store."""
    if not op.is_checked:
        return
    builder, first = builder_before(op), 2 if isinstance(op, Scatter) else 1
    is_empty = (op.operand_specs[1] if isinstance(op, Scatter) else op.spec).size == 0
    sizes = op.operand_specs[0].shape
    for number, size in zip(range(first, len(op.operands)), sizes, strict=False):
        given = Tensor(builder, op.operands[number])
        least = -size if given.dtype.kind == "i" else 0
        if not is_empty:
            failed = is_outside(_distinct(given), least, size)
            failed.apply(Check, message=op.complaint, error="IndexError")
        if isinstance(op, Gather) and least != 0:
            op.operands[number] = from_the_front(given, size).value
    op.set_params({"clamp" if isinstance(op, Gather) else "unchecked": True})


def _store(op: UpdateSlice | Scatter, destination: Tensor) -> None:
    builder = destination.builder
    values, *positions = (Tensor(builder, x) for x in op.operands[1:])
    if isinstance(op, UpdateSlice):
        builder.results(Assign, destination.slice(op.start, values.shape, op.steps), values)
    elif values.spec.size != 0 and destination.spec.size != 0:
        _store_rows(op, destination, values, positions)


def _arranged(x: Tensor, before: Sequence[int], after: Sequence[int], count: int) -> Tensor:
    """Returns x with some of its first `count` axes moved before the others, and some after."""
    others = (axis for axis in range(count) if axis not in (*before, *after))
    return x.transpose([*before, *others, *after, *range(count, x.rank)])


def _store_rows(op: Scatter, x: Tensor, values: Tensor, positions: Sequence[Tensor]) -> None:
    """Builds a scatter's store, with one axis for all those that must be visited in order.

    Any other axis is a batch axis, or an axis of the rows if no position changes along it.
    """
    outer = broadcast_shapes(*(each.shape for each in positions))
    # A GPU shares a scatter among its warps by the destinations, whatever the positions are.
    axes = {} if target_of(op).is_gpu else independent_axes(x.shape, outer, positions)
    for along, axis in axes.items():
        x = narrowed(x, axis, 0, outer[along])
    kept = [_distinct(each) for axis, each in enumerate(positions) if axis not in axes.values()]
    varying = broadcast_shapes((1,) * len(outer), *(each.shape for each in kept))
    columns = [axis for axis in axes if varying[axis] == 1]
    batch = [axis for axis in axes if axis not in columns]
    count = product(size for axis, size in enumerate(outer) if axis not in axes)
    listed = (*(outer[axis] for axis in batch), count)

    x = _arranged(x, [axes[a] for a in batch], [axes[a] for a in columns], len(positions))
    rows = _arranged(values, batch, columns, len(outer))
    rows = rows.reshape((*listed, *rows.shape[len(outer) - len(columns) :]))
    shape = [1 if axis in columns else size for axis, size in enumerate(outer)]
    vectors = (_arranged(each.broadcast_to(shape), batch, (), len(outer)) for each in kept)
    given: dict[str, Any] = {"batch": len(batch), "checks": op.is_checked}
    params = {name: value for name, value in given.items() if value}
    operands = x, rows, *(each.reshape(listed) for each in vectors)
    x.builder.results(AssignAt, *operands, combine=op.combine, **params)


def _laid_out_for_reader(update: Update) -> Update:
    """Returns the update with its base in the order of the one transpose that reads its result.

    An update along an inner axis lies between two transposes, and a fill absorbs the first. A
    transpose that moves the last axis is left alone, since the rows would no longer be contiguous.
    """
    op = update.op
    reader = op.result.get_user_of_unique_use()
    if update.views or not isinstance(reader, Transpose):
        return update
    if (order := reader.permutation)[-1:] != (len(order) - 1,):
        return update
    base = Tensor(builder_before(op), update.base).transpose(order)
    op.operands[0] = (back := base.transpose([*map(order.index, range(len(order)))])).value
    views = rearranged(back.value)[1][:1]
    return Update(op, base.value, views, len(views), [op])


def store_in_place(update: Update, copies: bool) -> SSAValue:
    """Replaces the update with a store and returns the new base, which is a copy if `copies`."""
    update = _laid_out_for_reader(update) if copies else update
    builder, base = builder_before(update.outer), update.base
    if copies:
        order = tuple(range(spec_of(base).rank))
        base = fenced(Tensor(builder, base).apply(Copy, order=order).value, builder)
    _store(update.op, Tensor(builder, through(update.views, base, builder)))
    base = fenced(base, builder)
    result = through(update.views[len(update.views) - update.kept :], base, builder)
    update.outer.results[0].replace_all_uses_with(result)
    for step in reversed(update.steps):
        Rewriter.erase_op(step)
    remarks.record_fired("UpdateInPlace")
    return base
