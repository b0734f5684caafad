"""onnxruntime's multi-head attention ops, and its rotary embedding."""

from collections.abc import Sequence
from typing import Any

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.moves import narrowed, picked, stacked, taken, updated
from fusec.dialects.graph.positions import is_outside
from fusec.dialects.index import Index
from fusec.dialects.nn.attention import Attention
from fusec.dialects.nn.rotary import rotated
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops import shapes
from fusec.frontends.onnx.ops.linear import matmul
from fusec.frontends.onnx.ops.microsoft import biased, integer_matmul_to_float
from fusec.frontends.onnx.ops.registry import converts

ROTARY_BASE = 10000.0
"""The base of the frequencies of `Attention`'s own rotary embedding, which is GPT-NeoX's."""


def in_heads(c: Context, x: Tensor, count: Index) -> Tensor:
    """Makes `[batch, length, count * width]` into `[batch, count, length, width]`."""
    batch, length, total = x.shape
    return x.reshape((batch, length, count, c.sizes.divide(total, count))).transpose([0, 2, 1, 3])


def joined_heads(x: Tensor) -> Tensor:
    batch, count, length, width = x.shape
    return x.transpose([0, 2, 1, 3]).reshape((batch, length, count * width))


def rotated_at(
    c: Context, x: Tensor, positions: Tensor, tables: Sequence[Tensor], interleaved: int
) -> Tensor:
    """Turns heads by the rows of the cosine and sine tables at some `[batch, length]` positions.

    The caller checks those positions that matter.
    """
    cosines, sines = tables
    c.sizes.match(cosines.shape, sines.shape)
    c.sizes.align((x.shape[0], x.shape[2]), positions.shape)
    if not c.sizes.holds(x.shape[3] - 2 * cosines.shape[1], is_usual=True):
        raise FusecError(
            f"the cosines {cosines.spec} turn more elements than a head of {x.spec} has"
        )
    at = positions.reshape((positions.shape[0], 1, positions.shape[1]))
    cosines, sines = (taken(table, 0, at, clamp=True) for table in tables)
    return rotated(x, cosines, sines, bool(interleaved))


