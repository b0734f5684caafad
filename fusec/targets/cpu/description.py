"""What the schedule needs to know of the processor that numba compiles for."""

import os
import re
from functools import cache

from llvmlite import binding
from xdsl.ir import SSAValue

from fusec.dialects.loop import element_of

CACHE_LINE = 64
_PROBE = """
define void @probe(ptr %floats, ptr %bytes, ptr %halves, <64 x i1> %mask) #0 {
  %x = load <16 x float>, ptr %floats
  %y = fadd <16 x float> %x, %x
  store <16 x float> %y, ptr %floats
  call void @llvm.masked.store(<64 x i8> zeroinitializer, ptr %bytes, <64 x i1> %mask)
  %h = load half, ptr %halves
  %f = fpext half %h to float
  store float %f, ptr %halves
  ret void
}
attributes #0 = { "min-legal-vector-width"="512" }
"""
_SIGNS = {
    "avx": "%[yz]mm",
    "avx512f": "%zmm",
    "avx512bw": "vmovdqu8",
    "f16c": "vcvtph2ps|vcvtsh2ss|fcvt",
}
"""What the probe's assembly has if the processor has each feature."""


@cache
def processor() -> tuple[str, str]:
    """The name and the features that LLVM is given, as numba's environment variables set them."""
    name = os.environ.get("NUMBA_CPU_NAME", binding.get_host_cpu_name())
    own = "" if name.lower() == "generic" else binding.get_host_cpu_features().flatten()
    features = os.environ.get("NUMBA_CPU_FEATURES", own)
    if is_x86() and os.environ.get("NUMBA_ENABLE_AVX") == "0":
        features += ",-avx"
    return name, features


@cache
def features_of(name: str, listed: str) -> frozenset[str]:
    """Asks LLVM, since a processor's name implies features, and each feature implies others."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    # Reference counts free these. After Ctrl-C in llvmlite's `close`, a `with` would do so twice.
    module = binding.parse_assembly(_PROBE, binding.create_context())
    listing = target.create_target_machine(name, listed, opt=0).emit_assembly(module)
    return frozenset(feature for feature, sign in _SIGNS.items() if re.search(sign, listing))


def _features() -> frozenset[str]:
    return features_of(*processor())


@cache
def features_beyond_host() -> list[str]:
    """The features that code may use although this processor lacks them."""
    own = binding.get_host_cpu_features()
    listed = {each[1:] for each in processor()[1].split(",") if each.startswith("+")}
    return sorted(x for x in listed | features_of(*processor()) if not own.get(x, True))


def description() -> object:
    """All that schedules and machine code depend on."""
    return binding.get_process_triple(), processor(), sorted(_features())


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
    return "f16c" in _features()
