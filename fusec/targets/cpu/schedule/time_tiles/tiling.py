"""The pass that tiles loops across their steps: which loops, and along which axes.

It gains in two ways. A grid that outgrows a cache is fetched once for a block of steps, and threads
wait for each other twice in a block, and not after each statement. Every element is computed once,
by the same ops from the same operands, so the results are the plain loop's.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import count

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import host, loop
from fusec.dialects.control import LOOPS, host_ops, is_zero_trip_guard, known_value
from fusec.dialects.function import estimate, functions
from fusec.dialects.graph.control import Bind
from fusec.dialects.index import (
    Expr,
    Index,
    Indices,
    maximum,
    minimum,
    names,
    substitute,
    variable,
)
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import calls_by_kernel, kernels, size_arguments
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.time_tiles.blocks import BlockLoop
from fusec.targets.cpu.schedule.time_tiles.builder import TileBuilder
from fusec.targets.cpu.schedule.time_tiles.geometry import (
    Load,
    breadth,
    choose_geometry,
    least_width,
    overflow,
    sharing_margin,
)
from fusec.targets.cpu.schedule.time_tiles.places import shape_in_memory, split_coalesced_loops
from fusec.targets.cpu.schedule.time_tiles.skews import Skew, touches_of
from fusec.targets.cpu.schedule.time_tiles.steps import Stage, Step
from fusec.targets.cpu.schedule.work import estimate_work
from fusec.transforms import remarks
from fusec.transforms.control.bounds import BoundSizes, loops_around
from fusec.transforms.control.facts import Facts
from fusec.transforms.patterns import Refusal

_COUNTER = variable("_counter.0")


class _LoopTiler:
    def __init__(self, op: scf.ForOp, bounds: BoundSizes) -> None:
        self.op, self.bounds, self.sizes, self.costs = op, bounds, bounds.sizes, costs_of(op)
        self.typical = bounds.typical_number
        self.before: list[Operation] = []
        """The ops that name sizes for the tiles."""
        self.tests: list[Index] = []
        """What the host must find to be at least 0, or else it runs the plain loop."""

    def _new_name(self, stem: str) -> Expr:
        name = next(x for n in count() if (x := f"{stem}{n}") not in self.bounds.taken)
        self.bounds.taken.add(name)
        return variable(name)

    def _define(self, stem: str, value: Index) -> Index:
        if isinstance(value, int):
            return value
        self.before.append(op := host.Define.make(size=self._new_name(f"_{stem}"), value=value))
        return op.size

    def _decide(self, margin: Index) -> bool | None:
        """Returns whether a margin is typically at least 0, or None if only the call can tell."""
        typical = self.bounds.typical(margin)
        return (
            self.sizes.at_least(typical, 0) if names(typical) <= self.sizes.hints.keys() else None
        )

    def _wish(self, margin: Index, otherwise: str) -> None:
        """Keeps the tiles to the sizes at which a margin of profit is at least 0."""
        if (holds := self._decide(margin)) is None:
            self.tests.append(margin)
        elif not holds:
            raise Refusal(otherwise)

    def _require(self, conditions: list[Index]) -> None:
        """Keeps the tiles to the sizes at which they are right."""
        facts = Facts.at(self.op, self.sizes)
        for condition in dict.fromkeys(conditions):
            if not facts.assures(condition):
                self._wish(condition, "its grid is too small, or is not walked by rows")
                self.tests.append(condition)

    def _step(self, by_symbol: dict[str, loop.Kernel]) -> Step:
        if (known_value(self.op.lb), known_value(self.op.step)) != (0, 1):
            raise Refusal("it does not count from 0 by 1")
        if (steps := known_value(self.op.ub)) is None:
            self.before.append(bind := Bind.make([self.op.ub], size=self._new_name("steps")))
            steps = bind.size
        if isinstance(steps, int) and steps < 2:
            raise Refusal("it takes a single step")
        self.bounds.typicals[_COUNTER.text] = self.bounds.typical(steps) // 2
        return Step(self.op, by_symbol, _COUNTER, steps)

    def _main_stage(self, step: Step) -> Stage:
        for stage in filter(step.is_private, step.stages):
            if not isinstance(stage.work, int) or stage.work > self.costs.operations_worth_a_nest:
                raise Refusal("every tile would have to repeat a reduction")
        grids = [x for x in step.stages if x.kernel.grid and any(map(step.is_shared, x.written))]
        if not grids:
            raise Refusal("it has no grid")
        return max(grids, key=lambda stage: self.typical(stage.work))

    def _as_one_run(self, step: Step, main: Stage, seed: SSAValue) -> Skew | None:
        """Returns the axis of elementwise steps, which walk their tensors whatever the shape."""
        flat: dict[SSAValue, Indices] = {x: (spec_of(x).size,) for x in step.memory}
        with suppress(Refusal):
            skew = Skew(step, touches_of(step, flat, self.typical)[0], flat, seed, 0, set())
            if skew.spread(2) == 0 and skew.positions[main].loop:
                return skew
        return None

    def _axes(self, step: Step, main: Stage, seed: SSAValue) -> Iterator[Skew]:
        """Yields the axes that can be tiled, the slowest first, or else says why there is none."""
        shapes = {x: shape_in_memory(x) for x in step.memory if step.is_shared(x)}
        for stage in step.stages:
            split_coalesced_loops(stage.kernel, [shapes.get(x, ()) for x in stage.tensors])
        touches, conditions = touches_of(step, shapes, self.typical)
        refusals: list[Refusal] = []
        for axis in range(rank := len(shapes[seed])):
            try:
                skew = Skew(step, touches, shapes, seed, axis, self.bounds.from_data)
            except Refusal as refusal:
                refusals.append(refusal)
                continue
            skew.conditions += conditions
            if skew.positions[main].loop:
                yield skew
        if refusals and len(refusals) == rank:
            raise refusals[0]

    def _skews(self, step: Step, load: Load) -> list[Skew]:
        """Returns the axis that threads share, and another if its rows outgrow a core's cache."""
        main = self._main_stage(step)
        seed = max(filter(step.is_shared, main.written), key=lambda x: estimate(spec_of(x).size))
        if len(shape_in_memory(seed)) > 1 and (flat := self._as_one_run(step, main, seed)):
            return [flat]
        axes = self._axes(step, main, seed)
        first = next((x for x in axes if self._decide(breadth(load, x)) is not False), None)
        if first is None:
            raise Refusal("no axis that it can be cut along is long enough for the threads")
        self._wish(breadth(load, first), "")
        has_room = [first.length - 2 * least_width(first)] * (first.spread(2) != 0)
        self._require([*first.conditions, *has_room])
        if self._decide(overflow(load, first)) is False:
            return [first]
        second = next(filter(first.crosses, axes), None)
        if second is None or self.typical(second.length) <= NEGLIGIBLE * least_width(second):
            return [first]
        has_room = [second.length - least_width(second)] * second.is_periodic
        self._require([*second.conditions, *has_room])
        return [first, second]

    def _require_gain(self, step: Step, load: Load, skew: Skew) -> None:
        """Leaves small steps to one thread, unless a block of them is worth sharing."""
        shared = load.work - self.costs.serial_operations
        margin = sharing_margin(load, skew, 2)
        if any(loops_around(self.op)) or isinstance(step.count, int):
            # A guess at the count decides, so that a new count needs no new program.
            total = load.work * self.typical(step.count)
            margin = minimum(margin, total - NEGLIGIBLE * self.costs.task_operations)
        self._wish(maximum(shared, margin), "its steps are too small to gain")

    def run(self, by_symbol: dict[str, loop.Kernel], symbol: str) -> TileBuilder:
        step = self._step(by_symbol)
        load = Load(step, self.costs)
        skews = self._skews(step, load)
        self._require_gain(step, load, skews[0])
        for op in (x for stage in step.stages for x in stage.kernel.body.ops):
            if isinstance(op, loop.Local) and _COUNTER.text in names(op.size):
                raise Refusal("it has a temporary whose size changes")

        geometry = choose_geometry(load, skews, self._define)
        tiles = TileBuilder(symbol, step, skews, geometry, self.bounds)
        tiles.build()
        taken = step.count
        if self.tests:
            margin = self._define("margin", reduce(minimum, dict.fromkeys(self.tests)))
            taken = self._define("tiled", step.count * maximum(minimum(margin + 1, 1), 0))
        Rewriter.insert_op(self.before, InsertPoint.before(self.op))
        blocks = BlockLoop(tiles)
        results = blocks.build(taken, self._new_name("_block"), load.work)
        if self.tests:
            self.op.operands = [self.op.lb, blocks.size(step.count - taken), self.op.step, *results]
        else:
            Rewriter.replace_op(self.op, [], results)
        return tiles


