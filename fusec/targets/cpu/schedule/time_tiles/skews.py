"""Finds how far the stages of a step reach along an axis, and so how a tile must lean.

Each iteration of a stage has a *position* on the axis: that of the element that it writes. If two
stages touch one element, and either writes it, their positions lie a fixed *distance* apart. The
later stage may then cover only what keeps that distance within the earlier one's range:

    stage 2       [------)          each end draws back by the stage's *lag*
    stage 1     [----------)
    stage 0   [--------------)

The axis is a ring, so the last row is next to the first, and periodic boundaries need nothing more.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import Index, Indices, coefficient, maximum, names, substitute, variable
from fusec.targets.cpu.schedule.time_tiles.places import (
    IRREGULAR,
    Interval,
    Typical,
    delinearize,
    interval_of,
    ranges_at,
)
from fusec.targets.cpu.schedule.time_tiles.steps import Stage, Step
from fusec.transforms.patterns import Refusal


@dataclass(eq=False)
class Touch:
    """An access to a tensor that the tiles share."""

    op: loop.Access
    stage: Stage
    tensor: SSAValue
    index: Indices
    ranges: dict[str, Interval]

    @property
    def is_write(self) -> bool:
        return not isinstance(self.op, loop.Load)

    def may_meet(self, other: "Touch") -> bool:
        pairs = zip(self.index, other.index, strict=False)
        is_apart = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        return (self.is_write or other.is_write) and not is_apart


def touches_of(
    step: Step, shapes: Mapping[SSAValue, Indices], typical: Typical
) -> tuple[list[Touch], list[Index]]:
    """Returns a step's touches, and what must be at least 0 for their indices to be right."""
    touches: list[Touch] = []
    conditions: list[Index] = []
    steps = {step.counter.text: Interval(0, step.count - 1)}
    for stage in step.stages:
        for op, tensor in stage.accesses():
            if not step.is_shared(tensor):
                continue
            nest = op.parent_op()
            assert isinstance(nest, loop.Nest)
            if not nest.gathered.isdisjoint(names(op.at)):
                raise Refusal("it reads or writes a changing tensor at positions from data")
            ranges = ranges_at(op, typical)
            index, needed = delinearize(op.at, shapes[tensor], ranges, typical)
            touches.append(Touch(op, stage, tensor, index, ranges | steps))
            conditions += (interval_of(each, steps).low for each in needed)
    return touches, conditions


class Position(NamedTuple):
    """The position `start + stride*loop`. A stage that has no such loop lies at `start`."""

    start: Index
    loop: str = ""
    stride: int = 0

    @property
    def value(self) -> Index:
        return self.start + (self.stride * variable(self.loop) if self.loop else 0)


class Lags(NamedTuple):
    """How far one end of a tile draws back: in each step, and further for each stage."""

    per_step: int
    stages: dict[Stage, int]

    def at(self, step: Index, stage: Stage) -> Index:
        return step * self.per_step + self.stages[stage]

    def after(self, steps: Index) -> Index:
        """Returns the greatest lag in this many steps."""
        return (steps - 1) * self.per_step + max(self.stages.values())


class _Dependence(NamedTuple):
    earlier: Stage
    later: Stage
    is_carried: bool
    least: int
    most: int
    """The bounds on the earlier stage's position, less the later one's."""


