"""Finishes the plan of one kernel: its nests and waves, its loop bodies, and what it keeps.

The partition of the whole graph has found the nests already. They are worked out afresh only where
the kernel's stages are not the ones that it saw: a concatenation is now a stage for each piece, or
a value that was to be computed in several loops of a nest is better kept in a local.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.ir import Operation, SSAValue

from fusec.dialects.fusion import StagePlan
from fusec.dialects.graph.reductions import Reduction
from fusec.fusion.engine.loop_bodies import body_numbers, is_forwardable
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.partition import Partition
from fusec.fusion.engine.plans import stored_by
from fusec.fusion.engine.policy import Policy
from fusec.fusion.engine.roots import choose_inlined
from fusec.fusion.engine.stages import Stage
from fusec.fusion.engine.staging import Staging
from fusec.transforms.layout_analysis import Layouts


class _Candidate(NamedTuple):
    nests: Sequence[Nest]
    layouts: Layouts


@dataclass(frozen=True)
class KernelPlanner:
    ops: Sequence[Operation]
    """The kernel's roots and inlined ops, in the order of the program."""
    outputs: Collection[SSAValue]
    policy: Policy
    layouts: Layouts

    def plan(
        self, inlined: set[Operation], nests: Sequence[Nest] | None = None
    ) -> dict[Operation, list[StagePlan]]:
        """Returns the plan of each root, and records the outputs' layouts in `layouts`.

        `nests` are those for `inlined`, if they are known.
        """
        chosen = known = _Candidate(nests, self.layouts) if nests else None
        if (fewer := self._inlined_with_locals(inlined)) != inlined:
            chosen = self._nests_for(fewer)
            # A value is worth keeping only if it stays within its nest.
            if len(chosen.nests) > 1:
                known = known or self._nests_for(inlined)
                chosen = known if len(known.nests) < len(chosen.nests) else chosen
        nests, layouts = chosen or self._nests_for(inlined)
        self.layouts.update({x: layouts[x] for x in self.outputs if x in layouts})
        stages = dict(self._stage_plans(nests))
        plans: dict[Operation, list[StagePlan]] = {}
        for stage in sorted(stages, key=lambda stage: stage.number):
            plans.setdefault(stage.op, []).append(stages[stage])
        return plans

    def _inlined_with_locals(self, inlined: set[Operation]) -> set[Operation]:
        """Returns the ops to inline if values may be kept in locals, as only a reduction needs."""
        policy = self.policy.within_a_nest()
        if policy is self.policy or not any(isinstance(op, Reduction) for op in self.ops):
            return inlined
        return choose_inlined(self.ops, self.outputs, policy)

    def _nests_for(self, inlined: Collection[Operation]) -> _Candidate:
        staging = Staging.of_kernel(self.ops, inlined, self.layouts)
        nests = Partition(staging.stages, self.policy).nests_of(staging.stages)
        return _Candidate(nests, staging.layouts)

    def _stage_plans(self, nests: Sequence[Nest]) -> Iterator[tuple[Stage, StagePlan]]:
        """Yields each stage's plan. A nest runs in the first wave after all that it depends on."""
        wave_of: dict[Stage, int] = {}
        counts: Counter[int] = Counter()
        in_memory = stored_by(nests, self.outputs) if self.policy.keeps_rows else set()
        for nest in nests:
            needed = [dependency for stage in nest.stages for dependency in stage.dependencies]
            wave = 1 + max((wave_of.get(each.before, -1) for each in needed), default=-1)
            wave_of.update(dict.fromkeys(nest.stages, wave))
            reread = in_memory.intersection(each.earlier.tensor for each in needed)
            bodies = body_numbers(nest, self.policy.most_streams)
            for stage in nest.stages:
                shared = tuple([axis[stage] for axis in nest.outer])
                is_kept = bool(shared) and not reread.isdisjoint(stage.op.results)
                is_kept = is_kept and is_forwardable(stage)
                yield stage, StagePlan(None, wave, counts[wave], shared, bodies[stage], is_kept)
            counts[wave] += 1
