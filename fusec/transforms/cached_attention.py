"""Restates attention over a key-value cache, so that the cache is read once and where it lies.

    q [heads, queries, width]              q [groups, queries, heads of a group, width]
    k [groups, keys, width]        -->     k [groups, 1, keys, width]

The heads that share a key are then rows of one product, and neighbouring rows see the same keys.
"""

import math
from collections.abc import Iterator
from typing import Any

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.elementwise import Elementwise, LessEqual
from fusec.dialects.graph.movement import After, Broadcast, View
from fusec.dialects.graph.moves import moved, narrowed, replaced
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import (
    Index,
    Indices,
    exact_quotient,
    names,
    product,
    substitute,
    variable,
)
from fusec.dialects.nn.attention import Attention, AttentionGrad
from fusec.dialects.placement import is_apart
from fusec.dialects.ranges import Extents, is_nonnegative, simplify
from fusec.dialects.target import MEMORY
from fusec.dialects.tensors import broadcast_index, broadcast_shapes, spec_of
from fusec.transforms.patterns import Pattern, users

MOST_STEPS = 12
"""The most ops that are searched for a repetition, between it and the attention."""


def _step_before(value: SSAValue) -> tuple[GraphOp, int] | None:
    """Returns the op that moves or rescales one tensor to make the value, and which operand."""
    op = value.owner
    if not isinstance(op, View | Copy | Elementwise) or isinstance(op, After) or is_apart(op):
        return None
    tensors = [n for n, spec in enumerate(op.operand_specs) if spec.size != 1]
    return (op, tensors[0]) if len(tensors) == 1 else None


def _steps_from_broadcast(value: SSAValue) -> list[tuple[GraphOp, int]]:
    """Returns the steps from the earliest broadcast that leads to the value, last first."""
    steps: list[tuple[GraphOp, int]] = []
    while len(steps) < MOST_STEPS and (step := _step_before(value)):
        steps.append(step)
        value = step[0].operands[step[1]]
    while steps and not isinstance(steps[-1][0], Broadcast):
        steps.pop()
    return steps


