"""Scaled dot-product attention, spelt out. The engine makes one kernel of it."""

import math
from typing import Any

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.moves import above_diagonal, swapped
from fusec.frontends.torch.ops.reductions import safe_exponentials
from fusec.frontends.torch.ops.registry import Site, converts, require
from fusec.frontends.torch.values import Unsupported


def _scale(q: Tensor, given: float | None) -> float:
    if given is not None:
        return given
    if not isinstance(width := q.shape[-1], int):
        raise Unsupported("the width of a head is symbolic")
    return 1 / math.sqrt(width)


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, which a group of heads may share."""
    batch, groups, *rest = x.shape
    x = x.widen().reshape((batch, groups, 1, *rest))
    x = x.broadcast_to((batch, groups, q.shape[1] // groups, *rest))
    return x.reshape((batch, q.shape[1], *rest))


def _for_each_group(dx: Tensor, x: Tensor) -> Tensor:
    batch, groups, *rest = x.shape
    if dx.shape == x.shape:
        return dx
    return dx.reshape((batch, groups, dx.shape[1] // groups, *rest)).sum([2])


def _scores(q: Tensor, k: Tensor, rate: float, is_causal: bool, mask: Any, scale: Any) -> Tensor:
    require(rate == 0, "it has dropout")
    scores = q.widen().apply(MatMul, swapped(_for_each_head(k, q))) * _scale(q, scale)
    if mask is not None:
        require(mask.dtype.is_float, "its mask is not added")
        scores = scores + mask.cast(scores.dtype)
    return select(above_diagonal(scores) > 0, -math.inf, scores) if is_causal else scores


@converts("_scaled_dot_product_flash_attention_for_cpu")
def attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    weights, total, shift = safe_exponentials(_scores(q, k, *options), -1)
    y = (weights * (1 / total)).apply(MatMul, _for_each_head(v, q))
    return [y, (shift + total.apply(ew.Log)).reshape(q.shape[:-1])]


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    site: Site, dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, *rest: Any
) -> list[Tensor]:
    log_total, *options = rest
    dy = dy.widen()
    shares = (_scores(q, k, *options) - log_total.reshape((*q.shape[:-1], 1))).apply(ew.Exp)
    dshares = dy.apply(MatMul, swapped(_for_each_head(v, q)))
    dscores = shares * (dshares - (dy * y.widen()).sum([-1], True)) * _scale(q, options[-1])
    return [
        dscores.apply(MatMul, _for_each_head(k, q)),
        _for_each_group(swapped(dscores).apply(MatMul, q.widen()), k),
        _for_each_group(swapped(shares).apply(MatMul, dy), v),
    ]
