"""Transposes a contraction's first operand, if its stride along the reduction axis is large."""

from xdsl.ir import OpResult

from fusec.costs import NEGLIGIBLE, PAGE_BYTES, costs_of
from fusec.dialects.function import Sizes, estimate, function_around
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import After, View, beneath_views
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, names, variable
from fusec.dialects.tensors import spec_of
from fusec.targets.cpu.schedule.limits import WIDEST_VECTOR
from fusec.targets.cpu.schedule.micro_kernel_shape import tile_height, widest_tile
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.patterns import Identity

FAR, MANY_COLUMNS = 512, 128
"""The least stride and columns that repay transposing an operand that is still in cache."""


def _is_read_in_time(op: Contract, layouts: LayoutAnalysis) -> bool:
    """Returns whether the first operand is a transposed matrix that costs little to read as it is.

    The rows of a tile then share one line for each term. Lines that are a large power of two apart
    evict each other, and only a wide tile has enough arithmetic to hide the wait for them.
    """
    terms = [axis for axis in op.reduced_axes if op.domain[axis] != 1]
    steps = [layouts.step_along(op.operands[0], axis) for axis in (*op.row_axes, *terms[-1:])]
    if not terms or len(steps) != 2 or steps[0] != 1:
        return False
    costs, bits = costs_of(op), max(op.spec.dtype.bits, 32)
    vectors = widest_tile(costs, costs.target.lanes(bits))
    cycles = vectors * tile_height(costs, vectors) / costs.target.arithmetic_units
    evicts = not isinstance(steps[1], int) or steps[1] * bits // 8 % (PAGE_BYTES // NEGLIGIBLE) == 0
    return not evicts or 2 * cycles > costs.target.latencies[costs.private_level]


def is_worth_transposing(op: Contract, layouts: LayoutAnalysis) -> bool:
    """Returns whether the first operand's terms lie far apart, and many panels read them."""
    if _is_read_in_time(op, layouts):
        return False
    sizes, source = Sizes(function_around(op)), beneath_views(op.operands[0])
    step, columns = WIDEST_VECTOR + 1, WIDEST_VECTOR  # Further apart than in any panel.
    if isinstance(source, OpResult):
        step, columns = FAR, MANY_COLUMNS
    last_axis = [axis for axis in op.reduced_axes if op.domain[axis] != 1][-1]
    is_far = sizes.at_least(layouts.step_along(op.operands[0], last_axis) or 0, step)
    return is_far and sizes.at_least(op.domain[op.long_axes[-1]], columns)


def with_reduction_axes_last(op: Contract, a: Tensor) -> Tensor:
    """Returns a copy with the reduction axes last, made beneath any views that repeat elements."""
    index = tuple(variable(f"t{axis}") if n != 1 else 0 for axis, n in enumerate(a.shape))
    chain = [(a.value, index)]
    while isinstance(view := chain[-1][0].owner, View) and not isinstance(view, After):
        chain.append((view.operands[0], view.source(chain[-1][1])))
    depth = min(range(len(chain)), key=lambda n: estimate(spec_of(chain[n][0]).size))
    smallest, index = chain[depth]
    terms = [max((t for t in op.reduced_axes if f"t{t}" in names(at)), default=-1) for at in index]
    order = tuple(sorted(range(len(index)), key=terms.__getitem__))
    value = Tensor(a.builder, smallest).apply(Copy, order=order).value
    for above, _ in reversed(chain[:depth]):
        assert isinstance(above.owner, View)
        a.builder.insert(view := above.owner.clone({above.owner.operands[0]: value}))
        value = view.result
    return Tensor(a.builder, value)


class Packing(Identity[Contract]):
    """The base of the patterns that choose by the layouts of a contraction's operands."""

    root = Contract

    def __init__(self, layouts: LayoutAnalysis) -> None:
        self.layouts = layouts

    def step_along(self, op: Contract, operand: int, axis: int) -> Index | None:
        return self.layouts.step_along(op.operands[operand], axis)
