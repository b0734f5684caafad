"""A function lowered for a GPU, and translated to numba's Python."""

from dataclasses import dataclass

from xdsl.dialects.func import FuncOp

from fusec.backends.cuda.emitter import emit_kernel
from fusec.dialects.function import set_immediate_arguments
from fusec.pipelines import LowerToCuda
from fusec.runtime.program import Program


class CudaProgram(Program):
    def __init__(self, function: FuncOp, policy: str, alignment: int) -> None:
        super().__init__(function, policy, LowerToCuda(policy, alignment))
        self.sources = {symbol: emit_kernel(kernel) for symbol, kernel in self.lowered.items()}


@dataclass(frozen=True)
class ProgramBuilder:
    alignment: int
    immediates: tuple[int, ...]

    def __call__(self, function: FuncOp, policy: str) -> CudaProgram:
        set_immediate_arguments(function, self.immediates)
        return CudaProgram(function, policy, self.alignment)
