"""Ops that take positions from a tensor."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates
from fusec.dialects.index import Index
from fusec.dialects.nn.labels import never_from_the_end
from fusec.frontends.torch.ops.registry import Site, converts, require


@converts("embedding")
def embedding(site: Site, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return table.apply(Gather, never_from_the_end(ids, table.shape[0]))


@converts("embedding_dense_backward")
def embedding_backward(
    site: Site, dy: Tensor, ids: Tensor, length: Index, padding: Index, by_frequency: bool
) -> Tensor:
    require(not by_frequency, "it scales by frequency")
    positions = never_from_the_end(ids, length).reshape((ids.spec.size,))
    rows = dy.widen().reshape((ids.spec.size, dy.shape[-1]))
    if padding != -1:
        rows = select(positions.equals(padding).along(0, 2), 0, rows)
    return rows.apply(ScatterAdd, positions, length=length)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype in (I32, I64) for each in given.values()), "an index is a mask")
    rest = [axis for axis in range(x.rank) if axis not in given]
    picked = x.transpose([*given, *rest]).apply(Gather, *given.values())
    # Neighbouring indices leave their axes where they stood.
    first, count = min(given), picked.rank - len(rest)
    if max(given) - first >= len(given):
        return picked
    axes = range(picked.rank)
    return picked.transpose([*axes[count : count + first], *axes[:count], *axes[count + first :]])


@converts("index_select")
def index_select(site: Site, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    require(x.rank, "its operand has rank 0")
    positions = never_from_the_end(positions, x.shape[axis]).reshape((positions.spec.size,))
    return index(site, x, [*[None] * (axis % x.rank), positions])


@converts("gather")
def gather(site: Site, x: Tensor, axis: int, positions: Tensor, *_: Any) -> Tensor:
    require(x.rank and x.rank == positions.rank, "an operand has rank 0")
    places = coordinates(never_from_the_end(positions, x.shape[axis]), axis % x.rank)
    return x.apply(Gather, *places)
