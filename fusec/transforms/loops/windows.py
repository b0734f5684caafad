"""Windows of carried tensors: whether two can overlap, and the rewrites that follow from that.

The patterns apply only inside loops, where each update that is left costs a store and a fence.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.control import LOOPS, bound_in, terminator_of
from fusec.dialects.function import Sizes
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import Reshape, Slice, Transpose, UpdateSlice, View, Window
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, names, product, substitute, variable
from fusec.dialects.inequalities import is_infeasible, related
from fusec.dialects.target import target_of
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.facts import Facts
from fusec.transforms.control.updates import builder_before
from fusec.transforms.patterns import Identity, OpT, Pattern, producer, users


class Box(NamedTuple):
    """The elements `start + i*step` of a tensor, for each `i` below `size`."""

    start: Indices
    size: Indices
    step: Indices

    @classmethod
    def of(cls, op: Window) -> Self:
        steps = tuple(1 if size == 1 else step for _, size, step in op.axes)
        return cls(op.start, op.window_shape, steps)

    @classmethod
    def whole(cls, shape: Indices) -> Self:
        return cls((0,) * len(shape), shape, (1,) * len(shape))

    @property
    def names(self) -> set[str]:
        return {name for part in self for index in part for name in names(index)}

    def substituted(self, values: Mapping[str, Index]) -> "Box":
        return Box(*(tuple(substitute(index, values) for index in part) for part in self))

    def stacked(self, count: Index) -> "Box":
        """Returns this box of each of `count` tensors that are stacked along a first axis."""
        return Box((0, *self.start), (count, *self.size), (1, *self.step))

    def read(self, x: Tensor) -> Tensor:
        return x if self == Box.whole(x.shape) else x.slice(*self)

    def write(self, x: Tensor, part: Tensor) -> Tensor:
        step = self.step if set(self.step) - {1} else None
        return x.apply(UpdateSlice, part, start=self.start, step=step)

    def margins(self, shape: Indices) -> Iterator[Index]:
        """Yields expressions that are all at least 0 if the box lies within the shape."""
        for start, size, step, extent in zip(*self, shape, strict=True):
            for end in (start, start + (size - 1) * step):
                yield from (end, extent - 1 - end)


def may_overlap(first: Box, second: Box, known: Sequence[Index]) -> bool:
    """Returns false only if the boxes share no element wherever the known constraints hold."""
    system: list[Index] = []
    for axis, sides in enumerate(
        zip(zip(*first, strict=True), zip(*second, strict=True), strict=True)
    ):
        ends: list[tuple[Index, Index]] = []
        for side, (start, size, step) in enumerate(sides):
            if step == 1:
                ends.append((start, start + size - 1))
                system.append(size - 1)
            else:
                position = variable(f"_{side}.{axis}")
                ends.append((start + step * position,) * 2)
                system.append(size - 1 - position)
        system += (ends[0][1] - ends[1][0], ends[1][1] - ends[0][0])
    if any(isinstance(gap, int) and gap < 0 for gap in system):
        return False
    system += related(known, (name for gap in system for name in names(gap)))
    return not is_infeasible(frozenset(system))


def is_short(size: Index, op: Operation) -> bool:
    """Returns whether this many elements fit in a register."""
    return isinstance(size, int) and size <= target_of(op).lanes()


def long_axes(shape: Indices) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def source_axes(op: Operation | Block) -> dict[int, int] | None:
    """Returns the operand's axis for each long axis, if the op only reorders axes or adds ones."""
    if not isinstance(op, Transpose | Reshape) or producer(op.result, View) is None:
        return None
    old, new = op.operand_specs[0].shape, op.spec.shape
    if isinstance(op, Transpose):
        return {axis: op.permutation[axis] for axis in long_axes(new)}
    if [old[axis] for axis in long_axes(old)] != [new[axis] for axis in long_axes(new)]:
        return None
    return dict(zip(long_axes(new), long_axes(old), strict=True))


def _rearranged(value: SSAValue) -> tuple[SSAValue, dict[int, int]]:
    """Returns the tensor beneath such ops, and its axis for each of the value's long axes."""
    axes = {axis: axis for axis in long_axes(spec_of(value).shape)}
    while (inner := source_axes(value.owner)) is not None:
        assert isinstance(value.owner, Operation)
        value, axes = value.owner.operands[0], {a: inner[b] for a, b in axes.items()}
    return value, axes


