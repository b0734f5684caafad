"""Ops that only choose elements work on the integers, between a dequantise and an equal quantise.

    quantize(max_pool(dequantize(q))) = max_pool(quantize(dequantize(q))) = max_pool(q)

Both steps are exact.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import DType
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import After, Concat, Gather, Pad, Reshape, Transpose, View
from fusec.dialects.nn.pools import MaxPool
from fusec.dialects.nn.quantization import Dequantize, Quantize
from fusec.dialects.tensors import Spec
from fusec.transforms.patterns import Identity, producer, users
from fusec.transforms.simplify import uniform_value

_MOVES = (View, Pad, Concat, Gather, MaxPool)


class _Levels(NamedTuple):
    """The numbers that integers of one type stand for."""

    dtype: DType
    scale: float
    zero: float


def _levels(op: Quantize | Dequantize | None) -> _Levels | None:
    """Returns the op's levels, if all elements share them and they survive a round trip."""
    if op is None:
        return None
    dtype = (op.spec if isinstance(op, Quantize) else op.operand_specs[0]).dtype
    scale, zero, *_ = *map(uniform_value, op.operands[1:]), 0
    real = op.operand_specs[1].dtype
    if scale is None or zero is None or dtype.bits > 16 or real is not real.working:
        return None
    limits, (low, high) = np.finfo(real.numpy), dtype.limits
    is_normal = float(limits.tiny) <= scale <= float(limits.max) / (1 << dtype.bits)
    return _Levels(dtype, scale, zero) if is_normal and low <= zero <= high else None


def _move(value: SSAValue) -> GraphOp | None:
    """Returns the value's producer if it only chooses elements, and costs nothing to replace."""
    op = producer(value, GraphOp)
    if not isinstance(op, _MOVES) or isinstance(op, After):
        return None
    return op if isinstance(op, View) or value.has_one_use() else None


def _moved(op: GraphOp) -> Sequence[SSAValue]:
    return op.operands[:1] if isinstance(op, Gather) else op.operands


def _sources(value: SSAValue) -> Iterator[SSAValue]:
    """Yields the tensors that the value's elements are chosen from."""
    pending, seen = [value], {value}
    while pending:
        if (op := _move(value := pending.pop())) is None:
            yield value
        else:
            pending += (x for x in _moved(op) if x not in seen)
            seen.update(_moved(op))


def _has_no_nan(value: SSAValue) -> bool:
    number = uniform_value(value)
    return not math.isnan(number) if number is not None else bool(_levels_of(value))


def _levels_of(value: SSAValue) -> _Levels | None:
    return _levels(producer(value, Dequantize))


class CancelRequantize(Identity[Quantize]):
    """quantize(dequantize(q)) = q, for one scale and zero point."""

    root, producers = Quantize, (Dequantize,)

    def equivalent(self, op: Quantize, *operands: Tensor) -> Tensor | None:
        source = producer(operands[0], Dequantize)
        if source is None or (levels := _levels(op)) is None or levels != _levels(source):
            return None
        return Tensor(operands[0].builder, source.operands[0])


class QuantizeBeforeMove(Identity[Quantize]):
    """quantize(move(x)) = move(quantize(x)), where the quantisation then cancels for some source.

    It also goes before a reshape or a transpose, and so into the loops that compute x.
    A max pool must meet no NaN, which wins among floats and would lose as the least integer.
    """

    root, producers = Quantize, _MOVES

    def equivalent(self, op: Quantize, *operands: Tensor) -> Tensor | None:
        x, scale, *_ = operands
        if (move := _move(x.value)) is None or (levels := _levels(op)) is None:
            return None
        sources = [*_sources(x.value)]
        is_free = isinstance(move, Reshape | Transpose) and len(users(x.value)) == 1
        if not is_free and levels not in map(_levels_of, sources):
            return None
        if isinstance(move, MaxPool) and not all(map(_has_no_nan, sources)):
            return None
        parts = [Tensor(x.builder, each) for each in move.operands]
        scalars = (
            x.builder.fill(levels.scale, scale.dtype),
            x.builder.fill(levels.zero, levels.dtype),
        )
        for n, part in enumerate(parts[: len(_moved(move))]):
            parts[n] = part.apply(Quantize, *scalars, spec=Spec(part.shape, levels.dtype))
        return x.builder.op(type(move), *parts, spec=op.spec, **move.stated)
