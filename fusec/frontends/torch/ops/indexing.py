"""Ops that take positions from a tensor, and the sorts that give them."""

import math
from collections.abc import Sequence
from typing import Any

from fusec.dialects import reducers
from fusec.dialects.dtypes import BOOL, F32, F64, I32, I64, U8, U64
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.builder import Operand, Tensor, select
from fusec.dialects.graph.elementwise import GreaterEqual, Maximum, Minimum
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates, narrowed, replaced
from fusec.dialects.graph.positions import unsigned
from fusec.dialects.graph.selection import TopK
from fusec.dialects.index import Index
from fusec.frontends.torch.ops.registry import Site, converts, require

_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


@converts("embedding")
def embedding(site: Site, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return table.apply(Gather, unsigned(ids))


@converts("embedding_dense_backward")
def embedding_backward(
    site: Site, dy: Tensor, ids: Tensor, length: Index, padding: Index, by_frequency: bool
) -> Tensor:
    require(not by_frequency, "it scales by frequency")
    positions = unsigned(ids).reshape((ids.spec.size,))
    rows = dy.widen().reshape((ids.spec.size, dy.shape[-1]))
    if padding != -1:
        rows = select(positions.equals(padding).along(0, 2), 0, rows)
    return rows.apply(ScatterAdd, positions, length=length)


def _indexed(x: Tensor, indices: Sequence[Tensor | None]) -> Indexed:
    given = {axis: each for axis, each in enumerate(indices) if each is not None}
    require(all(each.dtype in (I32, I64, U64) for each in given.values()), "an index is a mask")
    return Indexed(x, given)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(site: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return _indexed(x, indices).gather()


def _put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, combine: str) -> Tensor:
    require(values.dtype is x.dtype, "its values have another type")
    if combine in ("add", "mul"):  # A sum in 16 bits would stop growing at 256 or 2,048.
        x, values = x.widen(), values.widen()
    return _indexed(x, indices).scatter(values, combine=combine)


@converts("index_put", "_unsafe_index_put")
def index_put(
    site: Site, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool
) -> Tensor:
    return _put(x, indices, values, "add" if accumulates else "replace")


def _reduce_at(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, reduction: str, includes_self: bool
) -> Tensor:
    """Returns x with the values reduced into it. An element that gets none stays as it is."""
    require(reduction in _COMBINES, f"it reduces by {reduction}")
    require(x.dtype is not BOOL, "it reduces bools")
    combine, x, values = _COMBINES[reduction], x.widen(), values.widen()
    if not includes_self:
        x = _put(x, indices, x.like(reducers.BY_NAME[combine].identity(x.dtype)), "replace")
    totals = _put(x, indices, values, combine)
    if reduction != "mean":
        return totals
    require(x.dtype.is_float, "it takes a mean of integers")
    start = x.builder.fill(includes_self, x.dtype, x.shape)
    return totals / _put(start, indices, x.like(1), "add").apply(Maximum, 1)


def _along(x: Tensor, axis: int, positions: Tensor) -> list[Tensor | None]:
    require(x.rank and positions.rank < 2, "an operand has an unusual rank")
    return [*[None] * (axis % x.rank), positions.reshape((positions.spec.size,))]


def _of_rows(x: Tensor, axis: int, positions: Tensor, rows: Tensor) -> list[Tensor | None]:
    require(x.rank, "its operand has rank 0")
    require(positions.dtype in (I32, I64), "its positions are not integers")
    require(rows.shape == replaced(x.shape, axis, positions.spec.size), "its rows do not fit")
    return _along(x, axis, unsigned(positions))


@converts("index_copy")
def index_copy(site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor) -> Tensor:
    require(positions.dtype is I64, "its positions are not int64")
    return _put(x, _of_rows(x, axis, positions, rows), rows, "replace")


@converts("index_add")
def index_add(
    site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor, alpha: Operand
) -> Tensor:
    if alpha != 1:
        require(x.dtype is not BOOL, "it scales bools")
        rows = rows * site.operand(alpha, rows.dtype)
    return _put(x, _of_rows(x, axis, positions, rows), rows, "add")


@converts("index_reduce")
def index_reduce(
    site: Site, x: Tensor, axis: int, positions: Tensor, rows: Tensor, reduction: str, own: bool
) -> Tensor:
    require(reduction != "sum", "torch refuses a sum")
    return _reduce_at(x, _of_rows(x, axis, positions, rows), rows, reduction, own)


@converts("index_fill.int_Scalar|int_Tensor")
def index_fill(site: Site, x: Tensor, axis: int, positions: Tensor, value: Operand) -> Tensor:
    require(positions.dtype is I64, "its positions are not int64")
    filler = value if isinstance(value, Tensor) else site.operand(value, x.dtype)
    return _put(x, _along(x, axis, positions), filler, "replace")


def _elements(
    site: Site, x: Tensor, axis: int, positions: Tensor, values: Operand
) -> tuple[list[Tensor], Tensor]:
    """Returns the coordinates and the updates of a scatter along an axis."""
    require(x.rank and x.rank == positions.rank, "an operand has rank 0")
    places = coordinates(unsigned(positions), axis % x.rank)
    if isinstance(values, Tensor):
        return places, values.slice([0] * x.rank, positions.shape)
    return places, site.operand(values, x.dtype)


@converts("scatter.src|value|reduce|value_reduce")
def scatter(
    site: Site, x: Tensor, axis: int, positions: Tensor, values: Operand, reduction: str = "replace"
) -> Tensor:
    combine = "mul" if reduction == "multiply" else reduction
    return _put(x, *_elements(site, x, axis, positions, values), combine)


@converts("scatter_add")
def scatter_add(site: Site, x: Tensor, axis: int, positions: Tensor, values: Tensor) -> Tensor:
    return scatter(site, x, axis, positions, values, "add")


@converts("scatter_reduce.two")
def scatter_reduce(
    site: Site, x: Tensor, axis: int, positions: Tensor, values: Tensor, reduction: str, own: bool
) -> Tensor:
    return _reduce_at(x, *_elements(site, x, axis, positions, values), reduction, own)


@converts("index_select")
def index_select(site: Site, x: Tensor, axis: int, positions: Tensor) -> Tensor:
    require(x.rank, "its operand has rank 0")
    positions = unsigned(positions).reshape((positions.spec.size,))
    return index(site, x, [*[None] * (axis % x.rank), positions])


@converts("gather")
def gather(site: Site, x: Tensor, axis: int, positions: Tensor, *_: Any) -> Tensor:
    require(x.rank and x.rank == positions.rank, "an operand has rank 0")
    places = coordinates(unsigned(positions), axis % x.rank)
    return x.apply(Gather, *places)


@converts("histc")
def histc(site: Site, x: Tensor, bins: Index, low: Any, high: Any) -> Tensor:
    """Counts the elements in equal bins. Those outside the range go to one more, which is cut."""
    require(x.dtype in (F32, F64), "its elements are not float32 or float64")
    is_given = isinstance(low, int | float) and isinstance(high, int | float)
    require(is_given and 0 < x.dtype.round(high) - x.dtype.round(low) < math.inf, "it has no range")
    x = x.reshape((x.spec.size,))
    found = ((x - low) * bins / (x.like(high) - low)).cast(I64).apply(Minimum, bins - 1)
    is_inside = x.apply(GreaterEqual, low) & ~(x > high)
    ones = site.builder.fill(1, I64, x.shape)
    counts = ones.apply(ScatterAdd, unsigned(select(is_inside, found, bins)), length=bins + 1)
    return narrowed(counts, 0, 0, bins)


@converts("topk")
def topk(site: Site, x: Tensor, k: Index, axis: int, largest: bool, *_: Any) -> list[Tensor]:
    require(x.rank, "its operand has rank 0")
    keys = x.cast(U8) if x.dtype is BOOL else x
    return site.builder.results(TopK, keys, k=k, axis=axis, largest=largest)


@converts("sort")
def sort(site: Site, x: Tensor, axis: int, descending: bool) -> list[Tensor]:
    require(x.rank, "its operand has rank 0")
    return topk(site, x, x.shape[axis], axis, descending)


@converts("sort.stable")
def stable_sort(site: Site, x: Tensor, _: Any, axis: int, descending: bool) -> list[Tensor]:
    return sort(site, x, axis, descending)
