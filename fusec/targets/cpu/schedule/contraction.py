"""What the schedule asks of a nest that is a contraction: its loops, operands and strides."""

from collections.abc import Collection
from dataclasses import dataclass

from xdsl.ir import Operation, SSAValue

from fusec.costs import (
    CostModel,
    costs_of,
)
from fusec.dialects import loop
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    coefficient,
    names,
)
from fusec.dialects.op import Op
from fusec.lowering.accumulator import Accumulator
from fusec.targets.cpu.schedule.channelwise import (
    sliding_height,
)
from fusec.targets.cpu.schedule.dots import (
    DOT_COLUMNS,
    can_take_dots,
    dot_rows,
)
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height


def _backward_slice(value: SSAValue) -> list[Operation]:
    op = value.owner
    if not isinstance(op, Operation) or isinstance(op, loop.Local):
        return []
    return [*(each for operand in op.operands for each in _backward_slice(operand)), op]


@dataclass
class Contraction:
    """A nest that ends with a `loop.reduce` that has `lanes`. Its last loop is the columns."""

    nest: loop.Nest
    reduce: loop.Reduce

    @staticmethod
    def of(nest: loop.Nest) -> "Contraction | None":
        last = nest.body.last_op
        return Contraction(nest, last) if isinstance(last, loop.Reduce) and last.lanes else None

    @property
    def lanes(self) -> int:
        assert self.reduce.lanes is not None
        return self.reduce.lanes

    @property
    def columns(self) -> str:
        return list(self.nest.extents)[-1]

    @property
    def product(self) -> Operation:
        op = self.reduce.operands[0].owner
        assert isinstance(op, Operation)
        return op

    def load_of(self, operand: int) -> loop.Load | None:
        ops = _backward_slice(self.product.operands[operand])
        return next((op for op in ops if isinstance(op, loop.Load)), None)

    @property
    def panel_load(self) -> loop.Load | None:
        return self.load_of(1)

    @property
    def is_channelwise(self) -> bool:
        """If true, the first operand varies by column too."""
        load = self.load_of(0)
        return load is not None and self.columns in names(load.at)

    @property
    def is_irregular(self) -> bool:
        """If true, the first operand has no one stride along the columns, as with small groups."""
        load = self.load_of(0)
        return load is not None and coefficient(load.at, self.columns) is None

    def row_extents(self, grid: Collection[str]) -> list[Index]:
        """Returns the extent of each loop along which the second operand is reused."""
        kept, extents = names(self.reduce.at).union(grid) - {self.columns}, self.nest.extents
        return [n for name, n in extents.items() if name in kept and self.reuses_panel_along(name)]

    @property
    def streamed_load(self) -> loop.Load | None:
        """The load of the first operand in a tiled kernel, if no task rereads the last one's."""
        load, kernel = self.product.operands[0].owner, self.nest.parent_op()
        if isinstance(load, loop.Load) and isinstance(kernel, loop.Kernel):
            is_new = any(task.text in names(load.at) for task, _ in kernel.grid[-1:])
            return load if is_new and self.columns not in names(load.at) else None
        return None

    @property
    def scattered_load(self) -> loop.Load | None:
        """The load of the first operand, if each term is in another cache line than the last."""
        load, last_axis = self.product.operands[0].owner, list(self.nest.extents)[-2]
        if not isinstance(load, loop.Load) or self.is_channelwise:
            return None
        step = coefficient(load.at, last_axis) or 0
        return load if estimate(step) >= elements_per_line(load.buffer) else None

    @property
    def reduction_step(self) -> Index:
        """The stride of a panel along the reduction axis. In a packed operand it equals `lanes`."""
        load, last_axis = self.panel_load, list(self.nest.extents)[-2]
        return (load and coefficient(load.at, last_axis)) or self.lanes

    @property
    def is_packed(self) -> bool:
        return self.reduction_step == self.lanes

    @property
    def goes_by_panels(self) -> bool:
        """If true, each panel is finished before the next. Otherwise each block is."""
        return self.is_packed or self.takes_dots

    @property
    def column_step(self) -> Index:
        """The stride of a panel from column to column."""
        load = self.panel_load
        return (load and coefficient(load.at, self.columns)) or 1

    @property
    def is_transposed(self) -> bool:
        """If true, the second operand is contiguous along its terms, and not its columns."""
        return self.reduction_step == 1 and self.column_step != 1

    @property
    def takes_dots(self) -> bool:
        """If true, the lanes run along the terms, as `dots.py` describes."""
        if self.lanes != DOT_COLUMNS or not self.is_transposed or self.is_channelwise:
            return False
        a, b = (each.owner for each in self.product.operands)
        if not isinstance(a, loop.Load) or not isinstance(b, loop.Load):
            return False
        suits = can_take_dots(costs_of(self.nest), loop.element_of(a.buffer))
        return suits and coefficient(a.at, list(self.nest.extents)[-2]) == 1

    @property
    def needs_block_packing(self) -> bool:
        step, load = self.reduction_step, self.product.operands[1].owner
        is_near = isinstance(step, int) and abs(step) <= WIDEST_VECTOR
        is_plain = isinstance(load, loop.Load) and not self.is_channelwise
        return is_plain and not self.takes_dots and (self.is_transposed or not is_near)

    def tallest_tile(self, costs: CostModel, grid: Collection[str]) -> int:
        lanes = costs.target.lanes(max(Accumulator.of(self.reduce).dtype.bits, 32))
        vectors = -(-self.lanes // lanes)
        if not self.is_channelwise:
            return dot_rows(costs) if self.takes_dots else tile_height(costs, vectors)
        terms = list(self.nest.extents.values())[-2]
        return sliding_height(costs, vectors, self.row_extents(grid), terms, self.is_irregular)

    def reuses_panel_along(self, name: str) -> bool:
        ops = (op for op in _backward_slice(self.product.operands[1]) if isinstance(op, Op))
        return not any(name in each.names for op in ops for each in op.expressions())


def contractions_in(kernel: loop.Kernel) -> list[Contraction]:
    return [*filter(None, map(Contraction.of, kernel.nests()))]