def _within(outer: Box, inner: Box, axes: Mapping[int, int]) -> Box | None:
    """Returns a box of a rearranged window as one of the whole tensor."""
    if any(size != 1 for axis, size in enumerate(inner.size) if axis not in axes):
        return None
    start, size, step = map(list, outer)
    for axis, source in axes.items():
        start[source] += inner.start[axis] * step[source]
        size[source] = inner.size[axis]
        step[source] = 1 if size[source] == 1 else step[source] * inner.step[axis]
    return Box(tuple(start), tuple(size), tuple(step))


def _reordered(x: Tensor, axes: Mapping[int, int], shape: Indices) -> Tensor:
    """Returns x in a shape whose long axes come from these of its own."""
    sources = [axes[axis] for axis in sorted(axes)]
    if sources != sorted(sources):
        x = x.transpose([*sources, *(axis for axis in range(x.rank) if axis not in sources)])
    return x.reshape(shape)


class _InLoops(Identity[OpT]):
    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def rewrite(self, op: OpT, rewriter: PatternRewriter) -> None:
        if is_in_loop(op):
            super().rewrite(op, rewriter)


def _is_passed_on(value: SSAValue) -> bool:
    """Returns whether the tensor may be one that a loop updates."""
    owner = value.owner
    return (
        is_in_loop(terminator_of(owner))
        if isinstance(owner, Block)
        else isinstance(owner, (UpdateSlice, scf.IfOp, *LOOPS))
    )


class DropCarriedCopy(_InLoops[Copy]):
    """copy(x) = x, for a carried tensor. `bufferize` makes a copy where the old value is needed."""

    root = Copy

    def equivalent(self, op: Copy, *operands: Tensor) -> Tensor | None:
        is_row_major = op.order in (None, tuple(range(op.spec.rank)))
        return operands[0] if is_row_major and _is_passed_on(operands[0].value) else None


class SliceOnce(_InLoops[Slice]):
    """x[i][j] = x[i, j] and x.T[j, i] = x[i, j], so that a read says which elements it needs."""

    root, producers = Slice, (Slice, Reshape, Transpose)

    def equivalent(self, op: Slice, *operands: Tensor) -> Tensor | None:
        base, axes = _rearranged(operands[0].value)
        if (window := producer(base, Slice)) is not None:
            base, outer = window.operands[0], Box.of(window)
        elif base is not operands[0].value and _is_passed_on(base):
            outer = Box.whole(spec_of(base).shape)
        else:
            return None
        if (box := _within(outer, Box.of(op), axes)) is None:
            return None
        return _reordered(box.read(Tensor(operands[0].builder, base)), axes, op.size)


class UpdateOnce(_InLoops[UpdateSlice]):
    """update(x, update(x[i], v, j), i) = update(x, v, [i, j]), which is `x[i][j] = v`."""

    root, producers = UpdateSlice, (UpdateSlice, Reshape, Transpose)

    def equivalent(self, op: UpdateSlice, *operands: Tensor) -> Tensor | None:
        x, part = operands
        updated, back = _rearranged(part.value)
        if (inner := producer(updated, UpdateSlice)) is None or not updated.has_one_use():
            return None
        read, axes = _rearranged(inner.operands[0])
        window = producer(read, Slice)
        if window is None or window.operands[0] is not x.value or Box.of(window) != Box.of(op):
            return None
        box = _within(Box.of(op), Box.of(inner), axes)
        if box is None or any(axes[back[axis]] != axis for axis in back):
            return None
        return box.write(x, _reordered(Tensor(x.builder, inner.operands[1]), back, box.size))


def _is_at(op: Operation, box: Box, tensor: SSAValue) -> bool:
    return isinstance(op, Window) and Box.of(op) == box and op.operands[0] is tensor


class ForwardUpdate(_InLoops[Slice]):
    """update(x, v, i)[i] = v, and update(x, v, i)[j] = x[j] where the two cannot overlap.

    A long window is forwarded only if it is overwritten next, or it would be stored twice.
    """

    root, producers = Slice, (UpdateSlice,)

    def equivalent(self, op: Slice, *operands: Tensor) -> Tensor | None:
        (x,), box = operands, Box.of(op)
        if (update := producer(x, UpdateSlice)) is None or update.parent is not op.parent:
            return None
        is_small = is_short(op.spec.size, op)
        if Box.of(update) == box:
            if is_small or all(_is_at(user, box, x.value) for user in users(x.value)):
                return Tensor(x.builder, update.operands[1])
        elif is_small and not may_overlap(
            box, Box.of(update), Facts.at(op, self.sizes).constraints
        ):
            return box.read(Tensor(x.builder, update.operands[0]))
        return None


