"""Turns the scatters that need no store of their own into ops that fuse with their neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from fusec.dialects.control import is_argument, is_buffer
from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Indexing, UpdateSlice, View
from fusec.dialects.graph.moves import narrowed, replaced, updated
from fusec.dialects.graph.parameters import Parameter
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Index, Indices, variable
from fusec.transforms.constants import recipe_of, value_of
from fusec.transforms.control.batches import counted
from fusec.transforms.control.bufferize import starts_long_chain
from fusec.transforms.control.chains import LONGEST_FUSED_CHAIN
from fusec.transforms.patterns import Identity, Pattern, PatternPass


def _listed_rows(op: Scatter, positions: Tensor) -> list[Index] | None:
    """Returns a few constant positions, counted from the front, if all are certainly in bounds."""
    count, length = positions.spec.size, op.spec.shape[0]
    if not isinstance(count, int) or count > LONGEST_FUSED_CHAIN:
        return None
    # A pass that looks at a weight keeps the lowered function out of the cache.
    recipe = recipe_of(positions.value)
    if recipe is None or any(isinstance(each, Parameter | Indexing) for each in recipe):
        return None
    listed: list[int] = value_of(positions.value).ravel().tolist()
    margin = length - max((at + 1 if at >= 0 else -at for at in listed), default=0)
    sizes = Sizes(function_around(op))
    if not (sizes.proves(margin) or (sizes.hinted(margin) is not None and sizes.holds(margin))):
        return None
    return [at if at >= 0 else length + at for at in listed]


class UpdateListedRows(Identity[Scatter]):
    """scatter(x, rows, [i, j]) = update_slice(update_slice(x, rows[0], i), rows[1], j)"""

    root = Scatter

    def equivalent(self, op: Scatter, *operands: Tensor) -> Tensor | None:
        x, updates, positions, *others = operands
        if others or op.combine != "replace" or (listed := _listed_rows(op, positions)) is None:
            return None
        rows = updates.reshape((len(listed), *x.shape[1:]))
        for number, at in enumerate(listed):
            x = updated(x, 0, at, narrowed(rows, 0, number, 1))
        return x


def _axis_of_lines(shape: Indices, outer: Indices, positions: Sequence[Tensor]) -> int | None:
    """Returns an axis along which each line of the tensor gets one update, in row-major order.

    `outer` is the shape that the positions broadcast to.
    """
    extents = {f"i.{axis}": size for axis, size in enumerate(outer)}
    index = tuple(0 if size == 1 else variable(name) for name, size in extents.items())
    found = [(counted(x, index, extents), n) for x, n in zip(positions, shape, strict=True)]
    wanted = [pair for pair in zip(index, outer, strict=True) if pair != (0, 1)]
    for axis in reversed(range(len(shape))):
        if [pair for pair in replaced(found, axis) if pair != (0, 1)] == wanted:
            return axis
    return None


def _may_stay_in_place(op: Scatter) -> bool:
    """Returns whether the scatter's operand may have memory that a store can take over."""
    value: SSAValue = op.operands[0]
    while isinstance(value.owner, View | UpdateSlice):
        value = value.owner.operands[0]
    if is_argument(value):
        stores = function_around(op).body.ops
        return any(isinstance(each, Assign) and each.argument is value for each in stores)
    return is_buffer(value) or isinstance(value.owner, Scatter) or starts_long_chain(op)


_COMBINES = {"add": ew.Add, "mul": ew.Mul, "max": ew.Maximum, "min": ew.Minimum}


class SelectOneInEachLine(Identity[Scatter]):
    """scatter(x, v, iota, j)[r, c] = select(c == j[r], v[r], x[r, c]), along any axis of x.

    It applies only where all of x would be written anyway.
    """

    root = Scatter

    def equivalent(self, op: Scatter, *operands: Tensor) -> Tensor | None:
        x, updates, *positions = operands
        if not 1 < x.rank == len(positions) or 0 in (*x.shape, *updates.shape):
            return None
        if updates.dtype is BOOL and op.combine != "replace":
            return None
        axis = _axis_of_lines(x.shape, updates.shape, positions)
        if axis is None or _may_stay_in_place(op):
            return None
        size, lines = x.shape[axis], replaced(x.shape, axis, 1)
        given = positions[axis].broadcast_to(updates.shape).reshape(lines)
        failed = is_outside(given, -size if given.dtype.kind == "i" else 0, size)
        if op.is_checked:
            failed.apply(Check, message=op.complaint, error="IndexError")
        chosen = select(failed, 0, from_the_front(given, size))
        new = updates.reshape(lines)
        if op.combine != "replace":
            new = x.cast(new.dtype).apply(_COMBINES[op.combine], new).cast(x.dtype)
        return select(x.positions(axis, I64).equals(chosen), new, x)


@dataclass(frozen=True)
class ExpandScatters(PatternPass):
    """Makes a scatter to a few constant rows, or to one element of each line, able to fuse."""

    name = "expand-scatters"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [UpdateListedRows(), SelectOneInEachLine()]
