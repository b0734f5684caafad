"""Fusions that users declare, and the list of those that `fuse` runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.base import GraphOp
from fusec.fusion.named.matching import Bindings, Match, Run, Var, matched_ops, values_of
from fusec.transforms.guards import FusionPattern
from fusec.transforms.patterns import Pattern, PatternPass, Refusal

PASSES: list[type[PatternPass]] = []


class Fusion(FusionPattern[GraphOp]):
    """Replaces the values that `roots` match with the results of `fused(*operands, **params)`.

    Each root after the first must share a Var or a Match with those before it.
    """

    name: ClassVar[str]
    """The name of the fusion's pass."""
    roots: ClassVar[Sequence[Match]]
    fused: ClassVar[type[GraphOp]]
    operands: ClassVar[Sequence[Var | Run]]
    params: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        cls.root = cls.roots[0].op_class

    def _matches(self, count: int, op: GraphOp) -> Iterator[Bindings]:
        """Yields each way of binding the first `count` roots."""
        if count == 1:
            yield from self.roots[0].bind_op(op, {})
            return
        for bound in self._matches(count - 1, op):
            yield from self.roots[count - 1].bind_anywhere(bound)

    def understood(self, op: GraphOp) -> Collection[str]:
        return self._mentioned[op].params

    def rewrite(self, op: GraphOp, rewriter: PatternRewriter) -> None:
        refusal = None
        for bound in self._matches(len(self.roots), op):
            replaced = [bound[root].results[root.result] for root in self.roots]
            if len(set(replaced)) < len(replaced):
                continue
            self._mentioned = matched_ops(bound)
            operands = [value for each in self.operands for value in values_of(each, bound)]
            params = {k: bound[v] if isinstance(v, Var) else v for k, v in self.params.items()}
            try:
                return self.fuse(
                    rewriter, list(self._mentioned), self.fused, operands, replaced, **params
                )
            except Refusal as reason:
                refusal = refusal or reason
        if refusal is not None:
            raise refusal


def add_pass(fusion: type[Fusion]) -> None:
    """Registers the fusion's pass, replacing any of the same name so that a module can be rerun."""

    @dataclass(frozen=True)
    class FusionPass(PatternPass):
        name = fusion.name

        def patterns(self) -> Sequence[Pattern[Any]]:
            return [fusion()]

    FusionPass.__doc__ = fusion.__doc__
    PASSES[:] = [*(each for each in PASSES if each.name != fusion.name), FusionPass]
