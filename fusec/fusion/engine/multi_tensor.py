"""Reductions of many whole tensors, as optimisers and overflow checks have them.

Left alone, each would be a reduction and its own little epilogue. Pooled, all the tensors are read
in one launch, and one small kernel finishes every total.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.control import Segment, segment_before, segments_of
from fusec.dialects.function import functions
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import AnyOf, PartialSums, Pooling
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.reductions import AllTrue, AnyTrue, Reduction, Sum
from fusec.dialects.placement import is_apart, is_plain
from fusec.dialects.tensors import spec_of
from fusec.fusion.engine.policy import SERIAL_ELEMENTS
from fusec.transforms.guards import joined_location
from fusec.transforms.patterns import Identity, Pattern, PatternPass, producer, users

FEWEST_POOLED = 4
"""Fewer reductions than this gain more from joining their neighbours."""
MOST_SLOTS = 256


def _is_whole(op: object) -> bool:
    """Whether it reduces a tensor to rank 0, in a type that is not rounded on the way."""
    if not isinstance(op, Reduction) or not is_plain(op) or (isinstance(op, Sum) and op.plain):
        return False
    dtype = op.spec.dtype
    return op.spec.rank == 0 and op.count not in (0, 1) and dtype.working is dtype


def _partial_sums(builder: GraphBuilder, tensors: Sequence[SSAValue]) -> Tensor:
    """With so few slots that one thread adds them all up, and goes on to what follows."""
    slots = min(max(SERIAL_ELEMENTS // len(tensors), 2), MOST_SLOTS)
    return builder.op(PartialSums, *(Tensor(builder, x) for x in tensors), slots=slots)


def _iteration_spaces(reductions: Sequence[Operation]) -> int:
    """Reductions of tensors that are made from one tensor are better off as its siblings."""

    def origin(value: SSAValue) -> SSAValue:
        while isinstance(op := value.owner, ew.Elementwise):
            alike = [x for x in op.operands if spec_of(x).shape == op.spec.shape]
            if not alike:
                break
            value = alike[0]
        return value

    return len({origin(op.operands[0]) for op in reductions})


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
        if _iteration_spaces(pooled) < FEWEST_POOLED:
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
        """The reduction that gives a term, and whether its operand is to be negated."""
        negation = producer(value, ew.Not) if value.has_one_use() else None
        total = value if negation is None else negation.operands[0]
        op = total.owner
        if not total.has_one_use() or not isinstance(op, GraphOp) or not _is_whole(op):
            return None
        if kind is ew.Add:
            return (op, False) if isinstance(op, Sum) and negation is None else None
        is_any = (kind is ew.Or) == (negation is None)
        return (op, not is_any) if isinstance(op, AnyTrue if is_any else AllTrue) else None


class PoolSeparateTotals(Pattern[FuncOp]):
    """Sums that wait for equally many reductions are rows of one partial_sums."""

    root = FuncOp

    def rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        for segment in segments_of(op.body.block):
            self._pool(segment, rewriter)

    def _pool(self, segment: Segment, rewriter: PatternRewriter) -> None:
        depths: dict[SSAValue, int] = defaultdict(int)
        levels: dict[tuple[int, object], list[Sum]] = defaultdict(list)
        for each in segment.ops:
            reads = (operand for inner in each.walk() for operand in inner.operands)
            depth = max(map(depths.__getitem__, reads), default=0)
            if (
                isinstance(each, Sum)
                and _is_whole(each)
                and not producer(each.operands[0], Pooling)
            ):
                levels[depth, each.spec.dtype].append(each)
            depth += _is_whole(each)
            depths.update(dict.fromkeys(each.results, depth))
        pools = [sums for sums in levels.values() if _iteration_spaces(sums) >= FEWEST_POOLED]
        end = InsertPoint.before(segment.end)
        for sums in pools:
            location = joined_location(sums)
            builder = GraphBuilder(lambda new: rewriter.insert(new, end), location)
            totals = _partial_sums(builder, [each.operands[0] for each in sums]).sum([1])
            for number, each in enumerate(sums):
                rewriter.replace(each, [], [totals.slice([number], [1]).reshape(()).value])
        if pools:
            _restore_order(segment.end)


def _restore_order(end: Operation) -> None:
    """Moves each op that stands before something that it needs to just after the last of those."""
    block, ops = end.parent, segment_before(end).ops
    assert block is not None
    own = set(ops)
    missing: dict[Operation, int] = {}
    waiting: dict[Operation, list[Operation]] = defaultdict(list)
    placed: dict[Operation, None] = {}
    for op in ops:
        sources = {x.owner for inner in op.walk() for x in inner.operands}
        needed = [s for s in sources if isinstance(s, Operation) and s in own and s not in placed]
        missing[op] = len(needed)
        for source in needed:
            waiting[source].append(op)
        ready = [] if needed else [op]
        for each in ready:
            placed[each] = None
            for follower in waiting.pop(each, ()):
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
    block.insert_ops_before([block.detach_op(op) for op in placed], end)


@dataclass(frozen=True)
class PoolTotals(PatternPass):
    """Reads the tensors of many whole sums, or of many any and all, in one launch."""

    name = "pool-totals"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [PoolCombinedTotals()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        for function in functions(op):
            PoolSeparateTotals().match_and_rewrite(function, PatternRewriter(function))
