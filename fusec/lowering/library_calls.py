"""Lowers a region that is placed on a library to a call of it, on the operands where they lie."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import View
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, coefficient, dot, names, substitute, variable
from fusec.dialects.ranges import is_nonnegative, simplify
from fusec.dialects.tensors import broadcast_index, dense_strides, spec_of
from fusec.transforms.layout_analysis import Layouts


class _Strided(NamedTuple):
    memory: SSAValue
    offset: Index
    strides: Indices


def _as_strided(value: SSAValue, shape: Indices, layouts: Layouts) -> _Strided | None:
    """The value, stretched to `shape`, in the memory that it is a view of."""
    loops = [f"i.{axis}" for axis in range(len(shape))]
    extents = dict(zip(loops, shape, strict=True))
    index = tuple(0 if size == 1 else variable(name) for name, size in extents.items())
    index = broadcast_index(index, spec_of(value).shape)
    while isinstance(view := value.owner, View):
        value, index = view.operands[0], tuple(simplify(i, extents) for i in view.source(index))
    # A GPU may be given a tensor of rank 0 by value.
    if value not in layouts or not index:
        return None
    address = dot(index, layouts[value])
    slopes = (coefficient(address, name) for name in loops)
    strides = tuple(s for s in slopes if s is not None and names(s).isdisjoint(loops))
    offset = substitute(address, dict.fromkeys(loops, 0))
    return _Strided(value, offset, strides) if len(strides) == len(shape) else None


def _suits_blas(shape: Indices, strides: Indices) -> bool:
    """Whether the matrix is rows, or columns, that follow each other in memory.

    Lines that only the actual sizes show to overlap are left to the plan, which takes them singly.
    """
    long = [(size, step) for size, step in zip(shape[-2:], strides[-2:], strict=True) if size != 1]
    if not all(is_nonnegative(step - 1, {}) for _, step in long):
        return False
    return len(long) < 2 or any(
        step == 1 and not is_nonnegative(size - 1 - leading, {})
        for (size, step), (_, leading) in (long, long[::-1])
    )


def _copying_region(value: SSAValue, region: FusionRegion) -> FusionRegion:
    """One that stores an operand of the call row-major."""
    chain: list[GraphOp] = []
    source = value
    while isinstance(op := source.owner, GraphOp) and op.parent is region.body:
        chain.append(op)
        source = op.operands[0] if op.operands else region.result
    copying = FusionRegion.make(types=[value.type], location=region.location)
    inside: dict[SSAValue, SSAValue] = {}
    copying.body.add_ops(op.clone(inside) for op in reversed(chain))
    order = tuple(range(spec_of(value).rank))
    copy = Copy.build([inside.get(value, value)], location=region.location, order=order)
    copying.body.add_ops([copy, Yield.make(copy.results)])
    return copying


def _operands(
    op: GraphOp, region: FusionRegion, layouts: Layouts, lower: Callable[[FusionRegion], None]
) -> Sequence[_Strided]:
    found = []
    for position, spec in enumerate(op.operand_specs):
        shape = (*op.spec.shape[:-2], *spec.shape[-2:])
        strided = _as_strided(op.operands[position], shape, layouts)
        if strided is None or not _suits_blas(shape, strided.strides):
            copying = _copying_region(op.operands[position], region)
            Rewriter.insert_op(copying, InsertPoint.before(region))
            op.operands[position] = copying.result
            lower(copying)
            strided = _as_strided(op.operands[position], shape, layouts)
            assert strided is not None
        found.append(strided)
    return found


def lower_library_call(
    region: FusionRegion, layouts: Layouts, lower: Callable[[FusionRegion], None]
) -> None:
    """`lower` lowers the copy of an operand that BLAS cannot read. `layouts` learns the result."""
    (op,) = (each for each in region.graph_ops if each.has_library_routine)
    sizes = (*op.spec.shape, op.operand_specs[0].shape[-1])
    operands = () if 0 in sizes else _operands(op, region, layouts, lower)
    strides = dense_strides(spec_of(region.result).shape)
    may_lack_terms = not is_nonnegative(sizes[-1] - 1, {})  # BLAS is then not called.
    result = host.Alloc.make(
        (), region.result_types, op.location, strides=strides, zeroed=may_lack_terms
    )
    layouts[result.result] = strides
    Rewriter.insert_op(result, InsertPoint.before(region))
    if operands:
        call = host.Gemm.make(
            [*(x.memory for x in operands), result.result],
            location=region.location,
            sizes=sizes,
            offsets=tuple(x.offset for x in operands),
            strides=tuple(x.strides for x in operands),
        )
        Rewriter.insert_op(call, InsertPoint.before(region))
    Rewriter.replace_op(region, [], result.results)
