"""The overflow check over many tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.dtypes import BOOL
from fusec.dialects.fused import FloatStatusCount, FloatStatusFlag
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import AddN
from fusec.dialects.graph.elementwise import COMPARISONS, Add, Cast
from fusec.dialects.graph.movement import Reshape
from fusec.dialects.nn.checks import FloatStatus
from fusec.fusion.guards import FusionPattern
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, users
from fusec.transforms.simplify import uniform_value


class FuseFloatStatusAddN(FusionPattern[GraphOp]):
    """float_status(a) + float_status(b) + ... is a count. A repeated term counts each time."""

    root = (AddN, Add)

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        owners = [operand.owner for operand in op.operands]
        terms = [owner for owner in owners if isinstance(owner, FloatStatus | FloatStatusCount)]
        if not terms:
            return
        if len(terms) < len(owners):
            raise Refusal("not every term is a float status")
        tensors = [tensor for term in terms for tensor in term.operands]
        self.fuse(rewriter, [*dict.fromkeys(terms), op], FloatStatusCount, tensors, op.results)


class FloatStatusCountToFlag(FusionPattern[FloatStatusCount]):
    """A count that is only ever compared with zero may as well be 0 or 1."""

    root = FloatStatusCount

    def rewrite(self, op: FloatStatusCount, rewriter: PatternRewriter) -> None:
        if all(_tests_for_zero(user, op.result) for user in users(op.result)):
            self.fuse(rewriter, [op], FloatStatusFlag, list(dict.fromkeys(op.operands)), op.results)


def _tests_for_zero(op: Operation, count: SSAValue) -> bool:
    if isinstance(op, Reshape):
        return all(_tests_for_zero(user, op.result) for user in users(op.result))
    if isinstance(op, Cast):
        return op.spec.dtype is BOOL
    others = [operand for operand in op.operands if operand is not count]
    return isinstance(op, COMPARISONS) and [uniform_value(other) for other in others] == [0]


@dataclass(frozen=True)
class FuseFloatStatus(PatternPass):
    """Turns a sum of overflow statuses into one op over all the tensors."""

    name = "fuse-float-status-addn"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [FuseFloatStatusAddN(), FloatStatusCountToFlag()]
