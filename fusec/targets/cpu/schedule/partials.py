"""Totals that are kept in memory: the nests that start, finish and combine them."""

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    variable,
)
from fusec.dialects.scalar import ScalarBuilder
from fusec.dialects.tensors import spec_of
from fusec.lowering.totals import Total


@dataclass
class Partials:
    """`count` partial results for each of `size` elements of `result`, from `start` on."""

    total: Total
    count: Index
    result: SSAValue
    start: Index
    size: Index
    buffers: list[SSAValue]


def starting_nest(
    total: Total, buffers: Sequence[SSAValue], at: Index, loops: dict[str, Index]
) -> loop.Nest:
    nest = loop.Nest.make(loops=loop.pairs(loops))
    scalars = ScalarBuilder(nest.body)
    for part, buffer in zip(total.start(scalars), buffers, strict=True):
        scalars.insert(loop.Store.make([part.value, buffer], at=at))
    return nest


def finishing_nest(
    total: Total, buffers: Sequence[SSAValue], at: Index, loops: dict[str, Index], op: loop.Reduce
) -> loop.Nest:
    nest = loop.Nest.make(loops=loop.pairs(loops))
    scalars = ScalarBuilder(nest.body)
    result = total.rounded(total.finish(total.load(scalars, buffers, at)), op.buffer)
    scalars.insert(loop.Store.make([result.value, op.buffer], at=op.at))
    return nest


def combining_kernel(symbol: str, partials: Partials) -> loop.Kernel:
    total, spec = partials.total, spec_of(partials.result)
    kernel = loop.new_kernel(symbol, [*total.parts, spec.dtype])
    extents = {name: n for name, n in (("o.0", partials.count), ("o.1", partials.size)) if n != 1}
    slot, element = (variable(name) if name in extents else 0 for name in ("o.0", "o.1"))
    kernel.grid = loop.pairs(extents)
    nest = loop.Nest.make(loops=kernel.grid)
    kernel.body.add_op(nest)
    *buffers, result = kernel.body.args
    scalars = ScalarBuilder(nest.body)
    term = total.finish(total.load(scalars, buffers, slot * partials.size + element))
    at = partials.start + element
    scalars.insert(loop.Reduce.make([term.value, result], at=at, **total.params))
    return kernel
