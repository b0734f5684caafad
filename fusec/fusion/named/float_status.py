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
from fusec.dialects.graph.sources import Fill
from fusec.dialects.nn.checks import STATUS, FloatStatus
from fusec.transforms.guards import FusionPattern
from fusec.transforms.patterns import Pattern, PatternPass, Refusal, users
from fusec.transforms.simplify import uniform_value

_SUMS = (AddN, Add)
_STATUSES = (FloatStatus, FloatStatusCount)


class FuseFloatStatusAddN(FusionPattern[GraphOp]):
    """float_status(a) + float_status(b) + ... is a count. A repeated term counts each time."""

    root = _SUMS

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if op.spec != STATUS:
            return
        if all(_adds_only_statuses(user) for user in users(op.result)) and op.result.has_one_use():
            return  # The enclosing sum absorbs this one when it is matched.
        matched: dict[GraphOp, None] = {}
        tensors: list[SSAValue] = []
        pending: list[object] = [op]
        while pending:
            term = pending.pop()
            if isinstance(term, FloatStatusCount) and term in matched:
                raise Refusal("a whole count is added to itself")
            if isinstance(term, Fill) and term.number == 0:
                continue  # Python's sum() starts from a zero.
            if isinstance(term, _STATUSES):
                tensors += term.operands
            elif isinstance(term, _SUMS) and term not in matched:
                pending += [operand.owner for operand in reversed(term.operands)]
            elif any(isinstance(operand.owner, _STATUSES) for operand in op.operands):
                raise Refusal("not every term is a float status")
            else:
                return
            matched[term] = None
        if not tensors:
            return
        sums = [each for each in reversed(matched) if isinstance(each, _SUMS)]
        ordered = [*(each for each in matched if isinstance(each, _STATUSES)), *sums]
        self.fuse(rewriter, ordered, FloatStatusCount, tensors, op.results)


def _adds_only_statuses(op: Operation) -> bool:
    is_sum = isinstance(op, _SUMS)
    return is_sum and all(
        isinstance(x.owner, (*_STATUSES, *_SUMS)) or uniform_value(x) == 0 for x in op.operands
    )


class FloatStatusCountToFlag(FusionPattern[FloatStatusCount]):
    """Replaces a count that is only ever compared with zero by a flag of 0 or 1."""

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
