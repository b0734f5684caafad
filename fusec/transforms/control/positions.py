"""Binds the positions that stay fixed while a loop updates a grid, such as that of a source.

    scf.for ... {                           graph.bind (graph.item %at) {size = _n}
      %y = graph.scatter %x, %v, %at  -->   scf.for ... {
    }                                         %y = graph.update_slice %x, %v {start = [_n]}

A position from data could be anywhere at each step. As a size, it is seen to stay where it is, so
the steps can be tiled.
"""

from dataclasses import dataclass
from itertools import count

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from fusec.dialects.control import block_of, bound_in, host_ops, is_zero_trip_guard
from fusec.dialects.dtypes import I64
from fusec.dialects.function import functions
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.elementwise import Elementwise, Maximum
from fusec.dialects.graph.flow import size_from
from fusec.dialects.graph.movement import Gather, UpdateSlice, beneath_views
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import Index, minimum
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.hazards import is_small_part
from fusec.transforms.control.updates import builder_before
from fusec.transforms.patterns import Identity, apply_patterns


class BindFixedPosition(Identity[Gather | Scatter]):
    """x[at] = slice(x, _n), and likewise for an update, in a loop of steps on the whole of x."""

    root = (Gather, Scatter)

    def __init__(self, loop: scf.ForOp, taken: set[str]) -> None:
        self.block, self.before = loop.body.block, builder_before(loop)
        self.before.size_numbers = (n for n in count() if f"_n{n}" not in taken)

    def _is_fixed(self, position: Tensor, size: Index) -> bool:
        source = beneath_views(position.value)
        is_one = spec_of(source).size == position.spec.size == 1
        return is_one and block_of(source) is not self.block and is_nonnegative(size - 1, {})

    def _bind(self, op: Gather | Scatter, position: Tensor, size: Index) -> Index:
        at = Tensor(self.before, beneath_views(position.value))
        if isinstance(op, Scatter):
            at = from_the_front(at, size)
            at = select(is_outside(at, 0, size), 0, at)
        return minimum(size_from(at.cast(I64).apply(Maximum, 0)), size - 1)

    def equivalent(self, op: Gather | Scatter, *operands: Tensor) -> Tensor | None:
        x, positions = operands[0], operands[1 + isinstance(op, Scatter) :]
        if op.parent is not self.block or op.is_checked or not x.rank:
            return None
        if isinstance(op, Scatter) and op.combine != "replace":
            return None
        computed = (each.result for each in self.block.ops if isinstance(each, Elementwise))
        if all(is_small_part(each, x.value) for each in computed):
            return None
        if not all(map(self._is_fixed, positions, x.shape)):
            return None
        rest = x.shape[len(positions) :]
        bound = (self._bind(op, *each) for each in zip(positions, x.shape, strict=False))
        start, size = (*bound, *(0 for _ in rest)), (*(1 for _ in positions), *rest)
        if isinstance(op, Gather):
            return x.slice(start, size).reshape(op.spec.shape)
        return x.apply(UpdateSlice, operands[1].reshape(size), start=start)


def bind_fixed_positions(function: FuncOp) -> None:
    for op in host_ops(function.body.block):
        if isinstance(op, scf.ForOp) and not is_in_loop(op) and not is_zero_trip_guard(op):
            apply_patterns(op, [BindFixedPosition(op, bound_in(function))])


@dataclass(frozen=True)
class BindPositions(ModulePass):
    """Makes a size of each position that stays fixed in an outermost loop of large steps."""

    name = "bind-positions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            bind_fixed_positions(function)
