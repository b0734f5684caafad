"""Lays a contraction's second operand out in the order in which it is read.

That is a *panel* of columns at a time, each as wide as the micro-kernel. Weights are packed once,
here. An operand that is in memory is left for each task to pack, unless very many rows use it. Any
other is packed on each call, by a copy that is fused and hoisted out of loops like any other op.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation

from fusec._private.xdsl import walk
from fusec.costs import NEGLIGIBLE, costs_of
from fusec.dialects.function import Sizes, estimate, function_around, functions
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import View, beneath_views
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import ceildiv
from fusec.dialects.target import MEMORY, VECTOR_BITS
from fusec.lowering.prepare import decompose_in_regions
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.channelwise import panel_lanes
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height, widest_tile
from fusec.targets.cpu.schedule.operand_layouts import (
    is_worth_transposing,
    with_reduction_axes_last,
)
from fusec.targets.cpu.schedule.pairs import can_pair, paired
from fusec.targets.cpu.schedule.thin_products import Packing, SplitTerms, SwapOperands, TakeDots
from fusec.transforms.constants import folded, is_constant
from fusec.transforms.contractions import ChooseContractions, is_weight
from fusec.transforms.layout_analysis import (
    LayoutAnalysis,
    fixed_layout,
    is_channelwise,
    stored_beneath,
)
from fusec.transforms.layouts import ReadImageInPlace
from fusec.transforms.patterns import Identity, Pattern, PatternPass


class PackChannelwise(Packing):
    """Where both operands vary by column, filters are packed, and an image is read in place."""

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None or not is_channelwise(op):
            return None
        (a, b), lanes = operands, panel_lanes(op)
        rows, terms = (estimate(op.size_along(axes)) for axes in (op.row_axes, op.reduced_axes))
        if is_weight(op) or rows >= terms or self.step_along(op, 1, op.long_axes[-1]) != 1:
            b = _packed(op, b, lanes)
        return a.apply(Contract, b, axes=op.axes, lanes=lanes)


class PackColumns(Packing):
    def _lanes(self, op: Contract) -> int:
        """Returns the widest panel that the registers hold and the columns fill."""
        costs = costs_of(op)
        each = costs.target.lanes(max(op.spec.dtype.bits, 32))
        most, columns = widest_tile(costs, each), op.size_along(op.long_axes[-1:])
        if isinstance(columns, int):
            if 2 * columns <= each and costs.target.vector_bits > min(VECTOR_BITS):
                return each // 2  # Half a register does the same work, with half the padding.

            vectors = math.ceil(columns / each)
            is_busy = vectors * tile_height(costs, max(vectors, 1)) >= costs.chains
            if vectors == most + 1 and is_busy and each * vectors <= WIDEST_VECTOR:
                return each * vectors  # A last panel of one vector would leave units idle.
            # A last panel that is narrower doubles the code, so one a vector short may be better.
            widths = [n for n in range(most, most // 2, -1) if vectors % n == 0]
            return each * min(next(iter(widths), most), vectors)
        sizes = Sizes(function_around(op))
        return each * next((n for n in range(1, most) if sizes.at_most(columns, n * each)), most)

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None:
            return None
        (a, b), lanes = operands, self._lanes(op)
        if can_pair(op):
            a, b = (paired(x, op.reduced_axes[-1]) for x in (a, b))
            b = _packed(op, b, lanes)
            return a.apply(Contract, b, axes=op.axes, lanes=lanes, paired=True)
        if op.blocked != "terms" and is_worth_transposing(op, self.layouts):
            a = with_reduction_axes_last(op, a)
        b = b if self._reads_in_place(op) else _packed(op, b, lanes)
        return a.apply(Contract, b, axes=op.axes, lanes=lanes, blocked=op.blocked)

    def _reads_in_place(self, op: Contract) -> bool:
        if is_weight(op) or not _is_stored_anyway(op):
            return False
        terms = [axis for axis in op.reduced_axes if op.domain[axis] != 1]
        step, sizes = self.step_along(op, 1, terms[-1]), Sizes(function_around(op))
        column_step = self.step_along(op, 1, op.long_axes[-1])
        if step is None or column_step is None or 1 not in (step, column_step):
            return False
        if len(terms) > 1 and column_step != 1:
            return False
        # With more rows than this, the time to copy the operand is negligible beside the products.
        most_rows = costs_of(op).rows_to_amortize(MEMORY)
        # A batch of products with few terms may share short tasks with a softmax.
        is_batch = len(op.row_axes) + 1 < len(op.long_axes)
        is_long = not is_batch or sizes.at_least(op.size_along(terms), 2 * most_rows)
        if op.blocked is None and is_long:
            most_rows *= NEGLIGIBLE
        return not sizes.at_least(op.size_along(op.row_axes), most_rows + 1)


class StoreInPlace(Identity[Copy]):
    """copy(contract(a, b)) = contract(a, b), where the copy only states the layout that it has."""

    root, producers = Copy, (Contract,)

    def equivalent(self, op: Copy, *operands: Tensor) -> Tensor | None:
        (x,) = operands
        if not isinstance(product := x.value.owner, Contract) or not x.value.has_one_use():
            return None
        if product.lanes is None or product.blocked or product.parent is not op.parent:
            return None
        return x if op.order is not None and fixed_layout(op) == fixed_layout(product) else None


def _is_stored_anyway(op: Contract) -> bool:
    """Returns whether the second operand is in memory, so that packing would be one more pass.

    Otherwise it is computed as it is packed.
    """
    source = beneath_views(op.operands[1])
    if not isinstance(source.owner, Operation):
        return True
    if op.blocked is not None or stored_beneath(op.operands[1]) is not source:
        return False
    readers, pending = set[Operation](), [source]
    while pending:
        for user in (use.operation for use in pending.pop().uses):
            if isinstance(user, View):
                pending.append(user.result)
            else:
                readers.add(user)
    return isinstance(source.owner, Contract) or any(
        isinstance(x, Contract | Copy | ReturnOp) for x in readers - {op}
    )


def _packed(op: Contract, b: Tensor, lanes: int) -> Tensor:
    """Returns a view of a packed copy, with the operand's shape and values."""
    axis = op.long_axes[-1]
    columns, panels = b.shape[axis], ceildiv(b.shape[axis], lanes)
    order = sorted(range(b.rank), key=lambda each: (each == axis, each in op.reduced_axes))
    outer = b.rank - 1 - len(op.reduced_axes)
    rows = b.transpose(order).pad_last(panels * lanes - columns, 0)
    permutation = [*range(outer), b.rank - 1, *range(outer, b.rank - 1), b.rank]
    packed = rows.reshape((*rows.shape[:-1], panels, lanes)).transpose(permutation)
    if is_constant(packed.value):
        packed = folded(packed)
    else:
        packed = packed.apply(Copy, order=tuple(range(packed.rank)))
    rows = packed.transpose(_inverse(permutation)).reshape(rows.shape)
    return rows.slice([0] * b.rank, (*rows.shape[:-1], columns)).transpose(_inverse(order))


def _inverse(permutation: list[int]) -> list[int]:
    return [permutation.index(axis) for axis in range(len(permutation))]


@dataclass(frozen=True)
class CpuPack(PatternPass):
    """Packs contractions' operands for registers of `vector-bits`, by default the target's."""

    name = "cpu-pack"
    vector_bits: int | None = None

    def patterns(self) -> Sequence[Pattern[Any]]:
        layouts = LayoutAnalysis()
        thin = TakeDots, SplitTerms, SwapOperands
        kinds = ReadImageInPlace, PackChannelwise, *thin, PackColumns
        packing = (each(layouts) for each in kinds)
        return [*ChooseContractions().patterns(), *packing, StoreInPlace()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op, self.vector_bits)
        for function in functions(op):
            decompose_in_regions(function)
        if any(isinstance(each, Contract) for each in walk(op)):
            super().apply(ctx, op)
