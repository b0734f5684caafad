"""Lays out the locals that pass values from one nest to the next, for a whole tile."""

from collections.abc import Collection, Mapping

from fusec.dialects import loop
from fusec.dialects.index import (
    Index,
    dot,
    exact_quotient,
    minimum,
    names,
    product,
    round_up,
    variable,
)
from fusec.dialects.tensors import dense_strides
from fusec.targets.cpu.schedule.contraction import Contraction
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
    if not lanes_cross_points and (members := _group_members(local, box)):
        for op, (member, width) in members.items():
            op.at = (op.at - member) * product(bounds) + point * width + member
        local.size *= product(bounds)
        return
    if not lanes_cross_points and _has_ragged_rows(local, vectors):
        local.size, local.padded = round_up(local.size, WIDEST_VECTOR), True
    for op in accesses:
        assert isinstance(op, loop.Access)
        op.at = (
            op.at * product(bounds) + point if lanes_cross_points else point * local.size + op.at
        )
    local.size *= product(bounds)


def _group_members(
    local: loop.Local, box: Collection[str]
) -> dict[loop.Access, tuple[Index, Index]]:
    """Returns the last loop at each access and its extent, if the loop around it is always one of
    the tile's. The local is then laid out in that order, so that the two walk one run.
    """
    found: dict[loop.Access, tuple[Index, Index]] = {}
    for op in (use.operation for use in local.result.uses):
        assert isinstance(op, loop.Access)
        nest = op.parent_op()
        if not isinstance(nest, loop.Nest) or len(nest.loops) < 3 or Contraction.of(nest):
            return {}
        (group, _), (member, width) = nest.loops[-2:]
        rest = op.at - member
        if group.text not in box or member.text in names(rest) or rest == 0:
            return {}
        if exact_quotient(rest, width) is None:
            return {}
        found[op] = member, width
    return found if len({width for _, width in found.values()}) == 1 else {}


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
