"""The mechanics of fusion: patterns that move each op into the region that its plan names.

Ops are visited from last to first, so all the readers of an op are in their regions by its turn:

    %d = sub                  %d = sub                     region { %d = sub
    %e = exp %d   (plan)  ->  region { %e = exp %d }   ->           %e = exp %d }
                 OpenRegion                   FuseIntoRegion
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.errors import FusecError, origins
from fusec.dialects.fusion import FusionRegion, StagePlan, Yield, plan_of, set_plan
from fusec.dialects.graph.base import GraphOp
from fusec.fusion.engine.planning import PlanFusion
from fusec.fusion.engine.policy import Policy
from fusec.fusion.engine.roots import FUSABLE
from fusec.transforms.patterns import Pattern, PatternPass


@dataclass
class OpenRegions:
    """Holds what the patterns know of the regions that they are filling."""

    kernels: dict[Block | None, int] = field(default_factory=dict)
    """The number that the plans give to each region, by its body."""
    results: dict[SSAValue, SSAValue] = field(default_factory=dict)
    """The region's result for each value that is stored."""
    fusions: dict[int, list[str]] = field(default_factory=dict)
    """The named fusions in each location, by its identity, since many ops share a long one."""

    def reading(self, op: GraphOp) -> list[Block]:
        """Returns the bodies that use the op's result, or none if an op outside them does too."""
        bodies = dict.fromkeys(use.operation.parent for use in op.result.uses)
        return [x for x in bodies if x is not None] if bodies.keys() <= self.kernels.keys() else []

    def follows(self, op: GraphOp, kernel: int) -> Block | None:
        """Returns the body of the kernel's region, if that region comes right after the op."""
        body = op.next_op.body if isinstance(op.next_op, FusionRegion) else None
        return body if self.kernels.get(body) == kernel else None

    def insert(self, op: GraphOp, body: Block, rewriter: PatternRewriter) -> None:
        """Puts a detached op first in a region, with the part of its plan that is for there."""
        if stages := plan_of(op):
            own = (x for x in stages if x.kernel == self.kernels[body])
            set_plan(op, [StagePlan(None, *x[1:-1]) for x in own])
        rewriter.insert(op, InsertPoint.at_start(body))
        region = body.parent_op()
        assert isinstance(region, FusionRegion)
        if (names := self.fusions.get(id(op.location))) is None:
            names = [name for name in origins(op.location) if name.startswith("fused.")]
            self.fusions[id(op.location)] = names
        if names:
            region.fuses = tuple(dict.fromkeys([*names, *region.fuses]))

    def move(self, op: GraphOp, body: Block, rewriter: PatternRewriter) -> None:
        op.detach()
        self.insert(op, body, rewriter)
        for value in op.results:
            if (result := self.results.pop(value, None)) is not None:
                value.replace_uses_with_if(result, lambda use: use.operation.parent is not body)


def _own_kernel(op: Operation) -> int | None:
    """Returns the kernel of an op that writes to memory. Any other op goes where its readers do."""
    if not (stages := plan_of(op)):
        return None
    is_read = any(result.first_use is not None for result in op.results)
    return None if is_read and stages[0].stored is None else stages[0].kernel


def _stored_by(last: GraphOp, kernel: int) -> Iterator[tuple[SSAValue, str]]:
    """Yields the values that the kernel stores, each with its reason, from the last one back."""
    op: Operation | None = last
    while isinstance(op, FUSABLE) and _own_kernel(op) in (None, kernel):
        if (stages := plan_of(op)) and (reason := stages[0].stored) is not None:
            yield from ((value, reason) for value in op.results)
        op = op.prev_op


class _RegionPattern(Pattern[GraphOp]):
    root = FUSABLE

    def __init__(self, regions: OpenRegions) -> None:
        self.regions = regions


class FuseIntoRegion(_RegionPattern):
    """Moves an op into the region of its kernel, or into the only region that reads it."""

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if (kernel := _own_kernel(op)) is not None:
            if (body := self.regions.follows(op, kernel)) is not None:
                self.regions.move(op, body, rewriter)
        elif op.results and len(bodies := self.regions.reading(op)) == 1:
            self.regions.move(op, bodies[0], rewriter)


class OpenRegion(_RegionPattern):
    """Makes the last root of a kernel a region, which yields all that the kernel stores."""

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if (kernel := _own_kernel(op)) is None or self.regions.follows(op, kernel) is not None:
            return
        stored = dict(reversed([*_stored_by(op, kernel)]))
        types = [value.type for value in stored]
        region = FusionRegion.make((), types, op.location, stored=tuple(stored.values()))
        region.body.add_op(Yield.make(list(stored), location=op.location))
        rewriter.insert(region, InsertPoint.after(op))
        for value, result in zip(stored, region.results, strict=True):
            result.name_hint = value.name_hint
            self.regions.results[value] = result
        self.regions.kernels[region.body] = kernel
        self.regions.move(op, region.body, rewriter)


class CopyIntoRegions(_RegionPattern):
    """Gives each region that reads a value its own copy of the op, if no kernel stores it."""

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        if not op.results or _own_kernel(op) is not None:
            return
        if not (bodies := self.regions.reading(op)):
            if any(stage.kernel is not None for stage in plan_of(op)):
                cause = "it is read outside its kernel, so its plan must say why it is 'stored'"
                raise FusecError(f"{op.name}: {cause}", op.location)
            return
        copies = {body: op.clone() for body in bodies}
        for body, copy in copies.items():
            self.regions.insert(copy, body, rewriter)
        for use in list(op.result.uses):
            assert use.operation.parent is not None
            use.operation.operands[use.index] = copies[use.operation.parent].result
        rewriter.erase(op)


@dataclass(frozen=True)
class FormRegions(PatternPass):
    """Builds the regions that `plan-fusion` has decided on."""

    name = "form-regions"
    backwards = True
    repeats = False

    def patterns(self) -> Sequence[Pattern[Any]]:
        regions = OpenRegions()
        return [FuseIntoRegion(regions), OpenRegion(regions), CopyIntoRegions(regions)]


@dataclass(frozen=True)
class FuseRegions(ModulePass):
    """Runs `plan-fusion` and then `form-regions`."""

    name = "fuse-regions"
    policy: str = Policy.name
    target: str = "cpu"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        PlanFusion(self.policy, self.target).apply(ctx, op)
        FormRegions().apply(ctx, op)
