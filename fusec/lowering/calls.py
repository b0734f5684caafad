"""The interface between a kernel and the host call that runs it."""

from collections.abc import Iterator, Mapping, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fusec.dialects import host, loop
from fusec.dialects.dtypes import DType
from fusec.dialects.function import functions
from fusec.dialects.index import Index, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.tensors import Spec, tensor_type


def substitute_all(root: Operation, values: Mapping[str, Index]) -> None:
    for op in root.walk():
        if isinstance(op, Op):
            op.map_expressions(lambda expression: substitute(expression, values))


def bound_names(kernel: loop.Kernel) -> list[str]:
    """The names that the kernel's own ops define, in order."""
    found = list(loop.by_name(kernel.grid))
    for op in kernel.body.walk():
        if isinstance(op, loop.Scope):
            found += op.binds()
        elif isinstance(op, loop.Let | loop.Define):
            found.append(op.var.text)
    return list(dict.fromkeys(found))


def free_names(kernel: loop.Kernel) -> list[str]:
    bound = {*bound_names(kernel), *kernel.built_in_names, loop.LANE.text}
    used = (
        name
        for op in kernel.walk()
        if isinstance(op, Op)
        for expression in op.expressions()
        for name in sorted(expression.names)
    )
    return [name for name in dict.fromkeys(used) if name not in bound]


def written_buffers(kernel: loop.Kernel) -> set[SSAValue]:
    return {
        buffer
        for op in kernel.walk()
        if isinstance(op, loop.Store | loop.Flag | loop.Combining)
        for buffer in op.operands[1:]
    }


def call_to(
    kernel: loop.Kernel, operands: Sequence[SSAValue], sizes: Mapping[str, Index] = {}
) -> host.Call:
    """Declares the kernel's sizes, and builds its call. Sizes not listed are the caller's own."""
    kernel.sizes = ()
    kernel.sizes = tuple(map(variable, free_names(kernel)))
    written = written_buffers(kernel)
    return host.Call.make(
        operands,
        location=kernel.location,
        kernel=kernel.symbol,
        sizes=tuple(sizes.get(name.text, name) for name in kernel.sizes),
        writes=tuple(arg.index for arg in kernel.body.args if arg in written),
    )


def temporary(size: Index, dtype: DType) -> host.Alloc:
    return host.Alloc.make((), [tensor_type(Spec((size,), dtype))], strides=(1,))


def size_arguments(kernel: loop.Kernel, call: host.Call) -> dict[str, Index]:
    return {name.text: size for name, size in zip(kernel.sizes, call.sizes, strict=True)}


def kernels(module: ModuleOp) -> dict[str, loop.Kernel]:
    return {op.symbol: op for op in module.ops if isinstance(op, loop.Kernel)}


def launches(module: ModuleOp) -> Iterator[tuple[FuncOp, host.Launch]]:
    for function in functions(module):
        yield from [(function, op) for op in function.body.ops if isinstance(op, host.Launch)]
