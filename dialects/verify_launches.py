"""Checks each `host.call` against the kernel that it names."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.dialects import host, loop
from fusec.dialects.control import host_ops
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.sources import Data
from fusec.dialects.tensors import spec_of


def verify_launches(module: ModuleOp) -> None:
    kernels: dict[str, tuple[loop.Kernel, set[int]]] = {}
    for kernel in (op for op in module.ops if isinstance(op, loop.Kernel)):
        if kernel.symbol in kernels:
            raise FusecError(f"{kernel.name}: '{kernel.symbol}' is defined twice", kernel.location)
        written = loop.written_buffers(kernel)
        kernels[kernel.symbol] = kernel, {x.index for x in kernel.body.args if x in written}
    functions = (op for op in module.ops if isinstance(op, FuncOp))
    for op in (op for function in functions for op in host_ops(function.body.block)):
        for call in op.calls if isinstance(op, host.Launch) else ():
            try:
                if call.kernel not in kernels:
                    raise FusecError(f"there is no kernel '{call.kernel}'")
                _verify_call(call, *kernels[call.kernel])
            except FusecError as error:
                raise FusecError(f"{call.name}: {error.cause}", call.location) from None


def _verify_call(call: host.Call, kernel: loop.Kernel, written: set[int]) -> None:
    buffers, name = kernel.body.args, f"'{kernel.symbol}'"
    if call.results:
        raise FusecError("has no result")
    if len(call.operands) != len(buffers):
        raise FusecError(f"{name} takes {len(buffers)} buffers, got {len(call.operands)}")
    if len(call.sizes) != len(kernel.sizes):
        raise FusecError(f"{name} takes {len(kernel.sizes)} sizes, got {len(call.sizes)}")
    for operand, buffer in zip(call.operands, buffers, strict=True):
        if spec_of(operand).dtype.scalar_type != loop.element_of(buffer).scalar_type:
            given = spec_of(operand)
            raise FusecError(f"buffer {buffer.index} of {name} is {buffer.type}, got {given}")
    for position in call.writes:
        if position not in range(len(buffers)):
            raise FusecError(f"'writes' lists {position}, but there are {len(buffers)} operands")
        if isinstance(call.operands[position].owner, Data):
            raise FusecError(f"operand {position} is a constant, so it cannot be written")
    if unlisted := written.difference(call.writes):
        raise FusecError(f"{name} stores to buffer {min(unlisted)}, so 'writes' must list it")
