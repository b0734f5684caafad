"""Dropout that drops nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.nn.masks import Dropout
from fusec.transforms.guards import FusionPattern, Understood
from fusec.transforms.patterns import Pattern, PatternPass


class RemoveInferenceDropout(FusionPattern[Dropout]):
    """dropout(x) = x, outside training or at a rate of 0."""

    root = Dropout
    understands: ClassVar[Understood] = {Dropout: ("rate", "training")}

    def rewrite(self, op: Dropout, rewriter: PatternRewriter) -> None:
        if op.is_idle:
            self.check_understood(op)
            rewriter.replace(op, [], op.expand(rewriter.insert))


@dataclass(frozen=True)
class RemoveDropout(PatternPass):
    """Removes inference dropout, so that it separates no layer from its scale or bias."""

    name = "remove-dropout"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [RemoveInferenceDropout()]
