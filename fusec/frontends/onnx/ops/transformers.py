"""The blocks that onnxruntime's optimiser for transformers writes as single ops."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import I32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import picked, stacked, taken
from fusec.dialects.index import Index
from fusec.dialects.nn.attention import Attention
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops import norms, shapes
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.microsoft import biased, integer_matmul_to_float
from fusec.frontends.onnx.ops.registry import converts


@converts("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    c: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Tensor]:
    total = biased(c, c.apply(ew.Add, x, skip), bias)
    return [*norms.layer_norm(c, total, *filter(None, [gamma, beta]), epsilon=epsilon), total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    c: Context,
    x: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    """Returns the norm, two unset outputs that only training needs, and the sum."""
    total = biased(c, c.apply(ew.Add, x, skip), bias)
    return [norms.rms_norm(c, total, gamma, epsilon=epsilon), None, None, total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    c: Context,
    tokens: Tensor,
    segments: Tensor | None,
    token_table: Tensor,
    position_table: Tensor,
    segment_table: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    positions: Tensor | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Tensor]:
    """Returns the norm, the number of unmasked tokens in each row, and the sum."""
    places = taken(position_table, 0, positions or c.iota(tokens.shape[1]))
    total = c.apply(ew.Add, taken(token_table, 0, tokens), places)
    if segments is not None and segment_table is not None:
        total = c.apply(ew.Add, total, taken(segment_table, 0, segments))
    lengths = (
        mask.equals(1).cast(I32).sum([1]) if mask else c.builder.fill(0, I32, tokens.shape[:1])
    )
    return [norms.layer_norm(c, total, gamma, beta, epsilon=epsilon)[0], lengths, total]


def _is_seen(c: Context, mask: Tensor, keys: Tensor) -> Tensor:
    """Returns which keys are not masked.

    A mask is a flag for each key or each score, or each row's end and then perhaps its start.
    """
    if mask.rank > 3:
        raise Unsupported("unsupported ops: com.microsoft.Attention with a mask of rank 4")
    if mask.rank > 1:
        return (mask > 0).reshape((mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    batch, places = keys.shape[0], c.iota(keys.shape[2], mask.dtype)
    if mask.shape[0] == batch or c.sizes.equal(mask.shape[0], batch):
        return places < mask.along(0, 4)
    ends, starts = (each.along(0, 4) for each in shapes.cut(c, mask, 0, [batch, batch]))
    return (places < ends) & ~(places < starts)


def _attend(
    c: Context,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """Returns the output and the cache. `projected` has queries, keys and values side by side."""
    if do_rotary or past_present_share_buffer:
        raise Unsupported(
            "unsupported ops: com.microsoft.Attention that rotates or shares its past"
        )
    batch, length, width = projected.shape
    widths: Sequence[Index] = qkv_hidden_sizes or [c.sizes.divide(width, 3)] * 3
    queries, keys, values = (
        x.reshape((batch, length, num_heads, c.sizes.divide(n, num_heads))).transpose([0, 2, 1, 3])
        for x, n in zip(shapes.cut(c, projected, 2, widths), widths, strict=True)
    )
    if past is not None:
        keys = shapes.concat(c, picked(past, 0, 0), keys, axis=2)
        values = shapes.concat(c, picked(past, 0, 1), values, axis=2)
    masks = [] if bias is None else [bias]
    if mask is not None:
        hidden = c.builder.fill(mask_filter_value, projected.dtype.working)
        masks.append(select(_is_seen(c, mask, keys), 0, hidden))
    for each in masks:
        c.sizes.align((*queries.shape[:3], keys.shape[2]), each.shape)
    params: dict[str, Any] = {"scale": scale or None, "zeroed_rows": "none"}
    if unidirectional:
        params |= {"causal": True, "past": keys.shape[2] - length}
    mixed, _ = c.builder.results(Attention, queries, keys, values, *masks, **params)
    y = mixed.transpose([0, 2, 1, 3]).reshape((batch, length, widths[2]))
    return [y, stacked([keys, values], 0)] if keys.shape == values.shape else [y]


@converts("com.microsoft.Attention")
def attention(
    c: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_length: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    return _attend(c, biased(c, matmul(c, x, weights), bias), mask, past, score_bias, **attributes)


@converts("com.microsoft.QAttention")
def quantized_attention(
    c: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    projected = integer_matmul_to_float(
        c, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias
    )
    return _attend(c, projected, mask, past, None, **attributes)
