"""A function lowered for one layout of its arguments, and for any sizes that suit it."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.control import STRUCTURED, aliases_of, ancestor_in, host_ops
from fusec.dialects.function import Sizes, lent_arguments
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.index import evaluate


class Program:
    def __init__(self, lowered: FuncOp) -> None:
        self.function = lowered
        self.assumptions = Sizes(lowered).assumptions
        self.ops = list(host_ops(lowered.body.block))
        self.has_boundaries = any(
            isinstance(op, (*STRUCTURED, ControlOp)) and not isinstance(op, host.Define)
            for op in self.ops
        )
        self.copied: Sequence[int] = ()
        """The arguments whose copies the kernels are given, which are stored back at the end."""
        self.writers: dict[Operation, list[host.Call]] = {}
        """The launches that write to an argument, each with its calls that do."""
        self.written_arguments = self._find_writers()

    def _find_writers(self) -> list[int]:
        arguments = (x for x in self.function.args if x.index not in self.copied)
        owners = {alias: arg.index for arg in arguments for alias in aliases_of(arg)}
        written: set[int] = set()
        for op in self.ops:
            for call in op.calls if isinstance(op, host.Launch) else ():
                if not owners.keys().isdisjoint(call.written):
                    self.writers.setdefault(op, []).append(call)
                    written.update(owners[x] for x in call.written if x in owners)
        return sorted(written)

    def on_copies(self) -> Self:
        """Returns the same program, with its loops updating copies of the lent arguments."""
        program = copy(self)
        program.copied, program.writers = lent_arguments(self.function), {}
        program._find_writers()
        return program

    def suits(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(constraint, sizes) >= 0 for constraint in self.assumptions)

    def from_first_write(self) -> list[Operation]:
        """Returns the ops from the first write to an argument, or from a loop around that."""
        if not self.writers:
            return []
        first = ancestor_in(self.function.body.block, next(iter(self.writers)))
        return self.ops[self.ops.index(first) :]
