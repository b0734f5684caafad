"""Recognises the carried values whose steps may be combined in any order.

Sums and products of floats are not among them: a recurrence keeps its rounding.
"""

import math
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue

from fusec.dialects.control import TERMINATORS
from fusec.dialects.dtypes import BOOL, DType, Number
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import ArgMax, ArgMin
from fusec.dialects.graph.movement import Gather, Reshape
from fusec.dialects.tensors import spec_of
from fusec.transforms.loops.carried import Slot, slots_of
from fusec.transforms.patterns import Identity, producer, users

_REDUCTIONS: dict[type[GraphOp], type[reductions.Reduction]] = {
    ew.Add: reductions.Sum,
    ew.Mul: reductions.Prod,
    ew.Maximum: reductions.Max,
    ew.Minimum: reductions.Min,
    ew.Or: reductions.AnyTrue,
    ew.And: reductions.AllTrue,
}


class Fold(NamedTuple):
    """A value that the steps only combine more into, with one associative op.

    So each step may start from the identity instead, and their results be reduced.
    """

    combine: type[GraphOp]

    def identity(self, dtype: DType) -> Number:
        return _REDUCTIONS[self.combine].reducer.identity(dtype)

    def finish(self, initial: Tensor, steps: Tensor) -> Tensor:
        return initial.apply(self.combine, steps.reduce(_REDUCTIONS[self.combine], [0], False))


def _inner_slot(op: Operation, index: int) -> Slot | None:
    receiver = op.parent_op() if isinstance(op, TERMINATORS) else op
    is_structured = isinstance(receiver, scf.ForOp | scf.IfOp)
    return slots_of(receiver)[index - len(op.operands)] if receiver and is_structured else None


def fold_of(slot: Slot) -> Fold | None:
    accumulator, dtype = slot.received[0], spec_of(slot.received[0]).dtype
    partial, pending = {accumulator}, [accumulator]
    kinds, joins = set[type[GraphOp]](), list[list[SSAValue]]([slot.sent[1:]])
    combining: list[Operation] = []
    while pending:
        for use in pending.pop().uses:
            op, made = use.operation, list[SSAValue](use.operation.results)
            if (inner := _inner_slot(op, use.index)) is not None:
                if inner == slot:
                    continue
                if op.parent is accumulator.owner and isinstance(op, scf.YieldOp):
                    return None
                made = inner.received
                joins.append(inner.sent)
            elif isinstance(op, ew.Select) and use.index:
                joins.append(list(op.operands[1:]))
            elif type(op) in _REDUCTIONS or (isinstance(op, ew.Sub) and use.index == 0):
                assert isinstance(op, GraphOp)
                kinds.add(ew.Add if isinstance(op, ew.Sub) else type(op))
                combining.append(op)
            elif not isinstance(op, Reshape) or op.spec.size != 1:
                return None
            pending += (x for x in made if x not in partial)
            partial.update(made)
    if len(kinds) != 1 or not all(map(partial.issuperset, joins)):
        return None
    if any(partial.issuperset(op.operands) for op in combining):
        return None
    (kind,) = kinds
    is_rounded = dtype.is_float and kind in (ew.Add, ew.Mul)
    return None if is_rounded or (kind in (ew.Or, ew.And) and dtype is not BOOL) else Fold(kind)


class Search(NamedTuple):
    """`if x > best: best = x`, with any other values that are kept from the same step."""

    best: int
    is_greatest: bool
    kept: dict[int, SSAValue]
    """What a better step gives to each carried value, by its position. The best is one."""
    ops: list[Operation]

    def finish(self, initial: list[Tensor], steps: dict[int, Tensor]) -> dict[int, Tensor]:
        """Returns the results. The first of equals wins, and a NaN never does."""
        x, worst = steps[self.best], -math.inf if self.is_greatest else math.inf
        ranked = select(x.apply(ew.IsNan), worst, x) if x.dtype.is_float else x
        step = ranked.reduce(ArgMax if self.is_greatest else ArgMin, [0], False)
        found = {n: each.apply(Gather, step, clamp=True) for n, each in steps.items()}
        is_better = found[self.best].apply(
            ew.Greater if self.is_greatest else ew.Less, initial[self.best]
        )
        return {n: select(is_better, each, initial[n]) for n, each in found.items()}


def search_of(slot: Slot, slots: list[Slot]) -> Search | None:
    best, choice = slot.received[0], producer(slot.sent[1], ew.Select)
    if choice is None or not isinstance(test := choice.operands[0].owner, ew.Greater | ew.Less):
        return None
    candidate = choice.operands[1]
    if set(test.operands) != {candidate, best} or test.spec.rank or choice.spec.dtype is BOOL:
        return None
    is_greatest = (test.operands[0] is candidate) == isinstance(test, ew.Greater)
    search = Search(slots.index(slot), is_greatest, {}, [test])
    for op in users(test.result):
        position = next((n for n, x in enumerate(slots) if x.sent[1].owner is op), None)
        if position is None or not isinstance(op, ew.Select) or not op.result.has_one_use():
            return None
        old = slots[position].received[0]
        if op.operands[2] is not old or op.operands[1] is old or op.operands[1].type != old.type:
            return None
        if not set(users(old)) <= {op, test} or op.operands[1].owner is test:
            return None
        search.kept[position] = op.operands[1]
        search.ops.append(op)
    return search


class SelectExtreme(Identity[ew.Select]):
    """select(a > b, a, b) = maximum(a, b) and the like, for integers, as Python's `max` is."""

    root, producers = ew.Select, (ew.Greater, ew.GreaterEqual, ew.Less, ew.LessEqual)

    def equivalent(self, op: ew.Select, *operands: Tensor) -> Tensor | None:
        condition, a, b = operands
        test = condition.value.owner
        if not isinstance(test, self.producers) or a.dtype.is_float:
            return None
        if set(test.operands) != {a.value, b.value} or not condition.value.has_one_use():
            return None
        is_greater = isinstance(test, ew.Greater | ew.GreaterEqual)
        return a.apply(ew.Maximum if (test.operands[0] is a.value) == is_greater else ew.Minimum, b)
