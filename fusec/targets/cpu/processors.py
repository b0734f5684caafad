"""The named descriptions of CPUs: one for each set of vector instructions, and some real ones.

Sizes and issue rates are the makers' figures. Latencies and bandwidths are nominal.
"""

from dataclasses import replace

from fusec.dialects.target import GENERIC

AVX2 = replace(GENERIC, llvm_name="x86-64-v3")
SSE = replace(
    AVX2,
    name="sse",
    llvm_name="x86-64",
    vector_bits=128,
    instructions=(),
    bandwidths=(32, 32, 24, 8),
)
AVX512 = replace(
    AVX2,
    name="avx512",
    llvm_name="x86-64-v4",
    vector_bits=512,
    registers=32,
    instructions=(
        *("dot-i7", "float16", "fma", "mask-registers", "masked-moves", "narrow-masked-moves"),
        *("permute-256", "permute-512", "scale-512"),
    ),
    cache_bytes=(32 << 10, 1 << 20, 32 << 20),
    bandwidths=(128, 64, 24, 8),
    latencies=(4, 14, 46, 400),
)
NEON = replace(
    SSE,
    name="neon",
    architecture="aarch64",
    llvm_name="generic",
    registers=32,
    instructions=("float16", "fma"),
    cache_bytes=(64 << 10, 1 << 20, 32 << 20),
)
_WITH_DOTS = tuple(sorted((*AVX512.instructions, "dot-bf16", "dot-i8")))
ZEN3 = replace(AVX2, name="zen3", llvm_name="znver3")
ZEN5 = replace(
    AVX512,
    name="zen5",
    llvm_name="znver5",
    instructions=_WITH_DOTS,
    cache_bytes=(48 << 10, 1 << 20, 32 << 20),
    gigahertz=4.5,
)
SAPPHIRE_RAPIDS = replace(
    ZEN5,
    name="sapphire-rapids",
    llvm_name="sapphirerapids",
    cache_bytes=(48 << 10, 2 << 20, 105 << 20),
    bandwidths=(128, 48, 8, 4),
    latencies=(5, 16, 100, 400),
    gigahertz=3.0,
)
NEOVERSE_V2 = replace(
    NEON,
    name="neoverse-v2",
    llvm_name="neoverse-v2",
    instructions=("dot-bf16", "dot-signed-i8", "float16", "fma"),
    cache_bytes=(64 << 10, 2 << 20, 36 << 20),
    bandwidths=(48, 32, 16, 8),
    gigahertz=2.8,
    arithmetic_units=4,
    load_units=3,
    store_units=2,
)

CPUS = {
    each.name: each for each in (SSE, AVX2, AVX512, NEON, ZEN3, ZEN5, SAPPHIRE_RAPIDS, NEOVERSE_V2)
}
