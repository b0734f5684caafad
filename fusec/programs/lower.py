"""Runs the passes that make a graph function a host program."""

from collections import Counter
from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.dialects import host, loop
from fusec.dialects.control import host_ops
from fusec.dialects.fusion import FusionRegion
from fusec.lowering.calls import kernels
from fusec.pipelines import Lowering
from fusec.programs.sources import tag
from fusec.programs.summaries import summarize_all, summarize_copy
from fusec.runtime.observing import set_summary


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
    del regions
    rest.apply(Context(), module)
    seen = Counter[int]()
    for op in host_ops(function.body.block):
        if isinstance(op, host.Launch | host.Gemm) and op.location in numbers:
            number = numbers[op.location]
            set_summary(op, summaries[number], seen[number])
            seen[number] += 1
        elif isinstance(op, host.Launch | host.Gemm):
            set_summary(op, summarize_copy(op), 0)
    function.detach()
    return kernels(module)
