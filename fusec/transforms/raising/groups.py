"""Raises a group norm that is spelt as a norm of a reshaped image."""

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import Reshape
from fusec.dialects.graph.moves import repeated
from fusec.dialects.index import exact_quotient
from fusec.dialects.nn.norms import GroupNorm
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import Pattern, producer
from fusec.transforms.raising.replacing import replace_spelling


class RaiseGroupNorm(Pattern[Reshape]):
    """reshape(group_norm(reshape(x, [N, G, ...]))) = group_norm(x), where both have x's shape.

    torch exports a group norm so. The reshape merges channels with pixels, which would make a
    channels-last image change its layout twice.
    """

    root = Reshape

    def rewrite(self, op: Reshape, rewriter: PatternRewriter) -> None:
        norm = producer(op.operands[0], GroupNorm)
        if norm is None or (grouping := producer(norm.operands[0], Reshape)) is None:
            return
        image, shape, grouped = grouping.operands[0], op.spec.shape, grouping.spec.shape
        if spec_of(image).shape != shape or len(shape) < 2 or norm.first_axis != 1:
            return
        if shape[0] != grouped[0] or (each := exact_quotient(shape[1], grouped[1])) is None:
            return

        def build(builder: GraphBuilder) -> Tensor:
            weights = (repeated(Tensor(builder, x), 0, each) for x in norm.operands[1:])
            params = {"groups": norm.groups, "epsilon": norm.epsilon}
            return Tensor(builder, image).apply(GroupNorm, *weights, **params)

        replace_spelling(rewriter, [op, norm], build)
