"""Keeps the sums of a layer from overflowing once a scale above 1 is folded into its weights.

Terms that cancel can overflow when each is scaled, although their scaled sum does not. So the fold
gives the layer the attribute `headroom`, a power of two that is at least the scale. The attribute
does not change what the op means, but has it computed with terms no larger than they were:

    layer(x, w, b) = layer(x, w / headroom, b / headroom) * headroom
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.transforms.constants import folded, is_constant
from fusec.transforms.parameters.layers import LAYERS, headroom_of, layer_of, like
from fusec.transforms.patterns import Pattern, PatternPass


class ScaleSumsByHeadroom(Pattern[GraphOp]):
    """layer(x, w, b) = layer(x, w / headroom, b / headroom) * headroom, on any placement."""

    root = LAYERS
    guards_placement = True

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if (headroom := headroom_of(op)) == 1 or not op.spec.dtype.is_float:
            return
        builder, layer = GraphBuilder(rewriter.insert, op.location), layer_of(op)
        operands = [Tensor(builder, each) for each in op.operands]
        for position in (layer.weight_position if layer else 1, *range(2, len(operands))):
            smaller = operands[position] * (1 / headroom)
            operands[position] = folded(smaller) if is_constant(smaller.value) else smaller
        rewriter.replace(op, [], [(like(op, operands) * headroom).value])


@dataclass(frozen=True)
class ApplyHeadroom(PatternPass):
    """Spells out each layer's `headroom`, as smaller weights and a multiplication of the result."""

    name = "apply-headroom"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [ScaleSumsByHeadroom()]
