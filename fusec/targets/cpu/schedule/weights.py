"""Packs the weights alone, ahead of fusion, so that every later program can share them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.schedule.packing import CpuPack
from fusec.transforms.constants import deferred_folds, is_constant
from fusec.transforms.parameters.layers import LAYERS
from fusec.transforms.parameters.tables import GatherFromPacked
from fusec.transforms.patterns import Pattern, PatternPass, apply_patterns


def _has_weights(op: GraphOp) -> bool:
    return any(map(is_constant, op.operands[:2]))


class DecomposeLayer(Pattern[Composite]):
    """Decomposes a layer with weights. Others stay whole, for named fusions and empty tensors."""

    root = LAYERS

    def rewrite(self, op: Composite, rewriter: PatternRewriter) -> None:
        if not op.is_primitive and _has_weights(op):
            rewriter.replace(op, [], op.expand(rewriter.insert, {}))


class PackWeights(Pattern[Contract]):
    root = Contract

    def __init__(self) -> None:
        self.packing = [each for each in CpuPack().patterns() if issubclass(Contract, each.root)]

    def rewrite(self, op: Contract, rewriter: PatternRewriter) -> None:
        for pattern in self.packing if _has_weights(op) else ():
            if not rewriter.has_done_action:
                pattern.rewrite(op, rewriter)


@dataclass(frozen=True)
class CpuPackWeights(PatternPass):
    """Decomposes the layers that have constant weights, and does `cpu-pack` for them."""

    name = "cpu-pack-weights"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [DecomposeLayer(), PackWeights()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        select_cpu(op)
        with deferred_folds():  # A deferred copy shows how it is made.
            super().apply(ctx, op)
        apply_patterns(op, [GatherFromPacked(op)])
