"""Replaces the ops that spell a composite out."""

from collections.abc import Callable, Sequence

from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.transforms.guards import joined_location
from fusec.transforms.patterns import Refusal, users


def replace_spelling(
    rewriter: PatternRewriter, ops: Sequence[GraphOp], build: Callable[[GraphBuilder], Tensor]
) -> None:
    """Replaces the ops, given readers first, or refuses if an inner one has an outside reader."""
    last, *inner = ops
    for op in inner:
        for reader in (each for each in users(op.result) if each not in ops):
            raise Refusal(f"the result of {op.name} is also read by {reader.name}")
    place = InsertPoint.before(last)
    result = build(GraphBuilder(lambda op: rewriter.insert(op, place), joined_location(ops[::-1])))
    result.value.name_hint = last.result.name_hint
    rewriter.replace_all_uses_with(last.result, result.value)
    for op in ops:
        rewriter.erase(op)
