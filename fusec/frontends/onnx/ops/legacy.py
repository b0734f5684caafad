"""Converts the versions of ops from before opset 11, by way of the current converters.

onnx's version converter is not used. It changes what some ops compute, such as `Resize`, makes
constants of the wrong type for `Clip` and `Pad`, and copies every weight.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fusec.dialects.dtypes import F32
from fusec.dialects.graph.arithmetic import clipped
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import tiled
from fusec.dialects.index import product
from fusec.dialects.tensors import Spec
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops import elementwise, norms, resampling, shapes
from fusec.frontends.onnx.ops.registry import CONVERTERS, axis_of, converts

_LARGEST = float(np.finfo(np.float32).max)


def _starting_at(y: Tensor, axis: int, rank: int) -> Tensor:
    """Returns y, reshaped so that its first axis broadcasts along `axis`."""
    return y.reshape((*y.shape, *[1] * (rank - axis - y.rank)))


def _binary(
    op: str, c: Context, a: Tensor, b: Tensor, *, axis: int | None = None, broadcast: int = 0
) -> list[Value]:
    if broadcast and axis is not None:
        b = _starting_at(b, axis_of(a, axis), a.rank)
    return CONVERTERS[op](c, [a, b], {})


for _op in ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater"):
    converts(_op, before=7)(partial(_binary, _op))


def _ignoring(op: str, hint: str, c: Context, *inputs: Value, **attributes: Any) -> list[Value]:
    attributes.pop(hint, None)
    return CONVERTERS[op](c, inputs, attributes)


converts("Gemm", before=7)(partial(_ignoring, "Gemm", "broadcast"))
for _op in ("RNN", "GRU", "LSTM"):
    converts(_op, before=7)(partial(_ignoring, _op, "output_sequence"))


@converts("PRelu", before=7)
def parametric_relu(c: Context, x: Tensor, slope: Tensor) -> Tensor:
    """Converts the old PRelu, in which a vector had a slope for each channel."""
    is_per_channel = slope.rank == 1 and x.rank > 1 and slope.shape[0] == x.shape[1]
    return elementwise.parametric_relu(c, x, slope.along(1, x.rank) if is_per_channel else slope)


@converts("BatchNormalization", before=9)
def batch_norm(
    c: Context, x: Tensor, *vectors: Tensor, is_test: int = 1, spatial: int = 1, **attributes: Any
) -> list[Tensor]:
    """Converts the old op. Unless `spatial`, each element of a sample had its own statistics."""
    if spatial or vectors[0].rank == 1:
        return norms.batch_norm(c, x, *vectors, **attributes)
    rows = x.reshape((x.shape[0], product(x.shape[1:])))
    flat = (each.reshape([each.spec.size]) for each in vectors)
    return [y.reshape(x.shape) for y in norms.batch_norm(c, rows, *flat, **attributes)]


@converts("Dropout", before=10)
def dropout(c: Context, x: Tensor, *, is_test: int = 1, ratio: float = 0.5) -> list[Tensor]:
    """Converts the old Dropout, whose mask had the type of its data."""
    return [each.cast(x.dtype) for each in elementwise.dropout(c, x)]


@converts("Clip", before=11)
def clip(c: Context, x: Tensor, *, min: float = -_LARGEST, max: float = _LARGEST) -> Tensor:
    return clipped(x, min, max)


@converts("Pad", before=11)
def pad(
    c: Context,
    x: Tensor,
    *,
    mode: str = "constant",
    paddings: Sequence[int] = (),
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Tensor:
    return shapes.pad(c, x, pads or paddings, x.like(value), mode=mode)


@converts("Concat", before=4)
def concat(c: Context, *parts: Tensor, axis: int = 1) -> Tensor:
    return shapes.concat(c, *parts, axis=axis)


@converts("Tile", before=6)
def tile(c: Context, x: Tensor, count: Tensor, axis: Tensor | None = None) -> Tensor:
    if axis is None:
        return shapes.tile(c, x, count)
    along, copies = axis_of(x, int(c.number(axis))), int(c.number(count))
    return tiled(x, [copies if each == along else 1 for each in range(x.rank)])


@converts("Scan", before=9)
def scan(c: Context, *operands: Value, **attributes: Any) -> Tensor:
    raise Unsupported("unsupported ops: Scan of opset 8")


@converts("Upsample")
@converts("Resize", before=11)
def upsample(
    c: Context,
    x: Tensor,
    scales: Tensor | Sequence[float] = (),
    *,
    height_scale: float = 1.0,
    width_scale: float = 1.0,
    mode: str = "nearest",
) -> Tensor:
    if not isinstance(scales, Tensor):
        factors = list(scales or (1.0, 1.0, height_scale, width_scale))
        scales = c.literal(factors, Spec((len(factors),), F32))
    return resampling.resize(
        c,
        x,
        scales=scales,
        coordinate_transformation_mode="asymmetric",
        mode=mode.removeprefix("bi"),
        nearest_mode=resampling.BY_DIRECTION,
    )


@converts("ImageScaler")
def scale_image(c: Context, x: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    """Converts an op that the standard has dropped. Early image models start with it."""
    offsets = c.literal(list(bias or [0.0]), Spec((len(bias) or 1,), x.dtype.working))
    scaled, offsets = c.aligned(x.widen() * scale, offsets.along(1, x.rank))
    return (scaled + offsets).cast(x.dtype)


converts("DynamicSlice")(shapes.slice_)
