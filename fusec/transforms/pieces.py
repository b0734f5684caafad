"""Evaluates a large constant a piece at a time, so that no value on the way to it is ever whole.

A *piece* is a range along one axis. The piece of an op's result needs only pieces of its operands,
so the range is followed back to the weights. An op that has no rule here is evaluated whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.composites import Pack, Unpack
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import (
    Broadcast,
    Concat,
    Pad,
    Reshape,
    Slice,
    Transpose,
    window_of,
)
from fusec.dialects.graph.moves import replaced
from fusec.dialects.graph.reductions import Reduction
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.tensors import spec_of

PIECE_BYTES = 1 << 19
"""The size of a piece of the largest value, which stays in cache and is worth a call of NumPy."""
LONGEST_UNROLLED = 4
DIVISIBLE = (
    *(Elementwise, Broadcast, Transpose, Reshape, Slice, Pad, Concat),
    *(Reduction, Pack, Unpack, Dequantize),
)
"""The ops that have a rule. None of them can fail."""


class _Range(NamedTuple):
    axis: int
    start: int
    stop: int

    def of(self, array: Array) -> Array:
        return array[(*[slice(None)] * self.axis, slice(self.start, self.stop))]


def _shape(value: SSAValue) -> tuple[int, ...]:
    return concrete(spec_of(value).shape)


def _elementwise(op: Elementwise, operands: list[Array], shape: tuple[int, ...]) -> Array:
    """Evaluates the op. NumPy is slow to broadcast along a short last axis, so that is unrolled."""
    if not 1 < shape[-1] <= LONGEST_UNROLLED or all(x.shape in (shape, ()) for x in operands):
        return op.evaluate(*operands)
    stretched = [np.broadcast_to(x, shape) for x in operands]
    return np.stack([op.evaluate(*(x[..., n] for x in stretched)) for n in range(shape[-1])], -1)


class _Pieces:
    def __init__(self, evaluate: Callable[[SSAValue], Array]) -> None:
        self.evaluate, self.scratch = evaluate, Block()
        self.wholes: dict[SSAValue, Array] = {}
        self.expansions: dict[GraphOp, SSAValue] = {}
        self.recent: dict[tuple[SSAValue, _Range], Array] = {}

    def whole(self, value: SSAValue) -> Array:
        if value not in self.wholes:
            self.wholes[value] = self.evaluate(value)
        return self.wholes[value]

    def piece(self, value: SSAValue, at: _Range) -> Array:
        if (value, at) not in self.recent:
            op, found = value.owner, None
            if isinstance(op, GraphOp) and isinstance(op, DIVISIBLE) and op.spec.size != 0:
                found = self._by_rule(op, at)
            self.recent[value, at] = at.of(self.whole(value)) if found is None else found
        return self.recent[value, at]

    def _by_rule(self, op: GraphOp, at: _Range) -> Array | None:
        x, shape = op.operands[0], replaced(_shape(op.result), at.axis, at.stop - at.start)
        if isinstance(op, Elementwise):
            return _elementwise(
                op, [self._stretched(x, at, len(shape)) for x in op.operands], shape
            )
        if isinstance(op, Broadcast):
            return np.broadcast_to(self._stretched(x, at, len(shape)), shape)
        if isinstance(op, Transpose):
            return op.evaluate(self.piece(x, at._replace(axis=op.permutation[at.axis])))
        if isinstance(op, Reshape):
            return self._reshaped(x, _shape(op.result), at)
        if isinstance(op, Slice):
            start, steps = concrete(op.start), concrete(op.steps)
            ends = [start[at.axis] + n * steps[at.axis] for n in (at.start, at.stop - 1)]
            covered = self.piece(x, _Range(at.axis, min(ends), max(ends) + 1))
            return window_of(covered, replaced(start, at.axis, ends[0] - min(ends)), shape, steps)
        if isinstance(op, Pad):
            return self._placed([(x, concrete(op.before))], shape, at, self.whole(op.operands[1]))
        if isinstance(op, Concat):
            parts = list(zip(op.operands, map(concrete, op.origins()), strict=True))
            return self._placed(parts, shape, at, np.zeros((), op.spec.dtype.numpy))
        if isinstance(op, Reduction):
            kept = [n for n in range(len(_shape(x))) if op.keepdims or n not in op.reduced_axes]
            if (axis := kept[at.axis]) in op.reduced_axes:
                return None
            return op.evaluate(self.piece(x, at._replace(axis=axis)))
        if op not in self.expansions:
            (self.expansions[op],) = op.expand(self.scratch.add_op)
        return self.piece(self.expansions[op], at)

    def _stretched(self, x: SSAValue, at: _Range, rank: int) -> Array:
        """Returns what a piece needs of an operand that is broadcast to this rank."""
        axis = at.axis - rank + len(shape := _shape(x))
        is_shared = axis < 0 or shape[axis] == 1
        return self.whole(x) if is_shared else self.piece(x, at._replace(axis=axis))

    def _reshaped(self, x: SSAValue, new: tuple[int, ...], at: _Range) -> Array | None:
        """Returns the piece, if an axis of x has as many elements before it as the piece's has."""
        old, outer = _shape(x), math.prod(new[: at.axis])
        axes = [axis for axis in range(len(old)) if math.prod(old[:axis]) == outer]
        if not axes:
            return None
        inner, unit = math.prod(new[at.axis + 1 :]), math.prod(old[axes[-1] + 1 :])
        first, last = at.start * inner, at.stop * inner
        covered = self.piece(x, _Range(axes[-1], first // unit, -(-last // unit)))
        if first % unit or last % unit:
            covered = covered.reshape(outer, -1)[:, first % unit :][:, : last - first]
        return covered.reshape(replaced(new, at.axis, at.stop - at.start))

    def _placed(
        self,
        parts: list[tuple[SSAValue, tuple[int, ...]]],
        shape: tuple[int, ...],
        at: _Range,
        filler: Array,
    ) -> Array:
        """Returns the piece of a tensor that has each part at its origin, and filler elsewhere."""
        found: list[tuple[Array, tuple[int, ...]]] = []
        for x, origin in parts:
            offset = origin[at.axis]
            start, stop = max(at.start, offset), min(at.stop, offset + _shape(x)[at.axis])
            if start < stop:
                piece = self.piece(x, _Range(at.axis, start - offset, stop - offset))
                found.append((piece, replaced(origin, at.axis, start - at.start)))
        if found and found[0][0].shape == shape:
            return found[0][0]
        result = np.full(shape, filler, filler.dtype)
        for piece, origin in found:
            window_of(result, origin, piece.shape, [1] * len(shape))[...] = piece
        return result


def evaluate_into(
    result: Array, recipe: Sequence[GraphOp], value: SSAValue, evaluate: Callable[[SSAValue], Array]
) -> None:
    """Stores the elements of a constant with this recipe. `evaluate` gives a whole value's."""
    largest = max(concrete([spec_of(x).nbytes for op in recipe for x in op.results]))
    if largest <= PIECE_BYTES or result.size <= 1:
        result[...] = evaluate(value)
        return
    axis = next(axis for axis, size in enumerate(result.shape) if size > 1)
    length, pieces = result.shape[axis], _Pieces(evaluate)
    step = max(PIECE_BYTES * length // largest, 1)
    try:
        with np.errstate(all="ignore"):
            for start in range(0, length, step):
                at = _Range(axis, start, min(start + step, length))
                at.of(result)[...] = pieces.piece(value, at)
                pieces.recent.clear()
    finally:
        pieces.scratch.drop_all_references()
