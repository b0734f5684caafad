"""Scaled dot-product attention."""

from typing import Any

from fusec.dialects.dtypes import BF16
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import narrowed, updated
from fusec.dialects.index import minimum
from fusec.dialects.nn.attention import Attending, Attention, AttentionGrad
from fusec.frontends.torch import whole_attention
from fusec.frontends.torch.ops.registry import Site, converts, require


def _options(
    rate: float, is_causal: bool, mask: Tensor | None, scale: float | None
) -> tuple[list[Tensor], dict[str, Any]]:
    """Returns the masks and the parameters."""
    require(rate == 0, "it has dropout")
    require(mask is None or mask.dtype.is_float, "its mask is not added")
    return [] if mask is None else [mask], {"causal": bool(is_causal), "scale": scale}


def _built(kind: type[Attending], *operands: Tensor, **params: Any) -> list[Tensor]:
    """Builds the op. Eager rounds the softmax's weights to bf16, so fusec may too."""
    return operands[0].builder.results(kind, *operands, narrow=operands[0].dtype is BF16, **params)


def _seen(q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], is_causal: bool) -> list[Tensor]:
    """Cuts off the keys after a causal mask's last query, which eager never reads."""
    count = minimum(q.shape[-2], k.shape[-2]) if is_causal else k.shape[-2]
    masks = [x if x.shape[-1] == 1 else narrowed(x, -1, 0, count) for x in masks]
    return [q, narrowed(k, -2, 0, count), narrowed(v, -2, 0, count), *masks]


@converts("_scaled_dot_product_flash_attention_for_cpu")
def attention(site: Site, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> list[Tensor]:
    masks, params = _options(*options)
    return _built(Attention, *_seen(q, k, v, masks, params["causal"]), **params)


@converts("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(site: Site, *arguments: Any) -> list[Tensor]:
    dy, q, k, v, y, logsumexp, *options = arguments
    masks, params = _options(*options)
    operands = dy, *_seen(q, k, v, masks, params["causal"]), y, logsumexp
    dq, *others = _built(AttentionGrad, *operands, saved=True, **params)
    if others[0].shape != k.shape:
        others = [
            updated(x.builder.fill(0, x.dtype, x.shape), 2, 0, dx)
            for x, dx in zip((k, v), others, strict=True)
        ]
    return [dq, *others]


@converts(whole_attention.FORWARD)
def whole(site: Site, *arguments: Any) -> list[Tensor]:
    operands = (x for x in arguments[:-3] if x is not None)
    return _built(Attention, *operands, **whole_attention.params_of(*arguments[-3:]))


@converts(whole_attention.BACKWARD)
def whole_backward(site: Site, *arguments: Any, learned_mask: bool = False) -> list[Tensor]:
    operands = (x for x in arguments[:-3] if x is not None)
    params = whole_attention.params_of(*arguments[-3:])
    params["learned_mask"] = learned_mask
    return _built(AttentionGrad, *operands, saved=True, **params)


@converts(whole_attention.BACKWARD_WITH_MASK)
def whole_backward_with_mask(site: Site, *arguments: Any) -> list[Tensor]:
    return whole_backward(site, *arguments, learned_mask=True)
