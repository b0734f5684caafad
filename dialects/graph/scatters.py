"""Scatters: `x[positions] = updates`, and the forms that combine with the old elements."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fusec.dialects import reducers
from fusec.dialects.dtypes import BOOL, Array, DType
from fusec.dialects.errors import FusecError, FusecIndexError
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.movement import Gather, Indexing
from fusec.dialects.graph.storage import Assign
from fusec.dialects.op import FLAG, INTEGER, any_number, one_of, param
from fusec.dialects.reducers import Reducer
from fusec.dialects.tensors import Spec

_REDUCERS = {"add": reducers.ADD, "mul": reducers.MUL, "max": reducers.MAX, "min": reducers.MIN}


class Scattering(Indexing):
    """Updates are made in order, and each replaces its element or is joined to it by `combine`."""

    arity: ClassVar[int | range] = any_number(3)
    combine = param(one_of("replace", *_REDUCERS), "replace")

    def reducer(self, dtype: DType) -> Reducer | None:
        if dtype is BOOL and self.combine != "replace":
            return reducers.OR if self.combine in ("add", "max") else reducers.AND
        return _REDUCERS.get(self.combine)

    def check_operands(self, x: Spec, updates: Spec, *positions: Spec) -> None:
        (rows,) = Gather.make().infer(x, *positions)
        if x.dtype.is_complex or updates.dtype.is_complex:
            require_kind("c", x, updates)
            if self.combine not in ("replace", "add"):
                raise FusecError(f"cannot combine complex numbers by '{self.combine}'")
        is_wider = np.can_cast(x.dtype.numpy, updates.dtype.numpy) and self.combine != "replace"
        require_same(Spec(rows.shape, updates.dtype) if is_wider else rows, updates)

    def checked(self, positions: Array, size: int) -> Array:
        if size == 0:
            raise FusecIndexError(self.complaint)
        if self.is_checked:
            return super().checked(positions, size)
        wrapped = positions.astype(np.int64) + size * (positions < 0)
        return np.where((wrapped < 0) | (wrapped >= size), 0, wrapped)

    def store(self, window: Array, *values: Array) -> None:
        updates, *positions = values
        if updates.size == 0:
            return
        at = np.broadcast_arrays(*map(self.checked, positions, window.shape))
        rows = updates.reshape((at[0].size, *updates.shape[at[0].ndim :]))
        flat = tuple(each.ravel() for each in at)
        if (reducer := self.reducer(self.operand_specs[1].dtype)) is not None:
            reducer.ufunc.at(window, flat, rows)
        else:
            window[flat] = rows


class Scatter(Scattering):
    """`(x, updates, i, j, ...)`: x, with the updates in place of `x[i, j, ...]`.

    The positions are read as a gather's are, and the updates have the shape of that gather. If it
    is `unchecked`, a position outside the axis raises no error, and stands for the first one.
    Updates that are combined may have a wider type than x. Each is combined in that type, and the
    result is cast to the type of x.
    """

    name = "graph.scatter"
    unchecked = param(FLAG, False)

    @property
    def is_checked(self) -> bool:
        return not self.unchecked

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        self.check_operands(*operands)
        return operands[:1]

    def evaluate(self, *operands: Array) -> Array:
        self.store(updated := operands[0].copy(), *operands[1:])
        return updated


class AssignAt(Scattering, Assign):
    """`(x, rows, i, j, ...)`: the store that `bufferize` makes of a scatter.

    It assigns as `graph.assign` does. The positions are vectors. All operands may start with the
    same `batch` axes, along which the scatters are independent. With `checks`, a position outside
    the axis is an error, which is raised once the stores have been made.
    """

    name = "graph.assign_at"
    traits = Assign.traits
    batch = param(INTEGER, 0)
    checks = param(FLAG, False)

    @property
    def is_checked(self) -> bool:
        return self.checks

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        x, rows, *positions = operands
        if self.batch < 0 or x.shape[: self.batch] != rows.shape[: self.batch]:
            raise FusecError(f"{x} and {rows} must start with the same {self.batch} axes")
        self.check_operands(*(Spec(each.shape[self.batch :], each.dtype) for each in operands))
        leading = rows.shape[: self.batch + 1]
        if any(each.shape != leading or each.rank != self.batch + 1 for each in positions):
            raise FusecError(f"{rows} needs one position for each row")
        return self._no_results()

    def store(self, window: Array, *values: Array) -> None:
        counted = np.indices(values[1].shape, sparse=True)[: self.batch]
        super().store(window, values[0], *counted, *values[1:])


OPS = (Scatter, AssignAt)
