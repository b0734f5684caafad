"""Lowers a region that sorts to a launch of one `loop.sort` for each row."""

from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host, loop
from fusec.dialects.function import function_around
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.sorting import Sort
from fusec.dialects.index import product, variable
from fusec.lowering.calls import calls_to


def lower_sort(region: FusionRegion, op: Sort, symbol: str) -> None:
    """Replaces the region's result with its operand, which `isolate-sorts` has made its own."""
    (*rows, length), row = op.spec.shape, variable("o.0")
    if op.spec.size != 0:
        kernel = loop.new_kernel(symbol, [op.spec.dtype])
        kernel.location, kernel.grid = op.location, ((row, product(rows)),)
        kernel.body.add_op(loop.Sort.make(kernel.body.args, at=row * length, length=length))
        Rewriter.insert_op(kernel, InsertPoint.before(function_around(region)))
        launch = host.Launch.make(location=region.location)
        launch.body.add_ops(calls_to(kernel, [(op.operands, {})]))
        Rewriter.insert_op(launch, InsertPoint.before(region))
    Rewriter.replace_op(region, [], op.operands)
