"""Shares a scatter of rows among threads, although the updates of each row must be made in order.

Each task *owns* the destinations whose address has one hash. It lists its own updates among a block
of positions, without a branch, and then makes those. The list also tells it which rows to prefetch.

    for block:
        for i in block:    listed[count] = i;  count += owner(positions[i]) == task
        for i in listed:   x[positions[i], :] += rows[i, :]

Each element gets the same updates in the same order, whatever the number of owners.
"""

from dataclasses import dataclass
from typing import Self

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fusec.costs import NEGLIGIBLE, CostModel, costs_of, power_of_two
from fusec.dialects import loop
from fusec.dialects.dtypes import I64, U64
from fusec.dialects.function import Sizes
from fusec.dialects.index import (
    Index,
    ceildiv,
    coefficient,
    maximum,
    minimum,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.dialects.target import MEMORY
from fusec.lowering.calls import calls_by_kernel, changing, function_of, substitute_all
from fusec.lowering.loop_nests import add_loop, backward_slice, name_value, value_of
from fusec.lowering.register import Register
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.loop_order import LoopOrder
from fusec.targets.cpu.schedule.work import estimate_work

OWNER = variable("owner")
GOLDEN_RATIO = 0x9E3779B97F4A7C15
"""The factor of Fibonacci hashing, which spreads positions at any stride evenly."""
LISTING_CYCLES = 2
"""The time that an owner takes over a position that is not its own."""


@dataclass(frozen=True)
class _RowScatter:
    nest: loop.Nest
    serial: str
    store: loop.Store
    probe: loop.Nest
    """The part of the nest that finds the rows that an update reads and writes."""

    @classmethod
    def of(cls, kernel: loop.Kernel) -> Self | None:
        """Returns the scatter, if the kernel is one whose every position moves a whole row."""
        nest = kernel.body.first_op
        if not isinstance(nest, loop.Nest) or nest.next_op is not None:
            return None
        if nest.serial is None or len(nest.loops) < 2:
            return None
        serial, *columns = nest.extents
        accesses = [op for op in nest.body.ops if isinstance(op, loop.Access)]
        stores = [op for op in accesses if isinstance(op, loop.Store)]
        if variable(serial) != nest.serial or any(isinstance(x, loop.Combining) for x in accesses):
            return None
        if not stores or len({store.at for store in stores}) > 1:
            return None
        store, stored = stores[0], {each.buffer for each in stores}
        if any(op.at != store.at for op in accesses if op.buffer in stored):
            return None
        lets = (op for op in nest.body.ops if isinstance(op, loop.Let))
        of_rows = [op for op in lets if backward_slice(nest, [op])[1].isdisjoint(columns)]
        probe, _ = backward_slice(nest, of_rows)
        is_row = (nest.gathered - probe.gathered).isdisjoint(names(store.at))
        is_run = coefficient(store.at, columns[-1]) == 1
        return cls(nest, serial, store, probe) if is_row and is_run else None

    @property
    def columns(self) -> dict[str, Index]:
        return {name: n for name, n in self.nest.extents.items() if name != self.serial}

    @property
    def row_bytes(self) -> Index:
        return product(self.columns.values()) * loop.element_of(self.store.buffer).numpy.itemsize

    def owners(self, costs: CostModel, sizes: Sizes) -> Index | None:
        """Returns the most owners whose listing is negligible beside moving rows, if several."""
        each = power_of_two(NEGLIGIBLE * costs.cycles(LISTING_CYCLES) / costs.transfer(1, MEMORY))
        count, cores = self.nest.extents[self.serial], costs.target.cores
        is_worthwhile = (
            sizes.at_least(self.row_bytes, 2 * each)
            and sizes.at_least(count, NEGLIGIBLE * cores)
            and sizes.at_least(estimate_work([self.nest]), costs.task_operations)
        )
        return maximum(minimum(self.row_bytes // each, cores), 1) if is_worthwhile else None

    def _find(self, scalars: ScalarBuilder, update: Index, suffix: str) -> dict[str, Index]:
        """Emits the search for an update's position, and returns what its names stand for."""
        renamed = {name: variable(f"{name}.{suffix}") for name in self.probe.gathered}
        given: dict[str, Index] = {**renamed, self.serial: update}
        substitute_all(body := self.probe.clone(), {**renamed})
        for op in list(body.body.ops):
            substitute_all(op, {self.serial: update})
            scalars.insert(body.body.detach_op(op))
        return given

    def _owner(self, scalars: ScalarBuilder, update: Index, owners: Index, run: int) -> Scalar:
        """Returns an update's owner. Rows that start in one `run` share it, and so their lines."""
        given = self._find(scalars, update, "listed") | dict.fromkeys(self.columns, 0)
        hashed = value_of(scalars, substitute(self.store.at, given) // run).bitcast(U64)
        return ((hashed * GOLDEN_RATIO >> 32) * value_of(scalars, owners).bitcast(U64)) >> 32

    def _prefetch(self, given: dict[str, Index]) -> None:
        """Has the loop over columns prefetch the rows that a later update will touch."""
        *_, last = self.columns
        unknown = self.nest.gathered - given.keys()
        runs = (
            op
            for op in list(self.nest.body.ops)
            if isinstance(op, loop.Load | loop.Store) and coefficient(op.at, last) == 1
        )
        for buffer, at in dict.fromkeys((op.buffer, op.at) for op in runs):
            if names(at).isdisjoint(unknown) and (ahead := substitute(at, given)) != at:
                self.nest.body.add_op(loop.Prefetch.make([buffer], at=ahead))

    def share(self, kernel: loop.Kernel, owners: Index) -> None:
        costs, nest, count = costs_of(kernel), self.nest, self.nest.extents[self.serial]
        kernel.work, kernel.grid = estimate_work([nest]), ((OWNER, owners),)
        nest.detach()
        scalars, length = ScalarBuilder(kernel.body), costs.tile_elements // 2
        listed = scalars.insert(loop.Local.make((), [loop.buffer_type(I64)], size=length)).result

        def entry(at: Index, name: str) -> Index:
            load = scalars.insert(loop.Load.make([listed], [I64.scalar_type], at=at))
            return name_value(scalars.wrap(load.result), name)

        scalars, first = (
            add_loop(scalars, "block", ceildiv(count, length)),
            variable("block") * length,
        )
        found = Register(scalars.constant(0, I64))
        inside, update = (
            add_loop(scalars, "update", minimum(first + length, count), first),
            variable("update"),
        )
        so_far = found.get(inside)
        inside.insert(
            loop.Store.make([value_of(inside, update).value, listed], at=name_value(so_far, "end"))
        )
        owner = self._owner(inside, update, owners, costs.shortest_run)
        found.set(so_far + owner.equals(value_of(inside, OWNER).bitcast(U64)).cast(I64))

        total, turn = name_value(found.get(scalars), "total"), variable("turn")
        scalars = add_loop(scalars, turn.text, total)
        later = minimum(turn + ceildiv(costs.prefetch_bytes // 2, self.row_bytes), total - 1)
        self._prefetch(self._find(scalars, entry(later, "later"), "later"))
        entry(turn, self.serial)
        nest.loops, nest.serial = loop.pairs(self.columns), None
        LoopOrder(nest.extents, frozenset(), (), may_unroll=False).apply(nest, costs)
        scalars.insert(nest)


@dataclass(frozen=True)
class CpuShareScatters(ModulePass):
    """Shares each large scatter of long rows among owners. Such a kernel needs no tiling."""

    name = "cpu-share-scatters"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        for kernel, calls in calls_by_kernel(op).items():
            if kernel.work is not None or (scatter := _RowScatter.of(kernel)) is None:
                continue
            if owners := scatter.owners(costs_of(kernel), Sizes(function_of(calls[0]))):
                with changing(kernel, calls):
                    scatter.share(kernel, owners)
