"""Decides which of a nest's stages share one loop body."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fusec.dialects.graph.accumulations import Accumulation
from fusec.dialects.graph.movement import Concat
from fusec.dialects.index import Index, Indices, substitute, variable
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.stages import Dependency, Stage


@dataclass(eq=False)
class LoopBody:
    """A loop body: stages with the same loops, each of which needs only this iteration's values."""

    loops: list[tuple[str, Index]]
    combined: frozenset[str] = frozenset()
    """The loops that its reductions and scans all run along."""
    stages: list[Stage] = field(default_factory=list)


def planned_together(stages: list[Stage]) -> bool:
    return stages[0].plan.body == stages[-1].plan.body


class LoopBodies:
    """Groups a nest's stages into loop bodies.

    It gives loops common names: `o.k` for the nest's outer axes, and `i.k` by position inside.

    Stages share a body where that is legal and `may_share` accepts them, as their plans do.
    """

    def __init__(
        self, nest: Nest, may_share: Callable[[list[Stage]], bool] = planned_together
    ) -> None:
        self.may_share = may_share
        order = list(nest.main.extents)
        outer = sorted(nest.outer, key=lambda axis: order.index(axis[nest.main]))
        self.grid = {f"o.{k}": nest.main.extents[axis[nest.main]] for k, axis in enumerate(outer)}
        self.names: dict[Stage, dict[str, str]] = {}
        self.bodies: list[LoopBody] = []
        self.body_of: dict[Stage, LoopBody] = {}
        for stage in nest.stages:
            shared = {axis[stage]: f"o.{k}" for k, axis in enumerate(outer)}
            inner = [name for name in stage.extents if name not in shared]
            self.names[stage] = shared | {name: f"i.{k}" for k, name in enumerate(inner)}
            self._place(stage)

    def rename(self, stage: Stage, index: Indices) -> Indices:
        names = {old: variable(new) for old, new in self.names[stage].items()}
        return tuple(substitute(at, names) for at in index)

    def _place(self, stage: Stage) -> None:
        names = self.names[stage]
        loops = [(names[name], extent) for name, extent in stage.extents.items()]
        combined = frozenset(names[name] for name in (*stage.reduced, stage.scanned) if name)
        chosen = None
        for body in reversed(self.bodies):
            needed = [d for d in stage.dependencies if self.body_of.get(d.before) is body]
            fits = body.loops == loops and len({combined, body.combined} - {frozenset()}) < 2
            fits = fits and not (stage.columns or body.stages[0].columns)
            fits = fits and self.may_share([*body.stages, stage])
            if fits and all(map(self._stays_in_iteration, needed)):
                chosen = body
            if chosen or needed:
                break
        if chosen is None:
            chosen = LoopBody(loops)
            self.bodies.append(chosen)
        chosen.stages.append(stage)
        chosen.combined |= combined
        self.body_of[stage] = chosen

    def _stays_in_iteration(self, dependency: Dependency) -> bool:
        before, earlier, later = dependency.before, dependency.earlier, dependency.later
        if earlier.index is None or later.index is None:
            return False
        if earlier is before.write and not is_forwardable(before):
            return False
        return self.rename(before, earlier.index) == self.rename(dependency.after, later.index)


def _streams(stages: list[Stage]) -> int:
    """Returns the number of tensors that the stages stream through and none of them computes."""
    read = {r.tensor for s in stages for r in s.reads if s.extents.keys() <= r.coordinates.keys()}
    return len(read.difference(*(stage.op.results for stage in stages)))


def body_numbers(nest: Nest, most_streams: int) -> dict[Stage, int]:
    """Numbers the stages so that no loop body reads more than `most_streams` tensors."""
    if len({read.tensor for stage in nest.stages for read in stage.reads}) <= most_streams:
        return dict.fromkeys(nest.stages, 0)
    bodies = LoopBodies(nest, lambda stages: _streams(stages) <= most_streams).bodies
    return {stage: number for number, body in enumerate(bodies) for stage in body.stages}


def is_forwardable(stage: Stage) -> bool:
    """Returns whether the element that an iteration writes is final, and known in it."""
    return not stage.reduced and not isinstance(stage.op, Concat | Accumulation)
