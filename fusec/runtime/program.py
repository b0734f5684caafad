"""A function lowered for one layout of its arguments, and for any sizes that suit it."""

from collections.abc import Mapping

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.control import STRUCTURED, aliases_of, ancestor_in, host_ops
from fusec.dialects.function import Sizes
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
        owners = {alias: arg.index for arg in lowered.args for alias in aliases_of(arg)}
        self.writers: dict[Operation, list[host.Call]] = {}
        """The launches that write to an argument, each with its calls that do."""
        written: set[int] = set()
        for op in self.ops:
            for call in op.calls if isinstance(op, host.Launch) else ():
                if not owners.keys().isdisjoint(call.written):
                    self.writers.setdefault(op, []).append(call)
                    written.update(owners[x] for x in call.written if x in owners)
        self.written_arguments = sorted(written)

    def suits(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(constraint, sizes) >= 0 for constraint in self.assumptions)

    def from_first_write(self) -> list[Operation]:
        """Returns the ops from the first write to an argument, or from a loop around that."""
        if not self.writers:
            return []
        first = ancestor_in(self.function.body.block, next(iter(self.writers)))
        return self.ops[self.ops.index(first) :]
