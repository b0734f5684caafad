"""Equal weights, stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph.parameters import Parameter
from fusec.transforms.constants import defers_folds, digest_of
from fusec.transforms.merging import merge_equal_ops
from fusec.transforms.patterns import Pattern, PatternPass

SAMPLES = 64


def _fingerprint(op: Parameter) -> object:
    """Returns a fingerprint from a few samples, which nearly always tells two weights apart."""
    array = op.array
    positions = np.linspace(0, array.size - 1, min(SAMPLES, array.size), dtype=np.int64)
    return op.spec, array.flat[positions].tobytes()


class ShareEqualParameters(Pattern[Parameter]):
    """A parameter with the same type and bits as an earlier one takes its key.

    While folds are deferred, so is this for the parameters that have not been loaded.
    """

    root = Parameter

    def __init__(self) -> None:
        self.alike: dict[object, list[Parameter]] = {}
        self.digests: dict[Parameter, str] = {}

    def _digest(self, op: Parameter) -> str:
        if op not in self.digests:
            self.digests[op] = digest_of(op.array)
        return self.digests[op]

    def rewrite(self, op: Parameter, rewriter: PatternRewriter) -> None:
        if not op.is_bound or (op.is_deferred and defers_folds()):
            return
        alike = self.alike.setdefault(_fingerprint(op), [])
        # One that has been erased since is no longer bound.
        for other in (each for each in alike if each.is_bound):
            if other.key == op.key:
                return
            if other.array is op.array or self._digest(other) == self._digest(op):
                op.key = other.key
                rewriter.notify_op_modified(op)
                return
        alike.append(op)


@dataclass(frozen=True)
class ShareParameters(PatternPass):
    """Stores equal weights once."""

    name = "share-parameters"

    def patterns(self) -> Sequence[Pattern[Any]]:
        return [ShareEqualParameters()]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        super().apply(ctx, op)
        merge_equal_ops(op)
