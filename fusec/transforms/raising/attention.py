"""The rule for attention. Spelt-out softmaxes have been raised by the time that it applies.

    q @ k  ->  * or / numbers  ->  + and select masks  ->  softmax  ->  zero some rows  ->  @ v

Any step but the softmax and the products may be missing, and casts may stand between them. Factors
of q and k stay where they are, since they cost less there than on the scores. A cache of keys is
the exception, as its factor would take a pass of its own.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from xdsl.ir import Block, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.movement import Concat, UpdateSlice, beneath_views
from fusec.dialects.graph.moves import swapped
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.nn.attention import Attention, is_row_flag
from fusec.dialects.nn.softmax import Softmax
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import is_constant
from fusec.transforms.patterns import Pattern, Refusal, users
from fusec.transforms.raising.formulas import number_in
from fusec.transforms.raising.replacing import replace_spelling

MOST_STEPS = 8


class _Step(NamedTuple):
    """An op on the scores, and which of its operands they are."""

    op: GraphOp
    position: int

    @property
    def other(self) -> SSAValue:
        """The factor, the added mask, or what a select puts in place of a score."""
        return self.op.operands[isinstance(self.op, ew.Select) * 2 + 1 - self.position]


def _positions(op: object) -> tuple[int, ...]:
    """Returns the operands that could be the scores."""
    if isinstance(op, ew.Select):
        return 1, 2
    if isinstance(op, ew.Add | ew.Mul):
        return 0, 1
    return (0,) if isinstance(op, ew.Div | ew.Cast) else ()


def _paths(value: SSAValue, depth: int = MOST_STEPS) -> Iterator[tuple[MatMul, list[_Step]]]:
    """Yields each product that the value could be the scores of, with the steps from there."""
    if isinstance(op := value.owner, MatMul):
        yield op, []
    for position in _positions(op) if depth else ():
        assert isinstance(op, GraphOp)
        step, scores = _Step(op, position), op.operands[position]
        needs_number = isinstance(op, ew.Mul | ew.Div | ew.Select)
        if spec_of(scores).shape != op.spec.shape or op.operands.count(scores) > 1:
            continue
        if not needs_number or number_in(step.other) is not None:
            yield from ((first, [*steps, step]) for first, steps in _paths(scores, depth - 1))


def _zeroing(shares: SSAValue) -> list[GraphOp]:
    """Returns the ops of `select(flag, 0, shares)`, for a flag of NaN or of whole rows."""
    for op in users(shares):
        if isinstance(op, ew.Select) and op.operands[2] is shares and op.spec == spec_of(shares):
            flag, filler, _ = op.operands
            if number_in(filler) != 0:
                continue
            if isinstance(test := flag.owner, ew.IsNan) and test.operands[0] is shares:
                return [test, op]
            if is_row_flag(spec_of(flag)):
                return [op]
    return []


def _ops_after(softmax: Softmax) -> list[GraphOp]:
    """Returns the ops from the softmax to the product with the values, or an empty list."""
    ops: list[GraphOp] = [softmax]
    while len(ops) < MOST_STEPS:
        readers = users(shares := ops[-1].result)
        for op in readers:
            if isinstance(op, MatMul) and op.operands[0] is shares is not op.operands[1]:
                return [*ops, op]
        casts = [op for op in readers if isinstance(op, ew.Cast)]
        if not (more := _zeroing(shares) or casts[:1]):
            break
        ops += more
    return []


def _scale_of(steps: list[_Step]) -> float:
    scale, is_masked = 1.0, False
    for step in steps:
        if isinstance(step.op, ew.Mul | ew.Div):
            if is_masked:
                raise Refusal("the scores are scaled after a mask")
            factor = number_in(step.other)
            if not factor or not math.isfinite(factor):
                raise Refusal(f"the scores are scaled by {factor}")
            scale = scale * factor if isinstance(step.op, ew.Mul) else scale / factor
        is_masked |= isinstance(step.op, ew.Add | ew.Select)
    return scale


def _unscaled_cache(keys: SSAValue) -> tuple[SSAValue, float]:
    """Returns the keys without a numeric factor, and that factor, if they come from a cache."""
    if isinstance(op := keys.owner, ew.Mul) and is_plain(op):
        for x, other in (op.operands, op.operands[::-1]):
            is_cache = isinstance(beneath_views(x).owner, Block | Concat | Scatter | UpdateSlice)
            factor = number_in(other)
            if is_cache and factor and math.isfinite(factor) and spec_of(x) == op.spec:
                return x, factor
    return keys, 1.0


def _masked_score(steps: list[_Step]) -> float:
    fills = [number_in(step.other) for step in steps if isinstance(step.op, ew.Select)]
    if len(set(fills)) > 1:
        raise Refusal("its masks fill the scores with different numbers")
    return -math.inf if not fills or fills[0] is None else fills[0]


def _masks(steps: list[_Step], builder: GraphBuilder) -> Iterator[Tensor]:
    for step in steps:
        if isinstance(step.op, ew.Add):
            yield Tensor(builder, step.other)
        elif isinstance(step.op, ew.Select):
            condition = Tensor(builder, step.op.operands[0])
            yield condition if step.position == 1 else ~condition


def _zeroed_rows(softmax: Softmax, after: list[GraphOp]) -> tuple[str, list[SSAValue]]:
    """Returns the composite's parameter, and the mask that goes with it if there is one."""
    flags = [op.operands[0] for op in after if isinstance(op, ew.Select)]
    if not flags:
        return softmax.zeroed_rows, []
    if len(flags) > 1 or softmax.zeroed_rows != "none":
        raise Refusal("its rows are zeroed in two ways")
    return ("undefined", []) if flags[0].owner in after else ("given", flags)


