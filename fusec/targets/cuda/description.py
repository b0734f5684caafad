"""The named descriptions of GPUs."""

from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp

from fusec.dialects.target import GENERIC_GPU, Target, recorded_target, set_target

H100 = GENERIC_GPU
A100 = replace(
    H100,
    name="a100",
    llvm_name="sm_80",
    cache_bytes=(192 << 10, 40 << 20),
    bandwidths=(128, 32, 10),
    gigahertz=1.4,
    arithmetic_units=2,
    cores=108,
    cluster=1,
)
GPUS = {each.name: each for each in (H100, A100)}
FIRST_WITH_CLUSTERS = (9, 0)


def nearest_gpu(capability: tuple[int, int]) -> Target:
    """Returns the description whose code suits a GPU of this compute capability."""
    return H100 if capability >= FIRST_WITH_CLUSTERS else A100


def select_gpu(module: ModuleOp) -> Target:
    """Returns the GPU that the module names. If it names none, an H100 is recorded."""
    if (target := recorded_target(module)) is None or not target.is_gpu:
        set_target(module, target := H100)
    return target
