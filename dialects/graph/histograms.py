"""Histograms: the bin of each element, and the total of each bin."""

from fusec.dialects.dtypes import F64, I32, I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import narrowed, picked
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import Index, ceildiv

PARTS = 8
"""The parts of the data that have totals of their own, so that threads can share the work."""
MOST_PRIVATE_BINS = 1 << 12
"""The most bins whose copies for all the parts are negligible."""


def even_bins(x: Tensor, edges: Tensor) -> Tensor:
    """Returns each element's bin. The edges are even but for rounding, so one of them decides."""
    count = edges.shape[0] - 1
    low, high = (picked(edges, 0, at).cast(F64) for at in (0, count))
    position = ((x.cast(F64) - low) / (high - low) * count).apply(ew.Round)
    nearest = position.cast(I32 if isinstance(count, int) and count < 1 << 30 else I64)
    return nearest - (x < edges.apply(Gather, nearest, clamp=True)).cast(nearest.dtype)


def bin_totals(terms: Tensor, bins: Tensor, is_counted: Tensor, count: Index) -> Tensor:
    """Returns the sum of the terms in each bin. A bin past either end stands for that end."""
    parts = PARTS if isinstance(count, int) and count <= MOST_PRIVATE_BINS else 1
    (length,) = bins.shape
    width = ceildiv(length, parts)
    # A spare bin takes the rest. Behind a barrier, the bins are found a vector at a time.
    bins = select(is_counted, bins.apply(ew.Minimum, count - 1).apply(ew.Maximum, 0), count)
    bins = bins.apply(Barrier)
    bins, terms = (
        x.pad_last(parts * width - length, padding).reshape((parts, width))
        for x, padding in ((bins, count), (terms, 0))
    )
    totals = terms.builder.fill(0, terms.dtype, (parts, count + 1))
    places = totals.positions(0, I64), bins
    totals = totals.apply(Scatter, terms, *places, combine="add", unchecked=True)
    return narrowed(totals, 1, 0, count).sum([0])
