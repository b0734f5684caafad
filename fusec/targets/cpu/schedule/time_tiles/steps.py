"""Reads a host loop as a *step*: a sequence of *stages*, which are its calls, and their memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.dialects import scf
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import walk
from fusec.dialects import host, loop
from fusec.dialects.control import (
    LOOPS,
    in_place_of,
    inner_blocks,
    known_value,
    sizes_in,
    terminator_of,
)
from fusec.dialects.graph.control import Bind, Holds, Item, Require, Size, is_sized
from fusec.dialects.index import Expr, Index, substitute
from fusec.dialects.ranges import Conditions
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
    when: Conditions
    """The conditions on sizes of the branches around the call."""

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
        self.yielded = [*map(in_place_of, terminator_of(block).operands)]
        self.allocations: list[host.Alloc] = []
        self.stages: list[Stage] = []
        self.checks: list[host.Check] = []
        """The checks, which wait for the end of a block. Any tile may set their flags."""
        if not all(is_sized(x.type) for x in self.carried):
            raise Refusal("the shape of a tensor changes from step to step")
        self._read_block(block, kernels, {}, ())
        self._release_flags()
        self.memory = self._group_by_memory()
        """For each tensor that changes, one that stands for all with which it trades memory."""
        self.private = self._find_private()
        """The few numbers that depend on no grid, such as the time. Each tile computes its own."""
        for tensor in self.memory.keys() - self.private:
            is_moved = sum(x is self.memory[tensor] for x in self.memory.values()) > 1
            if is_moved and is_copied(spec_of(tensor).size):
                raise Refusal("it carries a number that comes from the grid")

    def _read_block(
        self,
        block: Block,
        kernels: dict[str, loop.Kernel],
        sizes: dict[str, Index],
        when: Conditions,
    ) -> None:
        for op in list(block.ops)[:-1]:
            if isinstance(op, Bind):
                is_counter = op.operands[0] is self.op.body.block.args[0]
                if (value := self.counter if is_counter else known_value(op.operands[0])) is None:
                    raise Refusal("a size in it comes from data")
                sizes[op.size.text] = substitute(value, sizes)
            elif isinstance(op, host.Alloc):
                if not sizes_in(op).isdisjoint(sizes):
                    raise Refusal("it has a temporary whose size changes")
                self.allocations.append(op)
            elif isinstance(op, host.Launch):
                for call in op.calls:
                    self.stages += _stages(kernels[call.kernel], call, sizes, when)
            elif isinstance(op, host.Check):
                self.checks.append(op)
            elif isinstance(op, scf.IfOp) and isinstance(test := op.cond.owner, Holds):
                if any(in_place_of(x) is x for x in op.results):
                    raise Refusal("a branch in it chooses between tensors")
                holds = substitute(test.constraint, sizes)
                for inner, condition in zip(inner_blocks(op), (holds, -1 - holds), strict=False):
                    self._read_block(inner, kernels, sizes, (*when, condition))
            elif isinstance(op, LOOPS):
                raise Refusal("it has a loop inside")
            elif isinstance(op, scf.IfOp | Item):
                raise Refusal("data decides what each step does")
            elif isinstance(op, Require):
                raise Refusal("it checks a size at each step")
            elif not isinstance(op, Size | Holds):
                raise Refusal(f"it has a {op.name}")

    def _release_flags(self) -> None:
        """Takes the checks' flags out of what the stages write, as they never clear one."""
        flags = {op.operands[0] for op in self.checks}
        if any(op.zeroed and op.result not in flags for op in self.allocations):
            raise Refusal("it adds into a temporary")
        if len({(op.message, op.error) for op in self.checks}) > 1:
            raise Refusal("it has checks that must fail in their order")
        for stage in self.stages:
            if any(x in flags and not isinstance(op, loop.Flag) for op, x in stage.accesses()):
                raise Refusal("it reads the result of a check")
            stage.written = [x for x in stage.written if x not in flags]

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
        return not any(map(self.is_shared, stage.tensors))


def _distributed(kernel: loop.Kernel) -> Iterator[loop.Kernel]:
    """Yields a kernel for each nest, with the widest grid, unless a local ties them together."""
    if not all(isinstance(op, loop.Nest) for op in kernel.body.ops):
        yield kernel
        return
    for number in range(count := len(kernel.body.ops)):
        part = kernel if number == count - 1 else kernel.clone()
        nest = part.nests()[number]
        for other in [op for op in part.body.ops if op is not nest]:
            Rewriter.erase_op(other)
        if nest.serial is None and not any(isinstance(x, loop.Combining) for x in nest.body.ops):
            part.grid = nest.loops
        yield part


def _stages(
    kernel: loop.Kernel, call: host.Call, sizes: dict[str, Index], when: Conditions
) -> Iterator[Stage]:
    if kernel.work is not None:
        raise Refusal("a kernel in it has its schedule already")
    if isinstance(kernel.body.first_op, loop.Sort) or contractions_in(kernel):
        raise Refusal("it sorts, or multiplies matrices")
    given = {name: substitute(x, sizes) for name, x in size_arguments(kernel, call).items()}
    copy = kernel.clone()
    copy.sizes = ()
    substitute_all(copy, given)
    for part in _distributed(copy):
        tensors = dict(zip(part.body.args, map(in_place_of, call.operands), strict=True))
        for unused in [x for x in tensors if not x.first_use]:
            part.body.erase_arg(unused)
        written = [x for buffer, x in tensors.items() if buffer in loop.written_buffers(part)]
        yield Stage(part, [tensors[x] for x in part.body.args], written, when)
