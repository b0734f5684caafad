"""Decides how a function is fused, and records the decision on its ops as `#fusion.plan`s.

    %m = graph.max %x      plan = <{kernel = 0, shared = ["i.0"]}>
    %d = graph.sub %x, %m                                              no plan: it is inlined
    %e = graph.exp %d      plan = <{kernel = 0, shared = ["i.0"], stored = "it is a result"}>

The pass also sorts each segment by kernel, so that `form-regions` finds the roots of a kernel side
by side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.costs import cost_model
from fusec.dialects.control import Segment, has_boundaries, host_ops, segments_of
from fusec.dialects.errors import FusecError
from fusec.dialects.function import Sizes, functions
from fusec.dialects.fusion import FusionRegion, StagePlan, set_plan
from fusec.dialects.graph.control import CallHost, Fence
from fusec.dialects.graph.sources import Data
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.placement import placement_of
from fusec.dialects.target import GENERIC_GPU, target_of
from fusec.fusion.engine.early_reads import separate_early_reads
from fusec.fusion.engine.kernel_plans import KernelPlanner
from fusec.fusion.engine.partition import Partition
from fusec.fusion.engine.plans import is_planned
from fusec.fusion.engine.policy import ON_A_GPU, POLICIES, Policy, check_policy
from fusec.fusion.engine.roots import FUSABLE, choose_inlined
from fusec.fusion.engine.stages import Stage
from fusec.fusion.engine.staging import Staging, has_pieces
from fusec.transforms.isolate import isolate_placed
from fusec.transforms.layout_analysis import Layouts, given_layouts
from fusec.transforms.library_operands import copy_operands_apart
from fusec.transforms.ownership import (
    copy_borrowed_values,
    copy_overwritten_tensors,
    localize_destinations,
)

STORED_FOR: dict[type, str] = {
    ReturnOp: "it is a result",
    Fence: "it is needed by an update in place, or after it",
    CallHost: "it is needed by a call to the host, or after it",
}
"""Why a segment's outputs are stored, by the kind of op that ends it."""
CROSSES_BOUNDARY = "it is needed by control flow, or after it"
PLANNED_FOR = "fusion.target"
"""The attribute of a function that names the target for which its plans were made."""
TARGETS = ("cpu", "cuda", "numba")


def check_target(target: str) -> None:
    if not isinstance(target, str) or target not in TARGETS:
        raise FusecError(f"unknown target '{target}' (there are: {', '.join(TARGETS)})")


def policy_for(name: str, target: str, function: FuncOp) -> Policy:
    check_policy(name)
    check_target(target)
    description = target_of(function)
    if (target == "cuda" or name == ON_A_GPU) and not description.is_gpu:
        description = GENERIC_GPU
    return POLICIES[name](Sizes(function), cost_model(description))


def forget_plans(function: FuncOp) -> None:
    function.attributes.pop(PLANNED_FOR, None)
    for op in host_ops(function.body.block):
        if isinstance(op, FusionRegion):
            op.forget_plan()
        else:
            set_plan(op, ())


