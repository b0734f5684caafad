"""Replaces composites with primitives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.composites import Composite
from fusec.transforms.patterns import Pattern, PatternPass


class DecomposeComposite(Pattern[Composite]):
    root = Composite

    def rewrite(self, op: Composite, rewriter: PatternRewriter) -> None:
        rewriter.replace(op, [], op.expand(rewriter.insert))


@dataclass(frozen=True)
class Decompose(PatternPass):
    """Replaces every composite with its decomposition."""

    name = "decompose"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [DecomposeComposite()]
