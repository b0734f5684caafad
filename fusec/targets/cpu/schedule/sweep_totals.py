"""Adds up a sweep's reductions from block to block, in wide locals."""

from xdsl.ir import SSAValue

from fusec.dialects import loop, reducers
from fusec.dialects.dtypes import DType
from fusec.dialects.graph.blockwise import shifted_exp
from fusec.dialects.index import Index, product
from fusec.dialects.ranges import Conditions
from fusec.dialects.scalar import Scalar, ScalarBuilder
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.loop_nests import iteration_number
from fusec.targets.cpu.schedule.subnests import kernel_of


def load(
    scalars: ScalarBuilder, buffer: SSAValue, at: Index, dtype: DType, when: Conditions = ()
) -> Scalar:
    op = loop.Load.make([buffer], [dtype.scalar_type], at=at, when=when)
    return scalars.wrap(scalars.insert(op).result, dtype)


class Total:
    """The total of a reduction along a swept nest. It has an element for each step of `kept`."""

    def __init__(self, op: loop.Reduce, nest: loop.Nest, factor: SSAValue | None) -> None:
        kernel = kernel_of(nest)
        self.op, self.accumulator = op, Accumulator.of(op)
        self.kept = {name: n for name, n in nest.extents.items() if name != str(nest.swept)}
        inner = {name: n for name, n in self.kept.items() if name not in loop.by_name(kernel.grid)}
        self.size, self.at = product(inner.values()), iteration_number(inner)
        self.locals = [loop.add_local(kernel, self.size, part) for part in self.accumulator.parts]
        self.is_running = op.online and op.reducer is reducers.MAX
        self.factor = (
            loop.add_local(kernel, 1, self.accumulator.dtype) if self.is_running else factor
        )
        """The local that holds what the latest block's maximum does to the online sums."""

    def nest(self) -> tuple[loop.Nest, ScalarBuilder]:
        """Returns an empty nest over the total's elements, and a builder for its body."""
        nest = loop.Nest.make(location=self.op.location, loops=loop.pairs(self.kept))
        return nest, ScalarBuilder(nest.body)

    def absorb(self, term: Scalar) -> Scalar:
        """Adds a block's or a part's result, and returns the new value of the first local."""
        scalars, accumulator = term.builder, self.accumulator
        old = accumulator.load(scalars, self.locals, self.at)
        if self.op.online and not self.is_running:
            assert self.factor is not None
            factor = load(scalars, self.factor, 0, accumulator.dtype)
            old = [part * factor.cast(part.dtype) for part in old]
        new = accumulator.absorb(old, term)
        for part, local in zip(new, self.locals, strict=True):
            scalars.insert(loop.Store.make([part.value, local], at=self.at))
        if self.is_running:
            assert self.factor is not None
            factor = shifted_exp(old[0], new[0], only_finite=True)
            scalars.insert(loop.Store.make([factor.value, self.factor], at=0))
            scalars.insert(loop.Store.make([new[0].value, self.op.buffer], at=self.op.at))
        return new[0]
