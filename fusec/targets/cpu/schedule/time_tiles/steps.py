"""Reads a host loop as a *step*: a sequence of *stages*, which are its calls, and their memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import BlockArgument, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects import host, loop
from fusec.dialects.control import STRUCTURED, known_value, sizes_in, terminator_of
from fusec.dialects.graph.control import Bind, Holds, Item, Require, Size, is_sized
from fusec.dialects.index import Expr, Index, substitute
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import size_arguments, substitute_all
from fusec.targets.cpu.schedule.contraction import contractions_in
from fusec.targets.cpu.schedule.outlining.storage import is_copied
from fusec.targets.cpu.schedule.work import estimate_work
from fusec.transforms.patterns import Refusal


@dataclass(eq=False)
class Stage:
    """A copy of a call's kernel, with the caller's sizes, and the tensor for each buffer."""

    kernel: loop.Kernel
    tensors: list[SSAValue]
    written: list[SSAValue]

    def accesses(self) -> Iterator[tuple[loop.Access, SSAValue]]:
        for op in walk(self.kernel):
            if isinstance(op, loop.Access) and isinstance(op.buffer, BlockArgument):
                yield op, self.tensors[op.buffer.index]

    @property
    def work(self) -> Index:
        return estimate_work(self.kernel.nests())


class Step:
    """The body of an `scf.for`. It raises a Refusal if that is more than launches of loop nests."""

    def __init__(
        self, op: scf.ForOp, kernels: dict[str, loop.Kernel], counter: Expr, count: Index
    ) -> None:
        self.op, self.counter, self.count = op, counter, count
        block = op.body.block
        self.carried = list(block.args[1:])
        self.yielded = list(terminator_of(block).operands)
        self.allocations = [x for x in block.ops if isinstance(x, host.Alloc)]
        self.stages: list[Stage] = []
        self._read_ops(kernels)
        self.memory = self._group_by_memory()
        """For each tensor that changes, one that stands for all with which it trades memory."""
        self.private = self._find_private()
        """The few numbers that depend on no grid, such as the time. Each tile computes its own."""
        for tensor in self.memory.keys() - self.private:
            is_moved = sum(x is self.memory[tensor] for x in self.memory.values()) > 1
            if is_moved and is_copied(spec_of(tensor).size):
                raise Refusal("it carries a number that comes from the grid")

    def _read_ops(self, kernels: dict[str, loop.Kernel]) -> None:
        sizes: dict[str, Index] = {}
        if not all(is_sized(x.type) for x in self.carried):
            raise Refusal("the shape of a tensor changes from step to step")
        for op in list(self.op.body.block.ops)[:-1]:
            if isinstance(op, Bind):
                is_counter = op.operands[0] is self.op.body.block.args[0]
                if (value := self.counter if is_counter else known_value(op.operands[0])) is None:
                    raise Refusal("a size in it comes from data")
                sizes[op.size.text] = substitute(value, sizes)
            elif isinstance(op, host.Alloc):
                if op.zeroed or not sizes_in(op).isdisjoint(sizes):
                    raise Refusal("it has a temporary that is cleared, or whose size changes")
            elif isinstance(op, host.Launch):
                self.stages += (_stage(kernels[x.kernel], x, sizes) for x in op.calls)
            elif isinstance(op, (*STRUCTURED, Item)):
                raise Refusal("it has control flow inside")
            elif isinstance(op, Require | host.Check):
                raise Refusal("it has a check, which may fail at any step")
            elif not isinstance(op, Size | Holds):
                raise Refusal(f"it has a {op.name}")

    def _group_by_memory(self) -> dict[SSAValue, SSAValue]:
        memory = {x: x for x in (*self.carried, *(x for s in self.stages for x in s.written))}
        for old, new in zip(self.carried, self.yielded, strict=True):
            kept, dropped = memory[old], memory.setdefault(new, new)
            memory = {x: kept if group is dropped else group for x, group in memory.items()}
        return memory

    def _find_private(self) -> set[SSAValue]:
        private = {x for x in self.memory if is_copied(spec_of(x).size)}
        while True:
            shared = self.memory.keys() - private
            tainted = {
                self.memory[x]
                for stage in self.stages
                if not shared.isdisjoint(stage.tensors)
                for x in stage.written
            }
            if not (lost := {x for x in private if self.memory[x] in tainted}):
                return private
            private -= lost

    def is_shared(self, tensor: SSAValue) -> bool:
        """Returns whether the tensor changes, and all tiles see the same one."""
        return tensor in self.memory and tensor not in self.private

    def is_private(self, stage: Stage) -> bool:
        return self.private.issuperset(stage.written)


def _stage(kernel: loop.Kernel, call: host.Call, sizes: dict[str, Index]) -> Stage:
    if kernel.work is not None:
        raise Refusal("a kernel in it has its schedule already")
    if isinstance(kernel.body.first_op, loop.Sort) or contractions_in(kernel):
        raise Refusal("it sorts, or multiplies matrices")
    given = {name: substitute(x, sizes) for name, x in size_arguments(kernel, call).items()}
    copy = kernel.clone()
    copy.sizes = ()
    substitute_all(copy, given)
    return Stage(copy, list(call.operands), call.written)
