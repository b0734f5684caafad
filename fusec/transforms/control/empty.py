"""Makes ops right for tensors that turn out to be empty only as the program runs.

A call with an empty argument gets a program of its own, but a size that is bound on the way, or
that lies in a branch, may be 0 in any program. Kernels then run their loops no times, which is
right for all but the ops here.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fusec.dialects.control import ancestor_in, bound_in, has_boundaries, is_boundary
from fusec.dialects.dtypes import I64
from fusec.dialects.function import functions
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Pad, Sample
from fusec.dialects.index import Index, names
from fusec.dialects.ranges import is_nonnegative
from fusec.transforms.patterns import Identity, OpT, Pattern, apply_patterns


class _ForEmpty(Identity[OpT]):
    def __init__(self, function: FuncOp) -> None:
        self.body, self.bound = function.body.block, bound_in(function)

    def may_be_zero(self, size: Index, op: Operation) -> bool:
        """Returns whether the size may be 0 at the op.

        A size that the arguments decide, outside any branch, is checked on entry.
        """
        is_late = is_boundary(ancestor_in(self.body, op)) or not self.bound.isdisjoint(names(size))
        return is_late and bool(names(size)) and not is_nonnegative(size - 1, {})


class ZeroEmptyContraction(_ForEmpty[Contract]):
    """contract(a, b) = select(terms > 0, contract(a, b), 0), as a micro-kernel needs a term."""

    root = Contract

    def equivalent(self, op: Contract, *operands: Tensor) -> Tensor | None:
        if not self.may_be_zero(terms := op.size_along(op.reduced_axes), op):
            return None
        return select(operands[0].builder.fill(terms, I64) > 0, op.restated(*operands), 0)


class PadEmptySample(_ForEmpty[Sample]):
    """sample(x) = pad(x)[0], which reads nothing of an empty x."""

    root = Sample

    def equivalent(self, op: Sample, *operands: Tensor) -> Tensor | None:
        (x,), zeros = operands, (0,) * op.spec.rank
        pairs = zip(x.shape, op.spec.shape, strict=True)
        after = tuple(int(n != kept and self.may_be_zero(n, op)) for n, kept in pairs)
        if not any(after):
            return None
        return x.apply(Pad, 0, before=zeros, after=after).slice(zeros, op.spec.shape)


@dataclass(frozen=True)
class GuardEmptyTensors(ModulePass):
    """Rewrites the primitives that would be wrong if a size that is not known on entry were 0."""

    name = "guard-empty-tensors"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in filter(has_boundaries, functions(op)):
            patterns: Sequence[Pattern[Any]] = ZeroEmptyContraction(each), PadEmptySample(each)
            apply_patterns(each, patterns, repeat=False)
