"""Do it: moves each kernel's ops into a `fusion.region`."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.control import Segment, segments_of
from fusec.dialects.errors import origins
from fusec.dialects.function import Sizes, functions
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.sources import Data
from fusec.fusion.engine.early_reads import separate_early_reads
from fusec.fusion.engine.layouts import Layouts, given_layouts
from fusec.fusion.engine.partition import Partition
from fusec.fusion.engine.policy import POLICIES, Policy, check_policy
from fusec.fusion.engine.roots import FUSABLE, choose_inlined
from fusec.fusion.engine.stages import Stage
from fusec.fusion.engine.staging import Staging
from fusec.transforms import remarks
from fusec.transforms.isolate import isolate_placed
from fusec.transforms.ownership import copy_borrowed_values, localize_destinations
from fusec.transforms.patterns import Pattern

RETURNED = "it is a result"
CROSSES_BOUNDARY = "it is needed by control flow, or after it"


def policy_named(name: str, function: FuncOp) -> Policy:
    check_policy(name)
    return POLICIES[name](Sizes(function))


class GrowRegions(Pattern[FuncOp]):
    """Rewrites a function as regions. An inlined op is copied into each region that needs it."""

    root = FuncOp

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

    def rewrite(self, op: FuncOp, rewriter: PatternRewriter) -> None:
        isolate_placed(op)
        localize_destinations(op)
        copy_borrowed_values(op)
        for segment in segments_of(op.body.block):
            separate_early_reads(segment, Sizes(op))
        layouts = given_layouts(op)
        for segment in segments_of(op.body.block):
            self._fuse(segment, layouts, rewriter)

    def _fuse(self, segment: Segment, layouts: Layouts, rewriter: PatternRewriter) -> None:
        ops = [each for each in segment.ops if not isinstance(each, Data)]
        outputs = {x for x in segment.outputs() if not isinstance(x.owner, Data)}
        inlined = choose_inlined(ops, outputs, self.policy)
        staging = Staging(ops, inlined, layouts, split_pieces=False)
        partition = Partition(staging.stages, self.policy)
        kernels = partition.kernels(outputs)
        reason = RETURNED if isinstance(segment.end, ReturnOp) else CROSSES_BOUNDARY
        stored = dict.fromkeys(outputs, reason) | _stored_values(kernels, partition)

        order = {each: position for position, each in enumerate(ops)}
        renamed: dict[SSAValue, SSAValue] = {}
        for stages in kernels:
            members = {member for stage in stages for member in (stage.op, *stage.cone)}
            new: Operation
            if isinstance(stages[0].op, FUSABLE):
                new = _outline(sorted(members, key=order.__getitem__), stored, renamed)
                remarks.record_fired("FuseIntoRegion", len(members) - 1)
            else:
                new = stages[0].op.clone(renamed)
            rewriter.insert(new, InsertPoint.before(segment.end))
        for value in outputs:
            layouts[renamed[value]] = layouts[value]
            value.replace_all_uses_with(renamed[value])
        for old in reversed(ops):
            rewriter.erase(old)


def _stored_values(kernels: Sequence[Sequence[Stage]], partition: Partition) -> dict[SSAValue, str]:
    """The values that pass between kernels, each with the reason."""
    kernel_of = {stage: number for number, stages in enumerate(kernels) for stage in stages}
    stored: dict[SSAValue, str] = {}
    for stage, kernel in kernel_of.items():
        for dependency in stage.dependencies:
            if kernel_of[dependency.before] != kernel and not dependency.is_strict:
                stored.setdefault(dependency.earlier.tensor, partition.reasons[dependency])
    return stored


def _outline(
    ops: Sequence[Operation], stored: dict[SSAValue, str], renamed: dict[SSAValue, SSAValue]
) -> FusionRegion:
    """A region with copies of the ops. `renamed` learns its results."""
    results = {value: stored[value] for op in ops for value in op.results if value in stored}
    names = (name for op in ops for name in origins(op.location) if name.startswith("fused."))
    region = FusionRegion.make(
        types=[value.type for value in results],
        location=ops[-1].location,
        fuses=tuple(dict.fromkeys(names)),
        stored=tuple(results.values()),
    )
    inside = {value: renamed[value] for op in ops for value in op.operands if value in renamed}
    region.body.add_ops(op.clone_without_regions(inside) for op in ops)
    region.body.add_op(Yield.make([inside[value] for value in results], location=region.location))
    for old, new in zip(results, region.results, strict=True):
        new.name_hint = old.name_hint
        renamed[old] = new
    return region


@dataclass(frozen=True)
class FuseRegions(ModulePass):
    """Groups primitives into regions, each one kernel. `policy` is profit, all or none."""

    name = "fuse-regions"
    policy: str = Policy.name

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            pattern = GrowRegions(policy_named(self.policy, function))
            pattern.match_and_rewrite(function, PatternRewriter(function))
