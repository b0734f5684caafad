"""Multi-tensor reductions: those of many whole tensors, as in optimisers and overflow checks.

Left alone, each would be a reduction and its own little epilogue. Together, all the tensors are
read in one launch, and one small kernel finishes every result. The passes call such a group a
*pool*.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.costs import costs_of
from fusec.dialects.errors import FusecError
from fusec.dialects.fusion import pool_of
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import AnyOf, PartialSums
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.reductions import AllTrue, AnyTrue, Sum
from fusec.dialects.placement import is_apart, is_plain
from fusec.fusion.engine.pool_plans import PlanPools, is_whole, is_worth_grouping
from fusec.transforms.guards import joined_location
from fusec.transforms.patterns import Identity, Pattern, PatternPass, producer, users

MOST_SLOTS = 256


def _partial_sums(builder: GraphBuilder, tensors: Sequence[SSAValue]) -> Tensor:
    """Returns partial sums with so few slots that one thread adds them and runs what follows."""
    slots = min(max(costs_of(tensors[0]).serial_elements // len(tensors), 2), MOST_SLOTS)
    return builder.op(PartialSums, *(Tensor(builder, x) for x in tensors), slots=slots)


class PoolCombinedTotals(Identity[ew.Ufunc]):
    """sum(a) + sum(b) + ... = sum(partial_sums(a, b, ...)), and so for `or` and `and` with any_of.

    It changes the order of a float sum.
    """

    root = (ew.Add, ew.Or, ew.And)

    def equivalent(self, op: ew.Ufunc, *operands: Tensor) -> Tensor | None:
        kind = type(op)
        if op.spec.rank or (op.result.has_one_use() and type(users(op.result)[0]) is kind):
            return None
        pooled: list[GraphOp] = []
        tensors: list[tuple[SSAValue, bool]] = []
        others: list[SSAValue] = []
        pending = list(reversed(op.operands))
        while pending:
            value = pending.pop()
            if not isinstance(source := value.owner, GraphOp) or source.parent is not op.parent:
                others.append(value)
            elif type(source) is kind and value.has_one_use() and not is_apart(source):
                pending += reversed(source.operands)
            elif (found := self._term(kind, value)) is not None:
                pooled.append(found[0])
                tensors.append((found[0].operands[0], found[1]))
            else:
                others.append(value)
        if not is_worth_grouping(pooled):
            return None
        builder = operands[0].builder
        builder.location = joined_location([*pooled, op])
        if kind is ew.Add:
            total = _partial_sums(builder, [x for x, _ in tensors]).sum([0, 1])
        else:
            flags = [~Tensor(builder, x) if flips else Tensor(builder, x) for x, flips in tensors]
            total = builder.op(AnyOf, *flags)
            total = ~total if kind is ew.And else total
        for other in others:
            total = total.apply(kind, Tensor(builder, other))
        return total

    def _term(self, kind: type[ew.Ufunc], value: SSAValue) -> tuple[GraphOp, bool] | None:
        """Returns the reduction that gives a term, and whether its operand is to be negated."""
        negation = producer(value, ew.Not) if value.has_one_use() else None
        total = value if negation is None else negation.operands[0]
        op = total.owner
        if not total.has_one_use() or not isinstance(op, GraphOp):
            return None
        if not is_whole(op) or not is_plain(op):
            return None
        if kind is ew.Add:
            return (op, False) if isinstance(op, Sum) and negation is None else None
        is_any = (kind is ew.Or) == (negation is None)
        return (op, not is_any) if isinstance(op, AnyTrue if is_any else AllTrue) else None


class PoolSeparateTotals(Pattern[Sum]):
    """sum(a), sum(b), ... = the rows of sum(partial_sums(a, b, ...)), for the sums of one pool.

    It starts from the last of a run of such sums. It changes the order of a float sum.
    """

    root = Sum

    def rewrite(self, op: Sum, rewriter: PatternRewriter) -> None:
        if (pool := pool_of(op)) is None:
            return
        sums: list[Sum] = []
        each: Operation | None = op
        while isinstance(each, Sum) and pool_of(each) == pool:
            if not is_whole(each) or each.spec != op.spec:
                cause = "a pool holds sums of whole tensors of one type, of 32 bits or more"
                raise FusecError(f"{each.name}: {cause}", each.location)
            sums.append(each)
            each = each.prev_op
        sums.reverse()
        builder = GraphBuilder(rewriter.insert, joined_location(sums))
        totals = _partial_sums(builder, [each.operands[0] for each in sums]).sum([1])
        rows = [totals.slice([row], [1]).reshape(()).value for row in range(len(sums))]
        for each, row in zip(sums, rows, strict=True):
            rewriter.replace(each, [], [row])


@dataclass(frozen=True)
class FormPools(PatternPass):
    """Replaces the sums of each pool that `plan-pools` has marked with one `partial_sums`."""

    name = "form-pools"
    backwards = True
    repeats = False

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [PoolSeparateTotals()]


@dataclass(frozen=True)
class PoolTotals(PatternPass):
    """Reads the tensors of many whole sums, or of many any and all, in one launch."""

    name = "pool-totals"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [PoolCombinedTotals()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        PlanPools().apply(ctx, op)
        FormPools().apply(ctx, op)
