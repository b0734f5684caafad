"""The named descriptions of GPUs. A vector is a warp. Latencies and bandwidths are nominal."""

from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from fusec.dialects.simt import WARP
from fusec.dialects.target import GPU_ARCHITECTURE, Target, recorded_target, set_target

H100 = Target(
    name="h100",
    architecture=GPU_ARCHITECTURE,
    llvm_name="sm_90",
    vector_bits=32 * WARP,
    registers=64,
    instructions=("dot-i8", "float16", "fma"),
    line_bytes=128,
    cache_bytes=(256 << 10, 50 << 20),
    bandwidths=(128, 32, 14),
    latencies=(32, 260, 560),
    gigahertz=1.7,
    arithmetic_units=4,
    load_units=1,
    launch_nanoseconds=4000,
    cores=132,
    threads_per_core=2048,
)
A100 = replace(
    H100,
    name="a100",
    llvm_name="sm_80",
    cache_bytes=(192 << 10, 40 << 20),
    bandwidths=(128, 32, 10),
    gigahertz=1.4,
    arithmetic_units=2,
    cores=108,
)
GPUS = {each.name: each for each in (H100, A100)}


def select_gpu(module: ModuleOp) -> Target:
    """Returns the GPU that the module names. If it names none, an H100 is recorded."""
    if (target := recorded_target(module)) is None or not target.is_gpu:
        set_target(module, target := H100)
    return target
