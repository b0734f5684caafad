"""A function compiled for one layout of its arguments, and for any sizes that suit it."""

import gc
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec.dialects import host, loop
from fusec.dialects.control import STRUCTURED, aliases_of, ancestor_in, host_ops
from fusec.dialects.function import Sizes
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.index import Index, evaluate, product
from fusec.lowering.buffers import plan_buffers
from fusec.lowering.calls import kernels
from fusec.lowering.deduplication.canonical import fingerprint
from fusec.lowering.math.expand import expand_math
from fusec.pipelines import Fuse, Lowering, ScheduleForCpu
from fusec.runtime.bytecode import Evaluator, Number
from fusec.runtime.stored import Entry
from fusec.targets import cache
from fusec.targets.cpu.emitter.kernel import llvm_ir_of, scratch_bytes
from fusec.targets.cpu.engine import address_of, environment, is_available, request
from fusec.targets.cpu.schedule.vectorize import vectorize


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    symbol: str
    sizes: tuple[str, ...]
    tasks: Index
    work: Index
    scratch_bytes: Index

    @property
    def address(self) -> int:
        return address_of(self.symbol)


class Quantities(NamedTuple):
    tasks: Number
    work: Number
    scratch_bytes: Number


def _finish_and_emit(kernel: loop.Kernel, polls: bool, symbol: str) -> str:
    """The rest of lower-to-cpu, which a kernel that is found in the cache does not need."""
    # The collector is paused, and the last kernel's remains would stay scattered over the heap.
    gc.collect(0)
    vectorize(kernel)
    expand_math(kernel)
    return llvm_ir_of(kernel, symbol, polls)


def _compile(kernel: loop.Kernel) -> CompiledKernel:
    assert kernel.work is not None
    tasks = product(extent for _, extent in kernel.grid)
    facts = tuple(map(str, kernel.sizes)), tasks, kernel.work, scratch_bytes(kernel)
    symbol = request(fingerprint(kernel), partial(_finish_and_emit, kernel, False))
    return CompiledKernel(symbol, *facts)


def lower(function: FuncOp, policy: str, lowering: Lowering) -> dict[str, loop.Kernel]:
    """Makes the function a host program, and gives the kernels that it calls."""
    module = ModuleOp([function])
    for pipeline in (Fuse(policy, lowering.target), lowering):
        pipeline.apply(Context(), module)
    function.detach()
    return kernels(module)


class Program:
    source: Callable[[], FuncOp]
    """Gives a new copy of the function that was lowered."""

    def __init__(self, lowered: FuncOp) -> None:
        self.function = lowered
        self.assumptions = Sizes(lowered).assumptions
        self.ops = list(host_ops(lowered.body.block))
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
        return all(evaluate(slack, sizes) >= 0 for slack in self.assumptions)


class CpuProgram(Program):
    kernels: dict[str, CompiledKernel]

    def __init__(self, function: FuncOp, policy: str) -> None:
        """Takes the function over."""
        self.policy = policy
        entry = Entry(function, policy)
        if (stored := entry.read()) and all(is_available(x.symbol) for x in stored[1].values()):
            function, self.kernels = stored
        else:
            lowered = self._lower(function)
            self.kernels = {x: _compile(lowered.pop(x)) for x in list(lowered)}
            plan_buffers(function)
            entry.write(function, self.kernels)
        super().__init__(function)
        self.has_boundaries = any(
            isinstance(op, (*STRUCTURED, ControlOp)) and not isinstance(op, host.Define)
            for op in self.ops
        )
        launches = (op for op in self.ops if isinstance(op, host.Launch))
        self.most_calls = max((len(op.calls) for op in launches), default=1)

    def _lower(self, function: FuncOp) -> dict[str, loop.Kernel]:
        return lower(function, self.policy, ScheduleForCpu(self.policy))

    def polling_address(self, symbol: str, _: int) -> int:
        """Returns the address of a form of a kernel that can be stopped within a task.

        Polling costs a little in every loop, so it is compiled only when a call has long tasks.
        """

        def source(own: str) -> str:
            for kernel in self._lower(self.source()).values():
                if cache.key_of(environment(), fingerprint(kernel)) == symbol:
                    return _finish_and_emit(kernel, True, own)
            raise LookupError

        try:
            return address_of(request(f"polling {symbol}", source))
        except LookupError:  # A user's fusion has been registered since, and it lowers otherwise.
            return address_of(symbol)

    def quantities(self, call: host.Call, size: Evaluator) -> Quantities:
        """Returns the facts about a kernel, for the sizes that a call gives it."""
        kernel = self.kernels[call.kernel]
        if (key := (kernel, *map(size, call.sizes))) not in size.known:
            own = Evaluator(dict(zip(kernel.sizes, key[1:], strict=True)))
            size.known[key] = Quantities(
                *map(own, (kernel.tasks, kernel.work, kernel.scratch_bytes))
            )
        return size.known[key]  # type: ignore[no-any-return]

    def from_first_write(self) -> list[Operation]:
        """Returns the ops from the first write to an argument, or from a loop around that."""
        if not self.writers:
            return []
        first = ancestor_in(self.function.body.block, next(iter(self.writers)))
        return self.ops[self.ops.index(first) :]

    def work_of(self, ops: Iterable[Operation], size: Evaluator) -> Number:
        """Returns the work of running each launch, call or product once."""
        counts: Counter[Number] = Counter()
        for op in ops:
            for call in op.calls if isinstance(op, host.Launch) else [op]:
                if isinstance(call, host.Call):
                    counts[self.quantities(call, size).work] += 1
                elif isinstance(call, host.Gemm):
                    counts[size(product(call.sizes))] += 1
        return sum(work * count for work, count in counts.items())