class Skew:
    """The tiling of one axis, which is `axis` of the `seed` tensor. It may raise a Refusal."""

    def __init__(
        self,
        step: Step,
        touches: list[Touch],
        shapes: Mapping[SSAValue, Indices],
        seed: SSAValue,
        axis: int,
        from_data: set[str],
    ) -> None:
        self.step, self.touches, self.from_data = step, touches, from_data
        self.stages = [stage for stage in step.stages if not step.is_private(stage)]
        self.axes = {step.memory[seed]: axis}
        """The axis of each memory that has one. All of any other counts as lying at 0."""
        self.positions: dict[Stage, Position] = {}
        self._place_stages(shapes, axis, shapes[seed][axis])
        self.length: Index = reduce(maximum, (shapes[x][n] for x, n in self.axes.items()))
        self.is_periodic = False
        self.conditions: list[Index] = []
        """What must be at least 0 for the distances to be right."""
        dependences = list(dict.fromkeys(self._dependences()))
        self.low = self._lags([(each, -each.least) for each in dependences])
        self.high = self._lags([(each, each.most) for each in dependences])

    def spread(self, steps: Index) -> Index:
        """Returns how much narrower a tile gets in this many steps."""
        return self.low.after(steps) + self.high.after(steps)

    @property
    def slope(self) -> int:
        return self.low.per_step + self.high.per_step

    def crosses(self, other: "Skew") -> bool:
        """Returns whether no loop runs along both axes, as one along a diagonal does."""
        return not any(
            at.loop and at.loop == other.positions[x].loop for x, at in self.positions.items()
        )

    def _place(self, touch: Touch) -> Index | None:
        axis = self.axes.get(self.step.memory[touch.tensor])
        return None if axis is None else touch.index[axis]

    def _place_stages(self, shapes: Mapping[SSAValue, Indices], axis: int, length: Index) -> None:
        """Follows the axis from tensors to the stages that touch them, and on to other tensors."""
        touches = sorted(self.touches, key=lambda x: not x.is_write)

        def is_alike(touch: Touch) -> bool:
            shape = shapes[touch.tensor]
            return axis < len(shape) and isinstance(shape[axis] - length, int)

        while len(self.positions) < len(self.stages):
            waiting = [x for x in touches if x.stage not in self.positions and not x.op.when]
            if first := next((x for x in waiting if self._place(x) is not None), None):
                self._place_by(first)
            elif other := next((x for x in waiting if x.stage.kernel.grid and is_alike(x)), None):
                self.axes[self.step.memory[other.tensor]] = axis
            else:
                self._place_beside(waiting)

    def _place_beside(self, waiting: list[Touch]) -> None:
        """Puts a stage that touches no grid with one that shares its numbers, or else at 0."""
        placed = {x.tensor: at for x in self.touches if (at := self.positions.get(x.stage))}
        for touch in sorted(waiting, key=lambda x: x.tensor not in placed):
            position = placed.get(touch.tensor, Position(0))
            if not position.loop and (touch.tensor in placed or not touch.stage.kernel.grid):
                self.positions[touch.stage] = position
                return
        raise Refusal("its statements do not all work on one grid")

    def _place_by(self, first: Touch) -> None:
        at, grid = self._place(first) or 0, loop.by_name(first.stage.kernel.grid)
        loops = names(at) & first.ranges.keys() - self.step.counter.names
        if not loops:
            self.positions[first.stage] = Position(at)
            return
        name = min(loops)
        stride = coefficient(at, name)
        if len(loops) > 1 or name not in grid or not isinstance(stride, int) or stride < 1:
            raise Refusal(IRREGULAR)
        self.positions[first.stage] = Position(substitute(at, {name: 0}), name, stride)
        for touch in (x for x in self.touches if x.stage is first.stage):
            if isinstance(touch.op, loop.Combining | loop.Flag) and name not in names(touch.op.at):
                raise Refusal("each step reduces the whole grid")
            if axes := [n for n, index in enumerate(touch.index) if name in names(index)]:
                self.axes.setdefault(self.step.memory[touch.tensor], axes[0])

    def _offset(self, touch: Touch) -> Interval:
        """Returns how far the element lies from the position of the iteration that touches it."""
        return interval_of(
            (self._place(touch) or 0) - self.positions[touch.stage].value, touch.ranges
        )

    def _distances(self, earlier: Interval, later: Interval) -> tuple[int, int]:
        least, most = later.low - earlier.high, later.high - earlier.low
        ways = [(least + n * self.length, most + n * self.length) for n in (0, -1, 1)]
        fixed = [(a, b) for a, b in ways if isinstance(a, int) and isinstance(b, int)]
        if not fixed:
            if least != most or not names(least) & self.from_data or estimate(least):
                raise Refusal(IRREGULAR)
            # Two positions from data, as in `u[at] += 1`, are taken to be the same.
            self.conditions += least, -least
            return 0, 0
        shortest = min(fixed, key=lambda way: max(map(abs, way)))
        self.is_periodic |= shortest != ways[0]
        return shortest

    def _dependences(self) -> Iterator[_Dependence]:
        groups: dict[SSAValue, dict[object, tuple[Touch, Interval]]] = defaultdict(dict)
        for touch in self.touches:
            fixed = tuple(at if isinstance(at, int) else None for at in touch.index)
            key = touch.stage, touch.tensor, touch.is_write, fixed, (offset := self._offset(touch))
            groups[self.step.memory[touch.tensor]][key] = touch, offset
        order = {stage: number for number, stage in enumerate(self.stages)}
        for group in groups.values():
            for (first, offset), (second, other) in product(group.values(), repeat=2):
                if first.may_meet(second):
                    distances = self._distances(offset, other)
                    yield _Dependence(first.stage, second.stage, True, *distances)
                    if first.tensor is second.tensor and order[first.stage] < order[second.stage]:
                        yield _Dependence(first.stage, second.stage, False, *distances)

    def _lags(self, needs: list[tuple[_Dependence, int]]) -> Lags:
        """Returns the least lags that put each later stage this much behind the earlier one."""
        lags = dict.fromkeys(self.stages, 0)
        for stage in self.stages:
            own = (lags[x.earlier] + n for x, n in needs if x.later is stage and not x.is_carried)
            lags[stage] = max([0, *own])
        carried = (lags[x.earlier] + n - lags[x.later] for x, n in needs if x.is_carried)
        return Lags(max([0, *carried]), lags)
