"""Multiplies integers of 8 bits as they are stored, and corrects for their zero points afterwards.

    sum((a - p) * (b - q)) = sum(a * b) - q * sum(a) - p * (sum(b) - terms * q)

That is exact, as i32 wraps. Most weights have q = 0, and their sums are known beforehand.
"""

from typing import NamedTuple, Self

from xdsl.ir import SSAValue

from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import I8, I16, I32, DType
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.graph.storage import Copy
from fusec.dialects.target import target_of
from fusec.dialects.tensors import broadcast_index, spec_of
from fusec.targets.cpu.schedule.movements import Arrangement, Moved, loops_over
from fusec.targets.cpu.schedule.narrow_operands import (
    beneath_widening,
    can_dot,
    can_group,
    cast_in_memory,
    in_groups,
)
from fusec.targets.cpu.schedule.operand_layouts import Packing
from fusec.transforms.constants import folded, is_constant, value_of
from fusec.transforms.layout_analysis import is_channelwise
from fusec.transforms.patterns import producer


def _limits(value: SSAValue, depth: int = 3) -> tuple[int, int]:
    """Returns bounds on an `i32`, such as a quantised operand less its zero point."""
    moved = Moved.of(value)
    op, (low, high) = moved.base.owner, I32.limits
    if isinstance(op, ew.Cast) and not (narrow := op.operand_specs[0].dtype).is_float:
        low, high = narrow.limits
    elif isinstance(op, ew.Add | ew.Sub) and depth:
        (a, b), (c, d) = (_limits(x, depth - 1) for x in op.operands)
        low, high = (a + c, b + d) if isinstance(op, ew.Add) else (a - d, b - c)
    elif isinstance(op, Fill | Data) and is_constant(op.result) and op.spec.size != 0:
        low, high = (values := value_of(op.result)).min(), values.max()
    return (int(min(low, 0)), int(max(high, 0))) if moved.is_padded else (int(low), int(high))


def _fits(value: SSAValue, dtype: DType) -> bool:
    low, high = _limits(value)
    return dtype.limits[0] <= low and high <= dtype.limits[1]


class _Stored(NamedTuple):
    """An operand in memory, and what must be taken from its elements, if anything."""

    elements: Tensor
    zero: Tensor | None


class _Centred(NamedTuple):
    """An operand that is `outer(cast(inner) - zero)`, with a zero point that no term changes."""

    outer: Moved
    inner: Moved
    zero: Arrangement | None

    @classmethod
    def of(cls, op: Contract, value: SSAValue) -> Self | None:
        outer, zero = Moved.of(value), None
        inner = beneath_widening(outer.base)
        if difference := producer(outer.base, ew.Sub):
            x, point = difference.operands
            extents, index = loops_over(spec_of(value).shape)
            at = broadcast_index(outer.source(index), spec_of(point).shape)
            inner, zero = beneath_widening(x), Arrangement.of(point, at, extents)
            if inner is None or inner.is_padded or spec_of(x) != difference.spec:
                return None
            if is_constant(point) and not value_of(point).any():
                zero = None
            elif zero is None or any(map(zero.varies_along, op.reduced_axes)):
                return None
            # Padding stands for 0, so it is filled with the zero point.
            dtype = spec_of(inner.base).dtype
            if zero and outer.is_padded and (zero.order or not _fits(point, dtype)):
                return None
        elif inner is not None:
            outer, inner = Moved.of(inner.base, (*inner.steps, *outer.steps)), Moved(inner.base, ())
        return cls(outer, inner, zero) if inner and spec_of(inner.base).dtype.bits == 8 else None

    def stored_as(self, dtype: DType, beside: Tensor) -> _Stored:
        q, shift = Tensor(beside.builder, self.inner.base), 0
        if q.dtype is not dtype:
            q, shift = (q ^ 0x80).cast(dtype), -128 if dtype is I8 else 128
        zero = beside.like(shift).reshape((1,) * beside.rank)
        if self.zero is not None:
            zero += self.zero.viewed(beside)
        filler = zero.reshape(()).cast(dtype) if self.outer.is_padded else 0
        is_zero = is_constant(zero.value) and not value_of(zero.value).any()
        return _Stored(self.outer.rebuilt(self.inner.rebuilt(q), filler), None if is_zero else zero)


def _settled(x: Tensor) -> Tensor:
    """Folds a constant. One number stays a fill, as a new weight keeps a program from the cache."""
    if isinstance(beneath_views(x.value).owner, Data | Fill) or not is_constant(x.value):
        return x
    is_number = x.spec.size == 1
    return x.builder.fill(value_of(x.value).item(), x.dtype, x.shape) if is_number else folded(x)


class UseIntegerDots(Packing):
    """Uses the dot instruction for bytes where the target has one, and else that for `i16`."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.is_mixed or op.spec.dtype is not I32:
            return None
        (a, b), (left, right) = operands, (_Centred.of(op, x.value) for x in operands)
        kinds = (kind for kind in ("ui8_i8", "i8") if can_dot(target_of(op), kind))
        if (kind := next(kinds, None)) and left and right and can_group(op, DOTS[kind].group):
            return self._product(
                op, kind, left.stored_as(DOTS[kind].first, a), right.stored_as(I8, b)
            )
        if not (_fits(a.value, I16) and _fits(b.value, I16) and can_group(op, DOTS["i16"].group)):
            return None
        first = _Stored(cast_in_memory(a, I16), None)
        if right and is_constant(b.value):
            return self._product(op, "i16", first, right.stored_as(I8, b))
        return self._product(op, "i16", first, _Stored(cast_in_memory(b, I16), None))

    def _product(self, op: Contract, kind: str, a: _Stored, b: _Stored) -> Tensor:
        factors = in_groups(op, a.elements, b.elements, DOTS[kind].group, self.layouts)
        return _corrected(op, op.restated(*factors, accumulator=I32.name, dot=kind), a, b)


class ReadBytesChannelwise(Packing):
    """Has a channelwise product widen its image's bytes in registers, and its filters' `i16`."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.is_mixed or op.spec.dtype is not I32:
            return None
        a, b = operands
        if not (is_channelwise(op) and (image := _Centred.of(op, a.value)) and _fits(b.value, I16)):
            return None
        first = image.stored_as(spec_of(image.inner.base).dtype, a)
        second = _Stored(cast_in_memory(b, I16), None)
        y = op.restated(first.elements, second.elements, accumulator=I32.name)
        return _corrected(op, y, first, second)


def _corrected(op: Contract, y: Tensor, a: _Stored, b: _Stored) -> Tensor:
    """Takes the zero points' share out of the products of the stored elements."""

    def total(x: Tensor) -> Tensor:
        return x.cast(I32).sum(op.reduced_axes, keepdims=True)

    def kept(x: Tensor) -> Tensor:
        return _settled(x).reshape(op.kept(x.shape))

    if b.zero is not None:
        y -= kept(b.zero) * kept(total(a.elements))
    if a.zero is not None:
        sums = total(b.elements)
        if b.zero is not None:
            sums -= b.zero * op.size_along(op.reduced_axes)
        share = a.zero * _settled(sums)
        if not is_constant(sums.value):  # It is read along the columns, however b lies.
            share = share.apply(Copy, order=tuple(range(share.rank)))
        y -= kept(share)
    return y