class Planner:
    """Plans a function for a target. Plans that were made for another target are dropped."""

    def __init__(self, function: FuncOp, policy: str, target: str) -> None:
        self.function = function
        self.policy = policy_for(policy, target, function)
        if function.attributes.get(PLANNED_FOR, LiteralAttr(target)) != LiteralAttr(target):
            forget_plans(function)
        function.attributes[PLANNED_FOR] = LiteralAttr(target)

    def plan_function(self) -> None:
        function = self.function
        isolate_placed(function)
        _clear_the_way(function)
        localize_destinations(function)
        copy_borrowed_values(function)
        if has_boundaries(function):
            copy_overwritten_tensors(function, within_segments=False)
        for segment in segments_of(function.body.block):
            separate_early_reads(segment, Sizes(function))
        layouts = given_layouts(function)
        for segment in segments_of(function.body.block):
            self._plan_segment(segment, layouts)

    def plan_region(self, region: FusionRegion, layouts: Layouts) -> list[FusionRegion]:
        """Plans the inside of a region of primitives, unless it has a whole plan already.

        It returns the regions that it has put before a library's, to copy operands for that.
        """
        if placement_of(region) == "library":
            copies = copy_operands_apart(region, layouts.__getitem__)
            for each in copies:
                self.plan_region(each, layouts)
            return copies
        ops = region.graph_ops
        if not is_planned(region) and all(isinstance(op, FUSABLE) for op in ops):
            planner = KernelPlanner(ops, region.yielded, self.policy, layouts)
            plans = planner.plan(choose_inlined(ops, region.yielded, self.policy))
            for op in ops:
                set_plan(op, plans.get(op, ()))
            pairs = zip(region.results, region.yielded, strict=True)
            layouts.update({result: layouts[x] for result, x in pairs if x in layouts})
        return []

    def _plan_segment(self, segment: Segment, layouts: Layouts) -> None:
        ops = [op for op in segment.ops if not isinstance(op, Data)]
        outputs = {x for x in segment.outputs() if not isinstance(x.owner, Data)}
        inlined = choose_inlined(ops, outputs, self.policy)
        partition = Partition(Staging(ops, inlined, layouts).stages, self.policy)
        kernels = partition.kernels(outputs)
        reason = STORED_FOR.get(type(segment.end), CROSSES_BOUNDARY)
        stored = dict.fromkeys(outputs, reason) | _stored_values(kernels, partition)

        position = {op: number for number, op in enumerate(ops)}
        plans: dict[Operation, list[StagePlan]] = {}
        # The partition's layouts may prove wrong for a kernel that is worked out afresh.
        mistaken: set[SSAValue] = set()
        for kernel, stages in enumerate(kernels):
            found = {op for stage in stages for op in (stage.op, *stage.backward_slice)}
            members = sorted(found, key=position.__getitem__)
            results = [x for op in members for x in op.results if x in stored]
            assumed = {x: layouts.get(x) for x in results}
            if isinstance(first := stages[0].op, FusionRegion):
                plans.update({copy: [] for copy in self.plan_region(first, layouts)})
            plans.update({op: [] for op in members if op not in plans})
            if isinstance(first, Barrier):
                layouts[first.result] = layouts[first.operands[0]]
            elif isinstance(first, FUSABLE):
                planner = KernelPlanner(members, results, self.policy, layouts)
                nests = partition.nests_of(stages) if _are_final(stages, found, mistaken) else None
                for op, planned in planner.plan(found & inlined, nests).items():
                    why = stored.get(op.results[0]) if op.results else None
                    for stage in planned:
                        plans[op].append(stage._replace(kernel=kernel, stored=why))
                        why = None
            mistaken.update(x for x in results if layouts.get(x) != assumed[x])
        _record(plans, ops, segment.end)


def _clear_the_way(function: FuncOp) -> None:
    """Takes constants and barriers out of regions, and drops the barriers on assigned tensors.

    Those would hide a read that must come before the assignment.
    """
    ops = [op for op in walk(function) if isinstance(op, Data | Barrier | Assign)]
    assigned = {op.argument for op in ops if isinstance(op, Assign)}
    for op in ops:
        region = op.parent_op()
        is_inside = isinstance(region, FusionRegion)
        if isinstance(op, Barrier) and (is_inside or op.operands[0] in assigned):
            Rewriter.replace_op(op, [], op.operands)
        elif isinstance(op, Data) and isinstance(region, FusionRegion):
            Rewriter.insert_op(region.body.detach_op(op), InsertPoint.before(region))


def _stored_values(kernels: Sequence[Sequence[Stage]], partition: Partition) -> dict[SSAValue, str]:
    """Returns the values that pass between kernels, each with the reason."""
    kernel_of = {stage: number for number, stages in enumerate(kernels) for stage in stages}
    stored: dict[SSAValue, str] = {}
    for stage, kernel in kernel_of.items():
        for dependency in stage.dependencies:
            if kernel_of[dependency.before] != kernel and not dependency.is_strict:
                stored.setdefault(dependency.earlier.tensor, partition.reasons[dependency])
    return stored


def _are_final(stages: Sequence[Stage], members: set[Operation], mistaken: set[SSAValue]) -> bool:
    """Returns whether the kernel, seen by itself, has just these stages with just these loops."""
    if mistaken and any(x.tensor in mistaken for stage in stages for x in stage.reads):
        return False
    guides = (tensor.owner for stage in stages for tensor in stage.guides)
    return members.issuperset(guides) and not any(has_pieces(stage.op) for stage in stages)


def _record(
    plans: dict[Operation, list[StagePlan]], ops: Sequence[Operation], end: Operation
) -> None:
    """Puts the ops in the order of `plans`, and erases those that no kernel needs."""
    block = end.parent
    assert block is not None
    for op in reversed(ops):
        if op not in plans:
            Rewriter.erase_op(op)
    for op, stages in reversed(plans.items()):
        set_plan(op, stages)
        if op.next_op is not end:
            block.insert_op_before(block.detach_op(op), end)
        end = op


@dataclass(frozen=True)
class PlanFusion(ModulePass):
    """Decides the kernels, their loop nests and their launches. `policy` is profit, all or none."""

    name = "plan-fusion"
    policy: str = Policy.name
    target: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            Planner(function, self.policy, self.target).plan_function()
