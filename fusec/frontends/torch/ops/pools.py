"""Pools."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import I32
from fusec.dialects.function import estimate
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Mean
from fusec.dialects.index import Indices, exact_quotient, product
from fusec.dialects.nn.pools import AvgPool, MaxPool
from fusec.dialects.nn.windowed import MOST_UNROLLED_TAPS, Axis
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.ops.taps import (
    all_taps,
    each_axis,
    geometry,
    positions_in_image,
    spread,
    taps_of,
)
from fusec.frontends.torch.values import Unsupported


def _pooling(x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    require(x.rank == 4, "it has no batch")
    size, stride, padding = (each_axis(each, 2) for each in (size, stride or size, padding))
    return {"size": size, "stride": stride, "before": padding, "after": padding, "ceil": bool(ceil)}


def _axes(x: Tensor, *rest: Any) -> list[Axis]:
    size, stride, padding, dilation, ceil = rest
    params = _pooling(x, size, stride, padding, ceil)
    pool = MaxPool.build([x.value], dilation=each_axis(dilation, 2), **params)
    axes = pool.axes
    pool.drop_all_references()
    return axes


def _is_small(axes: list[Axis]) -> bool:
    """Whether its taps are unrolled, and its positions fit 32 bits."""
    pixels = product(axis.padded for axis in axes)
    taps = estimate(product(axis.size for axis in axes))
    return taps <= MOST_UNROLLED_TAPS and isinstance(pixels, int) and pixels < 1 << 31


@converts("max_pool2d_with_indices")
def max_pool(site: Site, x: Tensor, *rest: Any) -> list[Tensor | None]:
    """As in torch, the position is that of the first greatest element, or of the last NaN."""
    axes = _axes(x, *rest)
    y = x.apply(MaxPool, size=tuple(axis.size for axis in axes), **geometry(axes))
    if not _is_small(axes):
        return [y, None]
    places = [positions_in_image(y, axes, tap) for tap in all_taps(axes)]
    taps = [*zip(taps_of(x, axes, x.dtype.limits[0], y.shape[2:]), places, strict=True)]
    best = y.builder.fill(0, I32)
    for value, (at, is_inside) in reversed(taps):
        best = select(value.equals(y) & is_inside, at, best)
    for value, (at, _) in taps if x.dtype.is_float else ():
        best = select(value.apply(ew.IsNan), at, best)
    return [y, best]


@converts("max_pool2d_with_indices_backward")
def max_pool_backward(site: Site, dy: Tensor, x: Tensor, *rest: Any) -> Tensor:
    axes, chosen = _axes(x, *rest[:-1]), rest[-1].cast(I32)
    require(_is_small(axes), "its window is large, or its image has no fixed size")

    def share(tap: Sequence[int]) -> Tensor:
        return select(chosen.equals(positions_in_image(dy, axes, tap)[0]), dy.widen(), 0)

    return spread(axes, share)


@converts("avg_pool2d")
def avg_pool(site: Site, x: Tensor, *rest: Any) -> Tensor:
    *window, counts_padding, divisor = rest
    require(divisor is None, "it has a divisor of its own")
    return x.apply(AvgPool, counts_padding=bool(counts_padding), **_pooling(x, *window))


@converts("_adaptive_avg_pool2d")
def adaptive_avg_pool(site: Site, x: Tensor, counts: Indices) -> Tensor:
    rows, columns = site.spec.shape[-2:]
    height, width = map(exact_quotient, x.shape[-2:], (rows, columns))
    if height is None or width is None:
        raise Unsupported("its windows differ in size")
    tiles = x.reshape((*x.shape[:-2], rows, height, columns, width))
    return tiles.reduce(Mean, (-3, -1), keepdims=False)
