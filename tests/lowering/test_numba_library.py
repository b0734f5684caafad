"""numba's code library optimises, emits and links all the machine code."""

import os
import threading
from uuid import uuid4

import numba
import numpy as np
import pytest
from llvmlite import binding
from numba.extending import overload
from support import run_python

import fusec
from fusec.targets.cpu import codegen, engine

WATCHED_FIRST_CALL = """
    from llvmlite import binding
    from numba.core import codegen
    from fusec.targets.cpu import engine

    def watch(kind, name):
        method, results = getattr(kind, name), []
        setattr(kind, name, lambda *given: results.append(method(*given)) or results[-1])
        return results

    optimised = watch(codegen.CPUCodeLibrary, "finalize")
    emitted = watch(codegen.AOTCodeLibrary, "emit_native_object")
    linked = watch(codegen.JITCodeLibrary, "get_pointer_to_function")
    assert fusec.jit(lambda x: (x * 2).max())(np.arange(100.0)) == 198
    assert len(optimised) == engine.compiled_count >= 2
    assert sorted(linked) == sorted(engine._addresses.values())
    assert sorted(emitted) == sorted(map(engine.disk.read, engine._addresses))
"""


def test_kernels_and_the_runtime_are_the_code_that_numba_emits_and_links(tmp_path):
    run_python(WATCHED_FIRST_CALL, FUSEC_CACHE_DIR=str(tmp_path))


def test_nothing_compiles_without_numba(tmp_path):
    script = """
    import sys
    sys.modules["numba"] = None
    try:
        fusec.jit(np.negative)(np.ones(3))
    except ImportError as error:
        print(error.name)
    """
    assert run_python(script, FUSEC_CACHE_DIR=str(tmp_path)).startswith("numba")
    assert not list(tmp_path.iterdir())


def test_the_library_optimises_but_does_not_unroll():
    text = """
    declare void @step(i64)
    define void @f() {
    entry:
      %slot = alloca i64
      store i64 12345, ptr %slot
      br label %loop
    loop:
      %i = phi i64 [0, %entry], [%next, %loop]
      %half = load i64, ptr %slot
      %whole = add i64 %half, %half
      call void @step(i64 %whole)
      %next = add i64 %i, 1
      %more = icmp ult i64 %next, 3
      br i1 %more, label %loop, label %end
    end:
      ret void
    }"""
    listing = codegen.assembly(text)
    assert listing.count("24690") == 1 and "12345" not in listing


def test_llvm_runs_under_its_lock_and_away_from_signal_handlers():
    threads = set()
    callbacks = lambda: threads.add(threading.current_thread()), lambda: None
    binding.ffi.register_lock_callback(*callbacks)
    try:
        symbol = engine.request(uuid4().hex, lambda name: f"define void @{name}() {{ ret void }}")
        assert engine.address_of(symbol)
    finally:
        binding.ffi.unregister_lock_callback(*callbacks)
    assert threads and threading.main_thread() not in threads


def test_faulty_ir_raises_in_the_caller_and_holds_up_nothing():
    with pytest.raises(RuntimeError, match="parsing error"):
        codegen.start_compiling("define nonsense")
    assert codegen.start_compiling("define void @f() { ret void }").result()


def test_a_kernel_compiles_while_numba_is_typing_a_user_s_function():
    @overload(_tripled)
    def _(x):
        factor = float(fusec.jit(lambda v: (v * 0.75).sum())(np.ones(4)))
        return lambda x: x * factor

    assert numba.njit(lambda x: _tripled(x))(2.0) == 6.0


def _tripled(x):
    raise NotImplementedError


def test_the_caller_goes_on_while_llvm_works_and_a_fork_waits():
    may_end, ended = threading.Event(), []
    text = "define void @f() { ret void }"
    compiling = codegen.start_compiling(text, lambda code: ended.append(may_end.wait(60)))
    assert not ended
    threading.Timer(0.05, may_end.set).start()
    if not (child := os.fork()):
        os._exit(0 if ended and compiling.result() == codegen.start_compiling(text).result() else 1)
    assert os.waitpid(child, 0)[1] == 0 and ended == [True]
