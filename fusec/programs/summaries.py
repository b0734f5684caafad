"""Summarises each kernel before it is lowered: where it comes from, and what work it does."""

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fusec.costs import operations_of
from fusec.dialects import host
from fusec.dialects.control import reads_of
from fusec.dialects.dtypes import F64
from fusec.dialects.errors import lines, printable
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Gather, Slice, View
from fusec.dialects.graph.sources import Data, Fill
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Index, Indices, minimum, names, product
from fusec.dialects.tensors import spec_of
from fusec.programs.sources import enclosing, written_as
from fusec.runtime.observing import Product, Summary, Work
from fusec.transforms.patterns import users


def working_ops(region: FusionRegion) -> list[GraphOp]:
    """Returns the ops of a region that are worth naming."""
    ops = region.graph_ops
    return [op for op in ops if not isinstance(op, View | Fill)] or ops


def _bytes_read(value: SSAValue, region: FusionRegion) -> Index:
    """Returns the bytes read of a tensor, which a slice or a gather reads only in part."""
    parts: Index = 0
    for op in (op for op in users(value) if op.parent is region.body):
        if not isinstance(op, Slice | Gather) or op.operands[0] is not value:
            return spec_of(value).nbytes
        parts += op.spec.nbytes
    return minimum(parts, spec_of(value).nbytes)


def _operations(op: GraphOp) -> Index:
    count = operations_of(op)
    return 2 * count if count != 0 and op.operand_specs[-1].dtype is F64 else count


def _product(op: Contract | MatMul) -> Product:
    if isinstance(op, MatMul):
        shape = 1, 1, *op.spec.shape
        return Product(product(shape[:-2]), shape[-2], op.operand_specs[0].shape[-1:], shape[-1])
    (a, b), domain = (x.shape for x in op.operand_specs[:2]), op.domain
    rows = op.size_along([n for n in op.long_axes if b[n] == 1])
    columns = op.size_along([n for n in op.long_axes if a[n] == 1])
    count = op.size_along([n for n in op.long_axes if 1 not in (a[n], b[n])])
    terms = [domain[n] for n in op.reduced_axes]
    return Product(count, rows, tuple(n for n in terms if n != 1) or (1,), columns)


def _tensors(values: Sequence[SSAValue]) -> tuple[tuple[Indices, str], ...]:
    return tuple((x.shape, x.dtype.name) for x in map(spec_of, values) if x.size != 1)


def summarize(region: FusionRegion, number: int) -> Summary:
    ops, everything = working_ops(region), region.graph_ops
    locations = {id(op.location): op.location for op in ops}.values()
    sources = dict.fromkeys(at[:2] for location in locations for at in lines(location))
    read = [*dict.fromkeys(reads_of(region))]
    written = [*region.results, *(op.operands[1] for op in everything if isinstance(op, Assign))]
    products = [op for op in everything if isinstance(op, Contract | MatMul)]
    work = Work[Index](
        sum(_bytes_read(value, region) for value in read),
        sum(spec_of(value).nbytes for value in written),
        sum(map(_operations, everything)),
        sum(map(_operations, products)),
    )
    return Summary(
        number,
        tuple(map(printable, region.fuses)),
        tuple({key: name for name, key in map(written_as, ops)}.values()),
        tuple(f"{file}:{line}" for file, line in sorted(sources) if line),
        tuple(name for name, line in sources if not line),
        tuple(enclosing(region)),
        tuple(map(_product, products)),
        _tensors(read),
        _tensors(written),
        work,
    )


def summarize_all(function: FuncOp, regions: Sequence[FusionRegion]) -> list[Summary]:
    """Returns the summaries of a function's regions, with what each fetches from outside it.

    A loop may find its operands in cache, and a branch may not run, so neither counts.
    """
    given = {name for x in function.args for size in spec_of(x).shape for name in names(size)}
    unread = {*function.args, *(op.result for op in function.body.ops if isinstance(op, Data))}
    fetched: list[Index] = []
    for region in regions:
        unread -= (first := unread.intersection(reads_of(region)))
        sizes = (_bytes_read(x, region) for x in first if region.parent_op() is function)
        fetched.append(sum(size for size in sizes if names(size) <= given))
    total = sum(fetched)
    return [
        summarize(region, number)._replace(bytes_fetched=own, bytes_fetched_by_all=total)
        for number, (region, own) in enumerate(zip(regions, fetched, strict=True))
    ]


def summarize_copy(launch: Operation) -> Summary:
    """Returns the summary of a launch that belongs to no kernel, since lowering has added it."""
    written = [x for op in launch.walk() if isinstance(op, host.Call) for x in op.written]
    nbytes, tensors = sum(spec_of(x).nbytes for x in written), _tensors(written)
    within, work = tuple(enclosing(launch)), Work(nbytes, nbytes, 0, 0)
    return Summary(ops=("copy",), within=within, reads=tensors, writes=tensors, work=work)


def summarize_merged(launch: host.Launch, parts: Sequence[tuple[Summary, Index]]) -> Summary:
    """Returns the summary of a launch that runs these kernels, each a number of times.

    What it passes from one step to the next stays in cache, so only its operands count as moved.
    """
    summaries = [summary for summary, _ in parts]
    written = [x for call in launch.calls for x in call.written]
    read = [x for call in launch.calls for x in call.operands if x not in written]
    total = Work[Index](*(sum(x.work[n] * times for x, times in parts) for n in range(4)))
    work = total._replace(
        bytes_read=minimum(total.bytes_read, sum(spec_of(x).nbytes for x in read)),
        bytes_written=minimum(total.bytes_written, sum(spec_of(x).nbytes for x in written)),
    )
    return Summary(
        min(x.number for x in summaries),
        tuple(dict.fromkeys(name for x in summaries for name in x.fusions)),
        tuple(name for x in summaries for name in x.ops),
        tuple(dict.fromkeys(line for x in summaries for line in x.lines)),
        tuple(dict.fromkeys(node for x in summaries for node in x.nodes)),
        tuple(enclosing(launch)),
        (),
        _tensors(read),
        _tensors(written),
        work,
        sum(x.bytes_fetched for x in summaries),
        summaries[0].bytes_fetched_by_all,
    )