def _has_large_steps(op: Operation, by_symbol: dict[str, loop.Kernel], bounds: BoundSizes) -> bool:
    """Returns whether the loop's own launches may have enough work for two tiles."""
    launches = (x for x in op.regions[-1].ops if isinstance(x, host.Launch))
    calls = [(by_symbol[call.kernel], call) for launch in launches for call in launch.calls]
    work = sum(substitute(estimate_work(x.nests()), size_arguments(x, call)) for x, call in calls)
    return not bounds.is_typically_within(work, 2 * costs_of(op).operations_worth_a_nest)


def _describe(tiles: TileBuilder) -> str:
    if tiles.skews[0].spread(2) == 0 and len(tiles.skews) == 1:
        return "runs its steps on one cached tile at a time"
    return "is tiled across its steps, along " + ("one axis", "two axes")[len(tiles.skews) - 1]


def _tile_loops(function: FuncOp, module: ModuleOp, symbols: Iterator[str]) -> None:
    ops = host_ops(function.body.block)
    loops = [op for op in ops if isinstance(op, LOOPS) and not is_zero_trip_guard(op)]
    if not loops:
        return
    by_symbol, bounds = kernels(module), BoundSizes(function)
    for op in (x for x in loops if _has_large_steps(x, by_symbol, bounds)):
        if not isinstance(op, scf.ForOp):
            remarks.record_loop(op, "is not tiled across its steps, as any step may be the last")
            continue
        tiler = _LoopTiler(op, bounds)
        try:
            tiles = tiler.run(by_symbol, next(symbols))
        except Refusal as refusal:
            for unused in tiler.before:
                unused.drop_all_references()
            remarks.record_loop(op, f"is not tiled across its steps, as {refusal}")
            continue
        Rewriter.insert_op(tiles.kernel, InsertPoint.before(function))
        remarks.record_loop(op, _describe(tiles))
        remarks.record_fired("TileSteps")


@dataclass(frozen=True)
class CpuTileSteps(ModulePass):
    """Tiles each loop whose steps are stencils across those steps."""

    name = "cpu-tile-steps"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        taken, called = kernels(op), calls_by_kernel(op)
        symbols = (symbol for n in count() if (symbol := f"tiled{n}") not in taken)
        for function in functions(op):
            _tile_loops(function, op, symbols)
        for kernel in called.keys() - calls_by_kernel(op).keys():
            Rewriter.erase_op(kernel)
