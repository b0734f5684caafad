"""The outputs that `fusec-opt -t` can print in place of the IR."""

from dataclasses import dataclass
from typing import IO

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.target import Target

from fusec.dialects import loop
from fusec.dialects.errors import FusecError
from fusec.dialects.target import target_of
from fusec.lowering.calls import kernels
from fusec.targets.cpu.codegen import assembly
from fusec.targets.cpu.description import select_cpu
from fusec.targets.cpu.emitter.kernel import emit_kernel, llvm_ir_of
from fusec.targets.cpu.emitter.text import Module
from fusec.targets.cuda import compiler, emitter
from fusec.targets.numba import emitter as numba_emitter


def _lowered_kernels(module: ModuleOp, target: str) -> list[loop.Kernel]:
    found = list(kernels(module).values())
    if not found or any((kernel.threads is None) != (target != "cuda") for kernel in found):
        advice = f"run --pass-pipeline=fuse,lower-to-{target} first"
        raise FusecError(f"there are no kernels for this target; {advice}")
    if target == "cpu":
        select_cpu(module)
    return found


@dataclass(frozen=True)
class LlvmTarget(Target):
    """The LLVM IR that numba is given."""

    name = "llvm-ir"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        translated = Module()
        for kernel in _lowered_kernels(module, "cpu"):
            emit_kernel(kernel, translated, kernel.symbol)
        print(translated, file=output)


@dataclass(frozen=True)
class AssemblyTarget(Target):
    """The machine code that numba makes for the module's processor."""

    name = "asm"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for kernel in _lowered_kernels(module, "cpu"):
            output.write(assembly(llvm_ir_of(kernel, kernel.symbol), target_of(kernel)))


@dataclass(frozen=True)
class NumbaTarget(Target):
    """The Python source that `numba.njit` is given."""

    name = "numba"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for kernel in _lowered_kernels(module, "numba"):
            print(f"# {kernel.symbol!r}\n{numba_emitter.emit_kernel(kernel)}", file=output)


@dataclass(frozen=True)
class NumbaCudaTarget(Target):
    """The Python source that numba's CUDA compiler is given."""

    name = "numba-cuda"

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for kernel in _lowered_kernels(module, "cuda"):
            print(f"# {kernel.symbol!r}\n{emitter.emit_kernel(kernel)}", file=output)


@dataclass(frozen=True)
class PtxTarget(Target):
    """The PTX for the compute capability `sm`. It needs no GPU and no driver."""

    name = "ptx"
    sm: int = 90

    def emit(self, ctx: Context, module: ModuleOp, output: IO[str]) -> None:
        for kernel in _lowered_kernels(module, "cuda"):
            assert kernel.threads is not None
            ptx = compiler.to_ptx(emitter.emit_kernel(kernel), kernel.threads, divmod(self.sm, 10))
            print(f"// {kernel.symbol!r}\n{ptx}\n", file=output)
