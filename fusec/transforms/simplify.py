"""Constant folding, CSE, and identities that hold for every IEEE value.

Rules that are true only of real numbers, such as `x*0 = 0` and `x + 0.0 = x`, do not belong here.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from fusec._private.xdsl import walk
from fusec.dialects.dtypes import BOOL, DType, Number
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import (
    After,
    Broadcast,
    Concat,
    DynamicBroadcast,
    Movement,
    Pad,
    Reshape,
    Slice,
    Transpose,
    UpdateSlice,
    View,
    beneath_views,
)
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Constant, Fill
from fusec.dialects.graph.storage import Assign, Copy
from fusec.dialects.index import product
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import Spec, broadcast_shapes, spec_of
from fusec.transforms.merging import merge_equal_ops
from fusec.transforms.patterns import Identity, Pattern, apply_patterns, producer, users

LARGEST_FOLDED = 256


def uniform_value(value: SSAValue | Tensor) -> Number | None:
    """Returns the number in every element, if the value is a fill."""
    fill = producer(value, Fill)
    return None if fill is None else fill.number


def _is_small(spec: Spec) -> bool:
    return all(
        isinstance(size, int) and size <= LARGEST_FOLDED for size in (*spec.shape, spec.size)
    )


class FoldFills(Identity[GraphOp]):
    """An elementwise op on fills, or a view of one, is a fill."""

    root, producers = (ew.Elementwise, View), (Fill,)
    needs_all_producers = True

    def equivalent(self, op: GraphOp, *operands: Tensor) -> Tensor | None:
        numbers = [uniform_value(x) for x in operands]
        if None in numbers or isinstance(op, After) or op.spec.dtype.is_complex:
            return None
        arrays = [np.array(n, x.dtype.numpy) for n, x in zip(numbers, operands, strict=True)]
        with np.errstate(all="ignore"):
            folded = arrays[0] if isinstance(op, View) else op.evaluate(*arrays)
        return operands[0].builder.fill(folded.item(), op.spec.dtype, op.spec.shape)


class FoldConstants(Identity[GraphOp]):
    """A small op on small constants is a constant."""

    root, producers = (ew.Elementwise, Movement, Reduction, Scan), (Constant, Fill)
    needs_all_producers = True

    def equivalent(self, op: GraphOp, *operands: Tensor) -> Tensor | None:
        sources = [s for x in op.operands if isinstance(s := x.owner, Constant | Fill)]
        if len(sources) < len(operands) or isinstance(op, After) or op.spec.dtype.is_complex:
            return None
        if any(each.expressions() for each in (op, *sources)):
            return None
        if not all(_is_small(each.spec) for each in (op, *sources)):
            return None
        with np.errstate(all="ignore"):
            folded = op.evaluate(*(source.evaluate() for source in sources))
        return operands[0].builder.constant(np.asarray(folded), op.spec.dtype)


class UniformConstant(Pattern[Constant]):
    """A constant whose values are all the same is a fill."""

    root = Constant

    def rewrite(self, op: Constant, rewriter: PatternRewriter) -> None:
        if len(set(map(repr, op.values))) == 1:
            rewriter.replace(op, Fill.build((), op.spec, op.location, value=op.values[0]))


class DropNoOp(Identity[GraphOp]):
    """A cast or a movement that changes nothing is its operand."""

    root = (ew.Cast, ew.Bitcast, Reshape, Broadcast, Transpose, Slice, Pad, Concat)

    def equivalent(self, op: GraphOp, *operands: Tensor) -> Tensor | None:
        if isinstance(op, Transpose) and list(op.permutation) != sorted(op.permutation):
            return None
        if isinstance(op, Slice) and (set(op.start) - {0} or set(op.steps) - {1}):
            return None
        return operands[0] if op.spec == operands[0].spec else None


class DropOverwritten(Identity[UpdateSlice]):
    """update_slice(x, v) = v, where v takes the place of all of x."""

    root = UpdateSlice

    def equivalent(self, op: UpdateSlice, *operands: Tensor) -> Tensor | None:
        is_whole = operands[1].spec == op.spec and set(op.start) <= {0} and set(op.steps) <= {1}
        return operands[1] if is_whole else None


class MergeReshapes(Identity[Reshape]):
    """reshape(reshape(x)) = reshape(x)"""

    root, producers = Reshape, (Reshape,)

    def equivalent(self, op: Reshape, *operands: Tensor) -> Tensor | None:
        inner = _operand_of(operands[0], Reshape)
        return inner and inner.reshape(op.spec.shape)


class MergeDynamicBroadcasts(Identity[DynamicBroadcast]):
    """dynamic_broadcast(dynamic_broadcast(x)) = dynamic_broadcast(x)"""

    root, producers = DynamicBroadcast, (DynamicBroadcast,)

    def equivalent(self, op: DynamicBroadcast, *operands: Tensor) -> Tensor | None:
        inner = _operand_of(operands[0], DynamicBroadcast)
        return inner and inner.apply(DynamicBroadcast, spec=op.spec)


class MergeTransposes(Identity[Transpose]):
    """transpose(transpose(x, p), q) = transpose(x, p[q])"""

    root, producers = Transpose, (Transpose,)

    def equivalent(self, op: Transpose, *operands: Tensor) -> Tensor | None:
        if (inner := producer(operands[0], Transpose)) is None:
            return None
        x = Tensor(operands[0].builder, inner.operands[0])
        return x.transpose([inner.permutation[axis] for axis in op.permutation])


class PickPiece(Identity[Slice]):
    """slice(concat(x, y, ...)) = y, where the slice is just that piece."""

    root, producers = Slice, (Concat,)

    def equivalent(self, op: Slice, *operands: Tensor) -> Tensor | None:
        joined = producer(operands[0], Concat)
        if joined is None or joined.order is not None or set(op.steps) != {1}:
            return None
        for piece, origin in zip(joined.operands, joined.origins(), strict=True):
            if (origin, spec_of(piece)) == (op.start, op.spec):
                return Tensor(operands[0].builder, piece)
        return None


class MergeCopies(Identity[Copy]):
    """copy(copy(x, inner), outer) = copy(x, outer), or copy(x, inner) if outer is not given."""

    root, producers = Copy, (Copy,)

    def equivalent(self, op: Copy, *operands: Tensor) -> Tensor | None:
        if (inner := producer(operands[0], Copy)) is None:
            return None
        order = inner.order if op.order is None else op.order
        return Tensor(operands[0].builder, inner.operands[0]).apply(Copy, order=order)


class MergeLosslessCasts(Identity[ew.Cast]):
    """cast(cast(x, wide), back) = x, where `wide` holds every value of x's type."""

    root, producers = ew.Cast, (ew.Cast,)

    def equivalent(self, op: ew.Cast, *operands: Tensor) -> Tensor | None:
        x = _operand_of(operands[0], ew.Cast)
        if x is None or x.dtype is not op.spec.dtype:
            return None
        return x if _holds_all(operands[0].dtype, x.dtype) else None


