"""Restates products that have a short side, before they are packed.

    few rows or columns, long terms that lie together     tiles of dot products
    a transposed matrix by few columns                    the operands change places
    a small result with many terms                        a batch of partial products, then a sum

Each reads its large operand once, in place and in long runs.
"""

from typing import Any

from xdsl.ir import Operation

from fusec.costs import NEGLIGIBLE, costs_of, power_of_two
from fusec.dialects.dtypes import I64
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.moves import narrowed
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, ceildiv, exact_quotient, product, substitute
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.target import L1, MEMORY
from fusec.fusion.engine.policy import fewest_shared_rows
from fusec.targets.cpu.schedule.dots import DOT_COLUMNS, can_take_dots, dot_rows
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.narrow_operands import has_bf16_dot
from fusec.targets.cpu.schedule.operand_layouts import Packing
from fusec.transforms.constants import is_constant
from fusec.transforms.contractions import fewest_dot_terms, is_weight


class _Thin(Packing):
    def _is_open(self, op: Contract) -> bool:
        """Returns whether this is a product of matrices whose schedule is still to be chosen.

        Weights are packed once, and their products have the same bits for any number of rows.
        """
        if is_constant(op.operands[0]) or is_weight(op):
            return False
        if op.lanes is not None or op.blocked or op.dot or op.decodes or op.upper:
            return False
        if not op.row_axes and len(op.long_axes) > 1:
            return False
        return op.operand_specs[0].shape[op.long_axes[-1]] == 1 and not self._may_share_rows(op)

    def _may_share_rows(self, op: Contract) -> bool:
        """Returns whether the first operand could be computed a few rows at a time."""
        source, costs = beneath_views(op.operands[0]), costs_of(op)
        if (
            not isinstance(source.owner, Operation)
            or self.step_along(op, 0, op.reduced_axes[-1]) != 1
        ):
            return False
        is_batch = len(op.row_axes) + 1 < len(op.long_axes)
        rows = op.size_along(op.row_axes)
        return is_batch or Sizes(function_around(op)).at_least(rows, fewest_shared_rows(costs))

    def _matrix_axes(self, op: Contract) -> tuple[list[int], int, int] | None:
        """Returns the axes of any rows, the columns and the terms, if none of them has several."""
        if not self._is_open(op) or len(op.row_axes) > 1 or len(op.reduced_axes) != 1:
            return None
        return op.row_axes, op.long_axes[-1], op.reduced_axes[0]

    def _axis_to_split(self, op: Contract) -> int | None:
        """Returns the longest reduction axis, if the result has fewer tiles than cores."""
        if not self._is_open(op):
            return None
        sizes, costs = Sizes(function_around(op)), costs_of(op)
        cores, (*others, columns) = costs.target.cores, op.long_axes
        axis = max(
            op.reduced_axes, key=lambda each: estimate(substitute(op.domain[each], sizes.hints))
        )
        batch = op.size_along([each for each in others if each not in op.row_axes])
        row_tiles = ceildiv(op.size_along(op.row_axes), costs.rows_to_amortize(MEMORY))
        suits = (
            all(x.shape[axis] != 1 for x in op.operand_specs)
            # Storing a partial result and adding it must be negligible beside its terms.
            and sizes.at_least(
                op.size_along(op.reduced_axes), cores * NEGLIGIBLE * costs.round_trip(MEMORY)
            )
            and sizes.at_least(op.domain[axis], cores * NEGLIGIBLE)
            and sizes.at_most(
                batch * row_tiles * ceildiv(op.domain[columns], WIDEST_VECTOR), cores - 1
            )
            and sizes.at_least(product(op.domain), power_of_two(costs.task_operations))
        )
        return axis if suits else None


def _swapped(op: Contract, a: Tensor, b: Tensor, **changes: Any) -> Tensor:
    """a @ b = (b.T @ a.T).T"""
    rows, columns = op.row_axes[0], op.long_axes[-1]
    order = [{rows: columns, columns: rows}.get(axis, axis) for axis in range(a.rank)]
    result = op.restated(b.transpose(order), a.transpose(order), **changes)
    kept = op.kept(tuple(range(a.rank)))
    return result.transpose([kept.index(axis) for axis in op.kept(tuple(order))])


