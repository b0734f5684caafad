"""The `target` dialect: the description of the processor that a module is compiled for.

It is an attribute of the module, so that every pass and emitter works for the same processor.
"""

from dataclasses import astuple, dataclass, fields
from typing import Any

from xdsl.ir import Data, Dialect, Operation, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fusec.dialects.errors import FusecError
from fusec.dialects.limits import MAX_ELEMENTS
from fusec.dialects.literals import format_literal
from fusec.dialects.op import parse_params
from fusec.dialects.simt import WARP

ATTRIBUTE = "target.description"
CPU_ARCHITECTURES, GPU_ARCHITECTURE = ("x86_64", "aarch64", "other"), "nvptx64"
VECTOR_BITS = (128, 256, 512)
INSTRUCTIONS = {
    "masked-moves": "loads and stores some lanes of a vector of 32-bit or 64-bit elements",
    "narrow-masked-moves": "does the same for 8-bit and 16-bit elements",
    "mask-registers": "has registers for masks, which make masked stores and gathers fast",
    "permute-256": "picks any of eight 32-bit lanes, by positions in another vector",
    "permute-512": "does the same for sixteen",
    "float16": "converts between f16 and f32",
    "fma": "multiplies and adds with one rounding",
    "scale-512": "multiplies each float of a 512-bit vector by a power of two, with one rounding",
    "dot-i7": "adds two products of an unsigned and a signed byte into each 16-bit lane",
    "dot-i8": "adds four such products into each 32-bit lane",
    "dot-signed-i8": "does the same for signed bytes",
    "dot-bf16": "adds two products of bf16 into each f32 lane",
}
L1, MEMORY = 0, -1
"""The positions of the nearest cache and of memory among a description's levels."""


@dataclass(frozen=True)
class Target:
    """Describes a processor. Rates are those of one core, or of one multiprocessor of a GPU.

    The defaults describe a common x86 processor with AVX2.
    """

    name: str = "avx2"
    architecture: str = "x86_64"
    llvm_name: str = ""
    """LLVM's name for the processor. If it is empty, code is generated for this process."""
    vector_bits: int = 256
    registers: int = 16
    """The number of vector registers. On a GPU it is each warp's, with half the warps resident."""
    instructions: tuple[str, ...] = ("dot-i7", "float16", "fma", "masked-moves", "permute-256")
    line_bytes: int = 64
    cache_bytes: tuple[int, ...] = (32 << 10, 512 << 10, 32 << 20)
    """The size of each level of data cache, nearest first. All cores share the last."""
    bandwidths: tuple[int, ...] = (64, 32, 24, 8)
    """The bytes that arrive in a cycle from each level of cache, and then from memory."""
    latencies: tuple[int, ...] = (4, 12, 46, 400)
    """The cycles that a load waits for each level of cache, and then for memory."""
    gigahertz: float = 3.5
    arithmetic_units: int = 2
    """The vector multiply-adds that can start in a cycle."""
    load_units: int = 2
    """The vector loads that can start in a cycle."""
    store_units: int = 1
    """The vector stores that can start in a cycle."""
    arithmetic_latency: int = 4
    """The cycles from the start of a multiply-add to its result."""
    launch_nanoseconds: int = 1000
    """The time that it takes to hand work to the other threads and wait for them."""
    cores: int = 8
    """The cores that schedules leave work for.

    The host's figure is not detected, so that results never depend on the number of threads.
    """
    threads_per_core: int = 1
    cluster: int = 1
    """The most blocks of a GPU that can wait for each other, and share their shared memory."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if not _is_like(getattr(self, field.name), field.default):
                cause = f"a target's {field.name} must be like {format_literal(field.default)}"  # type: ignore[arg-type]
                raise FusecError(f"{cause}, with every number above 0")
        if (fault := self._fault()) is not None:
            raise FusecError(f"a target's {fault}")

    def _fault(self) -> str | None:
        architectures, levels = (*CPU_ARCHITECTURES, GPU_ARCHITECTURE), len(self.cache_bytes)
        if self.architecture not in architectures:
            return f"architecture must be one of {', '.join(architectures)}"
        if not INSTRUCTIONS.keys() >= set(self.instructions):
            return f"instructions must be among {', '.join(INSTRUCTIONS)}"
        if not self.is_gpu and self.vector_bits not in VECTOR_BITS:
            return f"vector-bits must be 128, 256 or 512, not {self.vector_bits}"
        if self.line_bytes not in (16, 32, 64, 128, 256):
            return "line_bytes must be a power of two from 16 to 256"
        if self.cluster not in (1, 2, 4, 8):
            return "cluster must be a power of two up to 8"
        if levels < 2 or {len(self.bandwidths), len(self.latencies)} != {levels + 1}:
            return "bandwidths and latencies must be those of two or more caches, and of memory"
        return None

    @property
    def is_gpu(self) -> bool:
        return self.architecture == GPU_ARCHITECTURE

    @property
    def threads(self) -> int:
        return self.cores * self.threads_per_core

    def has(self, instruction: str) -> bool:
        assert instruction in INSTRUCTIONS
        return instruction in self.instructions

    def lanes(self, bits: int = 32) -> int:
        """Returns the number of elements of this width that fill a vector register."""
        return self.vector_bits // bits


def _is_like(value: object, example: object) -> bool:
    if isinstance(example, tuple):
        return isinstance(value, tuple) and all(_is_like(each, example[0]) for each in value)
    if type(value) is not type(example):
        return False
    return not isinstance(value, int | float) or 0 < value <= MAX_ELEMENTS


GENERIC = Target()
"""The target of a pass above the schedules, if its module names none."""
GENERIC_GPU = Target(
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
    cluster=8,
)
"""The GPU for a module that names none. A vector is a warp, and a core is a multiprocessor."""


@irdl_attr_definition
class TargetAttr(Data[Target]):
    """Holds a description. A field that the text leaves out has its default."""

    name = ATTRIBUTE

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Target:
        start = parser.pos
        with parser.in_angle_brackets():
            stated: dict[str, Any] = parse_params(parser)  # type: ignore[arg-type]
        for name in stated.keys() - {field.name for field in fields(Target)}:
            parser.raise_error(f"a target has no field '{name}'", start)
        try:
            return Target(**stated)
        except FusecError as error:
            parser.raise_error(error.cause, start)

    def print_parameter(self, printer: Printer) -> None:
        pairs = zip(fields(Target), astuple(self.data), strict=True)
        entries = (f"{field.name} = {format_literal(value)}" for field, value in pairs)
        printer.print_string(f"<{{{', '.join(entries)}}}>")


def recorded_target(item: Operation | SSAValue) -> Target | None:
    """Returns the description on the nearest op around an op or value, if any has one."""
    owner = item if isinstance(item, Operation) else item.owner
    op = owner if isinstance(owner, Operation) else owner.parent_op()
    while op is not None:
        if (attribute := op.attributes.get(ATTRIBUTE)) is not None:
            if not isinstance(attribute, TargetAttr):
                raise FusecError(f"{ATTRIBUTE} must be a #{ATTRIBUTE}", op.location)
            return attribute.data
        op = op.parent_op()
    return None


def target_of(item: Operation | SSAValue) -> Target:
    """Returns the description that applies to an op or value: the recorded one, or `GENERIC`."""
    return recorded_target(item) or GENERIC


def set_target(op: Operation, target: Target) -> None:
    op.attributes[ATTRIBUTE] = TargetAttr(target)


TARGET = Dialect("target", [], [TargetAttr])
