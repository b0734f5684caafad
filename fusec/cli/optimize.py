"""`fusec optimize`: saves a model with its parameters folded, for any target."""

from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.api import saved
from fusec.collector import paused_collector
from fusec.dialects.function import is_raisable
from fusec.dialects.graph.parameters import store_of
from fusec.explain.report import format_bytes
from fusec.pipelines import FoldParameters
from fusec.transforms import remarks
from fusec.transforms.raising.composites import RaiseComposites
from fusec.transforms.simplify import Simplify


def _summary(function: FuncOp) -> str:
    store, count = store_of(function), len(function.body.block.ops) - 1
    size = format_bytes(sum(array.nbytes for array in store.values()))
    return f"{count} ops and {len(store)} parameters of {size}"


def optimize(function: FuncOp, folder: Path) -> None:
    module = ModuleOp([function])
    with remarks.collect() as said, paused_collector():
        Simplify().apply(Context(), module)
        before = _summary(function)
        said.fired.clear()
        if is_raisable(function):
            # Attention is raised when the model is opened, once its products have been placed.
            RaiseComposites(attention=False).apply(Context(), module)
        FoldParameters().apply(Context(), module)
        report = str(remarks.Remarks(+said.fired, said.refusals))
        Simplify().apply(Context(), module)
    saved.save(function, folder)
    print(*filter(None, [report, f"saved {folder}: {_summary(function)}, from {before}"]), sep="\n")
