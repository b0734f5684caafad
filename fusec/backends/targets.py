"""What `fusec-opt -t` can print in place of the IR."""

from dataclasses import dataclass
from functools import partial
from typing import IO

from llvmlite import ir
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.target import Target

from fusec.backends.llvm_emitter import emit_kernel
from fusec.dialects import loop
from fusec.dialects.errors import FusecError
from fusec.lowering.calls import kernels


def _lowered_kernels(module: ModuleOp) -> list[loop.Kernel]:
    found = list(kernels(module).values())
    if not found:
        raise FusecError("there are no kernels; run --pass-pipeline=fuse,lower-to-cpu first")
    return found


@dataclass(frozen=True)
class LlvmTarget(Target):
    """The LLVM IR that numba is given."""

    name = "llvm-ir"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        translated = ir.Module("fusec")
        for kernel in _lowered_kernels(module):
            emit_kernel(kernel, translated, kernel.symbol)
        print(translated, file=output)


@dataclass(frozen=True)
class AssemblyTarget(Target):
    """The machine code that numba makes for this processor."""

    name = "asm"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        from fusec.backends.engine import assembly  # Only this target needs numba.

        for kernel in _lowered_kernels(module):
            output.write(assembly(kernel.symbol, partial(emit_kernel, kernel)))
