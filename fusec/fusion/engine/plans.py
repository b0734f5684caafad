"""Reads the plan that a region's ops carry back into nests, and checks that it is legal."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects.errors import FusecError
from fusec.dialects.fusion import PLAN, FusionRegion, plan_of
from fusec.dialects.graph.accumulations import Accumulation
from fusec.fusion.engine.nests import Nest, agrees
from fusec.fusion.engine.roots import INLINABLE, required_values
from fusec.fusion.engine.stages import Stage
from fusec.fusion.engine.staging import Staging
from fusec.transforms.layout_analysis import Layouts


class RegionPlan(NamedTuple):
    staging: Staging
    waves: list[list[Nest]]
    """The nests of each launch, which can run side by side."""
    in_memory: set[SSAValue]


def is_planned(region: FusionRegion) -> bool:
    """Returns whether every op of the region that cannot be inlined has a plan."""
    ops = region.graph_ops
    required = required_values(ops, region.yielded)
    return all(
        PLAN in op.attributes or (isinstance(op, INLINABLE) and op.result not in required)
        for op in ops
    )


def stored_by(nests: Iterable[Nest], outputs: Collection[SSAValue]) -> set[SSAValue]:
    """Returns the values that go to memory: the outputs, and those that pass between nests."""
    stored = set(outputs)
    for nest in nests:
        own = set(nest.stages)
        for stage in nest.stages:
            stored.update(x.earlier.tensor for x in stage.dependencies if x.before not in own)
            if isinstance(stage.op, Accumulation):
                stored.add(stage.op.result)
    return stored


def _illegal(stage: Stage, cause: str) -> FusecError:
    return FusecError(f"{stage.op.name}: its plan is not legal: {cause}", stage.op.location)


def _nest_of(stages: Sequence[Stage]) -> Nest:
    first = stages[0]
    for stage in stages:
        shared = stage.plan.shared
        if len(set(shared).intersection(stage.shareable)) != len(shared):
            raise _illegal(stage, f"it can share each of {stage.shareable} once, and no other loop")
        if [stage.extents[x] for x in shared] != [first.extents[x] for x in first.plan.shared]:
            raise _illegal(stage, f"its shared loops differ from those of {first.op.name}")
        if stage.size == 0 and len(stages) > 1:
            raise _illegal(stage, "it is empty, so it needs a nest of its own")
    axes = zip(*(stage.plan.shared for stage in stages), strict=True)
    return Nest(list(stages), [dict(zip(stages, axis, strict=True)) for axis in axes])


def _check_dependencies(nest: Nest) -> None:
    own = set(nest.stages)
    for stage in nest.stages:
        for dependency in stage.dependencies:
            before = dependency.before
            if before is stage or before.plan.wave < stage.plan.wave:
                continue
            if before not in own or dependency.is_strict:
                raise _illegal(stage, f"it must be in a later wave than {before.op.name}")
            if not all(agrees(axis, dependency) for axis in nest.outer):
                raise _illegal(stage, f"it depends on {before.op.name} across a shared loop")


def read_plan(region: FusionRegion, layouts: Layouts) -> RegionPlan:
    """Returns the stages and nests of a planned region, whose operands have these layouts."""
    ops = region.graph_ops
    staging = Staging.of_kernel(ops, {op for op in ops if PLAN not in op.attributes}, layouts)
    counts = Counter(stage.op for stage in staging.stages)
    plans = {op: iter(plan_of(op)) for op in counts}
    places: dict[tuple[int, int], list[Stage]] = defaultdict(list)
    for stage in staging.stages:
        if len(plan_of(stage.op)) != counts[stage.op]:
            raise _illegal(stage, f"the number of its stages is {counts[stage.op]}")
        stage.plan = next(plans[stage.op])
        places[stage.plan.wave, stage.plan.nest].append(stage)
    waves: dict[int, list[Nest]] = defaultdict(list)
    for (wave, _), stages in sorted(places.items()):
        waves[wave].append(nest := _nest_of(stages))
        _check_dependencies(nest)
    nests = (nest for wave in waves.values() for nest in wave)
    return RegionPlan(staging, list(waves.values()), stored_by(nests, region.yielded))
