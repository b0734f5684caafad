"""A host program with its kernels' machine code, and an estimate of each call's work."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation

from fusec.dialects import host
from fusec.dialects.index import Index, product
from fusec.runtime.bytecode import Evaluator, Number
from fusec.runtime.program import Program
from fusec.targets.cpu.engine import address_of


@dataclass(frozen=True, eq=False)
class CompiledKernel:
    symbol: str
    sizes: tuple[str, ...]
    tasks: Index
    work: Index
    scratch_bytes: Index
    always_polls: bool = False
    is_open_ended: bool = False
    """If true, data decides how many steps its loops take, so `work` may be far too little."""

    @property
    def address(self) -> int:
        return address_of(self.symbol)


class Quantities(NamedTuple):
    tasks: Number
    work: Number
    scratch_bytes: Number


class CpuProgram(Program):
    """A program for the CPU. `polling` maps a kernel's symbol to its polling version's address."""

    def __init__(
        self, lowered: FuncOp, kernels: Mapping[str, CompiledKernel], polling: Callable[[str], int]
    ) -> None:
        super().__init__(lowered)
        self.kernels, self.polling = kernels, polling
        launches = (op for op in self.ops if isinstance(op, host.Launch))
        self.most_calls = max((len(op.calls) for op in launches), default=1)

    def quantities(self, call: host.Call, size: Evaluator) -> Quantities:
        """Returns a kernel's task count, work and scratch, at the sizes that a call gives it."""
        kernel = self.kernels[call.kernel]
        given = tuple(map(size, call.sizes))
        if (key := (kernel, given)) not in size.known:
            own = Evaluator(dict(zip(kernel.sizes, given, strict=True)))
            size.known[key] = Quantities(
                *map(own, (kernel.tasks, kernel.work, kernel.scratch_bytes))
            )
        return size.known[key]  # type: ignore[no-any-return]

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