class ReadBack(Pattern[UpdateSlice]):
    """The reverse of `ForwardUpdate`, for a long part whose reader waits for the update anyway."""

    root = UpdateSlice

    def rewrite(self, op: UpdateSlice, rewriter: PatternRewriter) -> None:
        part = op.operands[1]
        if part.has_one_use() or is_short(spec_of(part).size, op) or not is_in_loop(op):
            return
        waiting, later, window = {op.result}, op.next_op, None
        while isinstance(later, GraphOp):
            if isinstance(later, UpdateSlice) and later.operands[0] is op.result:
                return
            if not waiting.isdisjoint(later.operands):
                waiting.update(later.results)
                if part in later.operands:
                    window = window or Box.of(op).read(Tensor(builder_before(later), op.result))
                    later.operands = [window.value if x is part else x for x in later.operands]
                    rewriter.has_done_action = True
            later = later.next_op


class MergeUpdates(_InLoops[UpdateSlice]):
    """update(update(x, u, i), v, i) = update(x, v, i), with any unread updates in between."""

    root, producers = UpdateSlice, (UpdateSlice,)

    def equivalent(self, op: UpdateSlice, *operands: Tensor) -> Tensor | None:
        builder, later = operands[0].builder, [op]
        while (update := producer(later[-1].operands[0], UpdateSlice)) is not None:
            if update.parent is not op.parent or not update.result.has_one_use():
                break
            if Box.of(update) == Box.of(op):
                x = Tensor(builder, update.operands[0])
                for each in reversed(later):
                    x = Box.of(each).write(x, Tensor(builder, each.operands[1]))
                return x
            later.append(update)
        return None


class CarryElement(Pattern[scf.ForOp]):
    """A loop that updates a fixed element, as in `c[i, j] += ...`, carries it by itself."""

    root = scf.ForOp

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def rewrite(self, op: scf.ForOp, rewriter: PatternRewriter) -> None:
        block = op.body.block
        for position, value in enumerate(terminator_of(block).operands):
            chain: list[UpdateSlice] = []
            while (update := producer(value, UpdateSlice)) is not None and value.has_one_use():
                chain.append(update)
                value = update.operands[0]
            if chain and value is block.args[position + 1] and self._is_apart(op, chain):
                return self._carry(op, position, chain[0], rewriter)

    def _is_apart(self, loop: scf.ForOp, chain: list[UpdateSlice]) -> bool:
        """Returns whether the last update is of a fixed element that no other window holds."""
        box, reads = (
            Box.of(chain[0]),
            [x for x in users(chain[-1].operands[0]) if x is not chain[-1]],
        )
        if product(box.size) != 1 or box.names & bound_in(loop):
            return False
        slices = [op for op in reads if isinstance(op, Slice)]
        others = [*chain[1:], *(op for op in slices if Box.of(op) != box)]
        return (
            slices == reads
            and all(map(Facts.at(loop, self.sizes).assures, box.margins(chain[0].spec.shape)))
            and not any(
                may_overlap(box, Box.of(x), Facts.at(x, self.sizes).constraints) for x in others
            )
        )

    def _carry(
        self, loop: scf.ForOp, position: int, update: UpdateSlice, rewriter: PatternRewriter
    ) -> None:
        block, box, old = loop.body.block, Box.of(update), loop.body.block.args[position + 1]
        builder = GraphBuilder(rewriter.insert, update.location)
        first = box.read(Tensor(builder, loop.iter_args[position])).reshape(())
        element, end = block.insert_arg(first.value.type, len(block.args)), terminator_of(block)
        last = Tensor(builder_before(update), update.operands[1]).reshape(())
        end.operands = [*end.operands, last.value]
        rewriter.replace(update, [], [update.operands[0]])
        for op in (op for op in users(old) if isinstance(op, Slice) and Box.of(op) == box):
            rewriter.replace(op, [], [Tensor(builder_before(op), element).reshape(box.size).value])
        initial = [*loop.iter_args, first.value]
        new = scf.ForOp(loop.lb, loop.ub, loop.step, initial, loop.detach_region(loop.body))
        new.location = loop.location
        *results, final = (Tensor(builder, x) for x in rewriter.insert(new).results)
        results[position] = box.write(results[position], final.reshape(box.size))
        rewriter.replace(loop, [], [x.value for x in results])
