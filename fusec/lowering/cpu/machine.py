"""What the schedule needs to know of the processor."""

from functools import cache

from llvmlite import binding

CACHE_LINE = 64


@cache
def host_vector_bits() -> int:
    features = binding.get_host_cpu_features()
    return 512 if features.get("avx512f") else 256 if features.get("avx") else 128
