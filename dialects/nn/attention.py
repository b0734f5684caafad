"""Scaled dot-product attention and its gradient.

    y = softmax(masked(q @ transpose(k) * scale)) @ v

Neither op has the scores as an operand or a result, so a lowering is free never to store them.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeVar

from fusec.dialects.dtypes import BOOL, F64, I32, I64
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import require_kind, require_same
from fusec.dialects.graph.blockwise import Bounded, ShiftedExp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import Composite, MatMul
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.moves import repeated, replaced, swapped
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import Index, Indices, exact_quotient
from fusec.dialects.nn import visibility
from fusec.dialects.nn.masks import check_dropout_rate, drawn, dropped
from fusec.dialects.nn.softmax import ZEROED_ROWS, softmax_and_log_total
from fusec.dialects.op import FLAG, INDEX, REAL, any_number, one_of, optional, param
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import Spec, broadcast_shapes

T = TypeVar("T")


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


def _is_in_use(x: Tensor, lengths: Tensor, axis: int) -> Tensor:
    return x.positions(axis, I64) < lengths.cast(I64)


def _cleared(x: Tensor, is_kept: Tensor) -> Tensor:
    """Returns `select(is_kept, x, 0)`, as one bitwise op that a micro-kernel can do as it loads."""
    bits = x.bitcast(I64 if x.dtype is F64 else I32)
    return (bits & select(is_kept, bits.like(-1), 0)).bitcast(x.dtype)


def _summed_like(dx: Tensor, x: Tensor, q: Tensor) -> Tensor:
    """Returns the gradient of x, added up over the heads and batch items that shared it."""
    if (count := _group_size(q.spec, x.spec)) is not None:
        dx = dx.reshape(replaced(dx.shape, -3, x.shape[-3], count)).sum([-3])
    return _summed_to(dx, x)


def _summed_to(dx: Tensor, x: Tensor) -> Tensor:
    """Returns the gradient of x, added up along the axes that were broadcast."""
    own = (*(1,) * (dx.rank - x.rank), *x.shape)
    shared = [axis for axis, size in enumerate(own) if size != dx.shape[axis]]
    return (dx.sum(shared) if shared else dx).reshape(x.shape).cast(x.dtype)


def is_lengths(mask: Spec) -> bool:
    return mask.dtype.is_integer and all(size == 1 for size in mask.shape[-3:])


def is_row_flag(mask: Spec) -> bool:
    return mask.dtype is BOOL and mask.shape[-1:] in ((), (1,))


class Attending(Composite):
    """q is `[..., queries, width]`, k is `[..., keys, width]` and v is `[..., keys, outputs]`. The
    other axes broadcast, and along axis -3 a run of heads of q may share one head of k and v.
    `scale` defaults to `1 / sqrt(width)`. The masks broadcast to the scores and apply in order: a
    float mask is added, and where an `i1` mask is false the score becomes `masked_score`. With
    `causal`, query `i` then sees only the keys up to `past + i`. `zeroed_rows` is softmax's, or
    `"given"`: the last mask is then an `i1` that is true for the rows whose softmax is zeroed.

    An integer mask, of size 1 along its last three axes, is the number of keys in use. Later keys
    and values may hold anything, NaN included. With `softcap`, a score is first made
    `softcap * tanh(score / softcap)`.

    With a `dropout` rate, a seed follows the masks, and the softmax goes through `nn.dropout`. With
    `bounded`, the decomposition works out which keys each query sees, so kernels can skip the rest.
    With `cached`, k and v are read where they lie, and keys are skipped by the masks alone, so a
    NaN in a hidden one need not spread. With `narrow`, the softmax's weights and their gradient
    may be rounded to the type of q before they are multiplied.
    With `split`, the log-sum-exp is two values that add up to it: the greatest score, and the rest.
    Their sum would lose the rest where a large mask covers a whole row.
    """

    holds_products = True
    scale = optional(REAL)
    softcap = optional(REAL)
    masked_score = param(REAL, -math.inf)
    causal = param(FLAG, False)
    past = param(INDEX, 0)
    zeroed_rows = param(one_of(*ZEROED_ROWS, "given"), "masked")
    dropout = param(REAL, 0.0)
    bounded = param(FLAG, False)
    cached = param(FLAG, False)
    narrow = param(FLAG, False)
    split = param(FLAG, False)

    def inputs(self, operands: Sequence[T]) -> Sequence[T]:
        """Returns the operands of the forward op."""
        return operands

    def masks(self, operands: Sequence[T]) -> Sequence[T]:
        return self.inputs(operands)[3 : -1 if self.dropout else None]

    def result_specs(self, operands: Sequence[Spec]) -> list[Spec]:
        """Returns the types of the output and of the log-sum-exp."""
        (q, k, v, *rest), masks = self.inputs(operands), self.masks(operands)
        check_dropout_rate(self.dropout)
        if self.dropout and (not rest or rest[-1].rank or not rest[-1].dtype.is_integer):
            raise FusecError("with dropout, needs an integer seed of rank 0 after the masks")
        require_kind(ew.FLOATS, q, k, v)
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise FusecError(f"'softcap' must be positive and finite, not {self.softcap}")
        if min(q.rank, k.rank, v.rank) < 2:
            raise FusecValueError(f"needs two axes in each of {q}, {k} and {v}")
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            raise FusecValueError(f"the keys {k} do not suit the queries {q} and the values {v}")
        rows = (*broadcast_shapes(q.shape[:-2], _batch_of(q, k)), q.shape[-2])
        scores = Spec((*rows, k.shape[-2]), q.dtype)
        for mask in masks:
            if not (mask.dtype is BOOL or mask.dtype.is_float or is_lengths(mask)):
                raise FusecError(
                    f"a mask has i1 or float elements, or one length for all heads, unlike {mask}"
                )
            if broadcast_shapes(mask.shape, scores.shape) != scores.shape:
                raise FusecValueError(f"the mask {mask} does not broadcast to the scores {scores}")
        if self.zeroed_rows == "given" and not (masks and is_row_flag(masks[-1])):
            raise FusecError("needs a last mask of i1, with one element for each row of scores")
        batch = broadcast_shapes(rows[:-1], _batch_of(q, v))
        logs = [Spec(rows, q.dtype.working)] * (1 + self.split)
        return [Spec((*batch, rows[-1], v.shape[-1]), q.dtype), *logs]

    def by_rows(self, a: Tensor, b: Tensor) -> Tensor:
        return a.apply(MatMul, b, blocked="streamed" if self.cached else "rows")

    def rounded(self, weights: Tensor) -> Tensor:
        """Returns the first operand of a product with k, v, q or dy."""
        return weights.cast(self.operand_specs[0].dtype).widen() if self.narrow else weights

    def scaled(self, x: Tensor, width: Index) -> Tensor:
        if self.scale is not None:
            return x * self.scale
        if isinstance(width, int):
            return x * (1 / math.sqrt(max(width, 1)))
        return x * (1 / x.like(width).sqrt())

    def score_masks(self, masks: Sequence[T]) -> Sequence[T]:
        return masks[:-1] if self.zeroed_rows == "given" else masks

    def _masked(self, scores: Tensor, masks: Sequence[Tensor]) -> Tensor:
        for mask in masks:
            if mask.dtype is BOOL:
                scores = select(mask, scores, self.masked_score)
            elif mask.dtype.is_integer:
                scores = select(_is_in_use(scores, mask, -1), scores, -math.inf)
            else:
                scores = scores + mask.cast(scores.dtype)
        if self.causal:
            is_later = scores.positions(-1, I64) > scores.positions(-2, I64) + self.past
            scores = select(is_later, -math.inf, scores)
        return scores

    def factors(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """Returns q, k and v, with zeros for the keys and values that are not in use."""
        q, *cache = self.inputs(operands)[:3]
        for lengths in (x for x in self.masks(operands) if x.dtype.is_integer):
            cache = [_cleared(x.widen(), _is_in_use(x, lengths, -2)) for x in cache]
        return [q, *cache]

    def _capped(self, q: Tensor, k: Tensor) -> Tensor:
        """Returns the scores before the masks, as shares of any `softcap`."""
        scores = self.scaled(self.by_rows(q.widen(), swapped(_for_each_head(k, q))), q.shape[-1])
        return scores if self.softcap is None else (scores * (1 / self.softcap)).apply(ew.Tanh)

    def scores(self, operands: Sequence[Tensor], *gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the masked scores, and those of `_capped`.

        In a gradient, the weights of the scores also multiply dy.
        """
        (q, k, v), masks = self.factors(operands), self.score_masks(self.masks(operands))
        k = (
            self.inputs(operands)[1] if self.cached and not gradient else k
        )  # Its scores are masked.
        capped = self._capped(q, k)
        scores = capped if self.softcap is None else capped * self.softcap
        masked = self._masked(scores, masks)
        if not self.bounded or 0 in (scores.spec.size, q.spec.size, v.spec.size):
            return masked, capped
        if self.cached:
            margin = visibility.margin_of_masks(q, masks)
        else:
            unscaled = visibility.greatest_term(q, k)
            others = [unscaled, visibility.greatest_term(v, *gradient) * self.dropout_scale]
            margin = visibility.margin_for(self.scaled(unscaled, q.shape[-1]), others)
        if self.causal and not masks and is_nonnegative(self.past, {}):
            bounds = visibility.causal_range(scores, self.past, margin)
        else:
            bounds = visibility.masked_range(self.bias(q, k, masks), margin)
        return masked.apply(Bounded, *bounds), capped

    def bias(self, q: Tensor, k: Tensor, masks: Sequence[Tensor]) -> Tensor:
        """Returns what the masks make of scores of 0."""
        shape = (q.shape[-2], k.shape[-2])[-1 - self.causal :]
        return self._masked(q.builder.fill(0, q.dtype.working, shape), masks)

    @property
    def dropout_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0

    def dropped(self, x: Tensor, scores: Tensor, operands: Sequence[Tensor]) -> Tensor:
        if not self.dropout:
            return x
        rate = x.builder.fill(self.dropout, F64)
        return dropped(x, drawn(scores, self.inputs(operands)[-1], rate), rate)


