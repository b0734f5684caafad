"""Folds constant scales and shifts into a layer's weights and bias.

    layer(x * s, w) = layer(x, w * s)
    layer(x, w, b) * s + t = layer(x, w * s, b * s + t)

A batch norm outside training is such a scale and shift, and so is any run of them. This changes
rounding: the values between the ops are no longer computed. It makes no overflow, for any x:
`ranges.py` refuses the folds that could, and `headroom.py` guards the sums of the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.dtypes import Array
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Reshape, Transpose, View, beneath_views
from fusec.dialects.nn.channels import BatchNorm, BiasAdd
from fusec.dialects.nn.convolution import Conv, ConvTranspose
from fusec.transforms.constants import derived, digest_of, stored_beside, value_of
from fusec.transforms.guards import FusionPattern, Understood, joined_location
from fusec.transforms.parameters import ranges
from fusec.transforms.parameters.affine import Step, Term, carried, composed, step_of
from fusec.transforms.parameters.layers import HEADROOM, LAYERS, Layer, headroom_of, layer_of
from fusec.transforms.parameters.narrow import is_as_table, is_widened, uses_beyond_widening
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, users

_CROSSED = Reshape | Transpose
_ROUNDINGS = ("graph.round", "graph.floor", "graph.ceil", "graph.trunc")


def sole_reader(op: Operation) -> Operation | None:
    reader = op.results[0].get_user_of_unique_use()
    return reader if reader is not None and reader.parent is op.parent else None


def _is_quantized_next(op: Operation) -> bool:
    """Returns whether the op's result is next rounded to integers, with or without clipping."""
    return any(
        _is_quantized_next(reader)
        if isinstance(reader, View | ew.Maximum | ew.Minimum)
        else reader.name in _ROUNDINGS
        or (isinstance(reader, ew.Cast) and reader.spec.dtype.is_integer)
        for reader in users(op.results[0])
    )


def _was_quantized(value: SSAValue) -> bool:
    """Returns whether the value is integers cast to floats, with or without a zero point."""
    while isinstance(op := value.owner, View | ew.Sub):
        value = op.operands[0]
    return isinstance(op, ew.Cast) and op.operand_specs[0].dtype.is_integer


def _scaled_weight(layer: Layer, scale: Array, headroom: int, builder: GraphBuilder) -> Tensor:
    weight, dtype = Tensor(builder, layer.weight), layer.op.spec.dtype
    if is_widened(layer.weight):
        raise Refusal("the weights are stored in a narrower type, which a scale would widen")
    if any(map(is_as_table, uses_beyond_widening(beneath_views(layer.weight)))):
        raise Refusal("the weights are also a table, which would then be held twice")
    ranges.check_scale(scale, dtype)
    axes = layer.reduction_axes
    return derived(
        [weight],
        ("scaled", digest_of(scale), axes, headroom),
        partial(ranges.scaled, scale=scale, dtype=dtype, reduction_axes=axes, headroom=headroom),
    )


class LayerPattern(FusionPattern[GraphOp]):
    understands: ClassVar[Understood] = {
        BatchNorm: ("axis", "epsilon", "momentum", "training"),
        BiasAdd: ("axis",),
    }
    understood_attributes = (HEADROOM,)

    def understood(self, op: GraphOp) -> Sequence[str]:
        """Accepts any parameter of a layer or a view, since those are rebuilt unchanged."""
        return list(op.params if isinstance(op, (*LAYERS, View)) else super().understood(op))


class _FoldIntoLayer(LayerPattern):
    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if op.spec.dtype.is_float and (layer := layer_of(op)) is not None:
            self.fold(layer, rewriter)

    def fold(self, layer: Layer, rewriter: PatternRewriter) -> None:
        raise NotImplementedError


def _through(views: Sequence[_CROSSED], x: Tensor) -> Tensor:
    for view in views:
        x = x.apply(type(view), spec=view.spec, **view.stated)
    return x


def _carried_through(views: Sequence[_CROSSED], factor: Array, forwards: bool) -> Array | None:
    moved: Array | None = factor
    for view in views if forwards else views[::-1]:
        moved = None if moved is None else carried(moved, view, forwards)
    return moved


def _at_layer(step: Step, views: Sequence[_CROSSED], layer: Layer) -> Step | None:
    """Returns the step as it would be before the views, if it is uniform within each channel."""
    terms: list[Term] = []
    for term in step.terms:
        factor = _carried_through(views, term.factor, forwards=False)
        if factor is None or layer.for_output(factor) is None:
            return None
        terms.append(Term(term.is_scale, factor))
    return Step(step.op, terms)


def _steps_after(layer: Layer) -> tuple[list[Step], list[GraphOp]]:
    """Returns the steps that can be folded, and all the ops from the layer to the last of them."""
    steps: list[Step] = []
    chain: list[GraphOp] = [layer.op]
    while (reader := sole_reader(chain[-1])) is not None:
        if isinstance(reader, _CROSSED):
            chain.append(reader)
            continue
        step = step_of(reader, chain[-1].result)
        step = step and _at_layer(step, [op for op in chain if isinstance(op, _CROSSED)], layer)
        if step is None or any(result.uses for result in step.op.results[1:]):
            break
        steps.append(step)
        chain.append(step.op)
    if _is_quantized_next(chain[-1]):
        # The quantiser keeps its own scale and zero point, so that it rounds ties as it did.
        scales = [n for n, step in enumerate(steps) if isinstance(step.op, ew.Mul | ew.Div)]
        steps = steps[: scales[-1]] if scales else steps
    return steps, chain[: chain.index(steps[-1].op) + 1 if steps else 1]


