"""Keeps as contractions only those that gain from a micro-kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Operation

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects.control import LOOPS, block_of, bound_in, is_zero_trip_guard, own_sizes
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Cast
from fusec.dialects.graph.movement import View, beneath_views
from fusec.dialects.graph.reductions import Sum
from fusec.dialects.index import product
from fusec.dialects.target import target_of
from fusec.transforms.constants import is_constant
from fusec.transforms.control.bounds import BoundSizes, is_in_loop
from fusec.transforms.patterns import Identity, Pattern, PatternPass, producer
from fusec.transforms.samples import SampleContraction

FEWEST_COLUMNS = 8
"""The fewest columns that do not leave most of a vector empty."""
FEWEST_THIN_TERMS = 12
"""The shortest reduction at which part-filled vectors beat the shuffles of a plain sum."""
LONGEST_UNWIDENED_SUM = 2048
"""The longest reduction that needs no wide accumulator: each lane adds a few hundred terms."""
PLAIN_TERM_COST = 8
"""The operations that a term of a plain sum takes: two loads, a product and an addition."""


def is_weight(op: Contract) -> bool:
    """Returns whether packing the second operand once serves many calls or loop iterations."""
    if is_constant(operand := op.operands[1]):
        return True
    if not isinstance(loop := op.parent_op(), LOOPS) or is_zero_trip_guard(loop):
        return False
    varying = bound_in(loop)
    while isinstance(view := operand.owner, View) and varying.isdisjoint(own_sizes(view)):
        operand = view.operands[0]
    return block_of(operand) is not op.parent


def fewest_dot_terms(op: Contract) -> int:
    """Returns the terms beside which it is negligible to add up the lanes of an accumulator.

    That takes about two multiply-adds' time.
    """
    return NEGLIGIBLE * 2 * target_of(op).lanes(op.spec.dtype.bits)


def summed(op: Contract, terms: Tensor, axes: Sequence[int]) -> Tensor:
    """Returns the sum of a contraction's products, no more exact than a micro-kernel makes it."""
    function, count = function_around(op), op.size_along(op.reduced_axes)
    if is_in_loop(op):
        bounds = BoundSizes(function)
        count = bounds.upper_bound(count, bounds.taken) or count
    is_plain = op.spec.dtype.is_float and Sizes(function).at_most(count, LONGEST_UNWIDENED_SUM)
    return terms.apply(Sum, axes=tuple(axes), plain=is_plain, contracts=target_of(op).is_gpu)


def _is_a_small_step(op: Contract) -> bool:
    """Returns whether the op is in a loop, and as a plain sum takes little time beside a launch.

    The whole loop may then become one kernel.
    """
    if target_of(op).is_gpu or op.blocked or op.is_mixed or not is_in_loop(op):
        return False
    costs = costs_of(op)
    most = costs.serial_operations // NEGLIGIBLE // PLAIN_TERM_COST
    return BoundSizes(function_around(op)).is_typically_within(product(op.domain), most)


class PutColumnsSecond(Identity[Contract]):
    """contract(a, b) = contract(b, a), so that the second operand varies by column, not by row."""

    root = Contract

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if not op.long_axes or op.lanes is not None or op.dot or op.decodes:
            return None
        *others, last = op.long_axes
        a, b = ((x.shape[last] != 1, sum(x.shape[i] == 1 for i in others)) for x in operands)
        return op.restated(*operands[::-1], blocked=None) if a > b else None


class ExpandContraction(Identity[Contract]):
    """contract(a, b) = sum(a * b), unless it has been packed."""

    root = Contract

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        is_empty = 0 in op.domain or op.size_along(op.reduced_axes) == 1 or not op.long_axes
        if not is_empty and not op.paired and (op.lanes is not None or self.is_kept(op)):
            return None
        a, b, *_ = operands
        if op.is_mixed:
            return Tensor(a.builder, op.expand(a.builder.insert)[0])
        if is_empty and (0 in op.domain or not is_in_loop(op)):
            return (a * b).sum(op.reduced_axes)
        return summed(op, a * b, op.reduced_axes)

    def is_kept(self, op: Contract) -> bool:
        return False


class ExpandThinContraction(ExpandContraction):
    """contract(a, b) = sum(a * b), where there is too little reuse to pay for packing."""

    def is_kept(self, op: Contract) -> bool:
        if _is_a_small_step(op):
            return False
        sizes = Sizes(function_around(op))
        columns, rows = op.long_axes[-1], op.size_along(op.row_axes)
        if not sizes.at_least(op.domain[columns], FEWEST_COLUMNS):
            return (
                op.operand_specs[0].shape[columns] == 1
                and sizes.at_least(op.size_along(op.reduced_axes), FEWEST_THIN_TERMS)
                and (is_weight(op) or sizes.at_least(rows, FEWEST_COLUMNS))
            )
        if op.blocked == "streamed":
            return True
        matrix, costs = beneath_views(op.operands[1]), costs_of(op)
        if (cast := producer(matrix, Cast)) and matrix.has_one_use():
            matrix = beneath_views(cast.operands[0])
        if is_weight(op) or sizes.at_least(rows, costs.busy_rows):
            return True
        if isinstance(matrix.owner, Operation):
            return False
        # Plain sums would share one pass over a matrix, and fuse with the work around a small one.
        return sizes.at_least(rows, 2) or (
            op.long_axes == [columns]
            and matrix.has_one_use()
            and sizes.at_least(op.size_along(op.reduced_axes), fewest_dot_terms(op))
            and sizes.at_least(op.operand_specs[1].size, costs.cached_elements)
        )


@dataclass(frozen=True)
class ChooseContractions(PatternPass):
    """Orders each contraction's operands, and makes a plain sum of one that is too thin."""

    name = "choose-contractions"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [SampleContraction(), PutColumnsSecond(), ExpandThinContraction()]


@dataclass(frozen=True)
class ExpandContractions(PatternPass):
    """Makes a plain sum of each unpacked contraction, for a target with no micro-kernel."""

    name = "expand-contractions"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [ExpandContraction()]
