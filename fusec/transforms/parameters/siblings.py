"""Layers that share an input become one, as attention's query, key and value do.

x @ w1 + b1, x @ w2 + b2  =  the two slices of  x @ [w1 w2] + [b1 b2]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.dtypes import Array, DType
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.dialects.placement import ATTRIBUTE, is_plain, placement_of
from fusec.transforms.constants import stored_beside, value_of
from fusec.transforms.guards import joined_location
from fusec.transforms.parameters import ranges
from fusec.transforms.parameters.affine import step_of
from fusec.transforms.parameters.joining import joinable_form, joined_weights
from fusec.transforms.parameters.layers import HEADROOM, Layer, headroom_of, layer_of, trimmed
from fusec.transforms.parameters.scaling import LayerPattern, sole_reader
from fusec.transforms.patterns import Pattern, PatternPass, users

FULL_WIDTH = 64
"""The outputs that fill the widest micro-kernel. An integer layer with as many stays apart, so
that its own scales and rounding run in its epilogue, and its `i32` sums are never stored."""
_WINDOW = ("stride", "dilation", "before", "after")


def _kind(layer: Layer | None) -> object:
    """Returns a key that is equal for layers that can be merged, or None for one that cannot."""
    if layer is None or layer.stacking is None:
        return None
    placement = placement_of(layer.op) or "native"
    if placement == "unfused" or layer.op.attributes.keys() - {ATTRIBUTE, HEADROOM}:
        return None
    op = layer.op
    if op.spec.dtype.is_integer and layer.weight_shape[layer.stacking[0]] >= FULL_WIDTH:
        return None
    if (storage := joinable_form(layer.weight, layer.stacking[0])) is None:
        return None
    # Windows are compared by meaning, since a stride of 1 may be stated or not.
    windows = op.axes if isinstance(op, Conv | ConvTranspose) else ()
    others = {name: value for name, value in op.stated.items() if name not in _WINDOW}
    form = layer.weight_position, storage, windows, others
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


def _joined_biases(biases: Sequence[Array | None], widths: Sequence[int], dtype: DType) -> Array:
    parts = [np.array(-0.0) if each is None else each for each in biases]
    stretched = (np.broadcast_to(x.reshape(-1), n) for x, n in zip(parts, widths, strict=True))
    return np.concatenate([each.astype(dtype.numpy) for each in stretched])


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
        weights = [Tensor(builder, layer.weight) for layer in layers]
        weight, bias = joined_weights(weights, weight_axis), None
        if any(each is not None for each in biases):
            shape = [-1 if each == axis % spec.rank else 1 for each in range(spec.rank)]
            joined = _joined_biases(biases, widths, spec.dtype)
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
