"""Runs a lowered host program from Python, one op at a time.

It works out every size as it goes, so it needs no plan. A tensor is an object that owns its memory,
and the executor lets go of it after its last use.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fusec._private.xdsl import walk
from fusec.dialects import host
from fusec.dialects.control import blocks_of
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import Indices
from fusec.dialects.limits import MAX_TENSOR_BYTES
from fusec.dialects.tensors import spec_of
from fusec.transforms.interpreter import Interpreter

Storage = tuple[tuple[int, ...], np.dtype[Any], tuple[int, ...]]
"""A tensor's shape, its element type, and its strides in bytes."""
LastUses = Mapping[Operation, Sequence[SSAValue]]


def capacity_of(storage: Storage) -> int:
    """Returns the bytes that a tensor needs, as `host.Buffer.capacity` counts them."""
    shape, dtype, _ = storage
    return math.prod(max(size, 1) for size in shape) * dtype.itemsize


def last_uses_in(function: FuncOp) -> LastUses:
    """Returns, for each op, the values of its block that nothing after it uses."""
    found = defaultdict(list)
    for block in blocks_of(function):
        last: dict[SSAValue, Operation | None] = dict.fromkeys(block.args)
        for op in block.ops:
            last.update((x, op) for inner in walk(op) for x in inner.operands if x in last)
            last.update(dict.fromkeys(op.results, op))
        for value, user in last.items():
            if user is not None:
                found[user].append(value)
    return dict(found)


class HostExecutor(Interpreter):
    """One call of a program. A target's subclass provides the memory and runs the kernels."""

    def __init__(self, function: FuncOp, last_uses: LastUses, sizes: Mapping[str, int]) -> None:
        super().__init__({}, sizes)
        self.function = function
        self.last_uses = last_uses

    @abstractmethod
    def allocate(self, op: host.Alloc, storage: Storage) -> Any:
        """Returns a new tensor, which is zeroed if the op says so."""

    @abstractmethod
    def constant(self, op: Data) -> Any:
        """Returns the op's values as a row-major tensor."""

    @abstractmethod
    def launch(self, op: host.Launch) -> None:
        """Runs the calls on the tensors in `values`."""

    @abstractmethod
    def multiply(self, op: host.Gemm) -> None:
        """Has the target's library multiply the tensors in `values`."""

    def call(self, arguments: Sequence[Any]) -> list[Any]:
        return self.run_block(self.function.body.block, arguments)

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            self.values.update(zip(op.results, self._results(op), strict=True))
            for value in self.last_uses.get(op, ()):
                del self.values[value]

    def _results(self, op: Operation) -> Sequence[Any]:
        if isinstance(op, host.Alloc):
            if self.size(spec_of(op.result).nbytes) > MAX_TENSOR_BYTES:
                raise op.too_large(self.sizes)
            return [self.allocate(op, self.storage(op.result, op.strides))]
        if isinstance(op, Data):
            return [self.constant(op)]
        if isinstance(op, host.Launch):
            self.launch(op)
        elif isinstance(op, host.Gemm):
            if all(map(self.size, op.sizes)):
                self.multiply(op)
        elif isinstance(op, host.Check):
            self.check(op)
        else:
            return self.run_control(op, [self.values[x] for x in op.operands])
        return ()

    def check(self, op: host.Check) -> None:
        if self.read(self.values[op.operands[0]]):
            raise op.failure()

    def storage(self, tensor: SSAValue, steps: Indices) -> Storage:
        """Returns the layout of a tensor whose strides, in elements, are `steps`."""
        spec = spec_of(tensor)
        strides = tuple(self.size(step) * spec.dtype.numpy.itemsize for step in steps)
        return tuple(map(self.size, spec.shape)), spec.dtype.numpy, strides