class Attention(Attending):
    """`(q, k, v, *masks)` gives the output, and the log-sum-exp of each row of scores."""

    name = "nn.attention"
    arity = any_number(3)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return self.result_specs(operands)

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        """Divides by the total last, so the products need not wait for the end of the row."""
        (q, _, v), (scores, _) = self.factors(operands), self.scores(operands)
        rule = self.zeroed_rows
        if scores.spec.size == 0:
            y = self.by_rows(scores, _for_each_head(v, q))
            return [y.cast(q.dtype), *[scores.sum([-1])] * (1 + self.split)]
        is_given = rule == "given"
        kept = select(self.masks(operands)[-1], -math.inf, scores) if is_given else scores
        shift, weights, total = self._weights(kept)
        if is_given:
            is_zeroed = self.masks(operands)[-1]
        else:
            is_zeroed = shift.equals(-math.inf) if rule == "masked" else ~shift.apply(ew.IsFinite)
        kept = self.rounded(self.dropped(weights, scores, operands))
        y = self.by_rows(kept, _for_each_head(v, q))
        y = y * (1 / (total if rule == "none" else select(is_zeroed, 1, total)))
        shift, _, total = self._weights(scores) if is_given else (shift, weights, total)
        rest = select(shift.apply(ew.IsFinite), total.apply(ew.Log), math.nan)
        logs = [shift, rest] if self.split else [shift + rest]
        logs = [select(is_zeroed, 0, x) if rule == "masked" else x for x in logs]
        return [y.cast(q.dtype), *(x.reshape(scores.shape[:-1]) for x in logs)]

    def _weights(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each row's greatest score, the exponentials that it shifts, and their total."""
        shift = scores.max([-1], keepdims=True)
        weights = scores.apply(ShiftedExp, shift, only_finite=self.zeroed_rows == "undefined")
        return shift, weights, weights.sum([-1], keepdims=True)


class AttentionGrad(Attending):
    """`(dy, q, k, v, *masks)` gives `(dq, dk, dv)`.

    With `saved`, the results of `nn.attention` come last, and spare it the softmax. With
    `learned_mask`, the gradient of its one mask, which is added, is a fourth result.
    """

    name = "nn.attention_grad"
    arity = any_number(4)
    saved = param(FLAG, False)
    learned_mask = param(FLAG, False)

    def inputs(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[1 : -2 - self.split if self.saved else None]

    def saved_results(self, operands: Sequence[T]) -> Sequence[T]:
        return operands[1 + len(self.inputs(operands)) :]

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if self.saved and len(operands) < 6 + self.split:
            raise FusecError("with saved, needs the results of nn.attention as its last operands")
        results = self.result_specs(operands)
        require_same(results[0], operands[0])
        for expected, actual in zip(results, self.saved_results(operands), strict=False):
            require_same(expected, actual)
        if self.learned_mask and [x.dtype.is_float for x in self.masks(operands)] != [True]:
            raise FusecError("with learned_mask, needs exactly one mask, of floats")
        return operands[1 : 4 + self.learned_mask]

    def decompose(self, *operands: Tensor) -> Sequence[Tensor]:
        dy, (q, k, v), masks = operands[0].widen(), self.factors(operands), self.masks(operands)
        scores, capped = self.scores(operands, dy)
        if self.saved:
            y, *logs = self.saved_results(operands)
            shares = reduce(operator.sub, (x.reshape((*x.shape, 1)) for x in logs), scores)
            shares = shares.apply(ew.Exp)
            if self.zeroed_rows == "undefined":
                shares = select(shares.apply(ew.IsNan), 0, shares)
        else:
            shares, _ = softmax_and_log_total(scores, -1, self.zeroed_rows)
        if self.zeroed_rows == "given":
            shares = select(masks[-1], 0, shares)
        dshares = self.dropped(self.by_rows(dy, swapped(_for_each_head(v, q))), scores, operands)
        mean = (dy * y.widen() if self.saved else shares * dshares).sum([-1], keepdims=True)
        dmasked = shares * (dshares - mean)
        dscores = self.scaled(dmasked, q.shape[-1])
        if self.softcap is not None:
            dscores *= 1 - capped * capped
        for mask in self.score_masks(masks):
            if mask.dtype is BOOL and self.masked_score != -math.inf:
                dscores = select(mask, dscores, 0)
        shares = self.rounded(self.dropped(shares, scores, operands))
        dscores = self.rounded(dscores)
        _, keys, values = self.inputs(operands)[:3]
        slopes = [
            _summed_like(self.by_rows(dscores, _for_each_head(k, q)), q, q),
            _summed_like(swapped(dscores).apply(MatMul, q.widen(), blocked="terms"), keys, q),
            _summed_like(swapped(shares).apply(MatMul, dy, blocked="terms"), values, q),
        ]
        if not self.learned_mask:
            return slopes
        # Summed in the kernel, each matrix of the batch would leave a partial result of it all.
        # It waits for the others, or a scatter into the mask's table would split their kernel.
        return [*slopes, _summed_to(dmasked.apply(Barrier).apply(After, *slopes), masks[0])]


OPS = (Attention, AttentionGrad)
