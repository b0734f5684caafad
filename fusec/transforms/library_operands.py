"""Finds where BLAS can read an operand as it lies, and copies an operand that it cannot."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, coefficient, dot, names, substitute, variable
from fusec.dialects.placement import placement_of
from fusec.dialects.ranges import is_nonnegative, simplify
from fusec.dialects.tensors import broadcast_index, dense_strides, spec_of
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.patterns import Pattern, PatternPass

StridesOf = Callable[[SSAValue], Indices]
UNREADABLE = "the library cannot read it as it lies"


class Strided(NamedTuple):
    memory: SSAValue
    offset: Index
    strides: Indices


def library_op(region: FusionRegion) -> GraphOp:
    (op,) = (each for each in region.graph_ops if each.has_library_routine)
    return op


def _suits_blas(shape: Indices, strides: Indices) -> bool:
    """Says whether the matrix is rows, or columns, that follow each other in memory.

    Lines that only the actual sizes show to overlap are left to the plan, which takes them singly.
    """
    long = [(size, step) for size, step in zip(shape[-2:], strides[-2:], strict=True) if size != 1]
    if tuple(step for _, step in long) == dense_strides(tuple(size for size, _ in long)):
        return True  # Its strides are 0 only if it is empty, and then BLAS is not called.
    if not all(is_nonnegative(step - 1, {}) for _, step in long):
        return False
    return len(long) < 2 or any(
        step == 1 and not is_nonnegative(size - 1 - leading, {})
        for (size, step), (_, leading) in (long, long[::-1])
    )


def as_strided(op: GraphOp, position: int, strides_of: StridesOf) -> Strided | None:
    """Returns an operand, stretched over the batch, in the memory where BLAS can read it."""
    value = op.operands[position]
    shape = (*op.spec.shape[:-2], *spec_of(value).shape[-2:])
    loops = [f"i.{axis}" for axis in range(len(shape))]
    extents = dict(zip(loops, shape, strict=True))
    index = tuple(0 if size == 1 else variable(name) for name, size in extents.items())
    index = broadcast_index(index, spec_of(value).shape)
    while isinstance(view := value.owner, GraphOp) and view.parent is op.parent:
        if not isinstance(view, View):
            return None
        value, index = view.operands[0], tuple(simplify(i, extents) for i in view.source(index))
    if not index:
        return None  # A GPU may be given a tensor of rank 0 by value.
    address = dot(index, strides_of(value))
    slopes = (coefficient(address, name) for name in loops)
    strides = tuple(s for s in slopes if s is not None and names(s).isdisjoint(loops))
    if len(strides) != len(shape) or not _suits_blas(shape, strides):
        return None
    return Strided(value, substitute(address, dict.fromkeys(loops, 0)), strides)


def operand_copies(op: GraphOp, strides_of: StridesOf) -> Iterator[tuple[int, list[GraphOp]]]:
    """Yields each operand that BLAS cannot read, with new ops that store it row-major."""
    if 0 in (*op.spec.shape, op.operand_specs[0].shape[-1]):
        return
    for position, value in enumerate(op.operands):
        if as_strided(op, position, strides_of) is None:
            chain: list[GraphOp] = []
            sources: Sequence[SSAValue] = [value]
            while sources and isinstance(x := sources[0].owner, GraphOp) and x.parent is op.parent:
                chain.append(x)
                sources = x.operands
            renamed: dict[SSAValue, SSAValue] = {}
            views = [each.clone(renamed) for each in reversed(chain)]
            order = tuple(range(spec_of(value).rank))
            copy = Copy.build([renamed.get(value, value)], location=op.location, order=order)
            yield position, [*views, copy]


def copy_operands_apart(region: FusionRegion, strides_of: StridesOf) -> list[FusionRegion]:
    """Copies each operand that BLAS cannot read in a new region, and returns those regions."""
    added = []
    for position, ops in operand_copies(call := library_op(region), strides_of):
        copying = FusionRegion.make((), ops[-1].result_types, region.location, stored=(UNREADABLE,))
        copying.body.add_ops([*ops, Yield.make(ops[-1].results)])
        Rewriter.insert_op(copying, InsertPoint.before(region))
        call.operands[position] = copying.result
        added.append(copying)
    return added


class CopyLibraryOperand(Pattern[FusionRegion]):
    """Puts the copy before the library's region, where it can be fused, or hoisted from a loop."""

    root = FusionRegion
    guards_placement = True

    def __init__(self) -> None:
        self.layouts = LayoutAnalysis()

    def rewrite(self, op: FusionRegion, rewriter: PatternRewriter) -> None:
        if placement_of(op) == "library":
            for position, ops in operand_copies(call := library_op(op), self.layouts.strides):
                rewriter.insert(ops)
                call.operands[position] = ops[-1].result


@dataclass(frozen=True)
class CopyLibraryOperands(PatternPass):
    """Copies the operands of library calls that BLAS is not expected to read where they lie."""

    name = "copy-library-operands"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [CopyLibraryOperand()]