def _explain_unfolded_norm(layer: Layer, last: GraphOp) -> None:
    readers = users(last.result)
    for norm in (op for op in readers if isinstance(op, BatchNorm)):
        if norm.training:
            raise Refusal("the batch norm is in training")
        for other in (op for op in readers if op is not norm):
            raise Refusal(f"the result of {last.name} is also read by {other.name}")
        for other in (op for result in norm.results[1:] for op in users(result)):
            raise Refusal(f"the batch norm's statistics are read by {other.name}")
        if step_of(norm, last.result) is None:
            raise Refusal("the batch norm's parameters are not constants")
        raise Refusal(f"the batch norm's axis is not the channels of {layer.op.name}")


class _FoldOutput(_FoldIntoLayer):
    def fold(self, layer: Layer, rewriter: PatternRewriter) -> None:
        steps, chain = _steps_after(layer)
        terms = [term for step in steps for term in step.terms]
        is_only_bias = len(chain) == 2 and len(terms) == 1 and not terms[0].is_scale
        if not steps or (is_only_bias and isinstance(layer.op, MatMul | Contract)):
            _explain_unfolded_norm(layer, chain[-1])
            return
        for op in chain:
            self.check_understood(op)
        builder = GraphBuilder(rewriter.insert, joined_location(chain))
        y = layer.rebuilt(Tensor(builder, layer.x), *self._folded(layer, terms, builder))
        y = _through([op for op in chain if isinstance(op, _CROSSED)], y)
        y.value.name_hint = chain[-1].result.name_hint
        rewriter.replace_all_uses_with(chain[-1].result, y.value)
        for op in reversed(chain):
            rewriter.erase(op)

    def _folded(
        self, layer: Layer, terms: Sequence[Term], builder: GraphBuilder
    ) -> tuple[Tensor, Tensor | None, int]:
        """Returns the new weight, bias and headroom.

        The bias is what the steps make of a sum that is +0.0, as any sum of zeros is.
        """
        rank, dtype = layer.op.spec.rank, layer.op.spec.dtype
        if layer.bias is not None:
            own = value_of(layer.bias).astype(np.float64).reshape(1, -1, *(1,) * (rank - 2))
            terms = [Term(False, own), *terms]
        scale, shift = composed(terms, rank)
        _, magnitudes = composed([Term(each.is_scale, abs(each.factor)) for each in terms], rank)
        ranges.check_scale(scale, dtype)
        if (np.signbit(shift) & (shift == 0)).any():
            raise Refusal("a negative scale gives -0.0 where the folded layer would give 0.0")
        bias = ranges.rounded_bias(layer.as_bias(shift), magnitudes, dtype)
        if isinstance(layer.op, MatMul | Contract):
            ranges.check_added_bias(scale, shift, dtype)
        headroom = ranges.headroom_for(scale, headroom_of(layer.op), dtype)
        weight = original = Tensor(builder, layer.weight)
        if (scale != 1).any():
            spread = layer.for_output(scale)
            assert spread is not None
            weight = _scaled_weight(layer, spread, headroom, builder)
        if all(term.is_scale for term in terms):
            return weight, None, headroom
        return weight, stored_beside([original], "bias", bias), headroom


class _FoldInput(_FoldIntoLayer):
    def fold(self, layer: Layer, rewriter: PatternRewriter) -> None:
        views: list[_CROSSED] = []
        op = layer.x.owner
        while isinstance(op, _CROSSED) and sole_reader(op) is not None:
            views.insert(0, op)
            op = op.operands[0].owner
        if not isinstance(op, ew.Mul | ew.Div) or sole_reader(op) is None:
            return
        for x in op.operands:
            step = None if _was_quantized(x) else step_of(op, x)
            scale = None if step is None else _carried_through(views, step.terms[0].factor, True)
            if scale is not None and (spread := layer.for_input(scale)) is not None:
                matched = [op, *views, layer.op]
                for each in matched:
                    self.check_understood(each)
                builder = GraphBuilder(rewriter.insert, joined_location(matched))
                weight = _scaled_weight(layer, spread, headroom := headroom_of(layer.op), builder)
                bias = None if layer.bias is None else Tensor(builder, layer.bias)
                y = layer.rebuilt(_through(views, Tensor(builder, x)), weight, bias, headroom)
                rewriter.replace(layer.op, [], [y.value])
                return


class FoldIntoConvOutput(_FoldOutput):
    """batch_norm(conv(x, w) + b), and any other scales and shifts of its channels."""

    root = (Conv, ConvTranspose)


class FoldIntoConvInput(_FoldInput):
    """conv(x * s, w). A shift stays, since padding is not shifted."""

    root = (Conv, ConvTranspose)


class FoldIntoMatMulOutput(_FoldOutput):
    """(x @ w + b) * s + t = x @ w' + b', a fully-connected layer."""

    root = (MatMul, Contract)


class FoldIntoMatMulInput(_FoldInput):
    """(x * s) @ w"""

    root = (MatMul, Contract)


@dataclass(frozen=True)
class FoldIntoConv(PatternPass):
    """Folds batch norms, biases and scales into the convolutions beside them."""

    name = "fold-into-conv"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FoldIntoConvOutput(), FoldIntoConvInput()]


@dataclass(frozen=True)
class FoldIntoMatMul(PatternPass):
    """Folds batch norms, biases and scales into the matrix products beside them."""

    name = "fold-into-matmul"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FoldIntoMatMulOutput(), FoldIntoMatMulInput()]
