"""Concatenates weights as they are stored, so that narrow ones stay narrow.

concat(dequantize(q1, s1), dequantize(q2, s2)) = dequantize(concat(q1, q2), concat(s1, s2))

The concatenation sinks in the same way through views, casts, unpacking and zero points.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects.dtypes import I32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.movement import Concat, Reshape, Slice, Transpose
from fusec.dialects.graph.moves import replaced
from fusec.dialects.index import Indices, ceildiv
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.tensors import broadcast_shapes, spec_of
from fusec.transforms.constants import folded, value_of
from fusec.transforms.parameters.narrow import is_widened
from fusec.transforms.patterns import producer


class _Level(NamedTuple):
    """One op between a weight and its storage, with the zero point that is then subtracted."""

    op: GraphOp
    axis: int
    """The axis of the op's result along which weights are joined."""
    zero: SSAValue | None


def _operand_axis(op: GraphOp, axis: int) -> int | None:
    """Returns the first operand's axis along which a concatenation commutes with the op."""
    old, new = concrete(op.operand_specs[0].shape), concrete(op.spec.shape)
    if isinstance(op, Transpose):
        return op.permutation[axis]
    if isinstance(op, Reshape):
        starts = (n for n in range(len(old)) if math.prod(old[:n]) == math.prod(new[:axis]))
        return next((n for n in starts if (old[n] == 1) == (new[axis] == 1)), None)
    if isinstance(op, Slice):
        return axis if op.axes[axis] == (0, old[axis], 1) else None
    if isinstance(op, Dequantize) and op.block_size:
        return None if axis == op.axis % len(new) and new[axis] % op.block_size else axis
    return axis if isinstance(op, Dequantize | Unpack | ew.Cast) else None


def _levels(value: SSAValue, axis: int) -> tuple[list[_Level], SSAValue, int] | None:
    """Returns the ops that widen a weight, outermost first, and then its storage and its axis."""
    levels: list[_Level] = []
    axis %= spec_of(value).rank
    while True:
        zero, sub = None, producer(value, ew.Sub)
        if sub is not None and sub.operands[0].type == value.type and is_widened(sub.operands[0]):
            value, zero = sub.operands
        if not is_widened(value):
            return levels, value, axis
        if (op := producer(value, GraphOp)) is None or (inner := _operand_axis(op, axis)) is None:
            return None
        levels.append(_Level(op, axis, zero))
        value, axis = op.operands[0], inner


def _at_rank(shape: Indices, op: GraphOp) -> Indices:
    """Returns the shape of a scale or zero point of the op, at the rank of its result."""
    rank = op.spec.rank
    if isinstance(op, Dequantize) and len(shape) == 1 and shape != (1,):
        return replaced((1,) * rank, op.axis % rank, shape[0])
    return (1,) * rank if set(shape) <= {1} else (1,) * (rank - len(shape)) + shape


def _form_of(level: _Level) -> object:
    op, axis, _ = level
    stated: object = op.stated
    if isinstance(op, Slice):
        stated = op.start, op.steps
    elif isinstance(op, Dequantize):
        scale, blocks = op.operand_specs[1], op.block_size and op.axis % op.spec.rank
        stated = op.block_size, blocks, scale.dtype, replaced(_at_rank(scale.shape, op), axis, 0)
    return type(op), stated, axis, replaced(op.spec.shape, axis, 0), op.spec.dtype


def joinable_form(weight: SSAValue, axis: int) -> object:
    """Returns a key that is equal for weights that can be joined, or None for one that cannot."""
    if (found := _levels(weight, axis)) is None:
        return None
    levels, stored, axis = found
    spec = spec_of(stored)
    return [*map(_form_of, levels)], axis, replaced(spec.shape, axis, 0), spec.dtype


def _concatenated(parts: Sequence[Tensor], axis: int) -> Tensor:
    return folded(parts[0].apply(Concat, *parts[1:], axis=axis))


def _joined_factors(factors: Sequence[Tensor], ops: Sequence[GraphOp], axis: int) -> Tensor:
    """Joins the scales or zero points of the ops. One number that they all share stays one."""
    are_numbers = all(x.spec.size == 1 for x in factors)
    if are_numbers and len({value_of(x.value).tobytes() for x in factors}) == 1:
        return factors[0].reshape(())
    shapes = [_at_rank(x.shape, op) for x, op in zip(factors, ops, strict=True)]
    common = broadcast_shapes(*(replaced(shape, axis, 1) for shape in shapes))
    parts: list[Tensor] = []
    for x, shape, op in zip(factors, shapes, ops, strict=True):
        whole = replaced(common, axis, op.spec.shape[axis])
        if isinstance(op, Dequantize) and op.block_size:
            whole = replaced(whole, op.axis, ceildiv(op.spec.shape[op.axis], op.block_size))
        parts.append(x.reshape(shape).broadcast_to(whole))
    return _concatenated(parts, axis)


def _joined_zero_points(
    q: Tensor, zeros: Sequence[SSAValue | None], ops: Sequence[GraphOp], axis: int
) -> Tensor | None:
    types = {spec_of(each).dtype for each in zeros if each is not None}
    if not types:
        return None
    dtype, builder = types.pop() if len(types) == 1 else I32, q.builder
    given = [builder.fill(0, dtype) if x is None else Tensor(builder, x).cast(dtype) for x in zeros]
    return _joined_factors(given, ops, axis)


def _dequantized(q: Tensor, ops: Sequence[Dequantize], axis: int) -> Tensor:
    scale = _joined_factors([Tensor(q.builder, op.operands[1]) for op in ops], ops, axis)
    zeros = [op.operands[2] if len(op.operands) > 2 else None for op in ops]
    factors = [scale, *filter(None, [_joined_zero_points(q, zeros, ops, axis)])]
    if ops[0].block_size:
        return q.apply(Dequantize, *factors, **ops[0].stated)
    return q.apply(Dequantize, *(_trimmed(x, axis) for x in factors), axis=axis)


def _trimmed(factor: Tensor, axis: int) -> Tensor:
    """Returns a factor as a vector, if it varies only along the axis."""
    is_vector = factor.rank > 1 and factor.spec.size == factor.shape[axis]
    return folded(factor.reshape((factor.spec.size,))) if is_vector else factor


def _rebuilt(x: Tensor, levels: Sequence[_Level]) -> Tensor:
    """Does to the joined operands what the levels' ops did to each of them."""
    (op, axis, _), ops = levels[0], [level.op for level in levels]
    shape = replaced(op.spec.shape, axis, sum(each.spec.shape[axis] for each in ops))
    if isinstance(op, Dequantize):
        x = _dequantized(x, [each for each in ops if isinstance(each, Dequantize)], axis)
    elif isinstance(op, Slice):
        x = x.slice(op.start, shape, op.steps)
    elif isinstance(op, Reshape | ew.Cast):
        x = x.reshape(shape).cast(op.spec.dtype)
    else:
        x = x.apply(type(op), **op.stated)
    zero = _joined_zero_points(x, [level.zero for level in levels], ops, axis)
    return x if zero is None else x - zero


def joined_weights(weights: Sequence[Tensor], axis: int) -> Tensor:
    """Returns the concatenation of weights that have the same `joinable_form`."""
    found = [each for x in weights if (each := _levels(x.value, axis)) is not None]
    chains, stored, axes = zip(*found, strict=True)
    joined = _concatenated([Tensor(weights[0].builder, x) for x in stored], axes[0])
    for levels in reversed(list(zip(*chains, strict=True))):
        joined = _rebuilt(joined, levels)
    return joined
