"""Lowers a region that is placed on a library to a call of it, on the operands where they lie."""

from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.transforms.layout_analysis import Layouts
from fusec.transforms.library_operands import as_strided, library_op


def lower_library_call(region: FusionRegion, layouts: Layouts) -> None:
    """Replaces the region with a `host.gemm`, and adds the result's layout to `layouts`."""
    op = library_op(region)
    sizes = (*op.spec.shape, op.operand_specs[0].shape[-1])
    found = (as_strided(op, n, layouts.__getitem__) for n in range(len(op.operands)))
    operands = [] if 0 in sizes else [each for each in found if each is not None]
    assert 0 in sizes or len(operands) == len(op.operands)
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
