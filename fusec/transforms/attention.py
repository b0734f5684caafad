"""Decides which attention ops should skip the keys that their masks hide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects.dtypes import BF16
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Broadcast, Reshape
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import product
from fusec.dialects.nn.attention import Attending, Attention, AttentionGrad
from fusec.dialects.placement import is_plain
from fusec.dialects.target import MEMORY
from fusec.dialects.tensors import broadcast_shapes, spec_of
from fusec.transforms.cached_attention import GroupHeads, ReadCacheInPlace, ShareRepeatedHeads
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.merging import merge_equal_ops
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, apply_patterns

MOST_STEPS = 6
"""The most ops between a bias and the attention that reads it."""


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
        if op.bounded or op.cached or not (op.causal or op.score_masks(op.masks(op.operands))):
            return
        if isinstance(op, AttentionGrad) and op.learned_mask:
            return  # The mask's gradient has an element for every key.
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


class KeepWeightsWide(Pattern[Attending]):
    """Clears `narrow`, unless it puts every product on the bf16 dot instruction."""

    root = (Attention, AttentionGrad)

    def rewrite(self, op: Attending, rewriter: PatternRewriter) -> None:
        if not op.narrow:
            return
        costs, q = costs_of(op), op.inputs(op.operand_specs)[0]
        # Fewer queries wait for memory, and would gain nothing for what they lose.
        are_many = Sizes(function_around(op)).at_least(q.shape[-2], costs.balance(MEMORY))
        if q.dtype is not BF16 or not costs.target.has("dot-bf16") or not are_many:
            (twin := op.clone()).narrow = False
            rewriter.replace(op, twin)


class LayOutMasksByRows(Pattern[Attending]):
    """Copies a bias that the batch shares, if its rows do not lie together.

    A table of relative positions gives such a bias, with the heads innermost.
    """

    root = (Attention, AttentionGrad)

    def __init__(self) -> None:
        self.layouts = LayoutAnalysis()

    def rewrite(self, op: Attending, rewriter: PatternRewriter) -> None:
        builder, keys = GraphBuilder(rewriter.insert, op.location), op.inputs(op.operands)[1]
        length = spec_of(keys).shape[-2]
        scores = estimate(op.result_specs(op.operand_specs)[1].size * length)

        def by_rows(value: SSAValue, depth: int) -> SSAValue:
            spec, source = spec_of(value), value.owner
            if spec.shape[-1:] != (length,) or length == 1 or not depth:
                return value
            is_apart = self.layouts.step_along(value, spec.rank - 1) not in (0, 1, None)
            if is_apart and 2 * estimate(spec.size) <= scores:
                return Tensor(builder, value).apply(Copy, order=tuple(range(spec.rank))).value
            if not isinstance(source, Elementwise | Broadcast | Reshape) or not is_plain(source):
                return value
            changed = {x: by_rows(x, depth - 1) for x in source.operands}
            if all(old is new for old, new in changed.items()):
                return value
            builder.insert(twin := source.clone(changed))
            return twin.result

        masks = {x: by_rows(x, MOST_STEPS) for x in op.score_masks(op.masks(op.operands))}
        if any(old is not new for old, new in masks.items()):
            rewriter.replace(op, op.clone(masks))


@dataclass(frozen=True)
class BoundAttention(PatternPass):
    """Has masked attention find the keys that each query sees, where the CPU gains from that."""

    name = "bound-attention"

    def patterns(self) -> Sequence[Pattern[Any]]:
        keys = ShareRepeatedHeads(), ReadCacheInPlace(), SkipHiddenKeys()
        return [*keys, KeepWeightsWide(), LayOutMasksByRows()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        has_changed = apply_patterns(op, self.patterns())
        # Grouping moves the queries to another axis, so it comes last, and once.
        if apply_patterns(op, [GroupHeads()], repeat=False) or has_changed:
            merge_equal_ops(op)  # The function may have had the forward op already.
