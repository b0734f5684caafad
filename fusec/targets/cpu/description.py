"""Detects the description of the host, and chooses the CPU that a module is compiled for."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from llvmlite import binding
from xdsl.dialects.builtin import ModuleOp

from fusec.dialects.errors import FusecError
from fusec.dialects.target import CPU_ARCHITECTURES, Target, recorded_target, set_target
from fusec.targets.cpu.processors import AVX2, AVX512, CPUS, NEON, SSE

CACHE_LINE = 64
"""The alignment of the memory that the runtime allocates."""
CACHE_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")
_PROBE = """
define void @probe(ptr %floats, ptr %bytes, ptr %halves, <64 x i1> %mask) #0 {
  %x = load <16 x float>, ptr %floats
  %y = fadd <16 x float> %x, %x
  %bits = bitcast <16 x float> %y to <16 x i32>
  %z = mul <16 x i32> %bits, %bits
  store <16 x i32> %z, ptr %floats
  call void @llvm.masked.store(<64 x i8> zeroinitializer, ptr %bytes, <64 x i1> %mask)
  %h = load half, ptr %halves
  %f = fpext half %h to float
  %g = call float @llvm.fma.f32(float %f, float %f, float %f)
  store float %g, ptr %halves
  ret void
}
attributes #0 = { "min-legal-vector-width"="512" }
"""
_FEATURE_PATTERNS = {
    "avx": "%[yz]mm",
    "avx2": "vpmulld.*%[yz]mm",
    "avx512f": "%zmm",
    "avx512bw": "vmovdqu8",
    "f16c": "vcvtph2ps|vcvtsh2ss|fcvt",
    "fma": "fmadd",
}
"""For each feature, a pattern that the assembly of `_PROBE` matches if the processor has it."""
_NEEDED_FEATURES = {
    "masked-moves": ("avx",),
    "narrow-masked-moves": ("avx512bw",),
    "mask-registers": ("avx512f",),
    "permute-256": ("avx2",),
    "permute-512": ("avx512f",),
    "scale-512": ("avx512f",),
    "float16": ("f16c",),
    "fma": ("fma",),
    "dot-i7": ("avx2",),
    "dot-i8": ("avx512f avx512vnni", "avx avxvnni"),
    "dot-signed-i8": ("dotprod",),
    "dot-bf16": ("avx512f avx512bf16", "bf16"),
}
"""For each kind of instruction, the sets of LLVM's features of which any one provides it."""
_NOT_EMULATED = ("float16", "permute-256", "permute-512", "scale-512")
_chosen: list[Target] = []


@cache
def processor() -> tuple[str, str]:
    """Returns the processor's name and features for LLVM, as numba's variables set them."""
    name = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    own = "" if name.lower() == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", own)
    if is_x86() and os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features += ",-avx"
    return name, features


@cache
def features_of(name: str, listed: str) -> frozenset[str]:
    """Returns a processor's features. LLVM is asked, since names and features imply others."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    # Reference counts free these. After Ctrl-C in llvmlite's `close`, a `with` would do so twice.
    module = binding.parse_assembly(_PROBE, binding.create_context())
    listing = target.create_target_machine(name, listed, opt=0).emit_assembly(module)
    return frozenset(
        feature for feature, sign in _FEATURE_PATTERNS.items() if re.search(sign, listing)
    )


@cache
def features_beyond_host() -> list[str]:
    """Returns the features that code may use although this processor lacks them."""
    own = binding.get_host_cpu_features()
    listed = {each[1:] for each in processor()[1].split(",") if each.startswith("+")}
    return sorted(x for x in listed | features_of(*processor()) if not own.get(x, True))


@cache
def architecture() -> str:
    name = binding.get_process_triple().split("-")[0].replace("arm64", "aarch64")
    return name if name in CPU_ARCHITECTURES else "other"


def is_x86() -> bool:
    return architecture() == "x86_64"


def described(name: str, listed: str) -> Target:
    """Returns the named description for LLVM's processor, with the instructions that it has."""
    signs = {each[1:]: each[0] for each in listed.split(",") if each}
    unprobed = {each for each, sign in signs.items() if sign == "+"} - _FEATURE_PATTERNS.keys()
    features = features_of(name, listed) | unprobed
    instructions = (
        instruction
        for instruction, choices in sorted(_NEEDED_FEATURES.items())
        if any(features >= set(each.split()) for each in choices)
    )
    family = AVX512 if "avx512f" in features else AVX2 if "avx" in features else SSE
    family = family if is_x86() else NEON
    alike = (each for each in CPUS.values() if each.vector_bits == family.vector_bits)
    known = (x for x in alike if (x.architecture, x.llvm_name) == (architecture(), name))
    return replace(next(known, family), instructions=tuple(instructions))


def with_caches_in(folder: Path, target: Target) -> Target:
    """Returns the description with the caches that Linux lists. What is not listed stays."""
    sizes = list(target.cache_bytes)
    for entry in sorted(folder.glob("index*")):
        with suppress(OSError, ValueError):
            level, size = (int((entry / x).read_text().strip("K\n")) for x in ("level", "size"))
            if (entry / "type").read_text().strip() == "Instruction" or level > len(sizes):
                continue
            sizes[level - 1] = size << 10 or sizes[level - 1]
    return replace(target, cache_bytes=tuple(sizes))


@cache
def host() -> Target:
    """Returns the description of this machine, with the features that numba is told to use."""
    target = with_caches_in(CACHE_FOLDER, described(*processor()))
    return replace(target, name="host", architecture=architecture(), llvm_name="")


@cache
def _runnable(target: Target) -> Target:
    """Adapts a description to the host. LLVM emulates any vector or mask."""
    kept = (each for each in target.instructions if each not in _NOT_EMULATED or host().has(each))
    return replace(target, architecture=architecture(), llvm_name="", instructions=tuple(kept))


def default_cpu() -> Target:
    """Returns the description for a module that names none. Its code can run in this process."""
    if _chosen:
        return _chosen[-1]
    if not (name := os.environ.get("FUSEC_PROCESSOR")):
        return host()
    if name not in CPUS:
        raise FusecError(f"FUSEC_PROCESSOR must be one of {', '.join(CPUS)}, not '{name}'")
    return _runnable(CPUS[name])


@contextmanager
def scheduling_for(target: Target) -> Iterator[None]:
    """Makes a description the default in every thread, while the block runs."""
    _chosen.append(_runnable(target))
    try:
        yield
    finally:
        _chosen.pop()


def with_vector_bits(target: Target, bits: int) -> Target:
    """Returns the description with another width of vector, and the registers that go with it."""
    registers = 16 if target.architecture == "x86_64" and bits < 512 else 32
    return replace(target, vector_bits=bits, registers=registers)


def select_cpu(module: ModuleOp, vector_bits: int | None = None) -> Target:
    """Records and returns the CPU that the module names, or else the default one."""
    if (target := recorded_target(module)) is None or target.is_gpu:
        target = default_cpu()
    if vector_bits is not None and vector_bits != target.vector_bits:
        target = with_vector_bits(target, vector_bits)
    set_target(module, target)
    return target
