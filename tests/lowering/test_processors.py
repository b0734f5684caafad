"""The same answers with the narrower vectors and fewer instructions of older processors."""

import pytest
from support import ROOT, run_python

from fusec.lowering.cpu.machine import host_vector_bits, is_x86

PROCESSORS = {"x86-64": (128, "+sse2"), "haswell": (256, "+avx,+avx2,+fma,+f16c")}


@pytest.mark.parametrize("name", PROCESSORS)
def test_processor(name):
    bits, features = PROCESSORS[name]
    if not is_x86() or host_vector_bits() < bits:
        pytest.skip("this machine cannot run that processor's code")
    script = """
        import random_models, random_programs, test_numerics
        for seed in range(1000, 1015):
            random_programs.check(seed, "profit")
        for seed in (1001, 1002):
            random_models.check(seed)
        with np.errstate(all="ignore"):
            test_numerics.test_narrow_floats_round_at_every_op(np.float16)
            test_numerics.test_float64_rounds_to_float16_once()
        print("ran")
    """
    environment = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert run_python(script, PYTHONPATH=str(ROOT / "tests"), **environment) == "ran\n"


@pytest.mark.skipif(not is_x86(), reason="LLVM is set up for this machine's architecture")
def test_contractions_compile_for_avx512():
    script = """
        import random_models
        from fusec.backends import engine
        from fusec.runtime.program import CpuProgram
        for seed in range(4, 8):
            model = random_models.Model(seed)
            _, arrays = next(model.calls())
            fusec.compile(model.module).executable.program_for(arrays, CpuProgram)
        print(engine.compiled_count)
    """
    features = f"{PROCESSORS['haswell'][1]},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
    environment = {"NUMBA_CPU_NAME": "cascadelake", "NUMBA_CPU_FEATURES": features}
    assert int(run_python(script, PYTHONPATH=str(ROOT / "tests"), **environment)) >= 4
