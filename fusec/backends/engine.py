"""Compiles LLVM functions with numba's JIT, and keeps them in memory and on disk.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, and take one
light optimisation pipeline instead of its three full ones.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from fusec.backends import cache as disk

Emit = Callable[[ir.Module, str], None]
compile_lock = global_compiler_lock


@cache
def _codegen() -> JITCPUCodegen:
    return JITCPUCodegen("fusec")


@cache
def _environment() -> object:
    """Everything but its own text that a function's machine code depends on."""
    return numba.__version__, llvmlite.__version__, _codegen().magic_tuple()


_addresses: dict[str, int] = {}
compiled_count = 0
"""How many functions this process has compiled, rather than found in a cache."""

os.register_at_fork(
    before=compile_lock.acquire,
    after_in_parent=compile_lock.release,
    after_in_child=compile_lock.release,
)


@contextmanager
def _optimized(symbol: str, emit: Emit) -> Iterator[binding.ModuleRef]:
    """In an LLVM context of its own, so that nothing but machine code outlives a compile."""
    source = _codegen()._create_empty_module(symbol)
    emit(source, symbol)
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_unrolling = options.loop_interleaving = False
    with (
        binding.create_context() as context,
        binding.parse_assembly(str(source), context) as module,
    ):
        module.verify()
        passes = binding.create_pass_builder(_codegen()._tm, options)
        passes.getModulePassManager().run(module, passes)
        yield module


def function_address(identity: str, emit: Emit) -> int:
    """The address of the function that `emit` defines. It is called only if no cache has one."""
    global compiled_count
    with compile_lock:
        if identity not in _addresses:
            symbol = disk.key_of(_environment(), identity)
            if (code := disk.read(symbol)) is None:
                with _optimized(symbol, emit) as module:
                    code = _codegen()._tm.emit_object(module)
                compiled_count += 1
                disk.write(symbol, code)
            engine = _codegen()._engine._ee
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[identity] = engine.get_function_address(symbol)
        return _addresses[identity]


def assembly(symbol: str, emit: Emit) -> str:
    with compile_lock, _optimized(symbol, emit) as module:
        return str(_codegen()._tm.emit_assembly(module))
