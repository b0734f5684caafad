"""Copies memory from a plan, on all the threads, as if that were a kernel."""

from llvmlite import ir

from fusec.runtime.bytecode import Number
from fusec.runtime.cpu.ir_builder import Code
from fusec.runtime.cpu.launch import Tasks
from fusec.targets.cpu.engine import function_address
from fusec.targets.cpu.schedule.work import ACCESS_COST

TASK_BYTES = 1 << 16


def _emit_kernel(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 5)
    frame, parameters, begin, end, _ = code.arguments
    destination, source, nbytes = (frame[parameters[n]] for n in range(3))
    start, stop = begin * TASK_BYTES, (end * TASK_BYTES).at_most(nbytes)
    code.call("memcpy", destination + start, source + start, stop - start)
    code.return_()


def tasks_of(destination: Number, source: Number, nbytes: Number) -> Tasks:
    count, work = (nbytes + TASK_BYTES - 1) // TASK_BYTES, nbytes // 2 * ACCESS_COST
    return Tasks(function_address("copy", _emit_kernel), [destination, source, nbytes], count, work)