class NarrowBeforeSlicing(Identity[ew.Cast]):
    """cast(slice(x)) = slice(cast(x)), where all of x is narrowed so, and can be stored narrow."""

    root, producers = ew.Cast, (Slice,)

    def equivalent(self, op: ew.Cast, *operands: Tensor) -> Tensor | None:
        dtype, part = op.spec.dtype, producer(operands[0], Slice)
        if part is None or not dtype.is_float or dtype.bits >= part.spec.dtype.bits:
            return None
        x = Tensor(operands[0].builder, part.operands[0])
        casts = [
            reader
            for user in users(x.value)
            for reader in (users(user.result) if isinstance(user, Slice) else [user])
        ]
        sizes = [
            each.spec.size
            for each in casts
            if isinstance(each, ew.Cast) and each.spec.dtype is dtype and is_plain(each)
        ]
        if len(sizes) < len(casts) or estimate(sum(sizes)) < estimate(x.spec.size):
            return None
        return x.cast(dtype).apply(Slice, **part.stated)


def _holds_all(wide: DType, narrow: DType) -> bool:
    if narrow.is_inexact or wide.is_complex:
        return wide.kind == narrow.kind and wide.bits > narrow.bits
    if wide.is_float:
        return narrow.bits <= wide.precision
    return narrow is BOOL or (wide.limits[0] <= narrow.limits[0] and wide.bits > narrow.bits)


