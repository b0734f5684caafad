"""Fuses a function, and reads the report off the result."""

from collections.abc import Hashable, Mapping, Sequence

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fusec.dialects.control import reads_of
from fusec.dialects.errors import lines, origins, places, printable
from fusec.dialects.function import argument_names, return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.accumulations import Accumulation
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Gather, Slice, View, beneath_views
from fusec.dialects.graph.reductions import Reduction, Scan
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.index import Index, evaluate, product
from fusec.dialects.placement import placement_of
from fusec.dialects.tensors import Spec, spec_of
from fusec.explain.report import Boundary, KernelReport, Node, Report
from fusec.pipelines import Fuse
from fusec.transforms import remarks
from fusec.transforms.patterns import users


def _written_as(op: Operation) -> tuple[str, Hashable]:
    """The name of the user's op that this one is part of, and a key that its other parts share."""
    composites = origins(op.location)
    names = [name for name in composites if not name.startswith("fused.")] or composites
    return (names[-1], (names[-1], *places(op.location))) if names else (op.name, op)


class _Analysis:
    def __init__(self, function: FuncOp, sizes: Mapping[str, int]) -> None:
        self.function = function
        self.sizes = sizes
        regions = [op for op in function.body.ops if isinstance(op, FusionRegion)]
        self.numbers = {region: number for number, region in enumerate(regions)}

    def _value(self, size: Index) -> int:
        return evaluate(size, self.sizes)

    def _bytes(self, value: SSAValue) -> int:
        return self._value(spec_of(value).nbytes)

    def _describe(self, value: SSAValue) -> str:
        spec = spec_of(value)
        return str(Spec(tuple(map(self._value, spec.shape)), spec.dtype))

    def kernel(self, region: FusionRegion) -> KernelReport:
        ops = [op for op in region.graph_ops if not isinstance(op, View | Fill)] or region.graph_ops
        sources = dict.fromkeys(at[:2] for op in ops for at in lines(op.location))
        assigned = [op.operands[1] for op in ops if isinstance(op, Assign)]
        written = sum(map(self._bytes, [*region.results, *assigned]))
        read = sum(self._bytes_read(value, region) for value in set(reads_of(region)))
        return KernelReport(
            self.numbers[region],
            list(map(printable, region.fuses)),
            list({key: name for name, key in map(_written_as, ops)}.values()),
            [f"{file}:{line}" for file, line in sorted(sources) if line],
            [name for name, line in sources if not line],
            max(self._bytes_unfused(ops, region), read + written),
            read,
            written,
            sum(map(self._instructions, ops)),
            placement_of(region) or "native",
        )

    def _bytes_read(self, value: SSAValue, region: FusionRegion) -> int:
        """A tensor that is only sliced or gathered from is not read whole."""
        inside = [user for user in users(value) if user.parent is region.body]
        parts = [
            self._bytes(
                op.result if isinstance(op, Slice | Gather) and op.operands[0] is value else value
            )
            for op in inside
        ]
        return min(sum(parts), self._bytes(value))

    def _bytes_unfused(self, ops: list[GraphOp], region: FusionRegion) -> int:
        """Each value that passes from one of the user's ops to another is written, and read."""
        author = {op: _written_as(op)[1] for op in ops}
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

    def _instructions(self, op: GraphOp) -> int:
        if isinstance(op, MatMul):
            return self._value(op.spec.size * op.operand_specs[0].shape[-1])
        if isinstance(op, Elementwise):
            return op.cost * self._value(op.spec.size)
        if isinstance(op, Contract):
            return self._value(product(op.domain))
        is_counted = isinstance(op, Reduction | Scan | Accumulation)
        return sum(self._value(spec.size) for spec in op.operand_specs) if is_counted else 0

    def _readers(self, value: SSAValue) -> set[int]:
        found: set[int] = set()
        for user in users(value):
            if isinstance(region := user.parent_op(), FusionRegion):
                found.add(self.numbers[region])
            elif isinstance(user, Barrier):
                found |= self._readers(user.result)
        return found

    def boundaries(self, region: FusionRegion) -> list[Boundary]:
        found: list[Boundary] = []
        for result, inner, reason in zip(
            region.results, region.yielded, region.stored, strict=False
        ):
            if (readers := self._readers(result)) and isinstance(inner.owner, Operation):
                where = "".join(f" at {place}" for place in places(inner.owner.location)[:1])
                value = f"{self._describe(result)} from {_written_as(inner.owner)[0]}{where}"
                found.append(
                    Boundary(self.numbers[region], sorted(readers), value, printable(reason))
                )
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
        for op in self.function.body.ops:
            if isinstance(op, FusionRegion):
                for inner in op.graph_ops:
                    add(inner.name, self.numbers[op], inner.operands, inner.results)
                node_of.update(zip(op.results, (node_of[x] for x in op.yielded), strict=True))
            else:
                add(
                    "results" if op is return_op(self.function) else op.name,
                    None,
                    op.operands,
                    op.results,
                )
        return nodes


def explain(
    function: FuncOp, sizes: Mapping[str, int], policy: str, refusals: Sequence[str] = ()
) -> Report:
    """Fuses the function in place. `sizes` gives the symbolic sizes to count bytes at.

    `refusals` are those of passes that have run already.
    """
    with remarks.collect() as collected:
        Fuse(policy).apply(Context(), ModuleOp([function]))
    analysis, latest = _Analysis(function, sizes), collected.refusals.values()
    return Report(
        [analysis.kernel(region) for region in analysis.numbers],
        [boundary for region in analysis.numbers for boundary in analysis.boundaries(region)],
        [*(r for r in refusals if r not in latest), *latest],
        analysis.nodes(),
    )
