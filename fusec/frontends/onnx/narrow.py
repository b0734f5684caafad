"""Integers of 2 and 4 bits. The IR holds each in 8, and their weights stay packed in bytes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fusec.dialects.dtypes import I8, I64
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Unpack
from fusec.dialects.graph.moves import narrowed
from fusec.frontends.onnx.model import NarrowType, Unsupported

_MOVES = {"Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_READERS = {"Cast", "CastLike", "DequantizeLinear", "GatherBlockQuantized", "QuantizeLinear"}


@dataclass(frozen=True, eq=False)
class Narrow(Tensor):
    """A tensor of 8-bit integers that has a narrower type in the model."""

    type: NarrowType


def widened(x: Tensor) -> Tensor:
    return Tensor(x.builder, x.value)


def unpacked(stored: Tensor, type_: NarrowType, shape: Sequence[int]) -> Narrow:
    x = stored.apply(Unpack, bits=type_.bits, signed=type_.dtype is I8)
    if x.shape != tuple(shape):
        x = narrowed(x, 0, 0, math.prod(shape)).reshape(shape)
    return Narrow(x.builder, x.value, type_)


def wrapped(x: Tensor, type_: NarrowType) -> Narrow:
    """Casts to a narrow type, which keeps the low bits."""
    spare = 8 - type_.bits
    return Narrow(x.builder, (x.cast(I64).cast(type_.dtype) << spare >> spare).value, type_)


def clamped(x: Tensor, type_: NarrowType) -> Narrow:
    """Returns 8-bit integers as the nearest ones of a narrow type."""
    low, high = (int(limit) >> 8 - type_.bits for limit in type_.dtype.limits)
    return Narrow(x.builder, clipped(x, low, high).value, type_)


def refuse_narrow(values: Iterable[object], where: str) -> None:
    for x in values:
        if isinstance(x, Narrow):
            raise Unsupported(f"unsupported types: {x.type.name} in {where}")


def carried(op: str, inputs: Sequence[object], results: list[Any]) -> list[Any]:
    """Returns an op's results, narrow if it only moves narrow elements."""
    if op in _MOVES and inputs and isinstance(inputs[0], Narrow):
        return [replace(inputs[0], value=results[0].value)]
    if op.removeprefix("com.microsoft.") not in (*_READERS, "Shape", "Size"):
        refuse_narrow(inputs, op)
    return results
