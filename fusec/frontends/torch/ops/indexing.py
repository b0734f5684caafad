"""Ops that take positions from a tensor."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import I32, I64
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates, replaced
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


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Indexed:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype in (I32, I64) for each in given.values()), "an index is a mask")
    return Indexed(x, given)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _indexed(x, indices).gather()


@converts("index_put", "_unsafe_index_put")
def index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool
) -> Tensor:
    require(values.dtype is x.dtype, "its values have another type")
    return _indexed(x, indices).scatter(values, combine="add" if accumulates else "replace")


def _along(x: Tensor, axis: int, positions: Tensor) -> list[Tensor | None]:
    require(x.rank and positions.rank < 2, "an operand has an unusual rank")
    return [*[None] * (axis % x.rank), positions.reshape((positions.spec.size,))]


def _put_rows(
    site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor, adds: bool
) -> Tensor:
    require(x.rank, "its operand has rank 0")
    require(rows.shape == replaced(x.shape, axis, positions.spec.size), "its rows do not fit")
    indices = _along(x, axis, never_from_the_end(positions, x.shape[axis]))
    return index_put(site, x, indices, rows, adds)


@converts("index_copy")
def index_copy(site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor) -> Tensor:
    require(positions.dtype is I64, "its positions are not int64")
    return _put_rows(site, x, axis, positions, rows, adds=False)


@converts("index_add")
def index_add(
    site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor, alpha: Operand
) -> Tensor:
    require(positions.dtype in (I32, I64), "its positions are not integers")
    require(alpha == 1, "it scales its rows")
    return _put_rows(site, x, axis, positions, rows, adds=True)


@converts("index_fill.int_Scalar|int_Tensor")
def index_fill(site: Site, x: Tensor, axis: int, positions: Tensor, value: Operand) -> Tensor:
    require(positions.dtype is I64, "its positions are not int64")
    filler = value if isinstance(value, Tensor) else site.operand(value, x.dtype)
    return index_put(site, x, _along(x, axis, positions), filler, accumulates=False)


@converts("scatter.src|value")
def scatter(
    site: Site, x: Tensor, axis: int, positions: Tensor, values: Operand, adds: bool = False
) -> Tensor:
    require(x.rank and x.rank == positions.rank, "an operand has rank 0")
    if isinstance(values, Tensor):
        updates = values.slice([0] * x.rank, positions.shape)
    else:
        updates = site.operand(values, x.dtype)
    places = coordinates(never_from_the_end(positions, x.shape[axis]), axis % x.rank)
    return index_put(site, x, places, updates, adds)


@converts("scatter_add")
def scatter_add(site: Site, x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    return scatter(site, x, axis, positions, values, adds=True)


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
