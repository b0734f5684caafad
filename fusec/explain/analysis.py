"""Fuses a function for a target, and reads the report off the result."""

from collections.abc import Hashable, Mapping, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fusec.dialects.control import host_ops, inner_blocks, reads_of
from fusec.dialects.errors import printable
from fusec.dialects.function import argument_names, return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Fence, is_sized
from fusec.dialects.graph.movement import beneath_views
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Barrier
from fusec.dialects.index import substitute
from fusec.dialects.placement import placement_of
from fusec.dialects.tensors import Spec, spec_of
from fusec.explain.launches import launches_of
from fusec.explain.report import Boundary, KernelReport, Node, Report
from fusec.explain.slow_paths import products_as_sums
from fusec.explain.work import value_at, work_at
from fusec.pipelines import Fuse
from fusec.programs.cuda_dispatch import current_processor
from fusec.programs.sources import at_place, written_as
from fusec.programs.summaries import summarize, working_ops
from fusec.transforms import remarks


class _Analysis:
    def __init__(self, function: FuncOp, sizes: Mapping[str, int], target: str) -> None:
        self.function, self.target = function, target
        self.sizes = sizes
        self.ops = list(host_ops(function.body.block))
        regions = [op for op in self.ops if isinstance(op, FusionRegion)]
        self.numbers = {region: number for number, region in enumerate(regions)}

    def _bytes(self, value: SSAValue) -> int:
        return value_at(spec_of(value).nbytes, self.sizes)

    def _describe(self, value: SSAValue) -> str:
        if not is_sized(value.type):
            return str(value.type)
        spec = spec_of(value)
        return str(Spec(tuple(substitute(n, self.sizes) for n in spec.shape), spec.dtype))

    def kernel(self, region: FusionRegion) -> KernelReport:
        summary = summarize(region, self.numbers[region])
        read, written, operations, multiply_adds = work_at(summary.work, self.sizes)
        return KernelReport(
            summary.number,
            list(summary.fusions),
            list(summary.ops),
            list(summary.lines),
            list(summary.nodes),
            max(self._bytes_unfused(working_ops(region), region), read + written),
            read,
            written,
            operations,
            placement_of(region) or "native",
            list(summary.within),
            multiply_adds,
            products_as_sums(region, self.sizes) if self.target == "cpu" else [],
        )

    def _bytes_unfused(self, ops: list[GraphOp], region: FusionRegion) -> int:
        """Returns the bytes moved if each value between two of the user's ops were written and
        read.
        """
        author = {op: written_as(op)[1] for op in ops}
        reads: set[tuple[Hashable, SSAValue]] = set()
        writes = set(map(beneath_views, region.yielded))
        total = 0
        for op in ops:
            for operand in reads_of(op):
                source = beneath_views(operand)
                if isinstance(source.owner, Fill) or author.get(source.owner) == author[op]:  # type: ignore[call-overload]
                    continue
                if (author[op], operand) not in reads:
                    reads.add((author[op], operand))
                    total += min(self._bytes(operand), self._bytes(source))
                if source.owner in author:
                    writes.add(source)
        return total + sum(map(self._bytes, writes))

    def _readers(self, value: SSAValue) -> set[int | None]:
        """Returns the numbers of the kernels that read the value, and None if control flow does."""
        found: set[int | None] = set()
        for use in value.uses:
            if isinstance(region := use.operation.parent_op(), FusionRegion):
                found.add(self.numbers[region])
            elif isinstance(use.operation, Barrier | Fence):
                found |= self._readers(use.operation.results[use.index])
            elif use.operation is not return_op(self.function):
                found.add(None)
        return found

    def boundaries(self, region: FusionRegion) -> list[Boundary]:
        found: list[Boundary] = []
        for result, inner, reason in zip(
            region.results, region.yielded, region.stored, strict=False
        ):
            if (readers := self._readers(result)) and isinstance(op := inner.owner, Operation):
                value = f"{self._describe(result)} from {written_as(op)[0]}{at_place(op)}"
                kernels = sorted(number for number in readers if number is not None)
                found.append(Boundary(self.numbers[region], kernels, value, printable(reason)))
        return found

    def nodes(self) -> list[Node]:
        nodes: list[Node] = []
        node_of: dict[SSAValue, int] = {}

        def add(
            label: str, kernel: int | None, reads: Sequence[SSAValue], results: Sequence[SSAValue]
        ) -> None:
            node_of.update(dict.fromkeys(results, len(nodes)))
            shapes = [self._describe(result) for result in results]
            nodes.append(Node("\n".join([label, *shapes]), kernel, [node_of[x] for x in reads]))

        for name, argument in zip(argument_names(self.function), self.function.args, strict=True):
            add(printable(name), None, (), [argument])
        for op in self.ops:
            if isinstance(op, FusionRegion):
                for inner in op.graph_ops:
                    add(inner.name, self.numbers[op], inner.operands, inner.results)
                node_of.update(zip(op.results, (node_of[x] for x in op.yielded), strict=True))
            else:
                label = "results" if op is return_op(self.function) else op.name
                node_of.update({x: len(nodes) for block in inner_blocks(op) for x in block.args})
                add(label, None, op.operands, op.results)
        return nodes


def explain(
    function: FuncOp,
    sizes: Mapping[str, int],
    policy: str,
    refusals: Sequence[str] = (),
    target: str = "cpu",
) -> Report:
    """Fuses the function in place. `sizes` gives the symbolic sizes to count bytes at.

    `refusals` are those of passes that have run already.
    """
    processor = current_processor() if target == "cuda" else None
    with remarks.collect() as collected:
        Fuse(policy, target, processor).apply(Context(), module := ModuleOp([function]))
    analysis, latest = _Analysis(function, sizes, target), collected.refusals.values()
    with remarks.collect() as lowering:
        launches = launches_of(module, policy, target)
    return Report(
        [analysis.kernel(region) for region in analysis.numbers],
        [boundary for region in analysis.numbers for boundary in analysis.boundaries(region)],
        [*(r for r in refusals if r not in latest), *latest],
        analysis.nodes(),
        launches,
        loops=list(dict.fromkeys([*collected.loops, *lowering.loops])),
    )
