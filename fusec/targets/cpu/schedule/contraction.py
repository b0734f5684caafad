"""What the schedule asks of a nest that is a contraction: its loops, operands and strides."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from fusec.costs import CostModel, costs_of
from fusec.dialects import lanewise, loop
from fusec.dialects.dots import DOTS
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.function import estimate
from fusec.dialects.index import (
    Index,
    calls,
    ceildiv,
    coefficient,
    dot,
    exact_quotient,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.op import Op
from fusec.dialects.ranges import without_short_runs
from fusec.dialects.target import MEMORY
from fusec.dialects.tensors import dense_strides
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import producers_of
from fusec.targets.cpu.schedule.channelwise import sliding_height
from fusec.targets.cpu.schedule.dots import DOT_COLUMNS, can_take_dots, dot_rows
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height
from fusec.targets.cpu.schedule.transposing import MEMBER

LOAD, HALF = "load", "half"
"""With `MEMBER`, these count a step's terms: the loads of a run, and the halves of their bytes."""
STEP_START: dict[str, Index] = dict.fromkeys((LOAD, HALF, MEMBER), 0)


def _operands_of(value: SSAValue) -> tuple[SSAValue, ...]:
    assert isinstance(value.owner, Operation)
    return tuple(value.owner.operands)


class Run(NamedTuple):
    """The parts of a term that is `(product + start) * (row_scale * scale)`."""

    product: SSAValue
    start: SSAValue | None
    row_scale: SSAValue
    scale: SSAValue


