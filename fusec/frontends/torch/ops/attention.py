"""Scaled dot-product attention."""

from typing import Any

from fusec.dialects.graph.builder import Tensor
from fusec.dialects.nn.attention import Attention, AttentionGrad
from fusec.frontends.torch import dropped_attention
from fusec.frontends.torch.ops.registry import Site, converts, require


def _options(
    rate: float, is_causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns the masks and the parameters."""
    require(rate == 0, "it has dropout")
    require(mask is None or mask.dtype.is_float, "its mask is not added")
    return [] if mask is None else [mask], {"causal": bool(is_causal), "scale": scale}


@converts("_scaled_dot_product_flash_attention_for_cpu")
def attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    masks, params = _options(*options)
    return site.builder.results(Attention, q, k, v, *masks, **params)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(site: Site, *arguments: Any) -> list[Tensor]:
    dy, q, k, v, y, logsumexp, *options = arguments
    masks, params = _options(*options)
    operands = dy, q, k, v, *masks, y, logsumexp
    return site.builder.results(AttentionGrad, *operands, saved=True, **params)


@converts(dropped_attention.FORWARD)
def with_dropout(site: Site, *arguments: Any) -> list[Tensor]:
    *operands, rate, causal, scale = arguments
    given = (x for x in operands if x is not None)
    return site.builder.results(Attention, *given, dropout=rate, causal=causal, scale=scale)


@converts(dropped_attention.BACKWARD)
def with_dropout_backward(site: Site, *arguments: Any) -> list[Tensor]:
    *operands, rate, causal, scale = arguments
    params = {"dropout": rate, "causal": causal, "scale": scale, "saved": True}
    return site.builder.results(AttentionGrad, *(x for x in operands if x is not None), **params)
