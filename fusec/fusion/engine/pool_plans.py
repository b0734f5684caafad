"""Decides which sums form one multi-tensor reduction, and gives those the same `pool`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from fusec._private.xdsl import walk
from fusec.dialects.control import Segment, segments_of
from fusec.dialects.function import functions
from fusec.dialects.fusion import set_pool
from fusec.dialects.graph.accumulations import MultiTensorReduction
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.reductions import Reduction, Sum
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import producer

FEWEST_TENSORS = 4
"""The fewest tensors in a multi-tensor reduction. Fewer gain more from joining their neighbours."""


def is_whole(op: object) -> bool:
    """Returns whether the op reduces a tensor to rank 0, in a type that needs no final rounding."""
    if not isinstance(op, Reduction) or (isinstance(op, Sum) and op.plain):
        return False
    dtype = op.spec.dtype
    return op.spec.rank == 0 and op.count not in (0, 1) and dtype.working is dtype


def is_worth_grouping(reductions: Sequence[Operation]) -> bool:
    """Returns whether there are enough distinct source tensors. Sums of one fuse as siblings."""

    def origin(value: SSAValue) -> SSAValue:
        while isinstance(op := value.owner, Elementwise):
            alike = [x for x in op.operands if spec_of(x).shape == op.spec.shape]
            if not alike:
                break
            value = alike[0]
        return value

    return len({origin(op.operands[0]) for op in reductions}) >= FEWEST_TENSORS


def _choose_pools(segment: Segment) -> list[list[Operation]]:
    """Returns groups of sums that wait for equally many reductions, and so are independent."""
    depths: dict[SSAValue, int] = defaultdict(int)
    levels: dict[tuple[int, object], list[Operation]] = defaultdict(list)
    for op in segment.ops:
        depth = max((depths[x] for inner in walk(op) for x in inner.operands), default=0)
        if is_whole(op) and is_plain(op):
            if isinstance(op, Sum) and not producer(op.operands[0], MultiTensorReduction):
                levels[depth, op.spec.dtype].append(op)
            depth += 1
        depths.update(dict.fromkeys(op.results, depth))
    return [sums for sums in levels.values() if is_worth_grouping(sums)]


def _gather(pools: Sequence[Sequence[Operation]], segment: Segment) -> None:
    """Puts each pool's sums side by side at the end, and after them the ops that need them."""
    pooled = {op for sums in pools for op in sums}
    units = [*([op] for op in segment.ops if op not in pooled), *pools]
    unit_of = {op: number for number, unit in enumerate(units) for op in unit}
    missing: dict[int, int] = {}
    waiting: dict[int, list[int]] = defaultdict(list)
    placed: dict[int, None] = {}
    for number, unit in enumerate(units):
        sources = (x.owner for op in unit for inner in walk(op) for x in inner.operands)
        needed = {unit_of[x] for x in sources if isinstance(x, Operation) and x in unit_of}
        needed = {each for each in needed if each not in placed}
        missing[number] = len(needed)
        for source in needed:
            waiting[source].append(number)
        ready = [] if needed else [number]
        for each in ready:
            placed[each] = None
            for follower in waiting.pop(each, ()):
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
    block = segment.end.parent
    assert block is not None
    block.insert_ops_before([block.detach_op(op) for n in placed for op in units[n]], segment.end)


@dataclass(frozen=True)
class PlanPools(ModulePass):
    """Marks the whole sums that one launch should read, and puts each pool's side by side."""

    name = "plan-pools"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            for segment in segments_of(function.body.block):
                if pools := _choose_pools(segment):
                    _gather(pools, segment)
                for number, sums in enumerate(pools):
                    for each in sums:
                        set_pool(each, number)
