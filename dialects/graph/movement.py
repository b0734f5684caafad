"""Ops that rearrange elements. Each is a function from an output index to an input index."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecIndexError, FusecValueError
from fusec.dialects.graph.base import GraphOp, concrete, require_kind
from fusec.dialects.graph.elementwise import EVERY
from fusec.dialects.index import Index, Indices, dot, floordiv, maximum, memoized, minimum, product
from fusec.dialects.op import FLAG, INDICES, INTEGER, INTEGERS, any_number, optional, param
from fusec.dialects.ranges import Conditions
from fusec.dialects.tensors import (
    Spec,
    broadcast_index,
    broadcast_shapes,
    dense_strides,
    normalize_axes,
)


class Piece(NamedTuple):
    """Where the conditions hold, the output element is this element of this operand."""

    operand: int
    at: Indices
    conditions: Conditions = ()


class Movement(GraphOp):
    def pieces(self, index: Indices) -> list[Piece]:
        """Returns the cases for one element. The first that holds applies, or else the last."""
        raise NotImplementedError


class View(Movement):
    """A movement op that reads one operand, unconditionally."""

    def source(self, index: Indices) -> Indices:
        raise NotImplementedError

    def pieces(self, index: Indices) -> list[Piece]:
        return [Piece(0, self.source(index))]


def _require_rank(operand: Spec, **lists: Sequence[object]) -> None:
    for name, values in lists.items():
        if len(values) != operand.rank:
            raise FusecError(f"'{name}' has {len(values)} entries for {operand}")


def beneath_views(value: SSAValue) -> SSAValue:
    while isinstance(value.owner, View):
        value = value.owner.operands[0]
    return value


class Reshape(View):
    """The same elements in row-major order, in the declared shape."""

    name = "graph.reshape"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if operands[0].size != self.spec.size:
            raise FusecValueError(f"cannot reshape {operands[0]} to {self.spec}")
        return [Spec(self.spec.shape, operands[0].dtype)]

    def source(self, index: Indices) -> Indices:
        return _reshaped(tuple(index), self.operand_specs[0].shape, self.spec.shape)

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].reshape(concrete(self.spec.shape))


@memoized
def _reshaped(index: Indices, old_shape: Indices, new_shape: Indices) -> Indices:
    source: list[Index] = []
    for old, new in matching_runs(old_shape, new_shape):
        flat = dot(index[: len(new)], dense_strides(new))
        index = index[len(new) :]
        outer: Index = 0
        for size, stride in zip(old, dense_strides(old), strict=True):
            position = floordiv(flat, stride)
            source.append(0 if size == 1 else position - outer * size)
            outer = position
    return tuple(source)


def matching_runs(old: Indices, new: Indices) -> list[tuple[Indices, Indices]]:
    """Cuts two shapes of one size into the shortest runs of axes with equal products."""
    for old_count in range(1, len(old)):
        for new_count in range(len(new) + 1):
            if product(old[:old_count]) == product(new[:new_count]):
                rest = matching_runs(old[old_count:], new[new_count:])
                return [(old[:old_count], new[:new_count]), *rest]
    return [(old, new)]


class Transpose(View):
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    name = "graph.transpose"
    permutation = param(INTEGERS)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,) = operands
        if sorted(self.permutation) != list(range(x.rank)):
            raise FusecValueError(
                f"{list(self.permutation)} is not a permutation of the axes of {x}"
            )
        return [Spec(tuple(x.shape[axis] for axis in self.permutation), x.dtype)]

    def source(self, index: Indices) -> Indices:
        return tuple(index[self.permutation.index(axis)] for axis in range(len(index)))

    def evaluate(self, *operands: Array) -> Array:
        return operands[0].transpose(self.permutation)


class Broadcast(View):
    """Stretches to the declared shape, by NumPy's rule."""

    name = "graph.broadcast"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return [Spec(broadcast_shapes(operands[0].shape, self.spec.shape), operands[0].dtype)]

    def source(self, index: Indices) -> Indices:
        return broadcast_index(index, self.operand_specs[0].shape)

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], concrete(self.spec.shape))


