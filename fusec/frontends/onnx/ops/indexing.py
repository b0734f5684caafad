"""Ops that take positions from a tensor."""

from collections.abc import Sequence

from fusec.dialects.dtypes import BOOL, F64, I64, U64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import compaction
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.moves import coordinates, moved, picked, replaced, stacked, taken
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import product
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import axis_of, converts


@converts("Gather")
def gather(c: Context, x: Tensor, positions: Tensor, *, axis: int = 0) -> Tensor:
    axis = axis_of(x, axis)
    if positions.spec.size != 1 or (known := c.known(positions)) is None:
        return taken(x, axis, positions)
    at = known.item()
    if not isinstance(at, int) or not positions.dtype.is_integer:
        return taken(x, axis, positions)
    row = picked(x, axis, at + x.shape[axis] if at < 0 else at)
    return row.reshape(replaced(x.shape, axis, *positions.shape))


@converts("GatherElements")
def gather_elements(c: Context, x: Tensor, positions: Tensor, *, axis: int = 0) -> Tensor:
    if x.rank != positions.rank:
        raise FusecError(f"{x.spec} and its positions, {positions.spec}, differ in rank")
    return x.apply(Gather, *coordinates(positions, axis_of(x, axis)))


def _columns(c: Context, tuples: Tensor) -> list[Tensor]:
    return [picked(tuples, tuples.rank - 1, at) for at in range(c.sizes.fix(tuples.shape[-1]))]


@converts("GatherND")
def gather_nd(c: Context, x: Tensor, tuples: Tensor, *, batch_dims: int = 0) -> Tensor:
    c.sizes.match(x.shape[:batch_dims], tuples.shape[:batch_dims])
    batches = [c.iota(tuples.shape[a]).along(a, tuples.rank - 1) for a in range(batch_dims)]
    columns = _columns(c, tuples)
    if not columns:
        shape = (
            *x.shape[:batch_dims],
            *[1] * (tuples.rank - 1 - batch_dims),
            *x.shape[batch_dims:],
        )
        return x.reshape(shape).broadcast_to((*tuples.shape[:-1], *x.shape[batch_dims:]))
    return x.apply(Gather, *batches, *columns)


def _scatter(c: Context, x: Tensor, at: Sequence[Tensor], updates: Tensor, how: str) -> Tensor:
    """Returns x after `x[*at] = updates`, where the positions broadcast."""
    rest = x.shape[len(at) :]
    outer = updates.shape[: updates.rank - len(rest)]
    c.sizes.match(rest, updates.shape[len(outer) :])
    c.sizes.align(outer, *(each.shape for each in at))
    if not at:
        return picked(_scatter(c, stacked([x], 0), [c.builder.fill(0, I64)], updates, how), 0, 0)
    if how != "mean":
        combine = "replace" if how == "none" else how
        return x.apply(Scatter, updates, at[0].broadcast_to(outer), *at[1:], combine=combine)
    wide = {"f": F64, "u": U64}.get(x.dtype.kind, I64)
    totals = _scatter(c, x.cast(wide), at, updates.cast(wide), "add")
    own, new = (c.builder.fill(1, wide, each.shape) for each in (x, updates))
    counts = _scatter(c, own, at, new, "add")
    return totals.apply(ew.Div if wide.is_float else ew.FloorDiv, counts).cast(x.dtype)


@converts("ScatterElements", "Scatter")
def scatter_elements(
    c: Context,
    x: Tensor,
    positions: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: str = "none",
) -> Tensor:
    return _scatter(c, x, coordinates(positions, axis_of(x, axis)), updates, reduction)


@converts("ScatterND")
def scatter_nd(
    c: Context, x: Tensor, tuples: Tensor, updates: Tensor, *, reduction: str = "none"
) -> Tensor:
    return _scatter(c, x, _columns(c, tuples), updates, reduction)


@converts("TensorScatter")
def tensor_scatter(
    c: Context,
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Tensor:
    axis = axis_of(cache, axis)
    c.sizes.match(replaced(cache.shape, axis), replaced(update.shape, axis))
    items, places = c.iota(cache.shape[0]).along(0, 2), c.iota(update.shape[axis])
    if starts is not None:
        c.sizes.match(starts.shape, cache.shape)
        places = places + starts.along(0, 2)
    if {"linear": False, "circular": True}[mode]:
        places = places.apply(ew.Remainder, cache.shape[axis])
    return Indexed(cache, {0: items, axis: places}).scatter(moved(update, axis, 1))


@converts("ReverseSequence")
def reverse_sequence(
    c: Context, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    time, lengths = x.positions(time_axis, I64), lengths.cast(I64).along(batch_axis, x.rank)
    c.sizes.align(x.shape, lengths.shape)
    sources = select(time < lengths, lengths - 1 - time, time).broadcast_to(x.shape)
    return gather_elements(c, x, sources, axis=time_axis)


@converts("MaxUnpool")
def max_unpool(
    c: Context,
    x: Tensor,
    positions: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    count = len(kernel_shape)
    widths, steps = pads or (0,) * 2 * count, strides or (1,) * count
    space = [
        (x.shape[2 + a] - 1) * steps[a] + kernel_shape[a] - widths[a] - widths[count + a]
        for a in range(count)
    ]
    shape = (*x.shape[:2], *space) if output_shape is None else c.indices(output_shape)
    zeros = c.builder.fill(0, x.dtype, (product(shape),))
    return _scatter(c, zeros, [positions], x, "none").reshape(shape)


def _true_positions(c: Context, x: Tensor) -> Tensor:
    """Returns the row-major positions of the elements that are not 0."""

    def build() -> Tensor:
        mask = x.cast(BOOL)
        count = 0 if 0 in x.shape else c.indices(compaction.count_true(mask))[0]
        return compaction.true_positions(mask, count)

    return c.conformed(c.once(("nonzero", x.value), build))


@converts("NonZero")
def nonzero(c: Context, x: Tensor) -> Tensor:
    return compaction.unraveled(_true_positions(c, x), x.shape)


@converts("Compress")
def compress(c: Context, x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = x.reshape([x.spec.size]) if axis is None else x
    return taken(x, axis_of(x, axis or 0), _true_positions(c, condition))


@converts("ai.onnx.ml.ArrayFeatureExtractor")
def extract_features(c: Context, x: Tensor, positions: Tensor) -> Tensor:
    x = x.reshape((1, *x.shape)) if x.rank == 1 else x
    return taken(x, x.rank - 1, positions.reshape([positions.spec.size]))
