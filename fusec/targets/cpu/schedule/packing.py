"""Lays a contraction's second operand out in the order in which it is read.

That is a *panel* of columns at a time, each as wide as the micro-kernel. Weights are packed once,
here. An operand that is in memory is left for each task to pack, unless very many rows use it. Any
other is packed on each call, by a copy that is fused and hoisted out of loops like any other op.
"""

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
from fusec.dialects.index import exact_quotient
from fusec.dialects.target import MEMORY
from fusec.lowering.prepare import decompose_in_regions
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.channelwise import panel_lanes
from fusec.targets.cpu.schedule.integer_products import ReadBytesChannelwise, UseIntegerDots
from fusec.targets.cpu.schedule.narrow_operands import ReadNarrow, UseFloatDots
from fusec.targets.cpu.schedule.operand_layouts import (
    Packing,
    is_worth_transposing,
    with_reduction_axes_last,
)
from fusec.targets.cpu.schedule.panels import in_panels, panel_width
from fusec.targets.cpu.schedule.quantized_weights import PackQuantized
from fusec.targets.cpu.schedule.symmetric import HalveSymmetric
from fusec.targets.cpu.schedule.thin_products import SplitTerms, SwapOperands, TakeDots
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
        (a, b, *others), lanes = operands, panel_lanes(op)
        rows, terms = (estimate(op.size_along(axes)) for axes in (op.row_axes, op.reduced_axes))
        if is_weight(op) or rows >= terms or self.step_along(op, 1, op.long_axes[-1]) != 1:
            b = _packed(op, b, lanes)
        return op.restated(a, b, *others, lanes=lanes, blocked=None)


class PackColumns(Packing):
    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if op.lanes is not None:
            return None
        (a, b, *others), lanes = operands, panel_width(op)
        if op.blocked != "terms" and not op.dot and is_worth_transposing(op, self.layouts):
            a = with_reduction_axes_last(op, a)
        b = b if self._reads_in_place(op) else _packed(op, b, lanes)
        return op.restated(a, b, *others, lanes=lanes)

    def _reads_in_place(self, op: Contract) -> bool:
        if op.blocked == "streamed":
            return not is_weight(op)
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
    is_whole = exact_quotient(b.shape[op.reduced_axes[-1]], op.group) is not None
    return in_panels(b, op.long_axes[-1], op.reduced_axes, lanes, op.group if is_whole else 1)


@dataclass(frozen=True)
class CpuPack(PatternPass):
    """Packs contractions' operands for registers of `vector-bits`, by default the target's."""

    name = "cpu-pack"
    vector_bits: int | None = None

    def patterns(self) -> Sequence[Pattern[Any]]:
        layouts = LayoutAnalysis()
        thin = TakeDots, SplitTerms, SwapOperands
        narrow = PackQuantized, ReadNarrow, ReadBytesChannelwise
        dots = UseFloatDots, UseIntegerDots
        columns = HalveSymmetric, PackColumns
        kinds = ReadImageInPlace, *narrow, PackChannelwise, *thin, *dots, *columns
        packing = (each(layouts) for each in kinds)
        return [*ChooseContractions().patterns(), *packing, StoreInPlace()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op, self.vector_bits)
        for function in functions(op):
            decompose_in_regions(function)
        if any(isinstance(each, Contract) for each in walk(op)):
            super().apply(ctx, op)