def _repeats(x: Tensor, count: int) -> bool:
    """Returns whether each run of `count` heads of x is one head, repeated."""
    extents: Extents = {f"i{axis}": size for axis, size in enumerate(x.shape)}
    index: Indices = tuple(0 if n == 1 else variable(name) for name, n in extents.items())
    extents = {**extents, "group": x.shape[-3] // count, "member": count}
    index = replaced(index, -3, variable("group") * count + variable("member"))
    for op, operand in _steps_from_broadcast(x.value):
        shape = op.operand_specs[operand].shape
        index = op.source(index) if isinstance(op, View) else broadcast_index(index, shape)
        index = tuple(simplify(at, extents) for at in index)
    return not any("member" in names(at) for at in index)


def _without_copies(x: Tensor) -> Tensor:
    """Returns x, computed with no copy of what has been broadcast."""
    steps = _steps_from_broadcast(x.value)
    value = steps[-1][0].operands[0]
    for op, operand in reversed(steps):
        if not isinstance(op, Copy):
            x.builder.insert(twin := op.clone({op.operands[operand]: value}))
            value = twin.result
    return Tensor(x.builder, value)


class ShareRepeatedHeads(Pattern[Attention]):
    """attention(q, repeat(k), repeat(v)) = attention(q, k, v), whose heads are then grouped."""

    root = Attention

    def rewrite(self, op: Attention, rewriter: PatternRewriter) -> None:
        builder = GraphBuilder(rewriter.insert, op.location)
        q, k, v, *rest = (Tensor(builder, x) for x in op.operands)
        if min(q.rank, k.rank, v.rank) < 3 or not isinstance(heads := q.shape[-3], int):
            return
        if not all(x.shape[-3] == heads and _steps_from_broadcast(x.value) for x in (k, v)):
            return
        for count in (n for n in range(heads, 1, -1) if heads % n == 0):
            if _repeats(k, count) and _repeats(v, count):
                k, v = (narrowed(_without_copies(x), -3, 0, heads // count, count) for x in (k, v))
                results = builder.results(Attention, q, k, v, *rest, **op.stated)
                rewriter.replace(op, [], [x.value for x in results])
                return


def _has_few_queries(op: Attention) -> bool:
    """Returns whether some call may have too few queries to repay a pass over all the keys."""
    (q, k, *_), sizes = op.operand_specs, Sizes(function_around(op))
    queries, keys, fewest = q.shape[-2], k.shape[-2], costs_of(op).rows_to_amortize(MEMORY)
    if sizes.hinted(queries) is None:
        return queries != keys
    return not sizes.at_least(queries, fewest)


def _is_worth_bounding(op: Attention, is_causal: bool) -> bool:
    """Returns whether two passes over the masks are negligible beside what they may save."""
    (q, k, v, *_), masks = op.operand_specs, op.score_masks(op.masks(op.operand_specs))
    keys, costs = k.shape[-2], costs_of(op)
    if keys == q.shape[-2] or (isinstance(keys, int) and keys <= costs.rows_to_amortize(MEMORY)):
        return False
    if not masks:
        return is_causal
    bias = broadcast_shapes(*(x.shape for x in masks), k.shape[-2:-1])
    balance = costs.balance(MEMORY)
    products = spec_of(op.results[1]).size * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    one_query = dict.fromkeys(names(q.shape[-2]), 1)
    searched, multiplied, read = (
        estimate(substitute(size, one_query)) for size in (product(bias), products, k.size + v.size)
    )
    return NEGLIGIBLE * 2 * balance * searched <= max(multiplied, read * balance)


def _heads_in_a_group(op: Attention) -> Index:
    """Returns how many heads of q share each head of both k and v."""
    q, k, v = (x.shape[-3] if x.rank > 2 else 1 for x in op.operand_specs[:3])
    return (k == v and exact_quotient(q, k)) or 1


def _grouped(x: Tensor, count: Index) -> Tensor:
    """Returns q or a mask, with its heads as an axis of groups and a later one of their members."""
    x = x.reshape((*(1,) * (3 - x.rank), *x.shape))
    groups = (1, 1) if x.shape[-3] == 1 else (exact_quotient(x.shape[-3], count) or 1, count)
    return moved(x.reshape(replaced(x.shape, -3, *groups)), x.rank - 2, x.rank - 1)


def _ungrouped(results: list[Tensor], op: Attention) -> Iterator[SSAValue]:
    for x, old in zip(results, op.results, strict=True):
        members = x.rank - 1 - (x is results[0])
        yield moved(x, members, members - 1).reshape(spec_of(old).shape).value


class GroupHeads(Pattern[Attention]):
    """Makes the heads that share their keys rows of one product, next to each other."""

    root = Attention

    def rewrite(self, op: Attention, rewriter: PatternRewriter) -> None:
        count = _heads_in_a_group(op)
        if count == 1 or op.dropout or (op.causal and op.masked_score != -math.inf):
            return
        builder = GraphBuilder(rewriter.insert, op.location)
        q, k, v, *masks = (Tensor(builder, x) for x in op.operands)
        if op.causal:
            last = builder.iota(q.shape[-2]).along(0, 2) + op.past
            masks.insert(
                len(op.score_masks(masks)), builder.iota(k.shape[-2]).apply(LessEqual, last)
            )
        q, *masks = (_grouped(x, count) for x in (q, *masks))
        k, v = (x.reshape(replaced(x.shape, -2, 1, x.shape[-2])) for x in (k, v))
        params: dict[str, Any] = op.stated | {"causal": False, "past": 0}
        results = builder.results(Attention, q, k, v, *masks, **params)
        rewriter.replace(op, [], [*_ungrouped(results, op)])


class ReadCacheInPlace(Pattern[Attention]):
    """Sets `cached` where the queries may be few, and `bounded` if there may be keys to skip."""

    root = Attention

    def rewrite(self, op: Attention, rewriter: PatternRewriter) -> None:
        is_trained = any(isinstance(x, AttentionGrad) for x in users(op.operands[0]))
        if op.cached or op.bounded or op.dropout or is_trained or not _has_few_queries(op):
            return
        builder = GraphBuilder(rewriter.insert, op.location)
        operands = [Tensor(builder, x) for x in op.operands]
        is_causal = op.causal and not is_nonnegative(op.past + 1 - operands[1].shape[-2], {})
        params: dict[str, Any] = op.stated | {"cached": True, "causal": is_causal}
        params["bounded"] = _is_worth_bounding(op, is_causal)
        rewriter.replace(op, [], [x.value for x in builder.results(Attention, *operands, **params)])