@dataclass
class Contraction:
    """A nest that ends with a `loop.reduce` that has `lanes`. Its last loop is the columns."""

    nest: loop.Nest
    reduce: loop.Reduce
    step: int = 1
    """The terms in one step of the last reduction loop, which `group_terms` may raise."""

    def __post_init__(self) -> None:
        load, axis = self.panel_load, self.last_term
        steps = [_first_step(load.at, name) for name in (self.columns, axis)] if load else []
        self.is_interleaved = self.group > 1 and steps == [self.group, 1]
        """If true, the groups of neighbouring columns follow each other in memory."""
        self.is_packed = self.is_interleaved or self.reduction_step == self.lanes
        self.is_transposed = not self.is_packed and self.reduction_step == 1 != self.column_step
        """If true, the second operand is contiguous along its terms, and not its columns."""
        ops = producers_of(self.product.operands[1])
        halves = (call for op in ops if isinstance(op, loop.Position) for call in calls(op.at))
        self.loaded_terms = self.group * (2 if any(axis in x.names for x in halves) else 1)
        """The terms of a column that one load gives. They are twice as many for nibbles."""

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
    def last_term(self) -> str:
        return list(self.nest.extents)[-2]

    @property
    def group(self) -> int:
        """The terms that one instruction multiplies in each lane."""
        return DOTS[self.reduce.dot].group if self.reduce.dot else 1

    @property
    def work(self) -> Index:
        """The operations that take as long as this nest. Few rows wait for the second operand."""
        extents, load = self.nest.extents, self.panel_load
        operations = ceildiv(product(extents.values()), self.group)
        if load is None or load.is_local:
            return operations
        size = product(n for name, n in extents.items() if not self.reuses_panel_along(name))
        words = size * (self.panel_type.bits * self.group) // (32 * self.loaded_terms)
        return operations + words * costs_of(self.nest).balance(MEMORY)

    @property
    def run(self) -> Run | None:
        """The parts of a term, if integer products are added to floats."""
        term, kind = self.reduce.operands[0], self.reduce.dot
        if not kind or DOTS[kind].accumulator is Accumulator.of(self.reduce).dtype:
            return None
        (total,), (row_scale, scale) = map(_operands_of, _operands_of(term))
        if not isinstance(total.owner, arith.AddiOp):
            return Run(total, None, row_scale, scale)
        products, once = _operands_of(total)
        return Run(products, _operands_of(once)[1], row_scale, scale)

    @property
    def product(self) -> Operation:
        op = (run.product if (run := self.run) else self.reduce.operands[0]).owner
        assert isinstance(op, Operation)
        return op

    def factor(self, operand: int) -> SSAValue:
        """Returns an operand in the type that it is multiplied in."""
        value = self.product.operands[operand]
        return _operands_of(value)[0] if self.reduce.dot else value

    def load_of(self, operand: int) -> loop.Load | None:
        ops = producers_of(self.product.operands[operand])
        return next((op for op in ops if isinstance(op, loop.Load)), None)

    def plain_load(self, operand: int) -> loop.Load | None:
        """Returns an operand's load, if no more is done to it than to widen it."""
        op = self.product.operands[operand].owner
        while isinstance(op, arith.ExtFOp | lanewise.Convert):
            op = op.operands[0].owner
        return op if isinstance(op, loop.Load) else None

    @property
    def panel_type(self) -> DType:
        """The type in which the second operand is stored."""
        load = self.panel_load
        return loop.element_of(load.buffer) if load else Accumulator.of(self.reduce).dtype

    @property
    def widens_panels(self) -> bool:
        """If true, a packed operand must be widened before any instruction can multiply it."""
        is_narrow = self.panel_type.bits < Accumulator.of(self.reduce).dtype.bits
        return is_narrow and self.is_packed and not self.reduce.dot and not self.is_channelwise

    @property
    def block_type(self) -> DType:
        """The type in which a block of the second operand is packed into a local."""
        return Accumulator.of(self.reduce).dtype if self.widens_panels else self.panel_type

    def group_terms(self) -> None:
        """Has the last reduction loop take a run of terms, or all those of a load, in each step."""
        axis, extents = self.last_term, self.nest.extents
        step = extents[axis] if self.run else self.loaded_terms
        if not isinstance(step, int):
            raise FusecError("a run of integer products needs a fixed length", self.nest.location)
        self.step = step
        if self.step == 1:
            return
        count = ceildiv(extents[axis], self.step)
        is_dropped = count == 1 and len(extents.keys() - names(self.reduce.at)) > 1
        inner = {LOAD: step // self.loaded_terms, HALF: self.loaded_terms // self.group}
        inner[MEMBER] = self.group
        counters = (variable(name) * (extent > 1) for name, extent in inner.items())
        term = dot(counters, dense_strides(tuple(inner.values())))
        term += 0 if is_dropped else variable(axis) * step
        for op in (op for op in self.nest.body.ops if isinstance(op, Op)):
            if isinstance(op, loop.Load) and exact_quotient(extents[axis], self.step) is None:
                op.when += (extents[axis] - 1 - variable(axis),) * (axis in names(op.at))
            op.map_expressions(lambda x: without_short_runs(substitute(x, {axis: term}), inner))
        extents[axis] = count
        self.nest.loops = loop.pairs(
            {name: n for name, n in extents.items() if name != axis or not is_dropped}
        )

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
        load, kernel = self.plain_load(0), self.nest.parent_op()
        if load is not None and isinstance(kernel, loop.Kernel):
            is_new = any(task.text in names(load.at) for task, _ in kernel.grid[-1:])
            return load if is_new and self.columns not in names(load.at) else None
        return None

    @property
    def scattered_load(self) -> loop.Load | None:
        """The load of the first operand, if each term is in another cache line than the last."""
        if (load := self.plain_load(0)) is None or self.is_channelwise or self.run:
            return None
        step = coefficient(load.at, self.last_term) or 0
        return load if estimate(step) >= elements_per_line(load.buffer) else None

    @property
    def reduction_step(self) -> Index:
        """The stride of a panel from step to step. In a packed operand that is all its lanes."""
        load = self.panel_load
        return (load and coefficient(load.at, self.last_term)) or self.lanes * self.step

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
    def takes_dots(self) -> bool:
        """If true, the lanes run along the terms, as `dots.py` describes."""
        return self.lanes == DOT_COLUMNS and self.could_take_dots

    @property
    def could_take_dots(self) -> bool:
        if not self.is_transposed or self.is_channelwise:
            return False
        if (a := self.plain_load(0)) is None or self.plain_load(1) is None:
            return False
        suits = can_take_dots(costs_of(self.nest), Accumulator.of(self.reduce).dtype)
        return suits and coefficient(a.at, self.last_term) == self.step

    @property
    def needs_block_packing(self) -> bool:
        step = self.reduction_step
        is_near = self.is_packed or (isinstance(step, int) and abs(step) <= WIDEST_VECTOR)
        is_plain = self.plain_load(1) is not None and not self.is_channelwise and not self.run
        return is_plain and not self.takes_dots and (self.is_transposed or not is_near)

    def tallest_tile(self, costs: CostModel, grid: Collection[str]) -> int:
        lanes = costs.target.lanes(max(Accumulator.of(self.reduce).dtype.bits, 32))
        vectors = -(-self.lanes // lanes)
        if self.run:  # Each vector of integers has one of floats beside it.
            return max((costs.target.registers - 2) // (2 * vectors), 1)
        if not self.is_channelwise:
            return dot_rows(costs) if self.takes_dots else tile_height(costs, vectors)
        terms = list(self.nest.extents.values())[-2]
        return sliding_height(costs, vectors, self.row_extents(grid), terms, self.is_irregular)

    def reuses_panel_along(self, name: str) -> bool:
        ops = (op for op in producers_of(self.product.operands[1]) if isinstance(op, Op))
        return not any(name in each.names for op in ops for each in op.expressions())


def _first_step(at: Index, name: str) -> Index:
    return substitute(at, {name: 1}) - substitute(at, {name: 0})


def contractions_in(kernel: loop.Kernel) -> list[Contraction]:
    return [*filter(None, map(Contraction.of, kernel.nests()))]
