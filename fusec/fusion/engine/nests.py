"""The legality of fusion, and nests: stages that run together under shared outer loops.

In a softmax, all three stages share the row, and nothing that they exchange leaves it:

    for row:                      the outer axis
        for i: m = max(m, x[row, i])
        for i: e[i] = exp(x[row, i] - m);  s += e[i]
        for i: y[row, i] = e[i] / s

An axis may be shared if, in every dependency, both accesses have it as the same coordinate of the
element, which for an assignment may count from the start of its window. Stages with no such axis
may still run one after the other, on one thread.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fusec.dialects.function import estimate
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.storage import Assign
from fusec.dialects.lazy import cached_property
from fusec.dialects.placement import is_apart
from fusec.fusion.engine.stages import Dependency, Link, Stage

Axis = dict[Stage, str]
"""A shared axis, given as the name of one loop of each stage."""


@dataclass(eq=False)
class Nest:
    stages: list[Stage]
    outer: list[Axis]

    @classmethod
    def of(cls, stage: Stage) -> Nest:
        return cls([stage], [{stage: name} for name in stage.shareable])

    @cached_property
    def main(self) -> Stage:
        """The stage with the most iterations."""
        return max(self.stages, key=lambda stage: estimate(stage.size))

    @cached_property
    def op_count(self) -> int:
        return len({op for stage in self.stages for op in (stage.op, *stage.backward_slice)})

    def unreduced_loops(self) -> set[str]:
        """Returns the main stage's outer loops that are no stage's reduction axis."""
        return {
            axis[self.main]
            for axis in self.outer
            if not any(name in stage.reduced for stage, name in axis.items())
        }


def dependencies_between(first: Nest, second: Nest) -> list[Dependency]:
    return [
        dependency
        for readers, writers in ((second, set(first.stages)), (first, set(second.stages)))
        for stage in readers.stages
        for dependency in stage.dependencies
        if dependency.before in writers
    ]


def _same_window(axis: Axis, link: Link) -> bool:
    """Returns whether a read and the assignment after it step through one window together."""
    if type(link.after.op) is not Assign or link.later is not link.after.write:
        return False
    return not link.earlier.runs(axis[link.before]).isdisjoint(link.later.runs(axis[link.after]))


def agrees(axis: Axis, link: Link) -> bool:
    """Returns whether the axis is the same coordinate of the element at both ends of the link."""
    coordinate = link.earlier.coordinates.get(axis[link.before])
    is_same = coordinate is not None and coordinate == link.later.coordinates.get(axis[link.after])
    return is_same or _same_window(axis, link)


def shared_axes(first: Nest, second: Nest, links: Iterable[Link]) -> list[Axis]:
    """Returns the outer axes that pair up in all of the links."""
    candidates = [mine | theirs for mine in first.outer for theirs in second.outer]
    for link in links:
        candidates = [axis for axis in candidates if agrees(axis, link)]
    return candidates


def why_illegal(first: Nest, second: Nest, dependencies: Iterable[Dependency]) -> str | None:
    """Returns the reason why the two cannot be one nest, or None. The caller rules out cycles."""
    for op in (first.stages[0].op, second.stages[0].op):
        if isinstance(op, FusionRegion) and is_apart(op) and op.stored:
            return op.stored[0]
    for nest in (first, second):
        if nest.stages[0].is_opaque:
            return f"nothing is fused across {nest.stages[0].op.name}"
    if any(dependency.is_strict for dependency in dependencies):
        return "an argument is assigned only after every index has been checked"
    if 0 in (first.main.size, second.main.size):
        return "it is empty"
    return None


def joined(first: Nest, second: Nest, outer: list[Axis]) -> Nest:
    return Nest(sorted(first.stages + second.stages, key=lambda stage: stage.number), outer)
