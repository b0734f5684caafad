"""Scaled dot-product attention and its gradient.

    y = softmax(masked(q @ transpose(k) * scale)) @ v

Neither op has the scores as an operand or a result, so a lowering is free never to store them.
"""

import math
from collections.abc import Sequence

from fusec.dialects.dtypes import BOOL
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite, MatMul
from fusec.dialects.graph.moves import above_diagonal, repeated, replaced, swapped
from fusec.dialects.index import Index, Indices, exact_quotient
from fusec.dialects.nn.softmax import ZEROED_ROWS, softmax_and_log_total
from fusec.dialects.op import FLAG, INDEX, REAL, any_number, one_of, optional, param
from fusec.dialects.tensors import Spec, broadcast_shapes


def _group_size(q: Spec, x: Spec) -> Index | None:
    """Returns how many heads of q share each head of x, or None where broadcasting serves."""
    if min(q.rank, x.rank) < 3 or q.shape[-3] == 1 or x.shape[-3] in (1, q.shape[-3]):
        return None
    if (count := exact_quotient(q.shape[-3], x.shape[-3])) is None:
        raise FusecValueError(f"the heads of {q} do not divide among those of {x}")
    return count


def _batch_of(q: Spec, x: Spec) -> Indices:
    return x.shape[:-2] if _group_size(q, x) is None else (*x.shape[:-3], q.shape[-3])


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Returns the keys or values, widened, with each head repeated for the queries of its group."""
    count = _group_size(q.spec, x.spec)
    return x.widen() if count is None else repeated(x.widen(), -3, count)


def _summed_like(dx: Tensor, x: Tensor, q: Tensor) -> Tensor:
    """Returns the gradient of x, added up over the heads and batch items that shared it."""
    if (count := _group_size(q.spec, x.spec)) is not None:
        dx = dx.reshape(replaced(dx.shape, -3, x.shape[-3], count)).sum([-3])
    own = (*(1,) * (dx.rank - x.rank), *x.shape)
    shared = [axis for axis, size in enumerate(own) if size != dx.shape[axis]]
    return (dx.sum(shared) if shared else dx).reshape(x.shape).cast(x.dtype)


def is_row_flag(mask: Spec) -> bool:
    return mask.dtype is BOOL and mask.shape[-1:] in ((), (1,))


class Attending(Composite):
    """q is `[..., queries, width]`, k is `[..., keys, width]` and v is `[..., keys, outputs]`. The
    other axes broadcast, and along axis -3 a run of heads of q may share one head of k and v.
    `scale` defaults to `1 / sqrt(width)`. The masks broadcast to the scores and apply in order: a
    float mask is added, and where an `i1` mask is false the score becomes `masked_score`. With
    `causal`, query `i` then sees only the keys up to `past + i`. `zeroed_rows` is softmax's, or
    `"given"`: the last mask is then an `i1` that is true for the rows whose softmax is zeroed.
    """

    holds_products = True
    scale = optional(REAL)
    masked_score = param(REAL, -math.inf)
    causal = param(FLAG, False)
    past = param(INDEX, 0)
    zeroed_rows = param(one_of(*ZEROED_ROWS, "given"), "masked")

    def result_specs(self, q: Spec, k: Spec, v: Spec, *masks: Spec) -> list[Spec]:
        """Returns the types of the output and of the log-sum-exp."""
        require_kind(ew.FLOATS, q, k, v)
        if min(q.rank, k.rank, v.rank) < 2:
            raise FusecValueError(f"needs two axes in each of {q}, {k} and {v}")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise FusecValueError(f"the keys {k} do not suit the queries {q} and the values {v}")
        rows = (*broadcast_shapes(q.shape[:-2], _batch_of(q, k)), q.shape[-2])
        scores = Spec((*rows, k.shape[-2]), q.dtype)
        for mask in masks:
            if not (mask.dtype is BOOL or mask.dtype.is_float):
                raise FusecError(f"a mask has i1 or float elements, unlike {mask}")
            if broadcast_shapes(mask.shape, scores.shape) != scores.shape:
                raise FusecValueError(f"the mask {mask} does not broadcast to the scores {scores}")
        if self.zeroed_rows == "given" and not (masks and is_row_flag(masks[-1])):
            raise FusecError("needs a last mask of i1, with one element for each row of scores")
        batch = broadcast_shapes(rows[:-1], _batch_of(q, v))
        return [Spec((*batch, rows[-1], v.shape[-1]), q.dtype), Spec(rows, q.dtype.working)]

    def scaled(self, x: Tensor, width: Index) -> Tensor:
        if self.scale is not None:
            return x * self.scale
        if isinstance(width, int):
            return x * (1 / math.sqrt(max(width, 1)))
        return x * (1 / x.like(width).sqrt())

    def score_masks(self, masks: Sequence[Tensor]) -> Sequence[Tensor]:
        return masks[:-1] if self.zeroed_rows == "given" else masks

    def zeroed(self, shares: Tensor, masks: Sequence[Tensor]) -> Tensor:
        return select(masks[-1], 0, shares) if self.zeroed_rows == "given" else shares

    def scores(self, q: Tensor, k: Tensor, masks: Sequence[Tensor]) -> Tensor:
        scores = self.scaled(q.widen().apply(MatMul, swapped(_for_each_head(k, q))), q.shape[-1])
        for mask in self.score_masks(masks):
            if mask.dtype is BOOL:
                scores = select(mask, scores, self.masked_score)
            else:
                scores = scores + mask.cast(scores.dtype)
        if self.causal:
            scores = select(above_diagonal(scores) > self.past, -math.inf, scores)
        return scores


class Attention(Attending):
    """`(q, k, v, *masks)` gives the output, and the log-sum-exp of each row of scores."""

    name = "nn.attention"
    arity = any_number(3)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return self.result_specs(*operands)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        q, k, v, *masks = operands
        shares, log_total = softmax_and_log_total(self.scores(q, k, masks), -1, self.zeroed_rows)
        y = self.zeroed(shares, masks).apply(MatMul, _for_each_head(v, q))
        return [y.cast(q.dtype), log_total.reshape(shares.shape[:-1])]


class AttentionGrad(Attending):
    """`(dy, q, k, v, *masks)` gives `(dq, dk, dv)`.

    With `saved`, both results of `nn.attention` follow the masks, and spare it the softmax.
    """

    name = "nn.attention_grad"
    arity = any_number(4)
    saved = param(FLAG, False)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        dy, *given = operands
        if self.saved and len(given) < 5:
            raise FusecError("with saved, needs the results of nn.attention as its last operands")
        results = self.result_specs(*(given[:-2] if self.saved else given))
        require_same(results[0], dy)
        for expected, actual in zip(results, given[-2:] if self.saved else (), strict=False):
            require_same(expected, actual)
        return given[:3]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, q, k, v, *masks = operands
        dy = dy.widen()
        if self.saved:
            *masks, y, log_total = masks
            shares = self.scores(q, k, masks) - log_total.reshape((*log_total.shape, 1))
            shares = shares.apply(ew.Exp)
            if self.zeroed_rows == "undefined":
                shares = select(shares.apply(ew.IsNan), 0, shares)
        else:
            shares, _ = softmax_and_log_total(self.scores(q, k, masks), -1, self.zeroed_rows)
        shares = self.zeroed(shares, masks)
        dshares = dy.apply(MatMul, swapped(_for_each_head(v, q)))
        mean = (dy * y.widen() if self.saved else shares * dshares).sum([-1], keepdims=True)
        dscores = self.scaled(shares * (dshares - mean), q.shape[-1])
        for mask in self.score_masks(masks):
            if mask.dtype is BOOL and self.masked_score != -math.inf:
                dscores = select(mask, dscores, 0)
        return [
            _summed_like(dscores.apply(MatMul, _for_each_head(k, q)), q, q),
            _summed_like(swapped(dscores).apply(MatMul, q.widen()), k, q),
            _summed_like(swapped(shares).apply(MatMul, dy), v, q),
        ]


OPS = (Attention, AttentionGrad)
