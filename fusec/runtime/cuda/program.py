"""A function lowered for a GPU, and translated to numba's Python."""

from dataclasses import dataclass

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects.function import set_immediate_arguments
from fusec.dialects.graph.sources import Data
from fusec.pipelines import LowerToCuda
from fusec.runtime.cuda.device import DEFAULT_STREAM, Allocation, Device
from fusec.runtime.cuda.host import upload
from fusec.runtime.program import Program, lower
from fusec.targets.cuda.emitter import emit_kernel


class CudaProgram(Program):
    def __init__(self, function: FuncOp, policy: str, alignment: int) -> None:
        self.lowered = lower(function, policy, LowerToCuda(policy, alignment))
        super().__init__(function)
        self.sources = {symbol: emit_kernel(kernel) for symbol, kernel in self.lowered.items()}
        self._constants: dict[tuple[Data, Device], Allocation] = {}

    def address_of(self, constant: Data, device: Device) -> int:
        """Each is uploaded once, and then serves every plan on any stream."""
        if (key := (constant, device)) not in self._constants:
            values = np.ascontiguousarray(constant.evaluate())
            memory = Allocation(device, values.nbytes, None)
            upload(device, memory.address, values, DEFAULT_STREAM)
            device.synchronize(DEFAULT_STREAM)
            self._constants.setdefault(key, memory)
        return self._constants[key].address


@dataclass(frozen=True)
class ProgramBuilder:
    alignment: int
    immediates: tuple[int, ...]

    def __call__(self, function: FuncOp, policy: str) -> CudaProgram:
        set_immediate_arguments(function, self.immediates)
        return CudaProgram(function, policy, self.alignment)
