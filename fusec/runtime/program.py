"""A function compiled for one layout of its arguments, and for any sizes that suit it."""

import gc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from fusec.dialects import host, loop
from fusec.dialects.function import Sizes
from fusec.dialects.index import Index, evaluate, product
from fusec.lowering.calls import kernels
from fusec.lowering.math.expand import expand_math
from fusec.lowering.share_kernels import fingerprint
from fusec.pipelines import Fuse, ScheduleForCpu
from fusec.runtime.stored import Entry
from fusec.targets.cpu.description import host_vector_bits
from fusec.targets.cpu.emitter.kernel import llvm_ir_of, scratch_bytes
from fusec.targets.cpu.engine import address_of, is_available, request
from fusec.targets.cpu.schedule.vectorize import vectorize


@dataclass(frozen=True)
class CompiledKernel:
    symbol: str
    sizes: tuple[str, ...]
    tasks: Index
    work: Index
    scratch_bytes: Index

    @property
    def address(self) -> int:
        """Waits for the machine code."""
        return address_of(self.symbol)


def _finish_and_emit(kernel: loop.Kernel, polls: bool, symbol: str) -> str:
    """The rest of lower-to-cpu, which a kernel that is found in the cache does not need."""
    # The collector is paused, and the last kernel's remains would stay scattered over the heap.
    gc.collect(0)
    vectorize(kernel, host_vector_bits())
    expand_math(kernel)
    return llvm_ir_of(kernel, symbol, polls)


def _compile(kernel: loop.Kernel, polls: bool) -> CompiledKernel:
    assert kernel.work is not None
    identity = f"{host_vector_bits()} {polls}\n{fingerprint(kernel)}"
    tasks = product(extent for _, extent in kernel.grid)
    facts = tuple(map(str, kernel.sizes)), tasks, kernel.work, scratch_bytes(kernel)
    return CompiledKernel(request(identity, partial(_finish_and_emit, kernel, polls)), *facts)


def lower(function: FuncOp, policy: str, lowering: ModulePass) -> dict[str, loop.Kernel]:
    """Makes the function a host program, and gives the kernels that it calls."""
    module = ModuleOp([function])
    for pipeline in (Fuse(policy), lowering):
        pipeline.apply(Context(), module)
    function.detach()
    return kernels(module)


class Program:
    def __init__(self, lowered: FuncOp) -> None:
        self.function = lowered
        self.assumptions = Sizes(lowered).assumptions
        written = {x for op in lowered.walk() if isinstance(op, host.Call) for x in op.written}
        self.written_arguments = [arg.index for arg in lowered.args if arg in written]

    def suits(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(slack, sizes) >= 0 for slack in self.assumptions)


class CpuProgram(Program):
    kernels: dict[str, CompiledKernel]

    def __init__(self, function: FuncOp, policy: str, polling: tuple[str, ...] = ()) -> None:
        """Takes the function over. The kernels named in `polling` can be stopped within a task."""
        self.polling = polling
        entry = Entry(function, " ".join([policy, *polling]))
        if (stored := entry.read()) and all(is_available(x.symbol) for x in stored[1].values()):
            function, self.kernels = stored
        else:
            lowered = lower(function, policy, ScheduleForCpu(policy))
            self.kernels = {x: _compile(lowered.pop(x), x in polling) for x in list(lowered)}
            entry.write(function, self.kernels)
        super().__init__(function)

    def evaluate(self, call: host.Call, quantity: str, size: Callable[[Index], int]) -> int:
        """A field of the call's `CompiledKernel`, for the sizes that the call gives it."""
        kernel = self.kernels[call.kernel]
        given = dict(zip(kernel.sizes, map(size, call.sizes), strict=True))
        return evaluate(getattr(kernel, quantity), given)

    def split_at_first_write(self) -> tuple[list[Operation], list[Operation]]:
        """The ops that leave every argument as it is, and those from the first that does not."""
        ops, arguments = list(self.function.body.ops), set(self.function.args)
        for number, op in enumerate(ops if self.written_arguments else ()):
            calls = op.calls if isinstance(op, host.Launch) else ()
            if any(arguments.intersection(call.written) for call in calls):
                return ops[:number], ops[number:]
        return ops, []
