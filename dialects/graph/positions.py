"""Arithmetic on the positions that a gather or a scatter takes."""

from fusec.dialects.dtypes import I64, U64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.index import Index


def is_outside(positions: Tensor, start: Index, stop: Index) -> Tensor:
    """Returns whether each integer is outside `range(start, stop)`, by one comparison."""
    offsets = (positions.cast(I64) - start).bitcast(U64)
    return offsets.apply(ew.GreaterEqual, stop - start)


def from_the_front(positions: Tensor, size: Index) -> Tensor:
    """Returns the positions as `i64`, with the negative ones counted from the end of the axis."""
    wide = positions.cast(I64)
    return select(positions < 0, wide + size, wide)


def unsigned(positions: Tensor) -> Tensor:
    """Returns the positions as `u64`. A negative one is then out of bounds, not from the end."""
    return positions.cast(I64).bitcast(U64)
