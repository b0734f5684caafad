"""Decides which attention ops should skip the keys that their masks hide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.index import product
from fusec.dialects.nn.attention import Attending, Attention, AttentionGrad
from fusec.dialects.target import MEMORY
from fusec.dialects.tensors import broadcast_shapes
from fusec.transforms.merging import merge_equal_ops
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, apply_patterns


def _check_profit(op: Attending) -> None:
    """Refuses unless finding the bounds is negligible beside the products, as none may be skipped.

    It reads each operand once more, and makes two passes over the masks.
    """
    costs, sizes = costs_of(op), Sizes(function_around(op))
    (q, k, v, *_), masks = op.inputs(op.operand_specs), op.score_masks(op.masks(op.operand_specs))
    queries, keys = q.shape[-2], k.shape[-2]
    fewest = costs.rows_to_amortize(MEMORY)
    if not sizes.at_least(queries, fewest) or not sizes.at_least(keys, 2 * fewest):
        raise Refusal("it has too few queries or keys to repay finding those that are hidden")
    if not masks:
        return
    bias = product(broadcast_shapes(*(x.shape for x in masks), (queries if op.causal else 1, keys)))
    products = op.result_specs(op.operand_specs)[1].size * keys * (q.shape[-1] + v.shape[-1])
    if NEGLIGIBLE * 2 * costs.balance(MEMORY) * estimate(bias) > estimate(products):
        raise Refusal("too few heads share its masks to repay searching them")


class SkipHiddenKeys(Pattern[Attending]):
    """Sets `bounded`. A gradient first gets the forward results, so that it needs no whole rows."""

    root = (Attention, AttentionGrad)

    def rewrite(self, op: Attending, rewriter: PatternRewriter) -> None:
        if op.bounded or not (op.causal or op.score_masks(op.masks(op.operands))):
            return
        _check_profit(op)
        builder = GraphBuilder(rewriter.insert, op.location)
        params: dict[str, Any] = op.stated | {"bounded": True}
        operands = [Tensor(builder, x) for x in op.operands]
        if isinstance(op, Attention) and not any(x.uses for x in op.results[1:]):
            # Only the split form is exact enough for a gradient, which may then share this op.
            params["split"] = True
            y, *_ = builder.results(Attention, *operands, **params)
            rewriter.replace(op, [], [y.value, *[None] * len(op.results[1:])])
            return
        if isinstance(op, AttentionGrad) and not op.saved:
            if op.zeroed_rows != "masked" or operands[0].dtype.working is not operands[0].dtype:
                return
            params.pop("saved", None)
            params["split"] = True
            operands += builder.results(Attention, *operands[1:], **params)
            params["saved"] = True
        rewriter.replace(op, [], [x.value for x in builder.results(type(op), *operands, **params)])


@dataclass(frozen=True)
class BoundAttention(PatternPass):
    """Has masked attention find the keys that each query sees, where the CPU gains from that."""

    name = "bound-attention"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [SkipHiddenKeys()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if apply_patterns(op, self.patterns()):
            merge_equal_ops(op)  # The function may have had the forward op already.
