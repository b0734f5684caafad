"""A multiplication by a filled tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.fused import Scale
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.elementwise import Mul
from fusec.dialects.graph.sources import Fill
from fusec.transforms.guards import FusionPattern, Understood
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, producer


class FuseFillMul(FusionPattern[GraphOp]):
    """fill(c) * x = x * fill(c) = scale(x, c). A fill with other readers stays for them."""

    root = Mul
    understands: ClassVar[Understood] = {Fill: ("value",)}

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        orders = (tuple(op.operands), tuple(op.operands)[::-1])
        matches = [(x, fill) for x, other in orders if (fill := producer(other, Fill)) is not None]
        for x, fill in matches:
            if x.type == op.result.type:
                self.check_understood(fill)
                factor = fill.value if fill.number is None else fill.number
                self.fuse(rewriter, [op], Scale, [x], op.results, factor=factor)
                return
        if matches:
            raise Refusal("the fill stretches the other operand")


@dataclass(frozen=True)
class FuseFillMultiply(PatternPass):
    """Turns a multiplication by a fill into a scale."""

    name = "fuse-fill-mul"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FuseFillMul()]
