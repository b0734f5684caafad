"""Computes a block of a swept contraction's second operand into a local, before it is multiplied.

A micro-kernel packs and prefetches only what it loads. So an operand that is masked, offset or
joined as it is read is computed once for a tile, and the rows share that.
"""

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import costs_of
from fusec.dialects import loop
from fusec.dialects.index import Index, coefficient, variable
from fusec.dialects.scalar import describe
from fusec.lowering.loop_nests import backward_slice, iteration_number
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.lines import elements_per_line
from fusec.targets.cpu.schedule.loop_order import LoopOrder
from fusec.targets.cpu.schedule.subnests import kernel_of


class StagedOperand:
    """`prepare` comes before tiling. The operand's own ops stay in the nest until `finish`."""

    def __init__(self, contraction: Contraction, across: str) -> None:
        self.contraction, self.nest = contraction, contraction.nest
        self.value = contraction.factor(1)
        self.along, self.across = str(self.nest.swept), across
        """The swept loop, and the operand's other loop within a point of the grid."""

    @staticmethod
    def of(contraction: Contraction) -> "StagedOperand | None":
        nest = contraction.nest
        inner = nest.extents.keys() - {*loop.by_name(kernel_of(nest).grid), str(nest.swept)}
        is_loaded = contraction.plain_load(1) is not None or contraction.run is not None
        return None if is_loaded or len(inner) != 1 else StagedOperand(contraction, *inner)

    def _sources(self) -> list[loop.Load]:
        """Returns the loads that go through the operand's elements."""
        loads = (op for op in self.nest.body.ops if isinstance(op, loop.Load) and not op.is_local)
        return [
            op for op in loads if coefficient(op.at, self.along) and coefficient(op.at, self.across)
        ]

    def prepare(self, block: Index) -> None:
        """Has the contraction load from the local, which lies in the order of the source."""
        dtype, width = describe(self.value.type)[0], self.nest.extents[self.across]
        local = loop.Local.make((), [loop.buffer_type(dtype)], size=0)
        self.bounds: dict[str, Index] = {self.along: block, self.across: width}
        run = width
        if any(coefficient(op.at, self.along) == 1 for op in self._sources()):
            self.bounds = {self.across: width, self.along: block}
            run = block + elements_per_line(local.result)
        (slow, count), (fast, _) = self.bounds.items()
        local.size, self.at = count * run, variable(slow) * run + variable(fast)
        # Until the kernel is tiled, the address must show the axes along which the operand changes.
        grid = loop.by_name(kernel_of(self.nest).grid)
        batch = {x: n for x, n in grid.items() if not self.contraction.reuses_panel_along(x)}
        at = self.at + iteration_number(batch) * local.size
        self.load = loop.Load.make([local.result], [dtype.scalar_type], at=at)
        (use,) = self.value.uses
        Rewriter.insert_op(self.load, InsertPoint.before(use.operation))
        use.operation.operands[use.index] = self.load.result

    def finish(self) -> None:
        """Moves the operand's ops to a nest that fills the local."""
        nest, local = self.nest, self.load.buffer.owner
        assert isinstance(local, Operation)
        Rewriter.insert_op(local, InsertPoint.at_start(kernel_of(nest).body))
        self.load.at = self.at
        store = loop.Store.make([self.value, self.load.buffer], at=self.at)
        Rewriter.insert_op(store, InsertPoint.before(self.load))
        filling, _ = backward_slice(nest, [store])
        Rewriter.erase_op(store)
        for op in reversed([*nest.body.ops]):
            if op.results and not op.results[0].uses:
                Rewriter.erase_op(op)
        staging = loop.Nest.make(
            location=nest.location, loops=loop.pairs({x: nest.extents[x] for x in self.bounds})
        )
        staging.body.add_ops([filling.body.detach_op(op) for op in [*filling.body.ops]])
        Rewriter.insert_op(staging, InsertPoint.before(nest))
        LoopOrder(self.bounds, frozenset(), {self.along}, may_unroll=False).apply(
            staging, costs_of(nest)
        )
