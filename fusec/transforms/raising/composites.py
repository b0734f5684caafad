"""The pass `raise-composites`.

A composite rounds once, where its spelling rounds at every op. ONNX leaves that choice to the
runtime, but IR text, NumPy and torch promise the rounding of each op. So the pipelines raise only
a function that has the attribute `graph.raisable`, which the ONNX importer gives it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.dialects.function import functions, is_raisable, set_raisable
from fusec.transforms.patterns import Pattern, PatternPass, apply_patterns
from fusec.transforms.raising import functions as rules
from fusec.transforms.raising.attention import RaiseAttention
from fusec.transforms.raising.groups import RaiseGroupNorm


@dataclass(frozen=True)
class RaiseComposites(PatternPass):
    """Replaces spelt-out softmaxes, norms, GELU and attention with composites, which round once."""

    name = "raise-composites"
    attention: bool = True

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [
            rules.RaiseSoftmax(),
            rules.RaiseLogSoftmax(),
            rules.RaiseLayerNorm(),
            rules.RaiseRmsNorm(),
            RaiseGroupNorm(),
            rules.RaiseGelu(),
            rules.RaiseTanhGelu(),
            *([RaiseAttention()] if self.attention else []),
        ]


def raise_if_allowed(function: FuncOp) -> None:
    """Raises a raisable function, once. An op that has been placed apart by then stays as it is."""
    if is_raisable(function):
        set_raisable(function, False)
        apply_patterns(function, RaiseComposites().patterns())


@dataclass(frozen=True)
class RaiseWhereAllowed(RaiseComposites):
    """Runs `raise-composites` on the functions that are raisable."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            raise_if_allowed(function)
