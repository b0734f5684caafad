"""Builds the kernel that runs one task of a block of steps.

Along each axis, a box has fixed bounds in the *skewed* coordinate `position + lag`, where the lag
is that of the high end. In that coordinate a trapezoid is [spread, width), and a triangle is
[0, spread), from the task's origin.
"""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fusec.dialects import loop
from fusec.dialects.dtypes import I64
from fusec.dialects.index import (
    Index,
    ceildiv,
    maximum,
    minimum,
    substitute,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.target import set_target, target_of
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import substitute_all
from fusec.lowering.coalesce import coalesce_loops
from fusec.lowering.loop_nests import add_branch, add_loop, name_value, value_of
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.outlining.serial import schedule_serially
from fusec.targets.cpu.schedule.outlining.storage import Storage, fill
from fusec.targets.cpu.schedule.subnests import restrict
from fusec.targets.cpu.schedule.time_tiles.geometry import Geometry
from fusec.targets.cpu.schedule.time_tiles.skews import Skew
from fusec.targets.cpu.schedule.time_tiles.steps import Stage, Step
from fusec.transforms.control.bounds import BoundSizes

SHORTEST_ALIGNED = 16
"""The fewest cache lines in a row that repay one more masked vector, at its start."""
FIRST, STEPS = variable("_first.step"), variable("_block.steps")
"""The sizes that say which steps a call takes."""
TASKS, BOXES = variable("_task.count"), variable("_box.count")
"""The tasks of a call, and the boxes of each along the first axis."""
IS_TRAPEZOID, WORK = variable("_is.trapezoid"), variable("_call.work")
SAVES = variable("_saves.state")
"""A size that is 1 in the call that only stores the private tensors, as the block leaves them."""
PHASE = IS_TRAPEZOID, SAVES, TASKS, BOXES, WORK
_TASK, _STEP = variable("_task.0"), variable("_step.0")


class _Box(NamedTuple):
    """A box along one axis: its task's origin, the width of the trapezoid, and its own start."""

    origin: Index
    width: Index
    start: Index


class TileBuilder:
    def __init__(
        self, symbol: str, step: Step, skews: Sequence[Skew], geometry: Geometry, bounds: BoundSizes
    ) -> None:
        self.step, self.skews, self.geometry = step, skews, geometry
        self.bounds = bounds
        self.kernel = loop.new_kernel(symbol)
        self.kernel.location, self.kernel.time_tiled = step.op.location, True
        self.kernel.grid, self.kernel.work = ((_TASK, TASKS),), WORK
        self.storage, self.numbers = Storage(self.kernel, has_grid=True), count()
        self.state: dict[SSAValue, SSAValue] = {}
        """The argument that holds each private local from one block to the next."""
        self.swaps: list[tuple[SSAValue, SSAValue]] = []
        """The pairs of the host's tensors that trade their memory, in turn, after each step."""

    def build(self) -> None:
        step, storage = self.step, self.storage
        made = {op.result for op in step.allocations}
        for tensor in (x for x in step.memory if x in step.private):
            storage.buffers[tensor] = storage.local(spec_of(tensor).size, spec_of(tensor).dtype)
            if tensor not in made:
                self.state[tensor] = storage.argument(tensor)
        scalars, boxes = self._loop_over_boxes(ScalarBuilder(self.kernel.body))
        for tensor, given in self.state.items():
            fill(scalars, storage[tensor], spec_of(tensor).size, given)

        inside = add_loop(scalars, _STEP.text, STEPS)
        for stage in step.stages:
            self._add_stage(inside, stage, [] if step.is_private(stage) else boxes)
        storage.move(inside, step.yielded, [storage[x] for x in step.carried])
        self._undo_swaps(scalars, [op for op in inside.block.ops if isinstance(op, loop.Swap)])

        saving = add_branch(scalars, SAVES - 1) if self.state else scalars
        for tensor, given in self.state.items():
            fill(saving, given, spec_of(tensor).size, storage[tensor])
        storage.finish()

    def _named(self, scalars: ScalarBuilder, stem: str, value: Index) -> Index:
        return name_value(value_of(scalars, value), f"{stem}.{next(self.numbers)}")

    def _loop_over_boxes(self, scalars: ScalarBuilder) -> tuple[ScalarBuilder, list[_Box]]:
        """Adds the loops over a task's boxes. The first axis is the inner one: a wavefront."""
        (first, *others), geometry = self.skews, self.geometry
        origin, end = (
            self._named(scalars, "_origin", task * first.length // geometry.tasks)
            for task in (_TASK, _TASK + 1)
        )
        boxes = [_Box(origin, end - origin, variable("_box.0") * geometry.sides[0])]
        for skew in others:
            lag = skew.spread(STEPS) if skew.is_periodic else skew.high.after(STEPS)
            total = ceildiv(skew.length + lag, geometry.sides[1])
            scalars = add_loop(scalars, "_box.1", 1 + (1 - SAVES) * (total - 1))
            start = variable("_box.1") * geometry.sides[1]
            boxes.append(_Box(-skew.length if skew.is_periodic else 0, skew.length, start))
        return add_loop(scalars, "_box.0", BOXES), boxes

    def _range(self, axis: int, stage: Stage, box: _Box) -> tuple[Index, Index]:
        """Returns a stage's positions in a box. Negative ones count from the end of the ring."""
        skew = self.skews[axis]
        lag = skew.high.at(_STEP, stage)
        spread = lag + skew.low.at(_STEP, stage)
        low, high = box.start, box.start + self.geometry.sides[axis]
        if axis == 0:
            low = maximum(low, IS_TRAPEZOID * spread)
            high = minimum(
                high, (1 - SAVES) * minimum(box.width, spread + IS_TRAPEZOID * box.width)
            )
        elif skew.is_periodic:
            low, high = maximum(low, spread), minimum(high, box.width + spread)
        return box.origin + low - lag, box.origin + high - lag

    def _add_stage(self, scalars: ScalarBuilder, stage: Stage, boxes: Sequence[_Box]) -> None:
        kernel, counter = stage.kernel, {self.step.counter.text: FIRST + _STEP}
        largest: dict[str, Index] = {}
        if stage.when:
            scalars = add_branch(scalars, *(substitute(x, counter) for x in stage.when))
        for axis, box in enumerate(boxes):
            skew, side = self.skews[axis], self.geometry.sides[axis]
            low, high = (self._named(scalars, "end", x) for x in self._range(axis, stage, box))
            if skew.is_periodic or (axis == 0 and skew.spread(2) != 0):
                turn = variable(f"_turn.{next(self.numbers)}")
                skipped, added = (maximum(minimum(x, 1), 0) for x in (1 - high, -low))
                scalars = add_loop(scalars, turn.text, 1 + added, skipped)
                low, high = low + turn * skew.length, high + turn * skew.length
            position = skew.positions[stage]
            start = substitute(position.start, counter)
            if not position.loop:
                scalars = add_branch(scalars, start - low, high - 1 - start)
                continue
            whole = loop.by_name(kernel.grid)[position.loop]
            extent = substitute(whole, counter)
            first, last = (ceildiv(x - start, position.stride) for x in (low, high))
            before = self._named(scalars, "_before", maximum(first, 0))
            beyond = self._named(scalars, "_beyond", maximum(extent - last, 0))
            scalars = add_branch(scalars, extent - before - beyond - 1)
            _restrict(kernel, position.loop, before, whole - before - beyond)
            largest |= {str(before): 0, str(beyond): whole - side}
            self.bounds.typicals |= {str(before): 0, str(beyond): 0}
        self._inline(scalars, stage, largest)

    def _inline(self, scalars: ScalarBuilder, stage: Stage, largest: dict[str, Index]) -> None:
        kernel, counter = stage.kernel, self.step.counter.text
        coalesce_loops(kernel)
        set_target(kernel, target_of(self.step.op))
        schedule_serially(kernel, self.bounds)
        for nest in kernel.nests():
            self._align(scalars, nest, stage)
        for argument, tensor in zip(kernel.body.args, stage.tensors, strict=True):
            argument.replace_all_uses_with(self.storage[tensor])
        for op in list(kernel.body.ops):
            if isinstance(op, loop.Local):
                size = maximum(substitute(op.size, largest), 1)
                local = self.storage.local(size, loop.element_of(op.result))
                Rewriter.replace_op(op, [], [local])
            else:
                substitute_all(op, {counter: FIRST + _STEP})
                scalars.block.add_op(kernel.body.detach_op(op))

    def _align(self, scalars: ScalarBuilder, nest: loop.Nest, stage: Stage) -> None:
        """Keeps a long row's stores within cache lines, since one that spans two counts twice."""
        stores = (op for op in nest.body.ops if isinstance(op, loop.Store) and not op.is_local)
        if nest.vector is None or len(nest.loops) < 2 or (store := next(stores, None)) is None:
            return
        length = self.bounds.typical_number(nest.extents[nest.vector.text])
        if length >= SHORTEST_ALIGNED * elements_per_line(store.buffer):
            buffer = self.storage[stage.tensors[stage.kernel.body.args.index(store.buffer)]]
            offset = scalars.insert(loop.LineOffset.make([buffer], [I64.scalar_type]))
            name = f"_line.{next(self.numbers)}"
            store.line_offset = name_value(scalars.wrap(offset.result), name)

    def _undo_swaps(self, scalars: ScalarBuilder, swaps: Sequence[loop.Swap]) -> None:
        """Goes on swapping, until each buffer is back where the next box must find it."""
        operands, arguments = self.storage.operands, self.kernel.body.args
        places = [[arguments.index(x) for x in op.operands] for op in swaps]
        self.swaps = [(operands[a], operands[b]) for a, b in places]
        if swaps:
            inside = add_loop(scalars, "_turn.back", -STEPS % self.period)
            inside.block.add_ops(op.clone() for op in swaps)

    def traded(self, holders: dict[SSAValue, SSAValue]) -> dict[SSAValue, SSAValue]:
        """Returns the memory that each of the swapped tensors has a step later."""
        holders = dict(holders)
        for first, second in self.swaps:
            holders[first], holders[second] = holders[second], holders[first]
        return holders

    @property
    def period(self) -> int:
        """The steps after which each tensor has its first memory again."""
        holders = start = {x: x for pair in self.swaps for x in pair}
        return next(n for n in count(1) if (holders := self.traded(holders)) == start)


def _restrict(kernel: loop.Kernel, name: str, start: Index, extent: Index) -> None:
    """Has a loop of the kernel's grid take only some of its iterations."""
    kernel.grid = loop.pairs(loop.by_name(kernel.grid) | {name: extent})
    for nest in kernel.nests():
        restrict(nest, name, start, extent)
