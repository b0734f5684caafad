"""`x[positions] = updates` and its kin, in time that is linear in x and the updates."""

from collections.abc import Callable, Sequence

import numpy as np

from fusec.dialects import dtypes, reducers
from fusec.dialects.dtypes import BOOL, I64, Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather, Indexing
from fusec.dialects.graph.moves import taken
from fusec.dialects.graph.selection import ordered_keys
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import product
from fusec.dialects.op import FLAG, any_number, one_of, param
from fusec.dialects.reducers import Reducer
from fusec.dialects.tensors import Spec

_REDUCERS = {"add": reducers.ADD, "mul": reducers.MUL, "max": reducers.MAX, "min": reducers.MIN}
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


class Scattering(Indexing):
    """Updates are made in order, and each replaces its element or is joined to it by `combine`."""

    arity = any_number(3)
    combine = param(one_of("replace", *_REDUCERS), "replace")

    def reducer(self, dtype: DType) -> Reducer | None:
        if dtype is BOOL and self.combine != "replace":
            return reducers.OR if self.combine in ("add", "max") else reducers.AND
        return _REDUCERS.get(self.combine)

    def check_operands(self, x: Spec, updates: Spec, *positions: Spec) -> None:
        require_same(*Gather.make().infer(x, *positions), updates)

    def store(self, window: Array, *values: Array) -> None:
        updates, *positions = values
        if updates.size == 0:
            return
        at = np.broadcast_arrays(*map(self.checked, positions, window.shape))
        rows = updates.reshape((at[0].size, *updates.shape[at[0].ndim :]))
        flat = tuple(each.ravel() for each in at)
        if (reducer := self.reducer(self.operand_specs[0].dtype)) is not None:
            reducer.ufunc.at(window, flat, rows)
        else:
            window[flat] = rows


class Scatter(Scattering):
    """`(x, updates, i, j, ...)`: x, with the updates in place of `x[i, j, ...]`.

    The positions are read as a gather's are, `clamp` included, and the updates have the shape of
    that gather. It is made in place wherever x is not needed afterwards.
    """

    name = "graph.scatter"
    clamp = param(FLAG, False)

    @property
    def is_checked(self) -> bool:
        return not self.clamp

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_operands(*operands)
        return operands[:1]

    def evaluate(self, *operands: Array) -> Array:
        self.store(updated := operands[0].copy(), *operands[1:])
        return updated


class AssignAt(Scattering, Assign):
    """`(x, rows, i, j, ...)`: the store that `bufferize` makes of a scatter.

    It assigns as `graph.assign` does. The positions are vectors, and are clamped.
    """

    name = "graph.assign_at"
    traits = Assign.traits

    @property
    def is_checked(self) -> bool:
        return False

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_operands(*operands)
        if any(x.shape != operands[1].shape[:1] or x.rank != 1 for x in operands[2:]):
            raise FusecError(f"{operands[1]} needs one position for each row")
        return self._no_results()


OPS = (Scatter, AssignAt)
