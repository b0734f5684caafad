"""Groups of stages, kept acyclic and in a valid order while they merge."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fusec.fusion.engine.stages import Stage

SEARCH_BUDGET = 512
"""Bounds each search for a cycle, which keeps fusion near-linear."""


@dataclass(eq=False)
class Group:
    stages: list[Stage]
    position: int = 0
    before: dict[Group, None] = field(default_factory=dict)
    after: dict[Group, None] = field(default_factory=dict)


class Dag:
    def __init__(self, partition: Iterable[Sequence[Stage]]) -> None:
        groups = [Group(list(stages)) for stages in partition]
        self.group_of = {stage: group for group in groups for stage in group.stages}
        for stage, group in self.group_of.items():
            for dependency in stage.dependencies:
                if (source := self.group_of[dependency.before]) is not group:
                    group.before[source] = source.after[group] = None
        self._sort(groups)

    @staticmethod
    def _sort(groups: Sequence[Group]) -> None:
        """Numbers the groups in an order as near to the program's as their dependencies allow."""
        waiting = {group: len(group.before) for group in groups}
        first = {group: min(stage.number for stage in group.stages) for group in groups}
        ready = [(first[group], group) for group in groups if not group.before]
        heapq.heapify(ready)
        for position in range(len(groups)):
            _, group = heapq.heappop(ready)
            group.position = position
            for follower in group.after:
                waiting[follower] -= 1
                if not waiting[follower]:
                    heapq.heappush(ready, (first[follower], follower))

    def groups(self) -> list[Group]:
        return sorted(set(self.group_of.values()), key=lambda group: group.position)

    def depths(self) -> dict[Group, int]:
        """Returns the longest path to each group. Groups of equal depth are independent."""
        depths: dict[Group, int] = {}
        for group in self.groups():
            depths[group] = 1 + max((depths[source] for source in group.before), default=-1)
        return depths

    def merge(self, one: Group, other: Group) -> str | None:
        """Merges two groups by Pearce and Kelly's reordering, or returns the reason why not."""
        first, last = sorted((one, other), key=lambda group: group.position)
        window = range(first.position + 1, last.position)
        followers = _reach(first, lambda group: group.after, window)
        leaders = _reach(last, lambda group: group.before, window)
        if followers is None or leaders is None:
            return "they are too far apart in the graph"
        if any(group in last.before for group in followers):
            return "another kernel must run between them, so fusing would make a cycle"
        kept, gone = sorted((first, last), key=lambda group: -len(group.stages))
        free = sorted(group.position for group in (first, last, *followers, *leaders))
        for group, position in zip((*leaders, kept, gone, *followers), free, strict=True):
            group.position = position
        self._absorb(kept, gone)
        return None

    def _absorb(self, kept: Group, gone: Group) -> None:
        kept.stages += gone.stages
        self.group_of.update(dict.fromkeys(gone.stages, kept))
        for source in gone.before:
            del source.after[gone]
            if source is not kept:
                kept.before[source] = source.after[kept] = None
        for follower in gone.after:
            del follower.before[gone]
            if follower is not kept:
                kept.after[follower] = follower.before[kept] = None


def _reach(
    start: Group, neighbours: Callable[[Group], Iterable[Group]], window: range
) -> list[Group] | None:
    """Returns the groups in the window that `start` reaches, in order, or None if too many."""
    found: set[Group] = set()
    pending = [start] if window else []
    while pending:
        for group in neighbours(pending.pop()):
            if group.position in window and group not in found:
                found.add(group)
                pending.append(group)
        if len(found) > SEARCH_BUDGET:
            return None
    return sorted(found, key=lambda group: group.position)