class RaiseAttention(Pattern[Softmax]):
    """softmax(masked(q @ k * scale)) @ v = attention(q, transpose(k), v, masks)"""

    root = Softmax

    def rewrite(self, op: Softmax, rewriter: PatternRewriter) -> None:
        if op.axis % op.spec.rank != op.spec.rank - 1 or not (after := _ops_after(op)):
            return
        # Of two products that are added, one with weights is a bias, as for relative positions.
        paths = (path for path in _paths(op.operands[0]) if not _has_weights(path[0]))
        if (path := next(paths, None)) is None or _has_weights(after[-1]):
            return
        first, steps = path
        ops, dtype = [first, *(step.op for step in steps), *after], after[-1].spec.dtype
        types = {each.spec.dtype for each in ops if not isinstance(each, ew.IsNan)}
        if not all(is_plain(each) and each.parent is op.parent for each in ops):
            return
        if types - {dtype, dtype.working}:
            raise Refusal("its steps are in types other than its result's and the working one")
        zeroed_rows, flags = _zeroed_rows(op, after)
        added = [step.other for step in steps if isinstance(step.op, ew.Add)]
        if any(x.owner in ops for x in (after[-1].operands[1], *added, *flags)):
            raise Refusal("the values or a mask are made from the scores")
        keys, factor = _unscaled_cache(first.operands[1])
        scale = _scale_of(steps) * factor
        params: dict[str, Any] = {"scale": scale, "masked_score": _masked_score(steps)}

        def build(builder: GraphBuilder) -> Tensor:
            q, k, v = (Tensor(builder, x) for x in (first.operands[0], keys, after[-1].operands[1]))
            if q.dtype is not v.dtype:
                q, k, v = q.widen(), k.widen(), v.widen()
            operands = (
                q,
                swapped(k),
                v,
                *_masks(steps, builder),
                *(Tensor(builder, x) for x in flags),
            )
            y, _ = builder.results(Attention, *operands, zeroed_rows=zeroed_rows, **params)
            return y.cast(dtype)

        replace_spelling(rewriter, ops[::-1], build)


def _has_weights(product: GraphOp) -> bool:
    """Returns whether the product is a layer, which stays one so that its weights are packed."""
    return any(map(is_constant, product.operands))
