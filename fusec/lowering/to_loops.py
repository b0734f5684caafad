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
from fusec.dialects.dtypes import BOOL
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_strides, functions
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.reductions import AnyOf
from fusec.dialects.graph.sources import Constant
from fusec.dialects.graph.storage import Assign, Barrier, Copy
from fusec.dialects.tensors import Spec, dense_strides, tensor_type
from fusec.fusion.nests import Nest
from fusec.fusion.partition import Partition
from fusec.fusion.policy import Policy
from fusec.fusion.regions import policy_named
from fusec.fusion.roots import choose_inlined, reads_of
from fusec.fusion.staging import Staging
from fusec.lowering.calls import call_to
from fusec.lowering.coalesce import coalesce_loops
from fusec.lowering.kernel_builder import KernelBuilder
from fusec.lowering.share_kernels import generalize
from fusec.transforms.decompose import DecomposeComposite
from fusec.transforms.ownership import copy_borrowed_values
from fusec.transforms.patterns import apply_patterns


class _FunctionLowering:
    def __init__(self, function: FuncOp, policy: Policy, symbols: Iterator[str]) -> None:
        self.function = function
        self.policy = policy
        self.symbols = symbols
        self.layouts = argument_strides(function)

    def run(self) -> None:
        for op in list(self.function.body.ops):
            if isinstance(op, Constant):
                self.layouts[op.result] = dense_strides(op.spec.shape)
            elif isinstance(op, FusionRegion):
                self._lower_region(op)

    def _plan(self, region: FusionRegion) -> tuple[Staging, Partition]:
        """Keeps more values than fusion reckoned with, if they all stay within their nests."""
        ops, plans = region.graph_ops, []
        policies = self.policy, self.policy.within_a_nest()
        choices = [choose_inlined(ops, region.yielded, policy) for policy in policies]
        for inlined in choices[: 1 if choices[0] == choices[1] else 2]:
            layouts = {x: self.layouts[x] for op in ops for x in op.operands if x in self.layouts}
            staging = Staging(ops, inlined, layouts, split_pieces=True)
            plans.append((staging, Partition(staging.stages, self.policy)))
        return min(reversed(plans), key=lambda plan: len(plan[1].dag.groups()))

    def _lower_region(self, region: FusionRegion) -> None:
        staging, partition = self._plan(region)
        self.layouts.update(staging.layouts)
        in_memory = set(region.yielded) | {
            dependency.earlier.tensor
            for stage in staging.stages
            for dependency in stage.dependencies
            if partition.nest_of[dependency.before] is not partition.nest_of[stage]
        }
        in_memory.update(stage.op.result for stage in staging.stages if isinstance(stage.op, AnyOf))
        storage: dict[SSAValue, SSAValue] = {}
        for wave in partition.waves():
            self._lower_wave(region, wave, staging, in_memory, storage)
        results = [storage.get(value, value) for value in region.yielded]
        for old, new in zip(region.results, results, strict=True):
            new.name_hint = old.name_hint
        Rewriter.replace_op(region, [], results)

    def _lower_wave(
        self,
        region: FusionRegion,
        wave: Sequence[Nest],
        staging: Staging,
        in_memory: set[SSAValue],
        storage: dict[SSAValue, SSAValue],
    ) -> None:
        launch = host.Launch.make(location=region.location)
        allocations: list[Operation] = []
        checks: list[Operation] = []
        for nest in wave:
            for stage in nest.stages:
                for root in stage.op.results:
                    if root in in_memory and root not in storage:
                        zeroed = isinstance(stage.op, AnyOf)
                        alloc = host.Alloc.make(
                            (),
                            [root.type],
                            stage.op.location,
                            strides=self.layouts[root],
                            zeroed=zeroed,
                        )
                        allocations.append(alloc)
                        storage[root], self.layouts[alloc.result] = alloc.result, self.layouts[root]
            if nest.main.size == 0:
                continue
            built = KernelBuilder(
                next(self.symbols), nest, staging.inlined, self.layouts, in_memory
            )
            operands: list[SSAValue] = []
            for wanted in built.buffers:
                if isinstance(wanted, Gather):
                    flag = host.Alloc.make((), [tensor_type(Spec((), BOOL))], zeroed=True)
                    allocations.append(flag)
                    checks.append(
                        host.Check.make(
                            [flag.result], (), wanted.location, message=wanted.complaint
                        )
                    )
                    operands.append(flag.result)
                else:
                    operands.append(storage.get(wanted, wanted))
            coalesce_loops(built.kernel)
            sizes = generalize(built.kernel) if len(wave) > 1 else {}
            launch.body.add_op(call_to(built.kernel, operands, sizes))
            Rewriter.insert_op(built.kernel, InsertPoint.before(self.function))
        launches = [launch] if launch.calls else []
        Rewriter.insert_op([*allocations, *launches, *checks], InsertPoint.before(region))


def _put_every_op_in_a_region(function: FuncOp) -> None:
    """Ops that were not fused become a region each, composites whole. Barriers are dropped."""
    for op in list(function.body.walk()):
        if isinstance(op, Barrier):
            Rewriter.replace_op(op, [], op.operands)
    copy_borrowed_values(function)
    _preserve_assigned_arguments(function)
    for op in list(function.body.ops)[:-1]:
        if not isinstance(op, GraphOp | FusionRegion):
            raise FusecError(f"{op.name} cannot be compiled", op.location)
        if isinstance(op, GraphOp) and not isinstance(op, Constant):
            _wrap(op)
    apply_patterns(function, [DecomposeComposite()])
    for op in list(function.body.walk()):
        if isinstance(op, Constant):
            op.detach()
            Rewriter.insert_op(op, InsertPoint.at_start(function.body.block))


def _wrap(op: GraphOp) -> None:
    region = FusionRegion.make(types=op.result_types, location=op.location)
    renamed: dict[SSAValue, SSAValue] = {}
    for member in (*reversed(op.views() if isinstance(op, Assign) else []), op):
        region.body.add_op(member.clone(renamed))
    region.body.add_op(Yield.make([renamed[result] for result in op.results]))
    Rewriter.replace_op(op, region)


def _preserve_assigned_arguments(function: FuncOp) -> None:
    """An op that reads an argument after it was assigned gets a copy made on entry."""
    assigned: set[SSAValue] = set()
    copies: dict[SSAValue, SSAValue] = {}
    block = function.body.block
    for op in list(block.ops):
        for stale in assigned.intersection(reads_of(op)) if assigned else ():
            if stale not in copies:
                copy = Copy.build([stale], location=op.location)
                Rewriter.insert_op(copy, InsertPoint.at_start(block))
                copies[stale] = copy.result
            for inner in op.walk():
                inner.operands = [copies[stale] if x is stale else x for x in inner.operands]
        assigned.update(inner.argument for inner in op.walk() if isinstance(inner, Assign))


@dataclass(frozen=True)
class LowerToLoops(ModulePass):
    """Turns regions, and any ops outside them, into launches of loop nests."""

    name = "lower-to-loops"
    policy: str = Policy.name

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        symbols = (f"kernel{number}" for number in count())
        for function in functions(op):
            _put_every_op_in_a_region(function)
            _FunctionLowering(function, policy_named(self.policy, function), symbols).run()
