"""Reductions, scans and softmax."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from fusec.dialects.dtypes import BOOL
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import ArgMax, ArgMin, Mean, Var
from fusec.dialects.nn.softmax import LogSoftmax, LogSoftmaxGrad, LogSumExp, Softmax, SoftmaxGrad
from fusec.frontends.torch.ops.registry import Site, converts, require

Axes = Sequence[int] | int | None


def _axes(x: Tensor, axes: Axes) -> tuple[int, ...]:
    """Returns the reduction axes, sorted. No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return tuple(sorted(axis % x.rank for axis in listed)) if x.rank else ()


def _reduced(op: type[GraphOp], site: Site, x: Tensor, axes: Axes = None, **params: Any) -> Tensor:
    if not x.rank:
        x, axes = x.reshape((1,)), None
    return x.apply(op, axes=_axes(x, axes), **params).reshape(site.spec.shape)


def _over_axes(op: type[GraphOp], site: Site, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return _reduced(op, site, x.cast(site.spec.dtype), axes)


def _over_all(op: type[GraphOp], site: Site, x: Tensor, *_: Any) -> Tensor:
    return _over_axes(op, site, x)


def _truth(op: type[GraphOp], site: Site, x: Tensor, axes: Axes = None, *_: Any) -> Tensor:
    return x.cast(BOOL) if axes == [] else _reduced(op, site, x.cast(BOOL), axes)


def _position(op: type[GraphOp], site: Site, x: Tensor, axis: Axes, *_: Any) -> Tensor:
    return _reduced(op, site, x, axis)


def _extreme(
    ops: Sequence[type[GraphOp]], site: Site, x: Tensor, axis: int, *_: Any
) -> list[Tensor]:
    return [_reduced(op, site, x, axis) for op in ops]


for _name, _converter in {
    "sum.dim_IntList": partial(_over_axes, reductions.Sum),
    "sum": partial(_over_all, reductions.Sum),
    "prod.dim_int": partial(_over_axes, reductions.Prod),
    "prod": partial(_over_all, reductions.Prod),
    "mean.dim": partial(_over_axes, Mean),
    "mean": partial(_over_all, Mean),
    "amax": partial(_over_axes, reductions.Max),
    "amin": partial(_over_axes, reductions.Min),
    "max": partial(_over_all, reductions.Max),
    "min": partial(_over_all, reductions.Min),
    "logsumexp": partial(_over_axes, LogSumExp),
    "any.|dim|dims": partial(_truth, reductions.AnyTrue),
    "all.|dim|dims": partial(_truth, reductions.AllTrue),
    "argmax": partial(_position, ArgMax),
    "argmin": partial(_position, ArgMin),
}.items():
    converts(_name)(_converter)
converts("max.dim")(partial(_extreme, (reductions.Max, ArgMax)))
converts("min.dim")(partial(_extreme, (reductions.Min, ArgMin)))


@converts("var.correction")
def var(site: Site, x: Tensor, axes: Axes, correction: Any, *_: Any) -> Tensor:
    correction = 1 if correction is None else correction
    is_whole = isinstance(correction, int | float) and correction % 1 == 0
    require(is_whole, "its correction is not a whole number")
    return _reduced(Var, site, x.widen(), axes, ddof=int(correction))


@converts("var_mean.correction")
def var_mean(site: Site, x: Tensor, axes: Axes, correction: Any, *_: Any) -> list[Tensor]:
    return [var(site, x, axes, correction), _reduced(Mean, site, x, axes)]


@converts("linalg_vector_norm")
def norm(site: Site, x: Tensor, order: float, axes: Axes, *_: Any) -> Tensor:
    require(order in (1, 2, math.inf), f"its order is {order}")
    x = site.operand(x)
    if order == 2:
        return _reduced(reductions.Sum, site, x * x, axes).sqrt()
    return _reduced(reductions.Sum if order == 1 else reductions.Max, site, abs(x), axes)


@converts("cumsum")
def cumsum(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    x = x.cast(site.spec.dtype)
    if not x.rank:
        return x
    totals = x.widen().apply(reductions.CumSum, axis=axis % x.rank)
    return totals + 0.0 if x.dtype.is_float else totals  # torch's totals start at +0.


@converts("_softmax")
def softmax(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return x.cast(site.spec.dtype).apply(Softmax, axis=axis)


@converts("_log_softmax")
def log_softmax(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return x.cast(site.spec.dtype).apply(LogSoftmax, axis=axis)


@converts("_safe_softmax")
def safe_softmax(site: Site, x: Tensor, axis: int, *_: Any) -> Tensor:
    return x.cast(site.spec.dtype).apply(Softmax, axis=axis, zeroed_rows="masked")


@converts("_softmax_backward_data")
def softmax_backward(site: Site, dy: Tensor, y: Tensor, axis: int, *_: Any) -> Tensor:
    return site.operand(dy).apply(SoftmaxGrad, site.operand(y), axis=axis)


@converts("_log_softmax_backward_data")
def log_softmax_backward(site: Site, dy: Tensor, y: Tensor, axis: int, *_: Any) -> Tensor:
    return site.operand(dy).apply(LogSoftmaxGrad, site.operand(y), axis=axis)
