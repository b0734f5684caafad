"""The same answers on older processors, and machine code for those that this one is not."""

import pytest
from support import ROOT, run_python

from fusec.targets.cpu.description import host, is_x86

PROCESSORS = {"x86-64": (128, "+sse2"), "haswell": (256, "+avx,+avx2,+fma,+f16c")}


@pytest.mark.parametrize("name", PROCESSORS)
def test_processor(name):
    bits, features = PROCESSORS[name]
    if not is_x86() or host().vector_bits < bits:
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


AVX_512 = f"{PROCESSORS['haswell'][1]},+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx512vnni"
CROSS_COMPILE = """
    import os
    from llvmlite import binding

    triple, listing = os.environ["TRIPLE"], []
    binding.get_process_triple = lambda: triple
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    processor = os.environ["NUMBA_CPU_NAME"], os.environ["NUMBA_CPU_FEATURES"]
    machine = binding.Target.from_triple(triple).create_target_machine(*processor)

    import random_models, random_programs
    from fusec.api.guard_function import graph_inputs
    from fusec.targets.cpu import engine
    from fusec.runtime.cpu import entry
    from fusec.runtime.cpu import interpreter
    from fusec.programs import cpu
    from fusec.runtime.cpu import threads
    from fusec.programs.executable import Executable

    def assemble(identity, source, is_kernel=True):
        listing.append(machine.emit_assembly(binding.parse_assembly(source("function"))))
        return "function"

    def compile_for(function, arrays):
        Executable(function, "profit").program_for([*map(np.asarray, arrays)], cpu.compile_for_cpu)

    cpu.request = engine.request = assemble
    engine.address_of = id
    for emit in (entry._emit_entry, interpreter._emit_interpreter, threads._emit_worker):
        engine.function_address("", emit)
    for seed in range(4, 7):
        model = random_models.Model(seed)
        compile_for(model.function.clone(), next(model.calls())[1])
    for seed in range(6):
        drawn = random_programs.Program(seed, cuts=random_programs.UNCUT._replace(is_dense=True))
        arguments = *drawn.arguments(), *random_programs.SCALARS.values()
        traced = fusec.jit(drawn.function())._trace(arguments, {})
        compile_for(traced.graph, graph_inputs(traced, arguments, {}))
    print(*listing)
"""


@pytest.mark.parametrize(
    ("triple", "name", "features", "signs"),
    [
        ("x86_64-unknown-linux-gnu", "cascadelake", AVX_512, ("%zmm", "pause")),
        ("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon", (".4s", "yield", "swpal")),
    ],
    ids=["AVX-512", "NEON"],
)
def test_kernels_and_the_runtime_compile_for(triple, name, features, signs):
    environment = {"TRIPLE": triple, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    listing = run_python(CROSS_COMPILE, PYTHONPATH=str(ROOT / "tests"), **environment)
    assert all(sign in listing for sign in signs)
