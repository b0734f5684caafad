"""Cuts a long scan into parts that blocks take side by side, in three kernels.

totals[p] = the reduction of part p
totals    = the scan of totals
part p    = its own scan, which starts from totals[p - 1]
"""

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop
from fusec.dialects.dtypes import BOOL, DType
from fusec.dialects.index import Expr, Index, ceildiv, product, variable
from fusec.dialects.scalar import ScalarBuilder, where
from fusec.lowering.accumulator import Accumulator
from fusec.lowering.calls import substitute_all
from fusec.lowering.loop_nests import backward_slice, iteration_number
from fusec.targets.cuda.schedule.nests import combining_ops

Extents = dict[str, Index]
Piece = tuple[Extents, list[loop.Nest]]


def can_cut(nest: loop.Nest) -> bool:
    """Returns whether the terms of the nest's scans can be computed without its effects."""
    scans, stored = combining_ops(nest), set()
    for op in nest.body.ops:
        if isinstance(op, loop.Load) and op.buffer in stored:
            return False
        if isinstance(op, loop.Store):
            stored.add(op.buffer)
    is_chained = any(len(combining_ops(backward_slice(nest, [op])[0])) > 1 for op in scans)
    return all(isinstance(op, loop.Scan) for op in scans) and not (is_chained or nest.serial)


def cut_scan(
    nest: loop.Nest,
    setups: Sequence[loop.Nest],
    grid: Mapping[str, Index],
    length: Index,
    part: Expr,
    new_buffer: Callable[[Index, DType], SSAValue],
) -> list[Piece]:
    """Returns the grid and nests of each kernel, for parts of this `length`."""
    ((along, extent),) = (pair for pair in nest.extents.items() if pair[0] not in grid)
    shares = {part.text: ceildiv(extent, length), **grid}
    at, scans = iteration_number(shares), combining_ops(nest)
    for op in nest.body.ops:
        substitute_all(op, {along: part * length + variable(along)})
    order = {(part.text if name == along else name): None for name in nest.extents}
    nest.loops = loop.pairs({part.text: shares[part.text]} | nest.extents | {along: length})
    nest.stops = loop.pairs({along: extent - part * length})

    reducing, _ = backward_slice(nest, scans)
    loops = loop.pairs({name: shares[name] for name in order})
    joining = loop.Nest.make(location=nest.location, loops=loops)
    first_setups = [setup.clone() for setup in setups]
    totals: dict[SSAValue, SSAValue] = {}
    for scan, copy in zip(scans, combining_ops(reducing), strict=True):
        kind = Accumulator.of(scan)
        totals[scan.buffer] = buffer = new_buffer(product(shares.values()), kind.dtype)
        reduce = loop.Reduce.make([copy.operands[0], buffer], at=at, **kind.params)
        reduce.plain = reduce.running = True
        Rewriter.insert_op(reduce, InsertPoint.before(copy))
        Rewriter.erase_op(copy)
        term = loop.Load.make([buffer], scan.result_types, at=at)
        running = scan.clone({scan.operands[0]: term.result})
        joining.body.add_ops([term, running, loop.Store.make([running.result, buffer], at=at)])

    for setup in setups:
        setup.loops = loop.pairs(shares)
        for store in [op for op in setup.body.ops if isinstance(op, loop.Store)]:
            store.detach()
            scalars, neutral, when = ScalarBuilder(setup.body), store.operands[0], (part - 1,)
            previous = at - product(grid.values())
            before = loop.Load.make([totals[store.buffer]], [neutral.type], at=previous, when=when)
            is_later = loop.Holds.make((), [BOOL.scalar_type], when=when)
            values = scalars.insert(is_later).result, scalars.insert(before).result, neutral
            store.operands[0] = where(*map(scalars.wrap, values)).value
            scalars.insert(store)
    return [(shares, [reducing]), (dict(grid), [*first_setups, joining]), (shares, [*setups, nest])]
