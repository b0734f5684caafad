"""Pools. torch traces those over a line as pools over an image of one row."""

from collections.abc import Callable, Sequence
from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Indices, exact_quotient
from fusec.dialects.nn.pool_gradients import AvgPoolGrad, MaxPoolGrad
from fusec.dialects.nn.pools import AvgPool, MaxPool, MaxPoolIndices
from fusec.dialects.nn.separable import adaptive_mean, adaptive_mean_gradient
from fusec.dialects.nn.windowed import per_axis
from fusec.frontends.torch.ops.registry import Site, converts, require

Pooling = Callable[..., Sequence[Tensor]]


def _pool(name: str) -> Callable[[Pooling], Pooling]:
    """Registers a function for 2 and 3 axes of space. It takes that number, and whole batches."""

    def register(function: Pooling) -> Pooling:
        for count in (2, 3):

            def convert(site: Site, *arguments: Any, count: int = count) -> Sequence[Tensor]:
                added = count + 2 - site.spec.rank
                batched = (
                    x.reshape((*(1,) * added, *x.shape)) if isinstance(x, Tensor) else x
                    for x in arguments
                )
                return [y.reshape(y.shape[added:]) for y in function(count, *batched)]

            converts(name.format(count))(convert)
        return function

    return register


def _window(count: int, size: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    size, stride, padding = (per_axis(each, count) for each in (size, stride or size, padding))
    require(all(isinstance(n, int) for n in (*size, *stride)), "its window changes between calls")
    return {"size": size, "stride": stride, "before": padding, "after": padding, "ceil": bool(ceil)}


def _dilated(count: int, *options: Any) -> dict[str, Any]:
    size, stride, padding, dilation, ceil = options
    return {"dilation": per_axis(dilation, count), **_window(count, size, stride, padding, ceil)}


def _maxima(x: Tensor, params: dict[str, Any]) -> list[Tensor]:
    return [x.apply(MaxPool, **params), x.apply(MaxPoolIndices, last_nan=True, **params)]


@_pool("max_pool{}d_with_indices")
def max_pool(count: int, x: Tensor, *options: Any) -> list[Tensor]:
    return _maxima(x, _dilated(count, *options))


@_pool("max_pool{}d_with_indices_backward")
def max_pool_backward(count: int, dy: Tensor, x: Tensor, *rest: Any) -> list[Tensor]:
    *options, indices = rest
    return [dy.apply(MaxPoolGrad, x, indices, **_dilated(count, *options))]


def _side_by_side(x: Tensor, lengths: Indices) -> dict[str, Any]:
    size = [*map(exact_quotient, x.shape[2:], lengths)]
    require(None not in size, "its windows differ in size")
    return _window(len(size), size, size, [0], False)


@_pool("adaptive_max_pool{}d")
def adaptive_max_pool(count: int, x: Tensor, lengths: Indices) -> list[Tensor]:
    return _maxima(x, _side_by_side(x, lengths))


@_pool("adaptive_max_pool{}d_backward")
def adaptive_max_pool_backward(count: int, dy: Tensor, x: Tensor, indices: Tensor) -> list[Tensor]:
    return [dy.apply(MaxPoolGrad, x, indices, **_side_by_side(x, dy.shape[2:]))]


def _averaging(count: int, *options: Any) -> dict[str, Any]:
    *window, counts_padding, divisor = options
    require(divisor is None, "it has a divisor of its own")
    return {"counts_padding": bool(counts_padding), **_window(count, *window)}


@_pool("avg_pool{}d")
def avg_pool(count: int, x: Tensor, *options: Any) -> list[Tensor]:
    return [x.apply(AvgPool, **_averaging(count, *options))]


@_pool("avg_pool{}d_backward")
def avg_pool_backward(count: int, dy: Tensor, x: Tensor, *options: Any) -> list[Tensor]:
    return [dy.apply(AvgPoolGrad, x, **_averaging(count, *options))]


@_pool("_adaptive_avg_pool{}d")
def adaptive_avg_pool(count: int, x: Tensor, lengths: Indices) -> list[Tensor]:
    return [adaptive_mean(x.widen(), lengths)]


@_pool("_adaptive_avg_pool{}d_backward")
def adaptive_avg_pool_backward(count: int, dy: Tensor, x: Tensor) -> list[Tensor]:
    return [adaptive_mean_gradient(dy.widen(), x.shape[2:])]
