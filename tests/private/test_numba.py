"""The internals of numba and llvmlite are as `fusec._private` takes them to be."""

import ctypes

import numba
import pytest
from llvmlite import binding
from numba.core import codegen
from support import record

from fusec._private import llvmlite
from fusec._private import numba as private

NEXT = 'define i64 @"a name"(i64 %x) { %y = add i64 %x, 1\n ret i64 %y }'


@pytest.mark.parametrize(
    ("own", "base"),
    [(private.Compiler, codegen.JITCPUCodegen), (private._Library, codegen.AOTCodeLibrary)],
)
def test_numba_calls_each_method_that_is_overridden(own, base, monkeypatch):
    names = (x for x in vars(own) if x.startswith("_") and not x.startswith("__"))
    overrides = set(names) - {"_finalized_library", "_abc_impl"}
    assert all(hasattr(base, name) for name in overrides)
    calls = {name: record(monkeypatch, own, name) for name in overrides - {"_library_class"}}
    private.Compiler("generic", "").object_code(NEXT)
    assert calls and all(calls.values())


def test_object_code_is_linked_and_the_compiler_keeps_no_module():
    compiler, linker = private.Compiler("generic", ""), private.Linker()
    address = linker.link("a name", compiler.object_code(NEXT))
    assert ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)(41) == 42
    assert not compiler._engine.is_symbol_defined("a name")
    assert "a name" in compiler.assembly(NEXT)


def test_the_compiler_lock_knows_its_holder():
    with private.compiler_lock:
        assert private.compiler_lock.is_locked()
    assert not private.compiler_lock.is_locked()


def test_a_jitted_function_is_saved_and_loaded():
    saved = private.save_jitted(numba.njit("int64(int64)")(lambda x: x + 1))
    assert private.load_jitted(saved)(41) == 42
    assert private.njit_processor()[0] == binding.get_process_triple()


def test_jitted_and_vectorised_functions_are_called_through_the_known_classes():
    functions = numba.njit(lambda x: x), numba.vectorize(lambda x: x)
    for function, owner in zip(functions, private.callable_classes(), strict=True):
        assert type(function).__call__ is vars(owner)["__call__"]


def test_llvmlite_still_needs_help_to_free_a_pipeline(monkeypatch):
    freed, library = [], binding.ffi.lib
    dispose = library.LLVMPY_DisposeNewModulePassManger
    watched = lambda passes: (freed.append(None), dispose(passes))  # noqa: E731
    monkeypatch.setitem(library._fntab, "LLVMPY_DisposeNewModulePassManger", watched)
    binding.create_new_module_pass_manager().close()
    assert not freed
    llvmlite.free_pass_manager(passes := binding.create_new_module_pass_manager())
    assert len(freed) == 1 and passes.closed
