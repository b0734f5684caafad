"""Stores a concatenation once, where it is both a result and read by other ops, as a cache is.

    %k = graph.concat %past, %new
    %y = nn.attention %q, %k, ...            -->   %k = graph.concat %past, %new {order = ...}
    %present = graph.copy %k {order = ...}         %y = nn.attention %q, %k, ...

Each piece is then written by loops of its own, where the copy would choose for every element.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.storage import Copy
from fusec.transforms.patterns import Pattern, PatternPass, producer, users


def _is_returned(value: SSAValue) -> bool:
    return any(isinstance(op, ReturnOp) for op in users(value))


class LayOutConcat(Pattern[Copy]):
    """copy(concat(...), order) = concat(..., order), for a result that other ops read too."""

    root = Copy

    def rewrite(self, op: Copy, rewriter: PatternRewriter) -> None:
        joined = producer(op.operands[0], Concat)
        if joined is None or op.order is None or len(joined.operands) < 2:
            return
        readers = users(joined.result)
        # A loop may take over its operand, and two results may not share their memory.
        if (
            len(readers) > 1
            and _is_returned(op.result)
            and all(isinstance(x, GraphOp) for x in readers)
        ):
            joined.set_params({"order": op.order})
            rewriter.replace(op, [], [joined.result])


@dataclass(frozen=True)
class DropResultCopies(PatternPass):
    """Gives a concatenation the layout of its copy that is returned, and drops that copy."""

    name = "drop-result-copies"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [LayOutConcat()]
