"""What the schedule needs to know of the processor that numba compiles for."""

import os
from functools import cache

from llvmlite import binding
from xdsl.ir import SSAValue

from fusec.dialects.loop import element_of

CACHE_LINE = 64


@cache
def _features() -> set[str]:
    listed = os.environ.get("NUMBA_CPU_FEATURES", binding.get_host_cpu_features().flatten())
    return {feature[1:] for feature in listed.split(",") if feature.startswith("+")}


def host_vector_bits() -> int:
    return 512 if "avx512f" in _features() else 256 if "avx" in _features() else 128


def has_masked_moves(bits: int) -> bool:
    """Whether one instruction loads or stores some lanes of a vector of such elements."""
    return ("avx" if bits >= 32 else "avx512bw") in _features()


def has_mask_registers() -> bool:
    """Without them, masked stores and gathers are slow even where there are instructions."""
    return "avx512f" in _features()


def elements_per_line(buffer: SSAValue) -> int:
    return CACHE_LINE // element_of(buffer).numpy.itemsize


def register_count(vector_bits: int) -> int:
    return 16 if is_x86() and vector_bits < 512 else 32


@cache
def is_x86() -> bool:
    return bool(binding.get_process_triple().startswith("x86_64"))


def converts_float16() -> bool:
    return "f16c" in _features() or not is_x86()
