"""Tiles a kernel whose operands lie in different orders, so that all of them are read in rows.

A square of each transposed operand is first copied into a local, and read from there by columns.
"""

from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop
from fusec.dialects.index import ceildiv, exact_quotient, variable
from fusec.lowering.calls import substitute_all
from fusec.lowering.transposed_access import transposed_loads
from fusec.targets.cuda.schedule.nests import combining_ops, item_bytes

SIDE, NARROW_SIDE = 32, 64
"""The side of a tile for elements of 4 bytes or more, and for smaller ones."""
MOST_TRANSPOSED = 4


def tile_transposes(kernel: loop.Kernel) -> None:
    nest, *others = kernel.nests()
    grid = loop.by_name(kernel.grid)
    if others or combining_ops(nest) or list(grid) != list(nest.extents):
        return
    found = {
        op: axis
        for op, axis in transposed_loads(nest, grid).items()
        if not (op.is_local or op.when)
    }
    if not found:
        return
    across, last = next(iter(found.values())), list(grid)[-1]
    loads = [op for op, axis in found.items() if axis == across][:MOST_TRANSPOSED]
    side = SIDE if max(item_bytes(op.buffer) for op in loads) >= 4 else NARROW_SIDE

    stops, inside = {}, {}
    for name in (across, last):
        origin = side * variable(f"t{name}")
        inside[name] = origin + variable(name)
        if exact_quotient(grid[name], side) is None:
            stops[name] = grid[name] - origin
    for op in nest.body.ops:
        substitute_all(op, inside)
    tiles = {
        (f"t{name}" if name in inside else name): ceildiv(extent, side if name in inside else 1)
        for name, extent in grid.items()
    }
    kernel.grid = loop.pairs(tiles)
    nest.loops, nest.stops = loop.pairs(tiles | {across: side, last: side}), loop.pairs(stops)

    loops = loop.pairs(tiles | {last: side, across: side})
    packing = loop.Nest.make(location=nest.location, loops=loops, stops=nest.stops)
    # One element of padding puts the elements of a column in different banks.
    at = variable(last) * (side + 1) + variable(across)
    for load in loads:
        local = loop.Local.make((), [load.buffer.type], load.location, size=side * (side + 1))
        Rewriter.insert_op(local, InsertPoint.before(nest))
        packing.body.add_op(copy := load.clone())
        packing.body.add_op(loop.Store.make([copy.result, local.result], (), load.location, at=at))
        load.operands, load.at = [local.result], at
    Rewriter.insert_op(packing, InsertPoint.before(nest))
