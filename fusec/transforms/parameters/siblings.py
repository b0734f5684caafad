"""Layers that share an input become one, as attention's query, key and value do.

x @ w1 + b1, x @ w2 + b2  =  the two slices of  x @ [w1 w2] + [b1 b2]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.dtypes import Array, DType
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.placement import ATTRIBUTE, is_plain, placement_of
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import derived, stored_beside, value_of
from fusec.transforms.guards import joined_location
from fusec.transforms.parameters import ranges
from fusec.transforms.parameters.affine import step_of
from fusec.transforms.parameters.layers import HEADROOM, Layer, headroom_of, layer_of, trimmed
from fusec.transforms.parameters.scaling import LayerPattern, sole_reader
from fusec.transforms.patterns import Pattern, PatternPass, producer, users

_WINDOW = ("stride", "dilation", "before", "after")


class _Stored(NamedTuple):
    """A weight as `cast(values) - zero_point`, so that what is stored narrow stays narrow."""

    values: SSAValue
    zero_point: SSAValue | None = None


def _stored(layer: Layer, axis: int) -> _Stored:
    weight, zero_point = layer.weight, None
    if (sub := producer(weight, ew.Sub)) is not None and sub.operands[0].type == weight.type:
        weight, zero_point = sub.operands
        shape = spec_of(zero_point).shape
        padded = (1,) * (len(layer.weight_shape) - len(shape)) + shape
        if padded[axis] != spec_of(zero_point).size:
            return _Stored(layer.weight)
    cast = producer(weight, ew.Cast)
    return _Stored(layer.weight) if cast is None else _Stored(cast.operands[0], zero_point)


def _kind(layer: Layer | None) -> object:
    """Returns a key that is equal for layers that can be merged, or None for one that cannot."""
    if layer is None or layer.stacking is None:
        return None
    placement = placement_of(layer.op) or "native"
    if placement == "unfused" or layer.op.attributes.keys() - {ATTRIBUTE, HEADROOM}:
        return None
    op, axis, rest = layer.op, layer.stacking[0], list(layer.weight_shape)
    del rest[axis]
    # Windows are compared by meaning, since a stride of 1 may be stated or not.
    windows = op.axes if isinstance(op, Conv | ConvTranspose) else ()
    others = {name: value for name, value in op.stated.items() if name not in _WINDOW}
    dtype = spec_of(_stored(layer, axis).values).dtype
    form = layer.weight_position, rest, windows, others, dtype
    return type(op), op.parent, placement, layer.x, *form


def _bias(layer: Layer) -> tuple[GraphOp, Array | None]:
    """Returns the layer's last op, which may be the addition of its bias, and that bias."""
    op, reader = layer.op, sole_reader(layer.op)
    if layer.bias is not None:
        return op, value_of(layer.bias)
    if isinstance(op, MatMul) and op.spec.dtype.is_float and reader is not None:
        step = step_of(reader, op.result) if is_plain(reader) else None
        if step is not None and len(step.terms) == 1 and layer.stacking is not None:
            ((is_scale, factor),) = step.terms
            # Beside a 16-bit sum, nn.bias_add may add an f32.
            is_alike = {spec.dtype for spec in step.op.operand_specs} == {op.spec.dtype}
            if not is_scale and is_alike and factor.size == factor.shape[layer.stacking[1]]:
                return step.op, factor
    return op, None


def _joined_vectors(
    vectors: Sequence[Array | None], widths: Sequence[int], neutral: float, dtype: DType
) -> Array:
    parts = [np.array(neutral) if each is None else each for each in vectors]
    stretched = (np.broadcast_to(x.reshape(-1), n) for x, n in zip(parts, widths, strict=True))
    return np.concatenate([each.astype(dtype.numpy) for each in stretched])


def _joined(axis: int, *parts: Array) -> Array:
    return np.concatenate(parts, axis)


def _joined_weight(layers: Sequence[Layer], axis: int, builder: GraphBuilder) -> Tensor:
    stored, dtype = [_stored(layer, axis) for layer in layers], layers[0].op.spec.dtype
    parts = [Tensor(builder, each.values) for each in stored]
    weight = derived(parts, ("joined", axis), partial(_joined, axis)).cast(dtype)
    if all(each.zero_point is None for each in stored):
        return weight
    points = [None if each.zero_point is None else value_of(each.zero_point) for each in stored]
    joined = _joined_vectors(points, [layer.weight_shape[axis] for layer in layers], 0, dtype)
    joined = joined.reshape(-1, *(1,) * (weight.rank - 1 - axis % weight.rank))
    return weight - stored_beside(parts, "zero points", joined)


class MergeLayersOfOneInput(LayerPattern):
    root = (MatMul, Conv, ConvTranspose)

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        first = layer_of(op)
        if first is None or first.x.has_one_use() or (kind := _kind(first)) is None:
            return
        found = (layer_of(reader) for reader in users(first.x) if isinstance(reader, self.root))
        layers = [layer for layer in found if layer is not None and _kind(layer) == kind]
        if len(layers) > 1:
            assert op.parent is not None
            order = {each: number for number, each in enumerate(op.parent.ops)}
            self._merge(sorted(layers, key=lambda layer: order[layer.op]), rewriter)

    def _merge(self, layers: Sequence[Layer], rewriter: PatternRewriter) -> None:
        first = layers[0]
        assert first.stacking is not None
        (weight_axis, axis), spec = first.stacking, first.op.spec
        headroom = max(headroom_of(layer.op) for layer in layers)
        for layer in layers:
            if headroom_of(layer.op) < headroom:
                ranges.check_headroom(value_of(layer.weight), headroom, spec.dtype)
        ends, biases = zip(*map(_bias, layers), strict=True)
        matched = list(dict.fromkeys([*(layer.op for layer in layers), *ends]))
        rewriter.insertion_point = InsertPoint.before(first.op)
        builder = GraphBuilder(rewriter.insert, joined_location(matched))
        widths = concrete([layer.op.spec.shape[axis] for layer in layers])
        weight, bias = _joined_weight(layers, weight_axis, builder), None
        if any(each is not None for each in biases):
            shape = [-1 if each == axis % spec.rank else 1 for each in range(spec.rank)]
            joined = _joined_vectors(biases, widths, -0.0, spec.dtype)
            joined = trimmed(joined.reshape(shape)) if axis < 0 else joined
            bias = stored_beside([weight], "bias", joined)
        y = first.rebuilt(Tensor(builder, first.x), weight, bias, headroom)
        start = [0] * spec.rank
        for end, width in zip(ends, widths, strict=True):
            part = y.slice(start, end.spec.shape).value
            part.name_hint = end.result.name_hint
            rewriter.replace_all_uses_with(end.result, part)
            start[axis] += width
        for each in reversed(matched):
            rewriter.erase(each)


@dataclass(frozen=True)
class MergeLayers(PatternPass):
    """Merges matrix products, or convolutions of one window, that share their input."""

    name = "merge-layers"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [MergeLayersOfOneInput()]
