"""Schedules a kernel for one thread and little data: as one tile, with lean code.

Such a kernel runs very many times, on rows that are often a few vectors long. So what a loop costs
before its first element and after its last counts as much as its speed between them.
"""

from dataclasses import dataclass

from fusec.costs import CostModel, costs_of, power_of_two_within
from fusec.dialects import loop
from fusec.dialects.index import Index, coefficient, names
from fusec.lowering.accumulator import BLOCK, Accumulator
from fusec.targets.cpu.schedule.loop_order import LoopOrder
from fusec.targets.cpu.schedule.steps import LONGEST_SHUFFLED_STEP, likeliest_step
from fusec.targets.cpu.schedule.subnests import moves_in
from fusec.targets.cpu.schedule.tile import Tiler
from fusec.targets.cpu.schedule.tile_shape import TileShape
from fusec.targets.cpu.schedule.vectorize import data_bits
from fusec.transforms.control.bounds import BoundSizes


def _widens(nest: loop.Nest) -> bool:
    return any(isinstance(op, loop.Reduce) and Accumulator.of(op).widens for op in nest.body.ops)


def _lies_apart(op: loop.Access, nest: loop.Nest, vector: str) -> bool:
    """Returns whether a vector would have to take each of the op's lanes by itself."""
    step = likeliest_step(coefficient(op.at, vector))
    is_run = isinstance(step, int) and abs(step) <= LONGEST_SHUFFLED_STEP
    return not is_run or not nest.gathered.isdisjoint(names(op.at))


@dataclass
class _RegisterOrder(LoopOrder):
    """An order in which the accumulators stay in registers, for any number of terms."""

    @property
    def is_tall(self) -> bool:
        return False


class _ScalarOrder(LoopOrder):
    """An order with no vector loop. A sum that widens adds each term to its wide accumulator."""

    def __post_init__(self) -> None:
        self.rolled, self.unrolled, self.vector = list(self.bounds), [], None

    def apply(self, nest: loop.Nest, costs: CostModel, block_rows: int = BLOCK) -> None:
        order = sorted(self.rolled, key=self.reduced.__contains__)
        nest.loops = loop.pairs({name: nest.extents[name] for name in order})


class _RegisterScalarOrder(_RegisterOrder, _ScalarOrder):
    pass


class _SerialTiler(Tiler):
    def __init__(self, kernel: loop.Kernel, bounds: BoundSizes) -> None:
        grid = loop.by_name(kernel.grid)
        super().__init__(kernel, TileShape(grid, dict(grid), False), (), (), bounds.sizes)
        self.bounds, self.costs = bounds, costs_of(kernel)

    def _length(self, extent: Index) -> int:
        """Returns a loop's typical length. One that data decides is taken to be short."""
        if not names(extent).isdisjoint(self.bounds.from_data):
            return 1
        return self.bounds.typical_number(extent)

    def _gains_from_vectors(self, nest: loop.Nest, order: LoopOrder) -> bool:
        """Returns false for a short loop whose last vector would be a slow, masked gather."""
        if (vector := order.vector) is None or order.unrolled:
            return True
        is_short = self._length(order.bounds[vector]) < BLOCK * self.costs.target.lanes(64)
        return not is_short or not any(_lies_apart(op, nest, vector) for op in moves_in(nest))

    def _order(self, nest: loop.Nest) -> LoopOrder:
        order = super()._order(nest)
        if self._gains_from_vectors(nest, order):
            kind = LoopOrder if _widens(nest) else _RegisterOrder
        else:
            kind = _ScalarOrder if _widens(nest) else _RegisterScalarOrder
        return kind(order.bounds, order.reduced, (), order.serial, order.may_unroll, order.stores)

    def fit_vectors(self, nest: loop.Nest) -> None:
        """Has a vector span several registers only if its loop typically fills it a few times."""
        if nest.vector is None:
            return
        register = self.costs.target.lanes(data_bits(nest))
        length = self._length(extent := nest.extents[nest.vector.text])
        if not isinstance(extent, int):
            nest.lanes = max(power_of_two_within(length // BLOCK), register)


def schedule_serially(kernel: loop.Kernel, bounds: BoundSizes) -> None:
    (tiler := _SerialTiler(kernel, bounds)).run()
    for nest in kernel.nests():
        tiler.fit_vectors(nest)
