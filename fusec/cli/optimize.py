"""`fusec optimize`: saves a model with its parameters folded, for any target."""

from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.api import saved
from fusec.cli.quantize import Quantization
from fusec.collector import paused_collector
from fusec.dialects.function import is_raisable
from fusec.dialects.graph.base import concrete
from fusec.dialects.graph.parameters import parameters_in
from fusec.explain.report import format_bytes
from fusec.pipelines import FoldParameters
from fusec.progress import progress
from fusec.transforms import remarks
from fusec.transforms.raising.composites import RaiseComposites
from fusec.transforms.simplify import Simplify


def _summary(function: FuncOp) -> str:
    sizes = concrete([*{op.key: op.spec.nbytes for op in parameters_in(function)}.values()])
    count = len(function.body.block.ops) - 1
    return f"{count} ops and {len(sizes)} parameters of {format_bytes(sum(sizes))}"


def optimize(function: FuncOp, folder: Path, quantization: Quantization | None = None) -> None:
    module = ModuleOp([function])
    with remarks.collect() as said, paused_collector(), progress(f"optimising for {folder}"):
        Simplify().apply(Context(), module)
        before = _summary(function)
        said.fired.clear()
        if is_raisable(function):
            # Attention is raised when the model is opened, once its products have been placed.
            RaiseComposites(attention=False).apply(Context(), module)
        errors: list[str] = []
        if quantization is not None:
            # An input's scales, once folded, would leave the small weights beside large ones as 0.
            for each in FoldParameters().on_constants():
                each.apply(Context(), module)
            errors = quantization.apply(module)
        FoldParameters().apply(Context(), module)
        report = str(remarks.Remarks(+said.fired, said.refusals))
        Simplify().apply(Context(), module)
    saved.save(function, folder)
    last = f"saved {folder}: {_summary(function)}, from {before}"
    print(*filter(None, [report, *errors, last]), sep="\n")
