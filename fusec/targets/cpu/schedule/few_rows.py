"""Gives a swept contraction a version for few rows, which reads its second operand just once.

Packing a block would take longer than multiplying it. So terms that lie together make tiles of dot
products, and columns that lie together are read as they are. Where the number of rows is known
only at run time, the kernel has both versions.
"""

import math

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import loop
from fusec.dialects.function import Sizes, estimate
from fusec.dialects.index import Index, ceildiv, coefficient, product, round_up, terms
from fusec.targets.cpu.schedule.contraction import Contraction
from fusec.targets.cpu.schedule.dots import DOT_COLUMNS
from fusec.targets.cpu.schedule.subnests import kernel_of

PASS_TERMS = 2 * NEGLIGIBLE
"""Several panels take turns after so many terms, so that memory is read in order. Beside that many,
it is negligible to load and store the accumulators."""


def _most_rows(nest: loop.Nest) -> int:
    """Returns the rows at which adding up the lanes of dot products costs as much as packing."""
    return 2 * costs_of(nest).busy_rows


def _factor_of(rows: Index) -> int:
    """Returns the greatest number that divides the rows at all sizes."""
    return math.gcd(*terms(rows).values())


def _lead(contraction: Contraction) -> Index:
    """Returns how far ahead along the sweep to prefetch, which is all that hides memory here."""
    nest, load = contraction.nest, contraction.panel_load
    swept, costs = str(nest.swept), costs_of(nest)
    across = contraction.last_term if swept == contraction.columns else contraction.columns
    nbytes = estimate(nest.extents[across]) * contraction.panel_type.numpy.itemsize
    step = (load and coefficient(load.at, swept)) or 0
    panel = contraction.lanes if step == 1 else DOT_COLUMNS
    return step * round_up(ceildiv(costs.prefetch_bytes, nbytes), panel)


class FewRows:
    """`nest` is the version for few rows. `general` is the other one, if any call needs that."""

    def __init__(self, contraction: Contraction, rows: Index, sizes: Sizes) -> None:
        nest = contraction.nest
        self.rows = rows
        self.general = None if sizes.at_most(self.rows, _most_rows(nest)) else nest
        self.nest = nest if self.general is None else nest.clone()
        if self.general is not None:
            Rewriter.insert_op(self.nest, InsertPoint.after(nest))
        if contraction.is_transposed:
            (reduce,) = (op for op in self.nest.body.ops if isinstance(op, loop.Reduce))
            reduce.lanes = DOT_COLUMNS
        self.nest.lead = _lead(contraction)
        columns = nest.extents[contraction.columns]
        is_wide = contraction.columns != str(nest.swept) and estimate(columns) > contraction.lanes
        self.pass_terms = PASS_TERMS if is_wide and not contraction.is_transposed else 0

    @staticmethod
    def of(contraction: Contraction, sizes: Sizes) -> "FewRows | None":
        """Adds the version, if the rows may be few and the operands lie in runs that suit it."""
        nest = contraction.nest
        rows = product(contraction.row_extents(loop.by_name(kernel_of(nest).grid)))
        if _factor_of(rows) > _most_rows(nest):
            return None
        suits = contraction.could_take_dots or contraction.column_step == 1
        return FewRows(contraction, rows, sizes) if suits else None

    def choose(self, tiled: dict[loop.Nest, list[Operation]]) -> None:
        """Shapes the tiled version's micro-kernel, and has the number of rows choose a version."""
        nest = self.nest
        nest.packed_terms, nest.pass_terms = 0, self.pass_terms
        if self.general is None:
            return
        # The tiles suit the fewest rows that a call can have, so they do not serve many more.
        fewest = _factor_of(self.rows)
        nest.height = math.ceil(fewest / math.ceil(fewest / nest.height))
        most = min(_most_rows(nest), costs_of(nest).busy_rows * fewest)
        for each, when in ((nest, most - self.rows), (self.general, self.rows - most - 1)):
            (guard := loop.If.make(when=(when,))).body.add_ops(tiled[each])
            tiled[each] = [guard]
