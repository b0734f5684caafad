"""Lowers `graph.left_pack` to a kernel whose tasks each pack one run of the mask, with no branch.

at = ends[run - 1]
for each vector of the run:   result[at:] = pack(x, mask);  at += count(mask)
"""

from typing import Any

from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host, lanewise, loop, reducers
from fusec.dialects.dtypes import I32, I64
from fusec.dialects.function import function_around
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.compaction import RUN, LeftPack
from fusec.dialects.graph.movement import View
from fusec.dialects.index import Index, Indices, dot, minimum, substitute, variable
from fusec.dialects.ranges import simplify
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import calls_to
from fusec.lowering.lanes import reduce_lanes
from fusec.lowering.loop_nests import name_value, value_of
from fusec.lowering.register import Register
from fusec.transforms.layout_analysis import Layouts

_MASK, _ENDS, _ELEMENTS = range(3)
OPERATIONS = 16
"""The work for each element, most of which is waiting for memory."""


def _in_memory(vector: SSAValue, region: FusionRegion, layouts: Layouts) -> tuple[SSAValue, Index]:
    """Returns the tensor beneath the region's views, and the address there of element `lane`."""
    index: Indices = (loop.LANE,)
    extents = {loop.LANE.text: spec_of(vector).size}
    while isinstance(view := vector.owner, View) and view.parent is region.body:
        vector, index = view.operands[0], view.source(index)
    return vector, simplify(dot(index, layouts[vector]), extents)


def lower_left_pack(region: FusionRegion, op: LeftPack, layouts: Layouts, symbol: str) -> None:
    result = host.Alloc.make((), region.result_types, op.location, strides=(1,))
    layouts[result.result], run = (1,), variable("o.0")
    (length,), (runs,) = (each.shape for each in op.operand_specs[:2])
    Rewriter.insert_op(result, InsertPoint.before(region))
    if 0 not in (length, op.count):
        kernel = loop.new_kernel(symbol, [each.dtype for each in (op.spec, *op.operand_specs)])
        kernel.location, kernel.grid = op.location, ((run, runs),)
        buffers, at = zip(*(_in_memory(x, region, layouts) for x in op.operands), strict=True)
        sizes: dict[str, Any] = {"run": run, "length": length, "count": op.count, "at": at}
        kernel.body.add_op(loop.LeftPack.make(kernel.body.args, **sizes))
        Rewriter.insert_op(kernel, InsertPoint.before(function_around(region)))
        launch = host.Launch.make(location=region.location)
        launch.body.add_ops(calls_to(kernel, [((result.result, *buffers), {})]))
        Rewriter.insert_op(launch, InsertPoint.before(region))
    Rewriter.replace_op(region, [], result.results)


def expand_left_pack(kernel: loop.Kernel, op: loop.LeftPack, lanes: int, tested: int = 0) -> None:
    """Replaces the op with its loop. A run's stores stop at its own end, and at the result's.

    If some lanes are `tested` together, the loop skips each such group that has no true element.
    """
    (result, *buffers), scalars = op.operands, ScalarBuilder(kernel.body)

    def load(inside: ScalarBuilder, which: int, element: Index, lanes: int, *when: Index) -> Scalar:
        type_ = value_type(loop.element_of(buffers[which]), lanes)
        at = substitute(op.at[which], {loop.LANE.text: element})
        return inside.wrap(
            inside.insert(loop.Load.make([buffers[which]], [type_], at=at, when=when)).result
        )

    start, end = (load(scalars, _ENDS, run, 1, run) for run in (op.run - 1, op.run))
    limit = name_value(end.minimum(value_of(scalars, op.count)), "limit")
    cursor = Register(start.maximum(0))
    lane, first = loop.LANE if lanes > 1 else 0, variable("first")
    begin, stop = op.run * RUN, minimum((op.run + 1) * RUN, op.length)
    if tested:
        group = variable("group")
        scalars = ScalarBuilder(
            scalars.insert(loop.For.make(var=group, start=begin, stop=stop, step=tested)).body
        )
        flags = load(scalars, _MASK, group + loop.LANE, tested, op.length - 1 - group - loop.LANE)
        scalars = ScalarBuilder(
            scalars.insert(loop.If.make([reduce_lanes(flags, reducers.OR).value])).body
        )
        begin, stop = group, minimum(group + tested, op.length)
    body = ScalarBuilder(
        scalars.insert(loop.For.make(var=first, start=begin, stop=stop, step=lanes)).body
    )
    in_range = (op.length - 1 - first - lane,) if lanes > 1 else ()
    flags = load(body, _MASK, first + lane, lanes, *in_range)
    count = (reduce_lanes(flags.cast(I32), reducers.ADD) if lanes > 1 else flags).cast(I64)
    if len(buffers) > _ELEMENTS:
        # Where none is wanted, it reads what is in cache. So a sparse mask spares most of memory.
        source = (
            name_value(where(count > 0, value_of(body, first), 0), "source") if lanes > 1 else first
        )
        elements = load(body, _ELEMENTS, source + lane, lanes, *in_range)
    else:
        position = loop.Position.make((), [value_type(I64, lanes)], at=first + lane)
        elements = body.wrap(body.insert(position).result)
    packed = elements.apply(lanewise.Pack.name, flags) if lanes > 1 else elements
    at = name_value(cursor.get(body), "at") + lane
    body.insert(loop.Store.make([packed.value, result], at=at, when=(limit - 1 - at,)))
    cursor.set(cursor.get(body) + count)
    kernel.work = op.length * OPERATIONS
    Rewriter.erase_op(op)
