"""Compiles LLVM functions with numba's JIT, and keeps them in memory and on disk.

Kernels arrive vectorised and typed, so they enter numba below its Python front end, and take one
light optimisation pipeline instead of its three full ones.
"""

import marshal
import os
from collections.abc import Callable
from functools import cache

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock

from fusec.backends import cache as disk

Emit = Callable[[ir.Module, str], None]
compile_lock = global_compiler_lock


class _Library(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        passes = binding.create_pass_builder(self._codegen._tm, options)
        passes.getModulePassManager().run(self._final_module, passes)


class _Codegen(JITCPUCodegen):  # type: ignore[misc]
    _library_class = _Library


@cache
def _codegen() -> _Codegen:
    return _Codegen("fusec")


@cache
def _environment() -> object:
    """Everything but its own text that a function's machine code depends on."""
    return numba.__version__, llvmlite.__version__, _codegen().magic_tuple()


_addresses: dict[str, int] = {}
_libraries: list[_Library] = []
compiled_count = 0
"""How many functions this process has compiled, rather than found in a cache."""

os.register_at_fork(
    before=compile_lock.acquire,
    after_in_parent=compile_lock.release,
    after_in_child=compile_lock.release,
)


def _compile(symbol: str, emit: Emit) -> _Library:
    library: _Library = _codegen().create_library(symbol)
    module = library.create_ir_module(symbol)
    emit(module, symbol)
    library.enable_object_caching()
    library.add_ir_module(module)
    library.finalize()
    return library


def function_address(identity: str, emit: Emit) -> int:
    """The address of the function that `emit` defines. It is called only if no cache has one."""
    global compiled_count
    with compile_lock:
        if identity not in _addresses:
            symbol = disk.key_of(_environment(), identity)
            if (stored := disk.read(symbol)) is not None:
                library = _codegen().unserialize_library(marshal.loads(stored))
            else:
                library = _compile(symbol, emit)
                compiled_count += 1
                disk.write(symbol, marshal.dumps(library.serialize_using_object_code()))
            _libraries.append(library)
            _addresses[identity] = library.get_pointer_to_function(symbol)
        return _addresses[identity]


def assembly(symbol: str, emit: Emit) -> str:
    with compile_lock:
        return str(_compile(symbol, emit).get_asm_str())
