"""`x[positions] = updates` and its kin, in time that is linear in x and the updates."""

from collections.abc import Callable, Sequence

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import taken
from fusec.dialects.graph.selection import ordered_keys
from fusec.dialects.index import product
from fusec.dialects.op import any_number, one_of, param
from fusec.dialects.tensors import Spec

Combine = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes a matrix, the row that each update goes to, and a matrix of updates."""


def scattered(x: Tensor, at: Sequence[Tensor], updates: Tensor, combine: Combine) -> Tensor:
    """The positions index the leading axes, and broadcast to those of the updates."""
    lead, rest = x.shape[: len(at)], x.shape[len(at) :]
    outer = updates.shape[: updates.rank - len(rest)]
    if updates.spec.size == 0:
        return x
    # Gathering the rows' numbers checks the positions, and counts negative ones from the end.
    numbers = x.builder.iota(product(lead)).reshape(lead)
    targets = (numbers.apply(Gather, *at) if at else numbers).broadcast_to(outer)
    rows = x.reshape((product(lead), product(rest)))
    updates = updates.reshape((product(outer), product(rest)))
    return combine(rows, targets.reshape([product(outer)]), updates).reshape(x.shape)


def added(rows: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    wide = rows.cast(I64) if rows.dtype is BOOL else rows.widen()
    # Subtracting 0.0 leaves -0.0 as it is, in the rows that get nothing.
    totals = (-updates.cast(wide.dtype)).apply(ScatterAdd, targets, length=rows.shape[0])
    return (wide - totals).cast(rows.dtype)


def written(rows: Tensor, writers: Tensor, updates: Tensor) -> Tensor:
    """`writers` has, for each row, the number of the update that replaces it, or -1."""
    return select(writers.along(0, 2) < 0, rows, taken(updates, 0, writers, clamp=True))


def overwritten(rows: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """Of the updates for one row, the last stays."""
    numbers = targets.positions(0, I64) + 1
    last = numbers.apply(ScatterAdd, targets, length=rows.shape[0], greatest=True)
    return written(rows, last - 1, updates)


def raised(rows: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """The maximum. It is taken of unsigned keys, as a scatter starts from zeros."""
    if rows.dtype is BOOL:
        return added(rows, targets, updates)
    own, keys = ordered_keys(rows), ordered_keys(updates)
    least, greatest = keys.dtype.limits
    unsigned = (keys ^ least).bitcast(dtypes.BY_NAME[f"ui{keys.dtype.bits}"])
    best = unsigned.apply(ScatterAdd, targets, length=rows.shape[0], greatest=True)
    value = best = best.bitcast(keys.dtype) ^ least
    if rows.dtype.is_float:
        value = select(best < 0, best ^ greatest, best).bitcast(rows.dtype.working)
    return select(best > own, value.cast(rows.dtype), rows)


def lowered(rows: Tensor, targets: Tensor, updates: Tensor) -> Tensor:
    """The minimum."""
    reverse = Tensor.__neg__ if rows.dtype.is_float else Tensor.__invert__
    return reverse(raised(reverse(rows), targets, reverse(updates)))


COMBINES: dict[str, Combine] = {"replace": overwritten, "add": added, "max": raised, "min": lowered}


class Scatter(Composite):
    """`(x, updates, i, j, ...)`: x, with the updates in place of `x[i, j, ...]`.

    The positions broadcast together, and are checked as a gather's are. The updates have that
    gather's shape, and are made in order. `combine` may also be "add", "max" or "min".
    """

    name = "graph.scatter"
    arity = any_number(3)
    combine = param(one_of(*COMBINES), "replace")

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, updates, *positions = operands
        require_same(*Gather.make().infer(x, *positions), updates)
        return [x]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        x, updates, *positions = operands
        return [scattered(x, positions, updates, COMBINES[self.combine])]


OPS = (Scatter,)
