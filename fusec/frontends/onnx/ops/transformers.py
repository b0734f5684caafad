"""The norms and embeddings that onnxruntime's optimiser for transformers writes as single ops."""

from typing import Any

from fusec.dialects.dtypes import I32
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.moves import taken
from fusec.dialects.nn.quantization import dequantized
from fusec.frontends.onnx.context import Context, Value
from fusec.frontends.onnx.ops import norms
from fusec.frontends.onnx.ops.microsoft import biased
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


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embed_layer_norm(
    c: Context, tokens: Tensor, segments: Tensor | None, *operands: Any, epsilon: float = 1e-12
) -> list[Tensor]:
    """Takes three tables, gamma and beta, then a mask, then the scales and zero points of those."""
    scales, zeros = operands[6:11], (*operands[11:], *[None] * 5)
    words, places, kinds, gamma, beta = (
        x and dequantized(c.sizes, x, scale, zero, 0)
        for x, scale, zero in zip(operands[:5], scales, zeros, strict=False)
    )
    weights = words, places, kinds, gamma, beta
    return embed_layer_norm(c, tokens, segments, *weights, operands[5], epsilon=epsilon)[:2]