class DynamicBroadcast(Movement):
    """Broadcasts to the declared shape, where only the run decides which sizes are 1.

    The rank stays. Each size of the operand must turn out to be either 1 or the result's.
    """

    name = "graph.dynamic_broadcast"
    declares_type = True

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _require_rank(operands[0], shape=self.spec.shape)
        return [Spec(self.spec.shape, operands[0].dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        (x,) = self.operand_specs
        gaps = (broadcast_gap(*pair) for pair in zip(x.shape, self.spec.shape, strict=True))
        message = f"{x} does not broadcast to {list(self.spec.shape)}"
        return [(minimum(gap, -gap), message) for gap in gaps]

    def pieces(self, index: Indices) -> list[Piece]:
        old = self.operand_specs[0].shape
        sizes = list(zip(index, old, self.spec.shape, strict=True))
        at = tuple(i if size == new else i * minimum(size - 1, 1) for i, size, new in sizes)
        last = max((axis for axis, size in enumerate(old) if size != 1), default=None)
        if last is None or old[last] == self.spec.shape[last]:
            return [Piece(0, at)]
        # Along the innermost axis, a stride that may be 0 or 1 would load each element by itself.
        whole, first = ((*at[:last], i, *at[last + 1 :]) for i in (index[last], 0))
        return [Piece(0, whole, (old[last] - 2,)), Piece(0, first)]

    def evaluate(self, *operands: Array) -> Array:
        return np.broadcast_to(operands[0], concrete(self.spec.shape))


def broadcast_gap(size: Index, length: Index) -> Index:
    """Returns an expression that is 0 where the size broadcasts to the length."""
    return (size - 1) * (size - length)


class Window(GraphOp):
    """The slice is the elements `start + i*step`. Steps default to 1, and may be negative."""

    start = param(INDICES)
    step = optional(INDICES)

    @property
    def window_shape(self) -> Indices:
        raise NotImplementedError

    @property
    def steps(self) -> Indices:
        return (1,) * len(self.start) if self.step is None else self.step

    @property
    def axes(self) -> list[tuple[Index, Index, Index]]:
        return list(zip(self.start, self.window_shape, self.steps, strict=True))

    def check_window(self, whole: Spec) -> None:
        _require_rank(whole, start=self.start, size=self.window_shape, step=self.steps)
        if 0 in self.steps:
            raise FusecError("a step cannot be 0")

    def requirements(self) -> list[tuple[Index, str]]:
        whole = self.operand_specs[0]
        message = f"{list(self.window_shape)} elements from {list(self.start)} leave {whole}"
        symbolic = (step for step in self.steps if not isinstance(step, int))
        return [(maximum(step, -step) - 1, "a step cannot be 0") for step in symbolic] + [
            # A window whose size is bound as the program runs may be empty, and then fits anywhere.
            (maximum(margin, -size) if isinstance(margin, int) and margin < 0 else margin, message)
            for (start, size, step), extent in zip(self.axes, whole.shape, strict=True)
            if size != 0
            for end in (start, start + (size - 1) * step)
            for margin in (end, extent - 1 - end)
        ]

    def window(self, array: Array) -> Array:
        return window_of(array, *map(concrete, (self.start, self.window_shape, self.steps)))


def window_of(
    array: Array, start: Sequence[int], size: Sequence[int], step: Sequence[int]
) -> Array:
    """Returns a strided slice of the array, as a view even at rank 0."""
    slices: list[Any] = [
        slice(first, stop if (stop := first + count * by) >= 0 else None, by) if count else slice(0)
        for first, count, by in zip(start, size, step, strict=True)
    ]
    return np.asarray(array[(*slices, ...)])


@memoized
def _stepped(index: Indices, start: Indices, steps: Indices) -> Indices:
    return tuple(first + i * step for i, first, step in zip(index, start, steps, strict=True))


class Slice(Window, View):
    """`size` elements along each axis, from `start`, `step` apart. A step may be symbolic."""

    name = "graph.slice"
    size = param(INDICES)

    @property
    def window_shape(self) -> Indices:
        return self.size

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_window(operands[0])
        return [Spec(self.size, operands[0].dtype)]

    def source(self, index: Indices) -> Indices:
        return _stepped(tuple(index), self.start, self.steps)

    def evaluate(self, *operands: Array) -> Array:
        return self.window(operands[0])


class Sample(View):
    """The first element along each of `axes`, or something close to it.

    So it may be computed by itself, and its readers need not wait for the whole operand.
    """

    name = "graph.sample"
    axes = param(INTEGERS)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        (x,) = operands
        axes = normalize_axes(self.axes, x.rank)
        return [Spec(tuple(1 if a in axes else n for a, n in enumerate(x.shape)), x.dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        x = self.operand_specs[0]
        axes = normalize_axes(self.axes, x.rank)
        return [(x.shape[axis] - 1, f"{x} has no first element") for axis in axes]

    def source(self, index: Indices) -> Indices:
        return index

    def evaluate(self, *operands: Array) -> Array:
        return np.asarray(operands[0][tuple(slice(size) for size in concrete(self.spec.shape))])


class UpdateSlice(Window, Movement):
    """The first operand with the second in place of a slice of it."""

    name = "graph.update_slice"
    arity = 2

    @property
    def window_shape(self) -> Indices:
        return self.operand_specs[1].shape

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(EVERY, *operands)
        self.check_window(operands[0])
        if not all(isinstance(step, int) for step in self.steps):
            raise FusecError(f"the steps must be numbers, got {list(self.steps)}")
        return [operands[0]]

    def pieces(self, index: Indices) -> list[Piece]:
        inside: list[Index] = []
        conditions: list[Index] = []
        axes = zip(index, self.start, self.window_shape, concrete(self.steps), strict=True)
        for i, start, size, step in axes:
            distance = i - start if step > 0 else start - i
            inside.append(floordiv(distance, abs(step)))
            conditions += [distance, (size - 1) * abs(step) - distance, -(distance % abs(step))]
        return [Piece(1, tuple(inside), tuple(conditions)), Piece(0, index)]

    def evaluate(self, *operands: Array) -> Array:
        updated = operands[0].copy()
        self.window(updated)[...] = operands[1]
        return updated


class Pad(Movement):
    """Puts the second operand, of rank 0, `before` and `after` the first along each axis."""

    name = "graph.pad"
    arity = 2
    before = param(INDICES)
    after = param(INDICES)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, filler = operands
        require_kind(EVERY, x, filler)
        _require_rank(x, before=self.before, after=self.after)
        if filler.rank:
            raise FusecError(f"the padding value must have rank 0, got {filler}")
        sizes = zip(self.before, x.shape, self.after, strict=True)
        return [Spec(tuple(low + size + high for low, size, high in sizes), x.dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(width, "a width cannot be negative") for width in self.before + self.after]

    def pieces(self, index: Indices) -> list[Piece]:
        inside = tuple(i - low for i, low in zip(index, self.before, strict=True))
        sizes = zip(inside, self.operand_specs[0].shape, self.before, self.after, strict=True)
        conditions = tuple(
            constraint
            for i, size, low, high in sizes
            for constraint, width in ((i, low), (size - 1 - i, high))
            if width != 0
        )
        return [Piece(0, inside, conditions), Piece(1, ())]

    def evaluate(self, *operands: Array) -> Array:
        x, filler = operands
        padded = np.full(concrete(self.spec.shape), filler, x.dtype)
        starts = zip(concrete(self.before), x.shape, strict=True)
        padded[tuple(slice(low, low + size) for low, size in starts)] = x
        return padded


def require_order(order: Sequence[int] | None, x: Spec) -> None:
    if order is not None and sorted(order) != list(range(x.rank)):
        raise FusecError(f"{list(order)} is not an order of the axes of {x}")


class Concat(Movement):
    """Joins the operands along `axis`. If the result is stored, `order` is as for `graph.copy`."""

    name = "graph.concat"
    arity = any_number(1)
    axis = param(INTEGER, 0)
    order = optional(INTEGERS)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(EVERY, *operands)
        first = operands[0]
        (axis,) = normalize_axes([self.axis], first.rank)
        require_order(self.order, first)
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for x in operands:
            if x.rank != first.rank or (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
                raise FusecValueError(f"{first} and {x} differ off axis {axis}")
        total = sum(x.shape[axis] for x in operands)
        return [Spec((*before, total, *after), first.dtype)]

    def origins(self) -> list[Indices]:
        """Returns the index in the result of each operand's first element."""
        origins: list[Indices] = []
        origin: list[Index] = [0] * self.spec.rank
        for operand in self.operand_specs:
            origins.append(tuple(origin))
            origin[self.axis] += operand.shape[self.axis]
        return origins

    def pieces(self, index: Indices) -> list[Piece]:
        pieces: list[Piece] = []
        for number, (x, origin) in enumerate(zip(self.operand_specs, self.origins(), strict=True)):
            inside = tuple(i - start for i, start in zip(index, origin, strict=True))
            along = inside[self.axis]
            pieces.append(Piece(number, inside, (along, x.shape[self.axis] - 1 - along)))
        return pieces

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


class Indexing(GraphOp):
    """An op that takes positions from a tensor. Negative ones count from the end."""

    complaint = "an index is out of bounds for the array that it indexes"

    @property
    def is_checked(self) -> bool:
        return True

    def checked(self, positions: Array, size: int) -> Array:
        if not self.is_checked:
            return np.clip(positions.astype(np.int64), 0, size - 1)
        if int(positions.min()) < -size or int(positions.max()) >= size:
            raise FusecIndexError(self.complaint)
        return positions.astype(np.int64)


class Gather(Indexing):
    """`table[i, j, ...]` for integer tensors that index the leading axes and broadcast together.

    Negative indices count from the end. Reading an element by one outside the table is an error.
    With `clamp`, an index below 0 or past the end is moved to that end instead.
    """

    name = "graph.gather"
    arity = any_number(2)
    clamp = param(FLAG, False)

    @property
    def is_checked(self) -> bool:
        return not self.clamp

    def requirements(self) -> list[tuple[Index, str]]:
        picked = self.operand_specs[0].shape[: len(self.operands) - 1]
        return [(size - 1, "cannot clamp to an empty axis") for size in picked if self.clamp]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        table, *indices = operands
        for index in indices:
            require_kind("iu", index)
        if len(indices) > table.rank:
            raise FusecIndexError(f"{len(indices)} indices are too many for {table}")
        picked = broadcast_shapes(*(index.shape for index in indices))
        return [Spec(picked + table.shape[len(indices) :], table.dtype)]

    def evaluate(self, *operands: Array) -> Array:
        table, *indices = operands
        if self.spec.size == 0:
            return np.empty(concrete(self.spec.shape), table.dtype)
        return np.asarray(table[tuple(map(self.checked, indices, table.shape))])


class After(View):
    """The first operand, which is not read until all the others have been computed.

    Those are kept even if nothing else needs them, so their indices are checked too.
    Rewrites look through this op, and what they make waits for the same values.
    """

    name = "graph.after"
    arity = any_number(2)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return operands[:1]

    def source(self, index: Indices) -> Indices:
        return index

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]


OPS = (
    *(Reshape, Transpose, Broadcast, DynamicBroadcast, Slice, Sample),
    *(UpdateSlice, Pad, Concat, Gather, After),
)
