"""Lowers each function to a host program and the kernels that it launches. It suits any target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.control import blocks_of, host_ops
from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import function_around, functions
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.accumulations import Accumulation, Check
from fusec.dialects.graph.compaction import LeftPack
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.graph.sorting import Sort
from fusec.dialects.placement import placement_of
from fusec.dialects.tensors import Spec, tensor_type
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.planning import PlanFusion, Planner, forget_plans
from fusec.fusion.engine.plans import read_plan
from fusec.lowering.calls import calls_to
from fusec.lowering.control import erase_fences
from fusec.lowering.deduplication.nests import kernels_for
from fusec.lowering.deduplication.regions import RegionTable
from fusec.lowering.deduplication.unrolled import merge_unrolled
from fusec.lowering.left_packing import lower_left_pack
from fusec.lowering.library_calls import lower_library_call
from fusec.lowering.prepare import legalize, prepare
from fusec.lowering.reports import order_reports, report_of
from fusec.lowering.sorts import lower_sort
from fusec.transforms.control.inline import inline_calls
from fusec.transforms.layout_analysis import Layouts, given_layouts
from fusec.transforms.patterns import OpT


class _RegionLowering:
    """Replaces a region with a launch for each wave, and adds its results' layouts to `layouts`."""

    def __init__(self, region: FusionRegion, layouts: Layouts, symbols: Iterator[str]) -> None:
        self.region = region
        self.layouts = layouts
        self.symbols = symbols
        self.staging, self.waves, self.in_memory = read_plan(region, layouts)
        self.storage: dict[SSAValue, SSAValue] = {}

    def _emit(self, op: OpT) -> OpT:
        Rewriter.insert_op(op, InsertPoint.before(self.region))
        return op

    def run(self) -> None:
        for wave in self.waves:
            for stage in (stage for nest in wave for stage in nest.stages):
                self._allocate(stage.op)
            self._launch([nest for nest in wave if nest.main.size != 0])
        results = [self.storage.get(value, value) for value in self.region.yielded]
        for old, new in zip(self.region.results, results, strict=True):
            new.name_hint = old.name_hint
        Rewriter.replace_op(self.region, [], results)

    def _allocate(self, op: Operation) -> None:
        for root in op.results:
            if root in self.in_memory and root not in self.storage:
                strides, zeroed = self.staging.layouts[root], isinstance(op, Accumulation)
                alloc = host.Alloc.make(
                    (), [root.type], op.location, strides=strides, zeroed=zeroed
                )
                self.storage[root] = self._emit(alloc).result
                self.layouts[alloc.result] = strides

    def _launch(self, nests: Sequence[Nest]) -> None:
        function = function_around(self.region)
        launch = host.Launch.make(location=self.region.location)
        checks: list[Operation] = []

        def operand(wanted: SSAValue | Indexing) -> SSAValue:
            if not isinstance(wanted, Indexing):
                return self.storage.get(wanted, wanted)
            flag = self._emit(
                host.Alloc.make((), [tensor_type(Spec((), BOOL))], zeroed=True)
            ).result
            checks.append(host.Check.make([flag], (), wanted.location, message=wanted.complaint))
            return flag

        for op in (stage.op for nest in nests for stage in nest.stages):
            if isinstance(op, Check):
                checks.append(report_of(op, self.storage[op.result]))
        for kernel, calls in kernels_for(nests, self.staging, self.in_memory).items():
            kernel.symbol = next(self.symbols)
            arguments = [([*map(operand, buffers)], sizes) for buffers, sizes in calls]
            launch.body.add_ops(calls_to(kernel, arguments))
            Rewriter.insert_op(kernel, InsertPoint.before(function))
        for op in (launch, *checks) if nests else ():
            self._emit(op)


def _lower_regions(function: FuncOp, planner: Planner, symbols: Iterator[str]) -> None:
    layouts = given_layouts(function)
    regions = [op for op in host_ops(function.body.block) if isinstance(op, FusionRegion)]
    table = RegionTable(regions, layouts, lambda x: _RegionLowering(x, layouts, symbols).run())
    for region in regions:
        for copying in planner.plan_region(region, layouts):
            table.lower(copying)
        if placement_of(region) == "library":
            lower_library_call(region, layouts)
        elif packs := [op for op in region.body.ops if isinstance(op, LeftPack)]:
            lower_left_pack(region, packs[0], layouts, next(symbols))
        elif isinstance(sort := region.body.first_op, Sort):
            lower_sort(region, sort, next(symbols))
        else:
            table.lower(region)


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    """Carries out each region's plan, as launches of loop nests.

    An op outside any region gets a region of its own. A region that has no plan for the `target`
    is first given one, as by `plan-fusion` with this `policy`. With `fused`, the input must be just
    as `fuse` has left it, and the passes that `fuse` has run are not run again.
    """

    name = "lower-to-loops"
    policy: str = PlanFusion.policy
    target: str = PlanFusion.target
    fused: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        symbols = (f"kernel{number}" for number in count())
        if not self.fused:
            inline_calls(op)
        for function in functions(op):
            planner = Planner(function, self.policy, self.target)
            if not self.fused:
                legalize(function, self.target)
            prepare(function)
            _lower_regions(function, planner, symbols)
            forget_plans(function)
            erase_fences(function)
            for block in blocks_of(function):
                order_reports(block)
        merge_unrolled(op)
