"""Decides which of a nest's stages share one loop body."""

from dataclasses import dataclass, field

from fusec.dialects.graph.accumulations import Accumulation
from fusec.dialects.graph.movement import Concat
from fusec.dialects.index import Index, Indices, substitute, variable
from fusec.fusion.engine.nests import Nest
from fusec.fusion.engine.stages import Dependency, Stage


@dataclass(eq=False)
class Bundle:
    """Stages with the same loops, each of which needs only this iteration's values."""

    loops: list[tuple[str, Index]]
    combined: frozenset[str] = frozenset()
    """The loops that its reductions and scans all run along."""
    stages: list[Stage] = field(default_factory=list)


class Bundling:
    """Gives loops common names: `o.k` for the nest's outer axes, and `i.k` by position inside."""

    def __init__(self, nest: Nest, most_streams: int) -> None:
        self.most_streams = most_streams
        order = list(nest.main.extents)
        outer = sorted(nest.outer, key=lambda axis: order.index(axis[nest.main]))
        self.grid = {f"o.{k}": nest.main.extents[axis[nest.main]] for k, axis in enumerate(outer)}
        self.names: dict[Stage, dict[str, str]] = {}
        self.bundles: list[Bundle] = []
        self.bundle_of: dict[Stage, Bundle] = {}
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
        for bundle in reversed(self.bundles):
            needed = [d for d in stage.dependencies if self.bundle_of.get(d.before) is bundle]
            fits = bundle.loops == loops and len({combined, bundle.combined} - {frozenset()}) < 2
            fits = fits and not (stage.columns or bundle.stages[0].columns)
            fits = fits and _streams([*bundle.stages, stage]) <= self.most_streams
            if fits and all(map(self._stays_in_iteration, needed)):
                chosen = bundle
            if chosen or needed:
                break
        if chosen is None:
            chosen = Bundle(loops)
            self.bundles.append(chosen)
        chosen.stages.append(stage)
        chosen.combined |= combined
        self.bundle_of[stage] = chosen

    def _stays_in_iteration(self, dependency: Dependency) -> bool:
        before, earlier, later = dependency.before, dependency.earlier, dependency.later
        if earlier.index is None or later.index is None:
            return False
        if earlier is before.write and not is_forwardable(before):
            return False
        return self.rename(before, earlier.index) == self.rename(dependency.after, later.index)


def _streams(stages: list[Stage]) -> int:
    """The tensors that the stages read through, and that none of them computes."""
    read = {r.tensor for s in stages for r in s.reads if s.extents.keys() <= r.digits.keys()}
    return len(read.difference(*(stage.op.results for stage in stages)))


def is_forwardable(stage: Stage) -> bool:
    """Whether the element that an iteration writes is final, and known in that iteration."""
    return not stage.reduced and not isinstance(stage.op, Concat | Accumulation)
