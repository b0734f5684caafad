"""Lays out the locals that pass values from one nest to the next, for a whole tile."""

from collections.abc import Mapping

from fusec.dialects import loop
from fusec.dialects.index import (
    dot,
    exact_quotient,
    minimum,
    product,
    round_up,
    variable,
)
from fusec.dialects.tensors import dense_strides
from fusec.targets.cpu.schedule.limits import (
    WIDEST_VECTOR,
)
from fusec.targets.cpu.schedule.tile_shape import TileShape


def widen_local(
    local: loop.Local, shape: TileShape, vectors: Mapping[loop.Nest, str | None]
) -> None:
    """Gives each point of the tile its own part, with neighbouring lanes side by side."""
    accesses = [use.operation for use in local.result.uses]
    box = {axis: size for axis in shape.extents if (size := shape.tile[axis]) != 1}
    bounds = tuple(minimum(size, shape.extents[axis]) for axis, size in box.items())
    point = dot(map(variable, box), dense_strides(bounds))
    nests = [nest for op in accesses if isinstance(nest := op.parent_op(), loop.Nest)]
    lanes_cross_points = all(vectors[nest] in box for nest in nests)
    if not lanes_cross_points and _has_ragged_rows(local, vectors):
        local.size, local.padded = round_up(local.size, WIDEST_VECTOR), True
    for op in accesses:
        assert isinstance(op, loop.Access)
        op.at = (
            op.at * product(bounds) + point if lanes_cross_points else point * local.size + op.at
        )
    local.size *= product(bounds)


def _has_ragged_rows(local: loop.Local, vectors: Mapping[loop.Nest, str | None]) -> bool:
    """Returns whether vector loops fill the local as a row that ends with a slow masked store."""
    for op in (use.operation for use in local.result.uses):
        assert isinstance(op, loop.Access)
        if not isinstance(op, loop.Load):
            nest = op.parent_op()
            if not isinstance(nest, loop.Nest) or (vector := vectors[nest]) is None:
                return False
            if (op.at, nest.extents[vector]) != (variable(vector), local.size):
                return False
    return exact_quotient(local.size, WIDEST_VECTOR) is None
