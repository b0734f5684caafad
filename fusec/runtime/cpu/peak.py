"""Measures how many multiply-adds the cores can do, in a loop that touches no memory."""

import ctypes
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llvmlite import ir

from fusec.dialects.target import Target
from fusec.runtime.cpu.ir_builder import Code, Word
from fusec.runtime.cpu.signals import Watch, now
from fusec.targets.cpu.description import default_cpu
from fusec.targets.cpu.engine import function_address
from fusec.targets.llvm_types import I64, call_by_name

_STEPS, _SAMPLES = 100_000, 25


def _chains(target: Target) -> int:
    """Returns the number of accumulators: all the registers but for a few operands."""
    return target.registers - 4


def _emit_loop(target: Target, module: ir.Module, symbol: str) -> None:
    """Emits a function of a number of steps and room for the sums, which returns nanoseconds."""
    code, vector = Code(module, symbol, 2), ir.VectorType(ir.FloatType(), target.lanes())
    (steps, result), builder = code.arguments, code.builder
    watch, name = code.stack_words(len(Watch)), f"llvm.fmuladd.v{vector.count}f32"
    started, before, body = now(code, watch), builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    (step := builder.phi(I64)).add_incoming(I64(0), before)
    chains, factor = [builder.phi(vector) for _ in range(_chains(target))], vector(0.3)
    sums = [call_by_name(builder, name, vector, [x, factor, factor]) for x in chains]
    for number, (chain, total) in enumerate(zip(chains, sums, strict=True)):
        chain.add_incoming(vector([float(number + n) for n in range(vector.count)]), before)
        chain.add_incoming(total, body)
    step.add_incoming((following := Word(code, step) + 1).value, body)
    builder.cbranch(code.truth(following < steps), body, done := builder.append_basic_block())
    builder.position_at_end(done)
    for number, total in enumerate(sums):  # These stores keep every chain alive.
        builder.store(total, (result + number * target.vector_bits // 8).pointer, align=4)
    code.return_(now(code, watch) - started)


def multiply_adds_per_second(threads: int) -> float:
    """Returns the f32 rate of this many threads at once."""
    target = default_cpu()
    address = function_address(f"peak {target}", partial(_emit_loop, target))
    loop = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)(address)
    per_step = _chains(target) * target.lanes()

    def measure(_: int) -> float:
        """Takes the median, since the best sample may have had a core's other thread idle."""
        room = (ctypes.c_float * per_step)()
        nanoseconds = statistics.median(int(loop(_STEPS, room)) for _ in range(_SAMPLES))
        return _STEPS * per_step * 1e9 / nanoseconds

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(measure, range(threads)))
