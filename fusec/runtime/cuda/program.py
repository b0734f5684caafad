"""A function lowered for a GPU, and translated to numba's Python."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects import loop
from fusec.dialects.control import STRUCTURED
from fusec.dialects.function import set_immediate_arguments
from fusec.dialects.graph.control import BindShape, CallHost, Item
from fusec.dialects.graph.sources import Data
from fusec.pipelines import LowerToCuda
from fusec.runtime.cuda.device import DEFAULT_STREAM, Allocation, Device
from fusec.runtime.cuda.host import upload
from fusec.runtime.executor import deaths_in
from fusec.runtime.program import Program, lower
from fusec.targets.cuda.emitter import emit_kernel

_DYNAMIC = (*STRUCTURED, Item, CallHost, BindShape)


class CudaProgram(Program):
    def __init__(self, function: FuncOp, policy: str, alignment: int) -> None:
        self.lowered = lower(function, policy, LowerToCuda(policy, alignment))
        super().__init__(function)
        self.sources = {symbol: emit_kernel(kernel) for symbol, kernel in self.lowered.items()}
        self._constants: dict[tuple[Data, Device], Allocation] = {}
        self._loaded: dict[tuple[str, Device], Any] = {}
        self.deaths = deaths_in(function)
        self.is_straight = not any(isinstance(op, _DYNAMIC) for op in function.body.ops)
        """If true, the arguments' sizes decide all that a call queues."""

    def load(self, kernel: loop.Kernel, device: Device) -> Any:
        if (key := (kernel.symbol, device)) not in self._loaded:
            assert kernel.threads is not None
            self._loaded[key] = device.load(self.sources[kernel.symbol], kernel.threads)
        return self._loaded[key]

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
