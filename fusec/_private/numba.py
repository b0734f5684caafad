"""numba's code libraries, which optimise LLVM IR, emit it as object code, and link that;
and the saved form of a function that `numba.njit` has compiled.

`numba.core.codegen` is not a stable interface, so numba is pinned to one minor version.
"""

import pickle
import re
from collections.abc import Callable
from typing import Any

from llvmlite import binding
from numba.core.codegen import AOTCodeLibrary, JITCPUCodegen
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps

from fusec._private.llvmlite import SCALAR_LOOPS, free_pass_manager

compiler_lock = global_compiler_lock
"""The lock that numba holds while it compiles."""


def callable_classes() -> tuple[type, ...]:
    """Returns the classes that define the `__call__` of a jitted and of a vectorised function."""
    from numba import _dispatcher
    from numba.np.ufunc.dufunc import DUFunc

    return _dispatcher.Dispatcher, DUFunc


def _clean_up_passes() -> binding.ModulePassManager:
    """Returns passes for code without hot loops. They take a tenth of the time of `O1`."""
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


class _Library(AOTCodeLibrary):  # type: ignore[misc]
    """A library that runs one pipeline of passes, where numba's own run three."""

    on_long_call: Callable[[], None]
    is_kernel: bool
    has_scalar_loops: bool

    def _optimize_functions(self, module: binding.ModuleRef) -> None:
        """Leaves the functions to the module's pipeline."""

    def _optimize_final_module(self) -> None:
        if self.has_scalar_loops:
            builder = self._codegen.loop_optimizer()
            passes = builder.getModulePassManager()
        elif self.is_kernel:
            passes, builder = self._codegen._module_pass_manager()
        else:
            passes, builder = _clean_up_passes(), self._codegen._pass_builder()
        with self._recorded_timings.record("Module passes", builder):
            if self.is_kernel:
                self.on_long_call()
            passes.run(self._final_module, builder)
        free_pass_manager(passes)


class Compiler(JITCPUCodegen):  # type: ignore[misc]
    """Makes object code for a processor, which need not be the host, and links none of it."""

    _library_class = _Library

    def __init__(self, name: str, features: str) -> None:
        self._processor = name, features
        super().__init__("fusec")

    def _get_host_cpu_name(self) -> str:
        return self._processor[0]

    def _get_host_cpu_features(self) -> str:
        return self._processor[1]

    def _create_empty_module(self, name: str) -> Any:
        module = super()._create_empty_module(name)
        if hasattr(self, "_tm"):
            module.triple = self._tm.triple
        return module

    @classmethod
    def cross(cls, triple: str, name: str) -> "Compiler":
        """Returns a compiler for any architecture. numba sets itself up only for the host's.

        Its listings have LLVM's comments, which name each block and mark loops and spills.
        """
        compiler = cls("generic", "")
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        compiler._tm = binding.Target.from_triple(triple).create_target_machine(name, opt=3)
        compiler._tm.set_asm_verbosity(True)
        compiler._data_layout = str(compiler._tm.target_data)
        return compiler

    def _pass_builder(self) -> binding.PassBuilder:
        """Builds `O1` without its vectorisers and its unrolling, which the schedule has done."""
        options = binding.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = False
        options.loop_unrolling = options.loop_interleaving = False
        return binding.create_pass_builder(self._tm, options)

    def loop_optimizer(self) -> binding.PassBuilder:
        """Builds `O3`, as `numba.njit` does, for the loops that no schedule has vectorised."""
        options = binding.create_pipeline_tuning_options(speed_level=3)
        options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = True
        options.slp_vectorization = False
        return binding.create_pass_builder(self._tm, options)

    def _add_module(self, module: binding.ModuleRef) -> None:
        """Keeps the module from the execution engine, which would never free it."""

    def _finalized_library(
        self, text: str, is_kernel: bool, on_long_call: Callable[[], None]
    ) -> Any:
        # The parser takes the alignment of each access from the data layout.
        header = f'target triple = "{self._tm.triple}"\ntarget datalayout = "{self._data_layout}"'
        own, *linked = re.split("^(?=; ModuleID)", f"{header}\n{text}", flags=re.MULTILINE)
        module = binding.parse_assembly(own)
        for other in map(binding.parse_assembly, linked):
            names = [
                x.name
                for x in other.functions
                if not x.is_declaration and x.linkage.name == "external"
            ]
            module.link_in(other)
            for name in names:  # LLVM then inlines it, and keeps no copy.
                module.get_function(name).linkage = "internal"
        module.verify()
        library = self.create_library("fusec")
        library.is_kernel, library.on_long_call = is_kernel, on_long_call
        library.has_scalar_loops = SCALAR_LOOPS in text
        library.add_llvm_module(module)
        library.finalize()
        return library

    @compiler_lock  # type: ignore[untyped-decorator]
    def object_code(
        self, text: str, is_kernel: bool = True, on_long_call: Callable[[], None] = lambda: None
    ) -> bytes:
        """Returns the object file for a module of LLVM IR.

        `on_long_call` is called before each long call into LLVM, which needs no GIL.
        """
        library = self._finalized_library(text, is_kernel, on_long_call)
        on_long_call()
        return bytes(library.emit_native_object())

    @compiler_lock  # type: ignore[untyped-decorator]
    def assembly(self, text: str) -> str:
        """Returns the assembly listing for a module of LLVM IR."""
        return str(self._finalized_library(text, True, lambda: None).get_asm_str())


class Linker:
    """Links object code into this process, where it stays for as long as the linker lives."""

    def __init__(self) -> None:
        self._codegen = JITCPUCodegen("fusec")

    @compiler_lock  # type: ignore[untyped-decorator]
    def link(self, symbol: str, code: bytes) -> int:
        """Returns the address of a function that the object file defines."""
        # numba reads what a serialised library defines from the bitcode beside its object code.
        exports = binding.parse_assembly(f'define void @"{symbol}"() {{ ret void }}').as_bitcode()
        library = self._codegen.unserialize_library((symbol, "object", (code, exports)))
        return int(library.get_pointer_to_function(symbol))


@compiler_lock  # type: ignore[untyped-decorator]
def njit_processor() -> object:
    """Returns the triple, the name and the features that `numba.njit` compiles for."""
    return cpu_target.target_context.codegen().magic_tuple()


@compiler_lock  # type: ignore[untyped-decorator]
def save_jitted(dispatcher: Any) -> bytes:
    """Returns the machine code of a jitted function that has one signature."""
    (result,) = dispatcher.overloads.values()
    return bytes(dumps(result._reduce()))


@compiler_lock  # type: ignore[untyped-decorator]
def load_jitted(saved: bytes) -> Callable[..., Any]:
    """Links what `save_jitted` gave, and returns a function that calls it."""
    rtsys.initialize(cpu_target.target_context)
    result = CompileResult._rebuild(cpu_target.target_context, *pickle.loads(saved))
    return result.entry_point  # type: ignore[no-any-return]
