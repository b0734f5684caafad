"""A function lowered for a GPU, and translated to numba's Python."""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.func import FuncOp

from fusec.dialects import loop
from fusec.dialects.graph.sources import Data
from fusec.runtime.cuda.device import Allocation, Device, upload_for_any_stream
from fusec.runtime.program import Program
from fusec.targets.python.source import Source


class CudaProgram(Program):
    def __init__(
        self, function: FuncOp, kernels: Mapping[str, loop.Kernel], sources: Mapping[str, Source]
    ) -> None:
        super().__init__(function)
        self.lowered, self.sources = kernels, sources
        self._constants: dict[tuple[Data, Device], Allocation] = {}
        self._loaded: dict[tuple[str, Device], int] = {}

    def load(self, kernel: loop.Kernel, device: Device) -> int:
        if (key := (kernel.symbol, device)) not in self._loaded:
            assert kernel.threads is not None
            self._loaded[key] = device.load(self.sources[kernel.symbol], kernel.threads)
        return self._loaded[key]

    def address_of(self, constant: Data, device: Device) -> int:
        """Returns a constant's address. It is uploaded once, for every plan on any stream."""
        if (key := (constant, device)) not in self._constants:
            values = np.ascontiguousarray(constant.evaluate())
            memory = upload_for_any_stream(device, values.ctypes.data, values.nbytes)
            self._constants.setdefault(key, memory)
        return self._constants[key].address
