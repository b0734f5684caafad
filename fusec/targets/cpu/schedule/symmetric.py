"""Computes half of a matrix times its own transpose, such as a covariance, and mirrors that.

`cpu-pack` marks the contraction as `upper`, and lowering states on its `loop.reduce` which results
are `needed`. Each tile then leaves out the rows below its last column.
"""

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects import loop
from fusec.dialects.dtypes import I64
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import View
from fusec.dialects.index import Indices, coefficient, minimum, names, substitute, variable
from fusec.dialects.target import MEMORY
from fusec.targets.cpu.schedule.contraction import contractions_in
from fusec.targets.cpu.schedule.operand_layouts import Packing
from fusec.targets.cpu.schedule.panels import panel_width


def _element(x: Tensor, order: list[int]) -> tuple[SSAValue, Indices]:
    """Returns what an operand reads beneath its views, where `order` names the loops."""
    value = x.value
    index = tuple(0 if n == 1 else variable(f"t{a}") for a, n in zip(order, x.shape, strict=True))
    while isinstance(view := value.owner, View):
        value, index = view.operands[0], view.source(index)
    return value, index


class HalveSymmetric(Packing):
    """x @ x.T = where(row <= column, u, u.T), where u need only be right on that side."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or op.upper or op.blocked or op.decodes or not op.row_axes:
            return None
        (a, b), rows, columns = operands, op.row_axes[-1], op.long_axes[-1]
        if op.domain[rows] != op.domain[columns] or op.spec.shape[-2:] != (op.domain[rows],) * 2:
            return None
        axes = list(range(a.rank))
        swapped = [{rows: columns, columns: rows}.get(axis, axis) for axis in axes]
        if _element(a, axes) != _element(b, swapped) or not self._pays(op):
            return None
        u = op.restated(a, b, upper=True)
        mirrored = u.transpose([*range(u.rank - 2), u.rank - 1, u.rank - 2])
        return select(u.positions(-2, I64) > u.positions(-1, I64), mirrored, u)

    def _pays(self, op: Contract) -> bool:
        """Returns whether the tiles on the diagonal, and the mirroring, leave most of the gain."""
        sizes, many = Sizes(function_around(op)), NEGLIGIBLE // 2
        terms = op.size_along(op.reduced_axes)
        return sizes.at_least(op.spec.shape[-1], many * panel_width(op)) and sizes.at_least(
            terms, many * costs_of(op).round_trip(MEMORY)
        )


def skip_unneeded_rows(kernel: loop.Kernel) -> None:
    """Ends the rows of each tiled contraction at the last one that has a needed result."""
    for each in contractions_in(kernel):
        nest, columns, extents = each.nest, each.columns, each.nest.extents
        for condition in each.reduce.needed:
            rows = sorted(names(condition) & extents.keys() - {columns})
            if [coefficient(condition, name) for name in (*rows, columns)] != [-1, 1]:
                continue
            last = substitute(condition, {rows[0]: 0, columns: extents[columns] - 1})
            nest.loops = loop.pairs(extents | {rows[0]: minimum(extents[rows[0]], last + 1)})
            Rewriter.insert_op(guard := loop.If.make(when=(last,)), InsertPoint.before(nest))
            nest.detach()
            guard.body.add_op(nest)
        each.reduce.needed = ()
