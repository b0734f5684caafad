"""Advanced indexing: `x[:, i, j]` and `x[:, i, j] = values`, as a gather or a scatter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.tensors import broadcast_shapes


class Indexed:
    """A tensor with positions for some of its axes, which are given in increasing order.

    A gather and a scatter take a `table` with those axes first. The positions broadcast together,
    and in the result their axes start at `first`. By default that is where the indexed axes stood
    if they are neighbours, and else the front.
    """

    def __init__(
        self, x: Tensor, positions: Mapping[int, Tensor], first: int | None = None
    ) -> None:
        self.positions = [*positions.values()]
        self.table_order = [*positions, *(axis for axis in range(x.rank) if axis not in positions)]
        self.table = x.transpose(self.table_order)
        if first is None:
            first = min(positions) if max(positions) - min(positions) < len(positions) else 0
        outer = broadcast_shapes(*(each.shape for each in self.positions))
        gathered = (*outer, *self.table.shape[len(positions) :])
        axes, count = range(len(gathered)), len(outer)
        self._order = [*axes[count : count + first], *axes[:count], *axes[count + first :]]
        self.shape = tuple(gathered[axis] for axis in self._order)
        """The shape of the result."""

    def from_rows(self, rows: Tensor) -> Tensor:
        """Returns what a gather from the table gave, with its axes in the result's order."""
        return rows.transpose(self._order)

    def to_rows(self, values: Tensor) -> Tensor:
        """Returns values that broadcast to the result, as the updates of a scatter."""
        return values.broadcast_to(self.shape).transpose(np.argsort(self._order).tolist())

    def from_table(self, table: Tensor) -> Tensor:
        """Returns a tensor whose axes are in the table's order, with them in x's order."""
        return table.transpose(np.argsort(self.table_order).tolist())

    def gather(self, **params: Any) -> Tensor:
        return self.from_rows(self.table.apply(Gather, *self.positions, **params))

    def scatter(self, values: Tensor, **params: Any) -> Tensor:
        if 0 in self.shape:
            return self.from_table(self.table)
        rows = self.to_rows(values)
        return self.from_table(self.table.apply(Scatter, rows, *self.positions, **params))
