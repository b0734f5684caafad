"""Builds the nests that initialise, finish and combine accumulators that are kept in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import BlockArgument, SSAValue

from fusec.dialects import host, loop
from fusec.dialects.index import (
    Index,
    substitute,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import Spec, tensor_type
from fusec.lowering.accumulator import Accumulator


@dataclass(frozen=True)
class Partials:
    """`count` partial results for each of `size` elements of a kernel's `result`, from `start`."""

    accumulator: Accumulator
    count: Index
    result: BlockArgument
    start: Index
    size: Index

    def in_call(self, given: Mapping[str, Index]) -> "Partials":
        """Returns these partials in terms of the sizes that a call gives its kernel."""
        return replace(
            self, count=substitute(self.count, given), start=substitute(self.start, given)
        )

    def allocations(self, location: LocationAttr) -> list[host.Alloc]:
        specs = (Spec((self.count, self.size), part) for part in self.accumulator.parts)
        return [
            host.Alloc.make((), [tensor_type(x)], location, strides=(self.size, 1)) for x in specs
        ]


def starting_nest(
    accumulator: Accumulator, buffers: Sequence[SSAValue], at: Index, loops: dict[str, Index]
) -> loop.Nest:
    nest = loop.Nest.make(loops=loop.pairs(loops))
    scalars = ScalarBuilder(nest.body)
    for part, buffer in zip(accumulator.start(scalars), buffers, strict=True):
        scalars.insert(loop.Store.make([part.value, buffer], at=at))
    return nest


def finishing_nest(
    accumulator: Accumulator,
    buffers: Sequence[SSAValue],
    at: Index,
    loops: dict[str, Index],
    op: loop.Reduce,
) -> loop.Nest:
    nest = loop.Nest.make(loops=loop.pairs(loops))
    scalars = ScalarBuilder(nest.body)
    result = accumulator.rounded(
        accumulator.finish(accumulator.load(scalars, buffers, at)), op.buffer
    )
    scalars.insert(loop.Store.make([result.value, op.buffer], at=op.at))
    return nest


def combining_kernel(symbol: str, partials: Partials) -> loop.Kernel:
    accumulator = partials.accumulator
    kernel = loop.new_kernel(symbol, [*accumulator.parts, loop.element_of(partials.result)])
    extents = {name: n for name, n in (("o.0", partials.count), ("o.1", partials.size)) if n != 1}
    slot, element = (variable(name) if name in extents else 0 for name in ("o.0", "o.1"))
    kernel.grid = loop.pairs(extents)
    nest = loop.Nest.make(loops=kernel.grid)
    kernel.body.add_op(nest)
    *buffers, result = kernel.body.args
    scalars = ScalarBuilder(nest.body)
    term = accumulator.finish(accumulator.load(scalars, buffers, slot * partials.size + element))
    at = partials.start + element
    scalars.insert(loop.Reduce.make([term.value, result], at=at, **accumulator.params))
    return kernel
