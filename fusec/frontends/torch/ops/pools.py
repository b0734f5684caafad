"""Pools."""

from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import Mean
from fusec.dialects.index import Indices, exact_quotient
from fusec.dialects.nn.pool_gradients import AvgPoolGrad
from fusec.dialects.nn.pools import AvgPool, MaxPool
from fusec.dialects.nn.windowed import per_axis
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.values import Unsupported


def _pooling(x: Tensor, size: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    require(x.rank == 4, "it has no batch")
    size, stride, padding = (per_axis(each, 2) for each in (size, stride or size, padding))
    return {"size": size, "stride": stride, "before": padding, "after": padding, "ceil": bool(ceil)}


@converts("max_pool2d_with_indices")
def max_pool(site: Site, x: Tensor, *rest: Any) -> list[Tensor | None]:
    """Converts max pooling without the positions, which torch finds faster for a gradient."""
    size, stride, padding, dilation, ceil = rest
    params = _pooling(x, size, stride, padding, ceil)
    return [x.apply(MaxPool, dilation=per_axis(dilation, 2), **params), None]


def _averaging(x: Tensor, *options: Any) -> dict[str, Any]:
    *window, counts_padding, divisor = options
    require(divisor is None, "it has a divisor of its own")
    return {"counts_padding": bool(counts_padding), **_pooling(x, *window)}


@converts("avg_pool2d")
def avg_pool(site: Site, x: Tensor, *options: Any) -> Tensor:
    return x.apply(AvgPool, **_averaging(x, *options))


@converts("avg_pool2d_backward")
def avg_pool_backward(site: Site, dy: Tensor, x: Tensor, *options: Any) -> Tensor:
    return dy.apply(AvgPoolGrad, x, **_averaging(x, *options))


@converts("_adaptive_avg_pool2d")
def adaptive_avg_pool(site: Site, x: Tensor, counts: Indices) -> Tensor:
    rows, columns = site.spec.shape[-2:]
    height, width = map(exact_quotient, x.shape[-2:], (rows, columns))
    if height is None or width is None:
        raise Unsupported("its windows differ in size")
    tiles = x.reshape((*x.shape[:-2], rows, height, columns, width))
    return tiles.reduce(Mean, (-3, -1), keepdims=False)
