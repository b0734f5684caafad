"""Decompositions of the ops that torch has for whole layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusec.frontends.torch.nodes import ATTENTION_FORWARD, aten

_KEY_PADDING = 1
"""The `mask_type` of a mask with a row of keys for each sample."""


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x.flatten(0, -2), weight.t()).view(*x.shape[:-1], -1)


def _attend(packed: Tensor, heads: int, mask: Tensor | None, mask_type: int | None) -> Tensor:
    """Any element of the mask but 0 hides a key, and a query that sees none gives NaN."""
    q, k, v = packed.view(*packed.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    if mask is None:
        y = ATTENTION_FORWARD(q, k, v)[0]
    else:
        hidden = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) != 0
        bias = torch.where(hidden, -math.inf, q.new_zeros(()))
        y = ATTENTION_FORWARD(q, k, v, attn_mask=bias)[0]
        y = torch.where(hidden.all(-1, keepdim=True), math.nan, y)
    return y.transpose(1, 2).flatten(2)  # type: ignore[no-any-return]


def encoder_layer(x: Tensor, width: int, heads: int, *arguments: Any) -> Any:
    """Decomposes what `nn.TransformerEncoderLayer` calls in inference."""
    if not x.is_cpu or x.is_nested or x.numel() == 0:
        return NotImplemented
    qkv, out, *norms, up, down = (arguments[n : n + 2] for n in (0, 2, 7, 9, 11, 13))
    uses_gelu, is_norm_first, epsilon = arguments[4:7]
    mask, mask_type = (*arguments[15:], None, None)[:2]
    activation = aten.gelu if uses_gelu else aten.relu
    blocks: list[Callable[[Tensor], Tensor]] = [
        lambda x: _linear(_attend(_linear(x, *qkv), heads, mask, mask_type), *out),
        lambda x: _linear(activation(_linear(x, *up)), *down),
    ]
    for block, weights in zip(blocks, norms, strict=True):
        y = block(aten.native_layer_norm(x, [width], *weights, epsilon)[0] if is_norm_first else x)
        y = (y + x).to(
            y.dtype
        )  # torch adds in place, so the sum keeps the type that autocast gave.
        x = y if is_norm_first else aten.native_layer_norm(y, [width], *weights, epsilon)[0]
    return x


def _other_axes(x: Tensor, axis: int) -> list[int]:
    return [each for each in range(x.ndim) if each != axis]


def _weight_norm(v: Tensor, g: Tensor, axis: int = 0) -> Any:
    if v.ndim < 2 or v.element_size() < 4:
        return NotImplemented
    norm = (v * v).sum(_other_axes(v, axis), keepdim=True).sqrt()
    return v * (g / norm), norm


def _weight_norm_backward(dw: Tensor, v: Tensor, g: Tensor, norm: Tensor, axis: int) -> Any:
    if v.ndim < 2 or v.element_size() < 4:
        return NotImplemented
    dg = (dw * v).sum(_other_axes(v, axis), keepdim=True) / norm
    return (g / norm) * (dw - v * (dg / norm)), dg


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _pixel_loss(x: Tensor, labels: Tensor, *options: Any) -> Any:
    loss, count = aten.nll_loss_forward(_pixels(x), labels.flatten(), *options)
    return loss.view(labels.shape) if loss.ndim else loss, count


def _pixel_loss_backward(dloss: Tensor, x: Tensor, labels: Tensor, *options: Any) -> Any:
    dloss = dloss.flatten() if dloss.ndim else dloss
    slopes = aten.nll_loss_backward(dloss, _pixels(x), labels.flatten(), *options)
    return slopes.unflatten(0, labels.shape).permute(0, 3, 1, 2).contiguous()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
    aten._weight_norm_interface.default: _weight_norm,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.nll_loss2d_forward.default: _pixel_loss,
    aten.nll_loss2d_backward.default: _pixel_loss_backward,
}
