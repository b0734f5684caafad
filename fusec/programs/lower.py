"""Runs the passes that make a graph function a host program."""

from collections import Counter
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.dialects import host, loop
from fusec.dialects.control import bound_in, host_ops
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.index import Index, product
from fusec.lowering.calls import kernels
from fusec.pipelines import Lowering
from fusec.programs.sources import tag, tags_of
from fusec.programs.summaries import summarize_all, summarize_copy, summarize_merged
from fusec.runtime.observing import Summary, Work, set_summary
from fusec.transforms.control.bounds import BoundSizes, loops_around


def lower(function: FuncOp, policy: str, lowering: Lowering) -> dict[str, loop.Kernel]:
    """Lowers the function to a host program in place, and returns the kernels that it calls.

    Each launch gets the summary of the region that it comes from.
    """
    module, body = ModuleOp([function]), function.body.block
    *fusion, rest = replace(lowering, policy=policy).after_fusion()
    for pipeline in fusion:
        pipeline.apply(Context(), module)
    regions = [op for op in host_ops(body) if isinstance(op, FusionRegion)]
    summaries = summarize_all(function, regions)
    numbers = {tag(region, number): number for number, region in enumerate(regions)}
    bounds = BoundSizes(function, guess=1)  # A floor may be too low, but never too high.
    counts = [[bounds.typical_count(x, ()) for x in loops_around(op)] for op in regions]
    del regions
    rest.apply(Context(), module)
    seen, hidden = Counter[object](), bounds.taken - bound_in(function)

    def repeated(number: int, launch: host.Launch) -> tuple[Summary, Index]:
        """Returns a kernel's summary, and the times that it typically runs in an outlined one."""
        own = counts[number][: len(counts[number]) - len([*loops_around(launch)])]
        work = Work[Index](*(bounds.typical(x, hidden) for x in summaries[number].work))
        return summaries[number]._replace(work=work), bounds.typical(
            product(own), hidden
        ) * launch.steps

    for op in host_ops(function.body.block):
        if isinstance(op, host.Launch | host.Gemm) and op.location in numbers:
            number = numbers[op.location]
            set_summary(op, summaries[number], seen[number])
            seen[number] += 1
        elif isinstance(op, host.Launch) and (tags := numbers.keys() & tags_of(op)):
            parts = [repeated(number, op) for number in sorted(numbers[x] for x in tags)]
            set_summary(op, summarize_merged(op, parts), seen[op.location])
            seen[op.location] += 1
        elif isinstance(op, host.Launch | host.Gemm):
            set_summary(op, summarize_copy(op), 0)
    function.detach()
    return kernels(module)
