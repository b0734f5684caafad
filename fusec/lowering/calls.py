"""The interface between a kernel and the host call that runs it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects import host, loop
from fusec.dialects.control import host_ops
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecError
from fusec.dialects.function import function_around, functions
from fusec.dialects.index import Index, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.tensors import Spec, tensor_type


def substitute_all(root: Operation, values: Mapping[str, Index]) -> None:
    for op in walk(root):
        if isinstance(op, Op):
            op.map_expressions(lambda expression: substitute(expression, values))


def bound_names(kernel: loop.Kernel) -> list[str]:
    """Returns the names that the kernel's own ops define, in order."""
    found = list(loop.by_name(kernel.grid))
    for op in walk(kernel):
        if isinstance(op, loop.Scope) and op is not kernel:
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


def calls_to(
    kernel: loop.Kernel, arguments: Iterable[tuple[Sequence[SSAValue], Mapping[str, Index]]]
) -> list[host.Call]:
    """Declares the kernel's sizes, and builds a call for each set of operands and sizes.

    Sizes that are not listed are the caller's own.
    """
    kernel.sizes = ()
    kernel.sizes = tuple(map(variable, free_names(kernel)))
    written = loop.written_buffers(kernel)
    writes = tuple(arg.index for arg in kernel.body.args if arg in written)
    return [
        host.Call.make(
            operands,
            location=kernel.location,
            kernel=kernel.symbol,
            sizes=tuple(sizes.get(name.text, name) for name in kernel.sizes),
            writes=writes,
        )
        for operands, sizes in arguments
    ]


def replace_calls(
    kernel: loop.Kernel,
    calls: Sequence[host.Call],
    arguments: Iterable[tuple[Sequence[SSAValue], Mapping[str, Index]]],
) -> None:
    """Declares a changed kernel's sizes, and gives each of its calls new operands and sizes."""
    for old, new in zip(calls, calls_to(kernel, arguments), strict=True):
        new.location = old.location
        Rewriter.replace_op(old, new)


@contextmanager
def changing(
    kernel: loop.Kernel,
    calls: Sequence[host.Call],
    more: Callable[[host.Call], Mapping[str, Index]] = lambda call: {},
) -> Iterator[None]:
    """Brings the calls up to date after the kernel has been changed, and given `more` sizes."""
    arguments = [(call.operands, {**size_arguments(kernel, call), **more(call)}) for call in calls]
    yield
    replace_calls(kernel, calls, arguments)


def unshare(
    kernel: loop.Kernel, calls: Sequence[host.Call], key: Callable[[host.Call], Hashable] = id
) -> dict[loop.Kernel, list[host.Call]]:
    """Gives the calls with each key a kernel of their own, and returns each kernel's calls."""
    groups: dict[Hashable, list[host.Call]] = defaultdict(list)
    for call in calls:
        groups[key(call)].append(call)
    first, *others = groups.values()
    copies = {kernel.clone(): group for group in others}
    for number, (copy, group) in enumerate(copies.items(), 1):
        copy.symbol = f"{kernel.symbol}_copy{number}"
        for call in group:
            call.kernel = copy.symbol
    Rewriter.insert_op(list(copies), InsertPoint.after(kernel))
    return {kernel: first} | copies


def temporary(size: Index, dtype: DType) -> host.Alloc:
    return host.Alloc.make((), [tensor_type(Spec((size,), dtype))], strides=(1,))


def size_arguments(kernel: loop.Kernel, call: host.Call) -> dict[str, Index]:
    return {name.text: size for name, size in zip(kernel.sizes, call.sizes, strict=True)}


def kernels(module: ModuleOp) -> dict[str, loop.Kernel]:
    return {op.symbol: op for op in module.ops if isinstance(op, loop.Kernel)}


def launches(module: ModuleOp) -> Iterator[tuple[FuncOp, host.Launch]]:
    for function in functions(module):
        yield from [
            (function, x) for x in host_ops(function.body.block) if isinstance(x, host.Launch)
        ]


def calls_by_kernel(module: ModuleOp) -> dict[loop.Kernel, list[host.Call]]:
    by_symbol, found = kernels(module), defaultdict(list)
    for call in (call for _, launch in launches(module) for call in launch.calls):
        if call.kernel not in by_symbol:
            raise FusecError(f"there is no kernel '{call.kernel}'", call.location)
        found[by_symbol[call.kernel]].append(call)
    return found


def launch_of(call: host.Call) -> host.Launch:
    launch = call.parent_op()
    assert isinstance(launch, host.Launch)
    return launch


def function_of(call: host.Call) -> FuncOp:
    return function_around(call)


def may_leave_partials(kernel: loop.Kernel) -> bool:
    """Returns whether a call of the kernel may need partial results, and a second kernel."""
    reductions = [op for op in kernel.walk() if isinstance(op, loop.Reduce)]
    is_flat = len(kernel.grid) == 1 and len(kernel.nests()) == 1
    return not all(is_flat and op.spread > 1 for op in reductions)
