"""Runs the passes that make a graph function a host program."""

from dataclasses import replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.dialects import loop
from fusec.lowering.calls import kernels
from fusec.pipelines import Lowering


def lower(function: FuncOp, policy: str, lowering: Lowering) -> dict[str, loop.Kernel]:
    """Lowers the function to a host program in place, and returns the kernels that it calls."""
    module = ModuleOp([function])
    for pipeline in replace(lowering, policy=policy).after_fusion():
        pipeline.apply(Context(), module)
    function.detach()
    return kernels(module)
