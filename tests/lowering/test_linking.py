"""Machine code runs only if all that it calls exists, and 16-bit floats call nothing."""

import ml_dtypes
import numpy as np
import pytest
from cpu_kernels import kernels_of
from support import assert_same, run_python

import fusec
from fusec.targets.cpu import codegen, description, engine, linker
from fusec.targets.cpu.emitter.kernel import llvm_ir_of


def calling(callee):
    body = f"{{\n call void @{callee}()\n ret void }}\ndeclare void @{callee}()"
    return engine.request(callee, lambda symbol: f"define void @{symbol}() {body}")


def test_an_unresolved_symbol_is_refused_and_holds_up_nothing_else():
    symbol = calling("no_such_function")
    assert engine.address_of(calling("getpid"))
    for is_from_disk in (False, False, True):
        if is_from_disk:
            del engine._unlinked[symbol]
            assert engine.is_available(symbol)
        with pytest.raises(fusec.FusecError, match="calls no_such_function, which no library"):
            engine.address_of(symbol)


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "apple-darwin"])
def test_the_external_symbols_of_each_format(system):
    binding = description.binding
    description.host()  # It sets LLVM up.
    target = binding.Target.from_triple(f"{binding.get_process_triple().split('-')[0]}-{system}")
    text = "define void @own() {\n call void @other()\n ret void }\ndeclare void @other()"
    code = target.create_target_machine().emit_object(binding.parse_assembly(text))
    assert linker.external_symbols(code) == ["other"]


def test_code_for_features_that_the_processor_lacks_is_refused():
    own = description.binding.get_host_cpu_features()
    lacking = next((name for name in ("xop", "amx-tile") if not own.get(name, True)), None)
    if lacking is None:
        pytest.skip("this is not an x86 processor")
    script = """
    try:
        fusec.jit(np.negative)(np.ones(3))
    except fusec.FusecError as error:
        print(error)
    """
    assert f"ask for {lacking}" in run_python(script, NUMBA_CPU_FEATURES=f"+{lacking}")


@pytest.mark.skipif(not description.is_x86(), reason="these are x86 processors")
@pytest.mark.parametrize(
    ("name", "listed", "features"),
    [
        ("generic", "", ""),
        ("x86-64", "+avx2", "avx avx2"),
        ("haswell", "", "avx avx2 f16c fma"),
        ("knl", "", "avx avx2 f16c fma avx512f"),
        ("sapphirerapids", "", "avx avx2 f16c fma avx512f avx512bw"),
        ("znver4", "-avx512f", "avx avx2 f16c fma"),
        ("znver4", "-avx", ""),
    ],
)
def test_the_schedule_has_the_features_that_llvm_compiles_for(name, listed, features):
    assert description.features_of(name, listed) == set(features.split())


def narrow_arithmetic(x, wide):
    total, narrowed = x.sum(), wide.astype(x.dtype)
    signs = np.copysign(x, narrowed), np.copysign(x[0], total), -abs(narrowed)
    return np.tanh(total), *signs, np.where(x > 1, x, np.sqrt(x)), (x * x).astype(np.float64)


@pytest.mark.parametrize("processor", ["generic", "sandybridge", "haswell", "sapphirerapids"])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_narrow_floats_call_no_conversion(dtype, processor, compile_for):
    compile_for(processor)
    for kernel in kernels_of(narrow_arithmetic, np.ones(1000, dtype), np.ones(1000)):
        code = codegen.start_compiling(llvm_ir_of(kernel, "kernel")).result()
        assert set(linker.external_symbols(code)) <= {"memcpy", "memset", "fmaf"}


def test_a_function_of_a_float16_total():
    x = np.full(1000, -0.001, np.float16)
    assert_same(fusec.jit(lambda x: np.tanh(x.sum()))(x), np.tanh(x.sum(dtype="f4").astype("f2")))


def test_each_cast_to_float16_rounds_just_once():
    """This number is just above a tie, and as an f32 it is the tie."""
    x = np.full(37, 1 + 2.0**-11 + 2.0**-40)
    once, twice = fusec.jit(lambda x: (x.astype("f2"), x.astype("f4").astype("f2")))(x)
    assert (once == 1 + 2.0**-10).all() and (twice == 1).all()


def test_float16_on_a_processor_that_is_only_named():
    script = """
    x = np.arange(-300, 300).astype(np.float16)
    function = lambda x: (x / 7 + x).astype(np.float64) / 3
    print((fusec.jit(lambda x: function(x).astype("f2"))(x) == function(x).astype("f2")).all())
    """
    assert run_python(script, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "True\n"