class DropNeutralOperand(Identity[ew.Ufunc]):
    """x*1 = x/1 = x - 0.0 = x + -0.0 = x, stretched to the result's shape."""

    root, producers = (ew.Add, ew.Sub, ew.Mul, ew.Div), (Fill,)

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        neutral = {ew.Add: -0.0, ew.Sub: 0.0, ew.Mul: 1.0, ew.Div: 1.0}[type(op)]
        orders = [operands, operands[::-1]] if isinstance(op, ew.Add | ew.Mul) else [operands]
        for x, other in orders:
            if repr(uniform_value(other)) == repr(x.dtype.round(neutral)):
                return x.broadcast_to(op.spec.shape)
        return None


class DivideByPowerOfTwo(Identity[ew.Ufunc]):
    """x / 2^k = x * 2^-k, where both are normal numbers."""

    root, producers = ew.Div, (Fill,)

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        x, divisor = operands
        number = uniform_value(divisor)
        if (
            number is None
            or abs(math.frexp(number)[0]) != 0.5
            or not 2**-14 <= abs(number) <= 2**14
        ):
            return None
        return x * x.builder.fill(1 / number, x.dtype, divisor.shape)


class ComputeBeforeBroadcast(Identity[ew.Ufunc]):
    """f(broadcast(x), y) = broadcast(f(x, y)), where f is costly and then has fewer elements.

    The gradient of a mean is such. It would otherwise be stored, in a layout that nothing chose.
    """

    root, producers = ew.Ufunc, (Broadcast,)

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        first, *rest = narrow = [_operand_of(x, Broadcast) or x for x in operands]
        shape = broadcast_shapes(*(x.shape for x in narrow))
        if op.cost <= 1 or product(shape) == op.spec.size:
            return None
        return first.apply(type(op), *rest).broadcast_to(op.spec.shape)


class ShareBroadcastMatrix(Identity[MatMul]):
    """matmul(x, broadcast(w)) = matmul(x, w), where one matrix is repeated for the batch of x.

    The batch then counts as rows, and the matrix is packed once.
    """

    root, producers = MatMul, (Broadcast, Reshape)

    def equivalent(self, op: MatMul, *operands: Tensor) -> Tensor | None:
        x, matrices = operands
        stretched = _operand_of(matrices, Reshape) or matrices
        w, shape = _operand_of(stretched, Broadcast), matrices.shape[-2:]
        if w is None or x.shape[:-2] != op.spec.shape[:-2] or op.blocked is not None:
            return None
        if not w.shape[-2:] == stretched.shape[-2:] == shape or product(w.shape[:-2]) != 1:
            return None
        return x.apply(MatMul, w.reshape(shape), **op.stated)


class ExpandSmallPower(Identity[ew.Ufunc]):
    """pow(x, k) in multiplications, for a small whole k. It stays within pow's 4 ulp."""

    root = ew.Pow

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        exponent = uniform_value(operands[1])
        if exponent not in (-1, 0.5, 1, 2, 3, 4) or (exponent < 1 and not op.spec.dtype.is_float):
            return None
        x = operands[0].widen()
        if exponent == 0.5:
            power = select(x.equals(-math.inf), math.inf, abs(x.apply(ew.Sqrt)))
        elif exponent in (-1, 1):
            power = x if exponent == 1 else 1 / x
        else:
            square = x * x
            power = square if exponent == 2 else square * (x if exponent == 3 else square)
        return power.cast(op.spec.dtype).broadcast_to(op.spec.shape)


