"""Copies a matrix, transposed, before a nest that reads its columns over and over.

A column takes a cache line and a load for each element. In the copy it is a run of vectors.
"""

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.costs import NEGLIGIBLE
from fusec.dialects.control import LOOPS, block_of
from fusec.dialects.function import Sizes
from fusec.dialects.graph.movement import Slice
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, product
from fusec.transforms.control.facts import counter_of
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.loops.windows import Box, is_short, long_axes
from fusec.transforms.patterns import Pattern


def loop_to_copy_before(op: Slice, sizes: Sizes) -> Operation | None:
    """Returns the outermost loop that leaves the operand as it is, if a copy would pay there."""
    found, reads, around = None, op.spec.size, op.parent_op()
    repeats: list[Index] = []
    block = block_of(op.operands[0])
    while around is not None and block is not None and not around.is_ancestor(block):
        if isinstance(around, LOOPS):
            found = around
        if isinstance(around, scf.ForOp) and (counter := counter_of(around)) is not None:
            reads *= counter.count
            repeats += [counter.count] * (counter.name not in Box.of(op)._replace(size=()).names)
        around = around.parent_op()
    is_reread = sizes.typical(product(repeats)) >= NEGLIGIBLE
    return found if is_reread and sizes.typical(reads - op.operand_specs[0].size) > 0 else None


class CopyColumns(Pattern[Slice]):
    """slice(x) = slice(copy(x)), where the copy has the slice's last long axis innermost."""

    root = Slice

    def __init__(self, sizes: Sizes) -> None:
        self.sizes, self.layouts = sizes, LayoutAnalysis()

    def rewrite(self, op: Slice, rewriter: PatternRewriter) -> None:
        x, axes, shape = op.operands[0], long_axes(op.size), op.operand_specs[0].shape
        if not axes or len(long_axes(shape)) < 2 or is_short(op.size[axes[-1]], op):
            return
        if (loop := loop_to_copy_before(op, self.sizes)) is None:
            return
        order = [axis for axis in self.layouts.order(x) if shape[axis] != 1]
        if order[-1] in axes:
            return
        others = (axis for axis in self.layouts.order(x) if axis != axes[-1])
        copy = Copy.build([x], location=op.location, order=(*others, axes[-1]))
        rewriter.insert(copy, InsertPoint.before(loop))
        rewriter.replace(op, op.clone({x: copy.result}))