def check_positions(c: Context, positions: Tensor, count: Index) -> None:
    """Has the program check positions in a table of `count` angles, once for all the layers."""
    message = "a position lies outside the tables of cosines and sines"
    c.once(
        (message, positions.value, count),
        lambda: is_outside(positions, 0, count).apply(Check, message=message, error="IndexError"),
    )


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    c: Context,
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A single position is that of the first token. onnxruntime does not use `scale`."""
    heads = x
    if x.rank == 3:
        is_whole = not (num_heads and rotary_embedding_dim)
        count = c.sizes.divide(x.shape[2], 2 * cosines.shape[1]) if is_whole else num_heads
        heads = in_heads(c, x, count)
    if positions.rank < 2:
        first, length = positions, heads.shape[2]
        positions = c.once((first.value, length), lambda: first.reshape((1, 1)) + c.iota(length))
    check_positions(c, positions, cosines.shape[0])
    tables = [cosines, sines]
    if rotary_embedding_dim:
        tables = [narrowed(table, 1, 0, rotary_embedding_dim // 2) for table in tables]
    y = rotated_at(c, heads, positions, tables, interleaved)
    return joined_heads(y) if x.rank == 3 else y


def _is_seen(c: Context, mask: Tensor, scores: Sequence[Index], past: Index) -> Tensor:
    """Returns which keys are not masked.

    A mask is a flag for each key or each score, or for each pair of all the positions that a model
    allows. As a vector it is each row's end, and then perhaps the rows' starts or packed offsets.
    """
    batch, _, length, total = scores
    if mask.rank == 4:
        return narrowed(narrowed(mask, 2, past, length), 3, 0, total) > 0
    if mask.rank > 1:
        return (mask > 0).reshape((mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]))
    places, count = c.iota(total, mask.dtype), mask.shape[0]
    if count == batch or c.sizes.equal(count, batch) or c.sizes.equal(count, 3 * batch + 2):
        return places < narrowed(mask, 0, 0, batch).along(0, 4)
    ends, starts = (each.along(0, 4) for each in shapes.cut(c, mask, 0, [batch, batch]))
    return (places < ends) & ~(places < starts)


def _past_length(c: Context, caches: Sequence[Tensor], stated: Tensor | None) -> Index:
    if not caches:
        return 0
    return caches[0].shape[2] if stated is None else c.indices(stated)[0]


def _appended(c: Context, cache: Tensor, new: Tensor, past: Index, is_shared: bool) -> Tensor:
    """Returns the present cache. A shared one keeps its shape, and has room after the past."""
    if not is_shared:
        return shapes.concat(c, cache, new, axis=2)
    c.sizes.match((*cache.shape[:2], cache.shape[3]), (*new.shape[:2], new.shape[3]))
    room = cache.shape[2] - past - new.shape[2]
    c.once(("room", room), lambda: c.require(room, "the cache has no room for the new tokens"))
    return updated(cache, 2, past, new)


def _attend(
    c: Context,
    heads: Sequence[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
    caches: Sequence[Tensor],
    past_length: Tensor | None,
    *,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> list[Tensor]:
    """Returns the output, and the present keys and values."""
    queries, *present = heads
    past = _past_length(c, caches, past_length)
    total = past + present[0].shape[2]
    c.sizes.match(present[0].shape[:3], present[1].shape[:3])
    c.sizes.match(*((x.shape[0], x.shape[3]) for x in heads[:2]))
    if caches:
        pairs = zip(caches, present, strict=True)
        present = [_appended(c, old, new, past, past_length is not None) for old, new in pairs]
        c.sizes.unify(present[0].shape[2], present[1].shape[2])
    scores = (*queries.shape[:3], total)
    masks = [] if bias is None else [bias]
    if mask is not None:
        hidden = c.builder.fill(mask_filter_value, queries.dtype.working)
        masks.append(select(_is_seen(c, mask, scores, past), 0, hidden))
    for each in masks:
        c.sizes.align(scores, each.shape)
    params: dict[str, Any] = {"scale": scale or None, "zeroed_rows": "none"}
    if unidirectional and total == past + scores[2]:
        params |= {"causal": True, "past": past}
    elif unidirectional:  # To onnxruntime, the last query sees all the keys, however many.
        rows = c.iota(scores[2]).along(0, 2)
        masks.append((c.iota(total) < rows + (past + 1)) | rows.equals(scores[2] - 1))
    used = (narrowed(x, 2, 0, total) for x in present)
    mixed, _ = c.builder.results(Attention, queries, *used, *masks, **params)
    return [joined_heads(mixed), *present]


def _self_attend(
    c: Context,
    projected: Tensor,
    mask: Tensor | None,
    past: Tensor | None,
    bias: Tensor | None = None,
    past_length: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    """Returns the output and the cache. `projected` has queries, keys and values side by side."""
    widths: Sequence[Index] = qkv_hidden_sizes or [c.sizes.divide(projected.shape[2], 3)] * 3
    heads = [in_heads(c, x, num_heads) for x in shapes.cut(c, projected, 2, widths)]
    caches = [] if past is None else [picked(past, 0, 0), picked(past, 0, 1)]
    if past_present_share_buffer and caches and past_length is None:
        raise FusecError("with past_present_share_buffer, it needs the input past_sequence_length")
    past_length = past_length if past_present_share_buffer else None
    if do_rotary:
        real, width = projected.dtype.working, rotary_embedding_dim or heads[0].shape[3]
        positions = c.iota(projected.shape[1], I64) + _past_length(c, caches, past_length)
        exponents = c.iota(width // 2, real) * 2 / width
        periods = exponents.like(ROTARY_BASE).apply(ew.Pow, exponents)
        angles = positions.cast(real).along(0, 2) / periods
        cosines, sines = (angles.apply(ew.BY_NAME[name]) for name in ("cos", "sin"))
        heads[:2] = (rotated(x, cosines, sines) for x in heads[:2])
    y, keys, values = _attend(c, heads, mask, bias, caches, past_length, **attributes)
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
    projected = biased(c, matmul(c, x, weights), bias)
    return _self_attend(c, projected, mask, past, score_bias, past_length, **attributes)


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
    return _self_attend(c, projected, mask, past, **attributes)


def _unstacked(c: Context, x: Tensor, count: int) -> list[Tensor]:
    """Returns each `[batch, length, heads * width]` of `[batch, length, heads, count, width]`."""
    batch, length, heads, stated, width = x.shape
    c.sizes.unify(stated, count)
    return [picked(x, 3, at).reshape((batch, length, heads * width)) for at in range(count)]


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    c: Context,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    score_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_length: Tensor | None = None,
    beams: Tensor | None = None,
    *,
    num_heads: int,
    **attributes: Any,
) -> list[Tensor]:
    """Keys and values of rank 4 are in heads already, and have had their bias."""
    if beams is not None or c.output_count > 3:
        raise Unsupported(
            "unsupported ops: com.microsoft.MultiHeadAttention with cache_indirection or qk"
        )
    parts = [*filter(None, (query, key, value))]
    if parts[-1].rank == 5:
        parts[-1:] = _unstacked(c, parts[-1], 4 - len(parts))
    if len(parts) != 3:
        raise FusecError("needs queries, keys and values")
    if bias is not None:
        widths = [x.shape[2] if x.rank == 3 else x.shape[1] * x.shape[3] for x in parts]
        pairs = zip(parts, shapes.cut(c, bias, 0, widths), strict=True)
        parts = [x + each if x.rank == 3 else x for x, each in pairs]
    heads = [in_heads(c, x, num_heads) if x.rank == 3 else x for x in parts]
    caches = [*filter(None, (past_key, past_value))]
    return _attend(c, heads, mask, score_bias, caches, past_length, **attributes)
