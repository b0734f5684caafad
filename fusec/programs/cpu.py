"""Compiles a function for the CPU, or finds its lowered IR and its kernels in the cache."""

import gc
from functools import partial

from fusec.dialects import loop
from fusec.dialects.index import names, product
from fusec.lowering.deduplication.canonical import fingerprint
from fusec.lowering.math.expand import expand_math
from fusec.pipelines import BUFFER_PLANNERS, ScheduleForCpu
from fusec.programs.executable import Source
from fusec.programs.lower import lower
from fusec.programs.stored import Entry
from fusec.runtime.cpu.program import CompiledKernel, CpuProgram
from fusec.targets.cpu.emitter.kernel import llvm_ir_of, scratch_bytes
from fusec.targets.cpu.engine import address_of, is_available, request, symbol_of
from fusec.targets.cpu.schedule.vectorize import vectorize


def _finish_and_emit(kernel: loop.Kernel, polls: bool, symbol: str) -> str:
    """Returns a kernel's LLVM IR, after the passes that a cached kernel does not need."""
    # The collector is paused, and the last kernel's remains would stay scattered over the heap.
    gc.collect(0)
    vectorize(kernel)
    expand_math(kernel)
    return llvm_ir_of(kernel, symbol, polls)


def _is_open_ended(kernel: loop.Kernel) -> bool:
    """Returns whether data decides how many steps any of the kernel's loops takes."""
    ops = list(kernel.walk())
    from_data = {op.var.text for op in ops if isinstance(op, loop.Let)}
    counts = (names(op.stop) for op in ops if isinstance(op, loop.For))
    return any(isinstance(op, loop.While) for op in ops) or any(x & from_data for x in counts)


def _compile(kernel: loop.Kernel) -> CompiledKernel:
    assert kernel.work is not None
    tasks = product(extent for _, extent in kernel.grid)
    facts = tuple(map(str, kernel.sizes)), tasks, kernel.work, scratch_bytes(kernel)
    polling = kernel.outlined, kernel.outlined and _is_open_ended(kernel)
    symbol = request(fingerprint(kernel), partial(_finish_and_emit, kernel, False))
    return CompiledKernel(symbol, *facts, *polling)


def _polling_address(source: Source, policy: str, symbol: str) -> int:
    """Returns the address of a version of a kernel that polls for signals within a task.

    Polling costs a little in every loop, so it is compiled only when a call has long tasks.
    """
    if is_available(polling := symbol_of(identity := f"polling {symbol}")):
        return address_of(polling)
    for kernel in lower(source(), policy, ScheduleForCpu(policy)).values():
        if symbol_of(fingerprint(kernel)) == symbol:
            return address_of(request(identity, partial(_finish_and_emit, kernel, True)))
    return address_of(symbol)  # A fusion has been registered since, and has changed the kernels.


def compile_for_cpu(source: Source, policy: str) -> CpuProgram:
    function = source()
    entry = Entry(function, policy)
    if (stored := entry.read()) and all(is_available(x.symbol) for x in stored[1].values()):
        function, kernels = stored
    else:
        lowered = lower(function, policy, ScheduleForCpu(policy))
        kernels = {symbol: _compile(lowered.pop(symbol)) for symbol in list(lowered)}
        BUFFER_PLANNERS["cpu"].plan(function)
        entry.write(function, kernels)
    return CpuProgram(function, kernels, partial(_polling_address, source, policy))