class CancelInvolution(Identity[ew.Ufunc]):
    """-(-x) = ~(~x) = x"""

    root = (ew.Neg, ew.Not)

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        return _operand_of(operands[0], type(op))


class SelectKnownBranch(Identity[ew.Select]):
    """select(true, a, b) = a, and select(false, a, b) = b."""

    root, producers = ew.Select, (Fill,)

    def equivalent(self, op: ew.Select, *operands: Tensor) -> Tensor | None:
        condition = uniform_value(operands[0])
        if condition is None:
            return None
        return operands[1 if condition else 2].broadcast_to(op.spec.shape)


class SelectOnce(Identity[ew.Select]):
    """select(c, x, x) = x, and select(c, select(c, x, y), z) = select(c, x, z)."""

    root = ew.Select

    def equivalent(self, op: ew.Select, *operands: Tensor) -> Tensor | None:
        condition, *arms = operands
        if arms[0].value is arms[1].value:
            return arms[0].broadcast_to(op.spec.shape)
        for side, arm in enumerate(arms):
            if (inner := producer(arm, ew.Select)) and inner.operands[0] is condition.value:
                arms[side] = Tensor(arm.builder, inner.operands[side + 1])
                return select(condition, *arms).broadcast_to(op.spec.shape)
        return None


class DropPassedCheck(Identity[Check]):
    """check(false) = false, and so is the check of an empty tensor."""

    root = Check

    def equivalent(self, op: Check, *operands: Tensor) -> Tensor | None:
        (failed,) = operands
        is_passed = failed.spec.size == 0 or uniform_value(failed) == 0
        return failed.builder.fill(False, BOOL) if is_passed else None


def _operand_of(x: Tensor, op_class: type[GraphOp]) -> Tensor | None:
    op = producer(x, op_class)
    return None if op is None else Tensor(x.builder, op.operands[0])


class AssignWindowOnly(Pattern[Assign]):
    """assign(x, update_slice(x, v)) = assign(slice(x), v), which leaves the rest of x unwritten.

    Early on, it leaves to `bufferize` an update that has other readers, or holds another update.
    """

    root = Assign

    def __init__(self, is_early: bool = True) -> None:
        self.is_early = is_early

    def rewrite(self, op: Assign, rewriter: PatternRewriter) -> None:
        if type(op) is not Assign:
            return
        destination, value = op.operands
        update = producer(value, UpdateSlice)
        if value is destination:
            rewriter.erase(op)
        elif update is not None and update.operands[0] is destination:
            part = update.operands[1]
            is_nested = isinstance(beneath_views(part).owner, UpdateSlice | Scatter)
            if self.is_early and (is_nested or not value.has_one_use()):
                return
            whole = Tensor(GraphBuilder(rewriter.insert, op.location), destination)
            window = whole.slice(update.start, spec_of(part).shape, update.steps)
            rewriter.replace(op, Assign.build([window.value, part], location=op.location))


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Folds constants, applies IEEE-safe identities and removes repeated and dead ops."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns: list[Pattern[Any]] = [
            FoldFills(),
            FoldConstants(),
            UniformConstant(),
            DropNoOp(),
            DropOverwritten(),
            MergeReshapes(),
            MergeDynamicBroadcasts(),
            MergeTransposes(),
            PickPiece(),
            MergeCopies(),
            MergeLosslessCasts(),
            NarrowBeforeSlicing(),
            ShareBroadcastMatrix(),
            DropNeutralOperand(),
            DivideByPowerOfTwo(),
            ExpandSmallPower(),
            ComputeBeforeBroadcast(),
            CancelInvolution(),
            SelectKnownBranch(),
            SelectOnce(),
            DropPassedCheck(),
            AssignWindowOnly(),
        ]
        merge_equal_ops(op)
        if apply_patterns(op, patterns):
            merge_equal_ops(op)
        for order, check in enumerate(each for each in walk(op) if isinstance(each, Check)):
            if check.order is None:
                check.order = order
