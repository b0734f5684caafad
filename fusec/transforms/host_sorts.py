"""Hands NumPy the sorts and selections that it finishes sooner than a sorting network would.

A network takes n log^2 n steps, on vectors and on every thread. NumPy takes n steps to select and
n log n to sort, on one thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.pattern_rewriter import PatternRewriter

from fusec.costs import CostModel, costs_of, power_of_two
from fusec.dialects.dtypes import BF16, Array
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph import flow
from fusec.dialects.graph.borrowing import Borrower
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.dialects.graph.ordering import Ordering, OrderStatistics, Sorted, is_unrolled, word_type
from fusec.dialects.index import Index, minimum, product
from fusec.transforms.patterns import Pattern, PatternPass

HOST_CALL_CYCLES = 1 << 15
"""The time that a call of Python adds, with NumPy's own overhead."""
NETWORK_OPERATIONS = 256
"""The operations that a network spends on each word of a row of a few thousand."""
MOST_SELECTED = 8
"""The most ranks that are sooner selected one by one than read from the sorted row."""


def _select(row: Array, ranks: Sequence[int]) -> None:
    """Puts the elements of some ranks in place. NumPy uses vectors only for one rank at a time."""
    done = 0
    for rank in ranks:
        row[done:].partition(rank - done)
        done = rank + 1


def _order_statistics(given: Array, *ranks: Array) -> list[Array]:
    x, (*rows, length) = given.copy(), given.shape
    distinct = {min(max(n, 0), length - 1) for each in ranks for n in each.ravel().tolist()}
    if len(distinct) > MOST_SELECTED or x.size > length * length:
        x.sort()
    else:
        for row in x.reshape(-1, length):
            _select(row, sorted(distinct))
    firsts = np.arange(0, x.size, length).reshape(rows)
    return [np.array(x.take(firsts + each, mode="clip"), order="C") for each in ranks]


HOST_FUNCTIONS[Sorted.name] = Borrower(lambda x: [np.sort(x)])
HOST_FUNCTIONS[OrderStatistics.name] = Borrower(_order_statistics)


def _margins(op: Ordering, costs: CostModel, has_vectors: bool) -> list[Index]:
    """Returns expressions that are all at least 0 at the sizes at which NumPy is sooner."""
    x = op.operand_specs[0]
    (*rows, length), bits = x.shape, word_type(x.dtype).bits
    shortest = power_of_two(
        costs.operations_in(costs.cycles(HOST_CALL_CYCLES)) / NETWORK_OPERATIONS
    )
    if not has_vectors:
        return [x.size - shortest]
    has_few_rows = costs.fewest_tasks - 1 - product(rows)
    if bits == 64 and not costs.target.has("mask-registers"):  # No instruction is a comparator.
        return [length - shortest, has_few_rows]
    longest_cached = costs.capacity(costs.private_level) * 8 // bits
    return [length - longest_cached, has_few_rows] if isinstance(op, OrderStatistics) else [-1]


class SortOnTheHost(Pattern[Ordering]):
    """Calls NumPy at the sizes at which it is sooner. A size with no hint is tested as it runs."""

    root = Ordering

    def __init__(self, has_vectors: bool) -> None:
        self.has_vectors = has_vectors

    def rewrite(self, op: Ordering, rewriter: PatternRewriter) -> None:
        x, sizes = op.operand_specs[0], Sizes(function_around(op))
        if x.dtype is BF16 or (isinstance(op, OrderStatistics) and is_unrolled(x)):
            return
        margins = _margins(op, costs_of(op), self.has_vectors)
        if not all(sizes.holds(each) for each in margins if sizes.hinted(each) is not None):
            return
        builder = GraphBuilder(rewriter.insert, op.location)
        operands = [Tensor(builder, each) for each in op.operands]

        def on_host() -> list[Tensor]:
            return flow.call_host(builder, op.name, operands, op.result_types)

        if unknown := [each for each in margins if sizes.hinted(each) is None]:
            margin = minimum(unknown[0], unknown[-1])
            results = flow.branch(
                builder, margin, on_host, lambda: builder.results(type(op), *operands)
            )
        else:
            results = on_host()
        rewriter.replace(op, [], [each.value for each in results])


@dataclass(frozen=True)
class HostSorts(PatternPass):
    """Makes host calls of the sorts and order statistics that NumPy finishes sooner."""

    name = "host-sorts"
    repeats = False
    target: str = "cpu"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [] if self.target == "cuda" else [SortOnTheHost(has_vectors=self.target == "cpu")]
