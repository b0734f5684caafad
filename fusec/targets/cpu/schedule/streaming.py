"""Speeds up kernels whose data does not fit in the caches.

A core that waits for its hardware prefetcher gets about half the bandwidth that it could, and an
ordinary store first reads the line that it is about to overwrite. So loads are prefetched, and
results that the kernel does not read again bypass the caches. Both would slow a small problem, so
they hang on a size argument, unless every call is known to be large. Stores start to bypass the
caches later than loads are prefetched, since the next kernel would find a cached result.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from fusec.costs import (
    ELEMENT_BYTES,
    NEGLIGIBLE,
    costs_of,
    power_of_two,
)
from fusec.dialects import host, loop
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import (
    Expr,
    Index,
    calls,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.ranges import undecided
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import (
    bound_names,
    calls_by_kernel,
    changing,
    kernels,
    launch_of,
    launches,
)
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.contraction import Contraction, contractions_in
from fusec.targets.cpu.schedule.steps import likeliest_step
from fusec.targets.cpu.schedule.versioning import takes_rows_innermost
from fusec.targets.cpu.schedule.work import body_cost

LARGENESS = variable("largeness")
"""A size that is 1 if loads should be prefetched, and 2 if stores should bypass the caches too."""


class _Streamer:
    def __init__(self, kernel: loop.Kernel, largeness: Index) -> None:
        self.kernel = kernel
        self.is_large, self.is_huge = minimum(largeness, 1), largeness // 2
        self.costs = costs = costs_of(kernel)
        self.line_bytes = costs.target.line_bytes
        self.longest_step = self.line_bytes // 8
        """The longest stride at which elements of any type touch every cache line."""
        self.near_bytes = power_of_two(costs.prefetch_bytes)
        self.nests = kernel.nests()
        self.origin = dict.fromkeys(bound_names(kernel), 0)
        steps = [op.var.text for op in kernel.walk() if isinstance(op, loop.For)]
        self.tile_loops = [*loop.by_name(kernel.grid), *steps]
        self.gathered = {name for nest in self.nests for name in nest.gathered}

    def _unit_step(self, op: loop.Access, nest: loop.Nest) -> int | None:
        step = None if nest.vector is None else likeliest_step(coefficient(op.at, str(nest.vector)))
        return step if isinstance(step, int) and 0 < abs(step) <= self.longest_step else None

    def run(self) -> None:
        loaded: set[SSAValue] = set()
        leading: list[tuple[loop.Load, loop.Nest]] = []
        for nest in sorted(self.nests, key=self._is_minor):  # A minor one skips most lines.
            loads = [op for op in nest.body.ops if isinstance(op, loop.Load)]
            fresh = [op for op in loads if op.buffer not in loaded]
            leading += [(load, nest) for load in self._leading(fresh, nest)]
            loaded.update(op.buffer for op in loads)
        # What is fetched ahead must stay in the core's cache until it is used.
        if len(leading) * self.near_bytes <= self.costs.capacity(self.costs.private_level):
            for load, nest in leading:
                self._prefetch(load, nest)
        for nest in self.nests:
            for op in nest.body.ops:
                if (
                    isinstance(op, loop.Store)
                    and self._unit_step(op, nest)
                    and op.buffer not in loaded
                ):
                    # A scattered row cannot be aligned before its position has been loaded.
                    is_scattered = not self.gathered.isdisjoint(names(op.at))
                    is_cached = op.is_local or is_scattered or self._is_accumulator(op.buffer)
                    op.stream = 0 if is_cached or self._is_minor(nest) else self._streams(op, nest)

    def _streams(self, store: loop.Store, nest: loop.Nest) -> Index:
        """Returns 1 where the store should bypass the caches, and otherwise 0.

        Short runs that end inside a line do not, since the ordinary store there holds up the rest.
        """
        itemsize = loop.element_of(store.buffer).numpy.itemsize
        run = self._elements(nest, [str(nest.vector), *map(str, nest.unroll)]) * itemsize
        steps = (
            coefficient(store.at, name) for name in sorted(names(store.at) & self.origin.keys())
        )
        misfits = [
            step * itemsize % self.line_bytes
            for step in steps
            if step and estimate(step) > self.longest_step
        ]
        never_fits = any(isinstance(each, int) and each for each in misfits)
        fits = 0 if never_fits else 1 - minimum(sum(misfits), 1)
        is_long = run // (NEGLIGIBLE * 2 * self.line_bytes)  # It has a line at each end.
        combines = any(isinstance(op, loop.Combining) for op in nest.body.ops)
        if combines or nest.unroll or takes_rows_innermost(self.kernel):
            is_long = 0  # The vectoriser cannot align these.
        suits = maximum(is_long, fits)
        return 0 if 0 in (suits, self.is_huge) else minimum(self.is_huge, suits)

    def _is_minor(self, nest: loop.Nest) -> bool:
        """Returns whether the nest is negligible beside another, as one for the rows' totals is."""
        counts = {each: estimate(self._elements(each, list(each.extents))) for each in self.nests}
        return counts[nest] * NEGLIGIBLE <= max(counts.values())

    def _is_accumulator(self, buffer: SSAValue) -> bool:
        return any(isinstance(use.operation, loop.Combining) for use in buffer.uses)

    def _leading(self, loads: list[loop.Load], nest: loop.Nest) -> list[loop.Load]:
        """Returns the load that is furthest ahead in each buffer that the tiles move through."""
        leading: dict[tuple[SSAValue, object], loop.Load] = {}
        for op in sorted(
            loads, key=lambda op: (-len(op.when), estimate(substitute(op.at, self.origin)))
        ):
            used = names(op.at)
            is_reread = not nest.extents.keys() <= used | set(map(str, nest.unroll))
            if op.is_local or is_reread or not self._unit_step(op, nest) or used & self.gathered:
                continue
            if self.tile_loops and (self.tile_loops[-1] in used or self.tile_loops[0] in used):
                leading[op.buffer, op.at - substitute(op.at, self.origin)] = op
        return list(leading.values())

    def _elements(self, nest: loop.Nest, loop_names: list[str]) -> Index:
        return product(substitute(nest.extents[name], self.origin) for name in loop_names)

    def _prefetch(self, load: loop.Load, nest: loop.Nest) -> None:
        """Prefetches the next tile, or only a short way ahead if a tile is large or read once."""
        itemsize = loop.element_of(load.buffer).numpy.itemsize
        if any(coefficient(load.at, name.text) is None for name in nest.unroll):
            self._prefetch_rows(load, nest, self.near_bytes // itemsize)
            return
        if (ahead := self._rows_ahead(load, nest, self.near_bytes // itemsize)) is not None:
            self._add(nest, load, ahead, self.is_large)
            return
        if all(each is nest or len(each.extents) < len(nest.extents) for each in self.nests):
            self._add(
                nest, load, self._near(load, nest, self.near_bytes // itemsize), self.is_large
            )
            return
        distance = self.costs.tile_elements * ELEMENT_BYTES // itemsize
        tile = self._elements(nest, [name for name in nest.extents if name in names(load.at)])
        step = coefficient(load.at, self.tile_loops[-1]) or 0
        room = self.costs.capacity(self.costs.private_level)
        fits = minimum(room // itemsize // tile, 1) if step != 0 else 0
        next_tile, near = step * ceildiv(distance, tile), self._near(load, nest, distance)
        alike = (
            each
            for each in self.nests
            if (each.extents, each.vector, each.unroll) == (nest.extents, nest.vector, nest.unroll)
        )
        busiest = max(alike, key=body_cost)
        if busiest is nest or nest.transposed is not None:
            self._add(nest, load, fits * next_tile + (1 - fits) * near, self.is_large)
        else:
            self._add(busiest, load, next_tile, minimum(self.is_large, fits))
            self._add(nest, load, near, minimum(self.is_large, 1 - fits))

    def _rows_ahead(self, load: loop.Load, nest: loop.Nest, distance: int) -> Index | None:
        """Returns the offset of a later row of this tile, if its rows are long runs far apart.

        Such rows may all fall in a few sets of the cache, which then could not keep the next tile.
        """
        loops, vector = list(nest.extents), str(nest.vector)
        if nest.unroll or len(self.nests) == 1 or (place := loops.index(vector)) == 0:
            return None
        run, step = self._elements(nest, [vector]), coefficient(load.at, loops[place - 1]) or 0
        together = self._elements(nest, loops[place + 1 :])
        is_far = estimate(step) >= NEGLIGIBLE * estimate(run * together)
        if not is_far or estimate(run) < self.costs.shortest_run:
            return None
        return step * ceildiv(distance, run * together)

    def _prefetch_rows(self, load: loop.Load, nest: loop.Nest, distance: int) -> None:
        """Prefetches rows that are read together: short ones as one run, and long ones each."""
        vector, row = str(nest.vector), nest.unroll[0].text
        length, height = nest.extents[vector], nest.extents[row]
        clamped = (Expr({(call,): 1}) for call in calls(load.at))
        starts = (load.at - length * each - variable(vector) for each in clamped)
        if any(names(start).isdisjoint((row, vector)) for start in starts):
            run = substitute(load.at, {row: 0, vector: height * (variable(vector) + length)})
            is_short = minimum(distance // length, 1)
            self._add(nest, load, run - load.at + distance, minimum(self.is_large, is_short))
            for each in range(height) if isinstance(height, int) else ():
                ahead = substitute(load.at, {row: each}) - load.at + distance // height
                self._add(nest, load, ahead, minimum(self.is_large, 1 - is_short))

    def _near(self, load: loop.Load, nest: loop.Nest, distance: int) -> Index:
        vector = str(nest.vector)
        row = [name for name in nest.extents if variable(name) not in nest.unroll][-1]
        if row == vector or not (row_step := coefficient(load.at, row)):
            step = coefficient(load.at, vector) or 0
            return distance * maximum(minimum(step, 1), -1)
        # Several rows are read side by side, so what comes next is the rows below them.
        rows = self._elements(nest, [row])
        return row_step * rows * ceildiv(distance, rows * self._elements(nest, [vector]))

    def _add(self, nest: loop.Nest, load: loop.Load, ahead: Index, wanted: Index) -> None:
        if undecided((wanted - 1,), {}) is not None:
            at = load.at + ahead
            nest.body.add_op(
                loop.Prefetch.make([load.buffer], (), load.location, at=at, when=(wanted - 1,))
            )


def _prefetch_epilogue(contraction: Contraction, later: Sequence[loop.Nest]) -> None:
    """Prefetches what a contraction's epilogue will read and write, at any size."""
    nest, kept = contraction.nest, names(contraction.reduce.at)
    loops = {name: extent for name, extent in nest.extents.items() if name in kept}
    for epilogue in (each for each in later if each.extents == loops):
        if epilogue.parent is None or not epilogue.parent.is_ancestor(nest):
            continue  # It has a loop or a condition of its own.
        gathered = epilogue.gathered
        for op in epilogue.body.ops:
            if not isinstance(op, (loop.Load, loop.Store)) or op.is_local:
                continue
            is_run = coefficient(op.at, contraction.columns) == 1
            if is_run and loops.keys() <= names(op.at) and gathered.isdisjoint(names(op.at)):
                write = isinstance(op, loop.Store)
                ahead = loop.Prefetch.make([op.buffer], at=op.at, write=write, level=2)
                nest.body.insert_op_before(ahead, contraction.reduce)


def _is_freshly_tiled(kernel: loop.Kernel) -> bool:
    is_streamed = any(
        isinstance(op, loop.Prefetch) or (isinstance(op, loop.Store) and op.stream != 0)
        for op in kernel.walk()
    )
    return kernel.is_tiled and bool(kernel.nests()) and not is_streamed and not kernel.time_tiled


def _largeness(launch: host.Launch, function: FuncOp) -> Index:
    """Returns how many times, up to 2, the launch's tensors fill what the shared cache keeps."""
    touched = {operand for call in launch.calls for operand in call.operands}
    size = sum(spec_of(tensor).nbytes for tensor in touched)
    costs = costs_of(launch)
    cached = costs.capacity(costs.shared_level)
    sizes = Sizes(function)
    if sizes.hinted(size) is not None:
        return 1 + sizes.at_least(size, 2 * cached) if sizes.at_least(size, cached) else 0
    return minimum(size // cached, 2)


@dataclass(frozen=True)
class CpuStream(ModulePass):
    """Adds prefetches and cache-bypassing stores to tiled kernels, for when their data is large."""

    name = "cpu-stream"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        uses = calls_by_kernel(op)
        by_symbol = kernels(op)
        for kernel in filter(_is_freshly_tiled, by_symbol.values()):
            for last in contractions_in(kernel)[-1:]:
                nests = kernel.nests()
                _prefetch_epilogue(last, nests[nests.index(last.nest) + 1 :])
        largeness = {launch: _largeness(launch, function) for function, launch in launches(op)}
        for kernel, own in uses.items():
            given = {call: {LARGENESS.text: largeness[launch_of(call)]} for call in own}
            answers = {each[LARGENESS.text] for each in given.values()}
            if answers - {0} and _is_freshly_tiled(kernel) and not contractions_in(kernel):
                with changing(kernel, own, given.__getitem__):
                    known = next(iter(answers)) if answers in ({1}, {2}) else LARGENESS
                    _Streamer(kernel, known).run()
