"""`GroupQueryAttention`, whose cache may be longer than the tokens that it holds.

Each batch item has its own number of tokens, and the new ones are the last of those:

    rows of the cache   | past ...... | new ... | padding | unused ...... |
                        0           start      stop    start + length

The new rows are scattered into the past cache, which first grows if it has no room. So where a
caller gives both one buffer, only those rows are stored.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from fusec.dialects.dtypes import I64
from fusec.dialects.errors import FusecError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.moves import narrowed, replaced
from fusec.dialects.graph.positions import is_outside
from fusec.dialects.index import Index
from fusec.dialects.nn.activations import Sigmoid
from fusec.dialects.nn.attention import Attention
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.model import Unsupported
from fusec.frontends.onnx.ops import indexing, norms, shapes
from fusec.frontends.onnx.ops.attention import check_positions, in_heads, joined_heads, rotated_at
from fusec.frontends.onnx.ops.registry import converts


class _Tokens(NamedTuple):
    """Where each batch item's new tokens start and stop, as `[batch, 1]`, and all their places."""

    start: Tensor
    stop: Tensor
    places: Tensor

    def shifted(self, by: Tensor) -> "_Tokens":
        return _Tokens(*(x - by for x in self))


def _check(failed: Tensor, message: str) -> Tensor:
    return failed.apply(Check, message=message)


def _tokens(c: Context, last: Tensor, counts: Tensor | None, new: Index, total: Index) -> _Tokens:
    stop = last.cast(I64).reshape((last.spec.size, 1)) + 1
    _check(is_outside(stop, 1, total + 1), "seqlens_k must be from 0 to total_sequence_length - 1")
    if counts is None:
        start = (stop - new).apply(ew.Maximum, 0)
    else:
        c.sizes.unify(counts.spec.size, last.spec.size)
        start = stop - counts.cast(I64).reshape(stop.shape)
        is_wrong = is_outside(stop - start, 0, new + 1) | (start < 0)
        _check(is_wrong, "query_seqlens counts more tokens than there are, or is negative")
    return _Tokens(start, stop, start + c.iota(new))


def _split_into_heads(
    c: Context, query: Tensor, key: Tensor | None, value: Tensor | None, counts: Sequence[int]
) -> list[Tensor]:
    if min(counts) < 1 or counts[0] % counts[1]:
        raise FusecError(f"{counts[0]} heads do not divide among {counts[1]}")
    if key is None and value is None:
        return shapes.cut(c, in_heads(c, query, sum(counts)), 1, counts)
    if key is None or value is None:
        raise FusecError("needs both keys and values, or neither")
    heads = [in_heads(c, x, n) for x, n in zip((query, key, value), counts, strict=True)]
    for x in heads[1:]:
        c.sizes.match(replaced(x.shape, 1), replaced(heads[0].shape, 1))
    return heads


def _positions(c: Context, given: Tensor, total: Index) -> Tensor:
    """Returns the tokens' positions. Those of a first prompt count up from the very first."""
    counted = given.slice([0, 0], [1, 1]) + c.iota(given.shape[1])
    return select(given.like(total).equals(given.shape[1]), counted, given)


def _with_rows(c: Context, past: Tensor, new: Tensor, places: Tensor, length: Index) -> Tensor:
    """Returns the cache, grown to a length, with the new rows at these checked places."""
    if past.shape[2] == 0 and length == new.shape[2]:
        return new
    if length != past.shape[2]:
        zeros = (0,) * 4
        past = past.apply(Pad, 0, before=zeros, after=replaced(zeros, 2, length - past.shape[2]))
    items = c.iota(past.shape[0]).along(0, 2)
    rows = Indexed(past, {0: items, 2: places})
    return rows.scatter(new.transpose([0, 2, 1, 3]), unchecked=True)


def _evicted(count: Tensor, capacity: Index, window: int) -> Tensor:
    """Returns how many of a number of tokens have left a windowed cache, which drops whole runs."""
    run = capacity - window + 1
    return ((count - capacity).apply(ew.Maximum, 0) + (run - 1)).apply(ew.FloorDiv, run) * run


def _slices_from(c: Context, x: Tensor, axis: int, first: Tensor, count: Index) -> Tensor:
    """Returns `count` slices of x along an axis, from each batch item's `first`, clamped."""
    places = first.reshape((first.shape[0], 1, 1, 1)) + c.iota(count).along(axis, 4)
    places = places.apply(ew.Minimum, x.shape[axis] - 1)
    shape = replaced((first.shape[0], *x.shape[1:]), axis, count)
    x = x.broadcast_to((first.shape[0], *x.shape[1:]))
    return indexing.gather_elements(c, x, places.broadcast_to(shape), axis=axis)