class TakeDots(_Thin):
    """Chooses tiles of dot products, with the operand that has few vectors as the first."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if (axes := self._matrix_axes(op)) is None:
            return None
        sizes, costs, terms = Sizes(function_around(op)), costs_of(op), axes[2]
        if not can_take_dots(costs, op.spec.dtype):
            return None
        if not sizes.at_least(op.domain[terms], fewest_dot_terms(op)):
            return None
        counts = op.size_along(axes[0]), op.domain[axes[1]]
        for few, many in ((0, 1), (1, 0))[: 1 + len(axes[0])]:
            if self.step_along(op, many, terms) != 1 or not self._are_few(op, counts[few], few):
                continue
            is_shared = sizes.at_least(counts[many], costs.target.cores * DOT_COLUMNS)
            if not is_shared and self._axis_to_split(op) is not None:
                return None
            pair = list(operands)
            if self.step_along(op, few, terms) != 1:
                order = sorted(range(len(op.domain)), key=lambda axis: axis == terms)
                pair[few] = pair[few].apply(Copy, order=tuple(order))
            dot = "bf16" if has_bf16_dot(op) and exact_quotient(op.domain[terms], 2) else None
            if few:
                return _swapped(op, pair[0], pair[1], lanes=DOT_COLUMNS, dot=dot)
            return op.restated(*pair, lanes=DOT_COLUMNS, dot=dot)
        return None

    def _are_few(self, op: Contract, count: Index, operand: int) -> bool:
        """Returns whether an operand's vectors fit a tile, or else stay in the first-level cache.

        Two tiles of columns still beat a panel, whose lanes they would not fill.
        """
        sizes, costs = Sizes(function_around(op)), costs_of(op)
        if sizes.at_most(count, max(dot_rows(costs) * (1 + operand), costs.busy_rows)):
            return True
        nbytes = (
            count * op.size_along(op.reduced_axes) * op.operand_specs[operand].dtype.numpy.itemsize
        )
        is_thin = sizes.at_most(count, 2 * costs.balance(MEMORY))
        return is_thin and sizes.at_most(nbytes, costs.target.cache_bytes[L1])


class SwapOperands(_Thin):
    """Swaps a large transposed matrix with the few columns that it is multiplied by.

    As the first operand it would be read a line at a time, and as the second it is read in runs.
    """

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if (axes := self._matrix_axes(op)) is None or not op.row_axes:
            return None
        ((rows,), columns, terms), sizes, costs = axes, Sizes(function_around(op)), costs_of(op)
        if self.step_along(op, 0, rows) != 1 or self.step_along(op, 0, terms) == 1:
            return None
        suits = (
            sizes.at_most(op.domain[columns], WIDEST_VECTOR)
            and sizes.at_least(op.domain[rows], costs.fewest_tasks * WIDEST_VECTOR)
            # With many terms, it is negligible to transpose the result.
            and sizes.at_least(op.domain[terms], costs.rows_to_amortize(MEMORY))
            and sizes.at_least(operands[0].spec.size, costs.target.cores * costs.cached_elements)
        )
        return _swapped(op, operands[0], operands[1]) if suits else None


class SplitTerms(_Thin):
    """Cuts a long sum into parts that threads can share. They depend on sizes alone."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if (axis := self._axis_to_split(op)) is None:
            return None
        extent, cores = op.domain[axis], costs_of(op).target.cores
        count = next(
            (n for n in range(cores, 4 * cores + 1, 2) if exact_quotient(extent, n)), cores
        )
        # A symbolic remainder is never empty.
        length = exact_quotient(extent, count) or (extent - 1) // count
        parts = [_in_parts(x, axis, count, length) for x in operands]
        axes = tuple(each + 1 for each in op.reduced_axes)
        result = op.restated(*parts, axes=axes).sum([0])
        if count * length == extent:
            return result
        if not is_nonnegative(length - 1, {}):  # The parts may be empty, and a tile needs a term.
            result = select(result.builder.fill(length, I64) > 0, result, 0)
        rest = (narrowed(x, axis, count * length, extent - count * length) for x in operands)
        return result + op.restated(*rest)


def _in_parts(x: Tensor, axis: int, count: int, length: Index) -> Tensor:
    """Returns a view with a new first axis, which counts through equal parts of an old one."""
    shape = (*x.shape[:axis], count, length, *x.shape[axis + 1 :])
    parts = narrowed(x, axis, 0, count * length).reshape(shape)
    return parts.transpose([axis, *(each for each in range(parts.rank) if each != axis)])