def _masks(c: Context, tokens: _Tokens, keys: Index, causal: int, window: int) -> list[Tensor]:
    batch, length = tokens.places.shape
    distances = tokens.places.reshape((batch, 1, length, 1)) - c.iota(keys)
    conditions = [distances > -1] if causal and length != 1 else []
    if window >= 0:
        conditions.append(distances < window)
    lengths = tokens.stop.reshape((batch, 1, 1, 1))
    return [reduce(operator.and_, conditions), lengths] if conditions else [lengths]


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(
    c: Context,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total_length: Tensor,
    cosines: Tensor | None = None,
    sines: Tensor | None = None,
    positions: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_norm: Tensor | None = None,
    key_norm: Tensor | None = None,
    new_counts: Tensor | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0.0,
    k_norm_epsilon: float = 0.0,
    qk_output: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = 0,
    softcap: float = 0.0,
) -> list[Tensor]:
    if qk_output or {k_quant_type, v_quant_type} != {"NONE"}:
        raise Unsupported(
            "unsupported ops: com.microsoft.GroupQueryAttention with a quantised cache or qk_output"
        )
    q, k, v = _split_into_heads(c, query, key, value, (num_heads, kv_num_heads, kv_num_heads))
    (batch, _, length, _), (total,) = q.shape, c.indices(total_length)
    caches = [x or narrowed(k, 2, 0, 0) for x in (past_key, past_value)]
    for cache in caches:
        c.sizes.match(cache.shape, replaced(k.shape, 2, caches[0].shape[2]))
    c.sizes.unify(last_places.spec.size, batch)
    given = last_places.value, new_counts and new_counts.value, length, total
    tokens = c.once(given, lambda: _tokens(c, last_places, new_counts, length, total))

    if query_norm and key_norm:
        q = norms.rms_norm(c, q, query_norm, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k = norms.rms_norm(c, k, key_norm, epsilon=k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        if cosines is None or sines is None:
            raise FusecError("with do_rotary, it needs cos_cache and sin_cache")
        at = tokens.places
        if (stated := positions) is not None:
            at = c.once((stated.value, total), lambda: _positions(c, stated, total))
        check_positions(c, last_places if positions is None else at, cosines.shape[0])
        q, k = (rotated_at(c, x, at, (cosines, sines), rotary_interleaved) for x in (q, k))

    past = caches[0].shape[2]
    if sliding_window_cache:
        if local_window_size < 1 or not c.sizes.holds(past - local_window_size, is_usual=True):
            raise FusecError(f"{caches[0].spec} cannot hold a window of {local_window_size}")
        gone, going = (_evicted(x, past, local_window_size) for x in tokens[:2])
        tokens, rows = tokens.shifted(gone), past + length
        bias = bias and _slices_from(c, bias, 3, gone, rows)
        used = rows
    else:
        rows = c.sizes.maximum(total, past)
        is_short = (tokens.start > past) | (tokens.start > rows - length)
        message = "the cache lacks some past tokens, or room for the new ones"
        c.once((*given, past), lambda: _check(is_short, message))
        used = total
    present = [
        _with_rows(c, old, new, tokens.places, rows)
        for old, new in zip(caches, (k, v), strict=True)
    ]

    masks = [] if bias is None else [narrowed(bias, 3, 0, used)]
    for each in masks:
        c.sizes.align((*q.shape[:3], used), each.shape)
    masks += _masks(c, tokens, used, causal, local_window_size)
    params: dict[str, Any] = {"scale": scale or None, "softcap": softcap or None}
    keys, values = (narrowed(x, 2, 0, used) for x in present)
    y, log_total = c.builder.results(Attention, q, keys, values, *masks, **params)
    if sinks is not None or smooth_softmax == 1:
        # A sink is one more score, whose value is 0.
        excess = (
            log_total if sinks is None else c.apply(ew.Sub, log_total, sinks.widen().along(1, 3))
        )
        y = (y.widen() * excess.apply(Sigmoid).reshape((*excess.shape, 1))).cast(y.dtype)
    if sliding_window_cache:
        present = [_slices_from(c, x, 2, going - gone, past) for x in present]
    return [joined_heads(y), *present]
