"""Emits `loop.dot` as the processor's instruction, or else as plain arithmetic."""

from functools import partial, reduce

from fusec.dialects.dots import DOTS, DotKind
from fusec.dialects.dtypes import F32, DType
from fusec.dialects.target import VECTOR_BITS, Target
from fusec.targets.cpu.description import host
from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.text import I16, I32, Type, Value, element_type, with_lanes

_BFLOAT = Type("bfloat", "bf16")
_BYTE_PAIRS = {128: "ssse3.pmadd.ub.sw.128", 256: "avx2.pmadd.ub.sw", 512: "avx512.pmaddubs.w.512"}


def emit_dot(builder: Builder, name: str, so_far: Value, *factors: Value) -> Value:
    kind, lanes = DOTS[name], so_far.type.lanes
    pairs = [
        (_in_every_lane(builder, a, b), b) for a, b in zip(factors[::2], factors[1::2], strict=True)
    ]
    # A description that only borrows another processor's schedule runs on the host.
    machine = builder.target if builder.target.llvm_name else host()
    usable = [x for x in kind.instructions if builder.target.has(x) and machine.has(x)]
    each = min(machine.lanes(), lanes)
    if not usable or 32 * each < min(VECTOR_BITS) or lanes.bit_count() != 1:
        return reduce(lambda total, pair: _expanded(builder, kind, total, *pair), pairs, so_far)
    # The instructions take an unsigned factor first.
    pairs = [(b, a) for a, b in pairs] if kind.second.kind == "u" else pairs
    split = [[builder.split(x, each * kind.group) for x in pair] for pair in pairs]
    results: list[Value] = []
    for number, total in enumerate(builder.split(so_far, each)):
        own = [(a[number], b[number]) for a, b in split]
        if usable[0] == "dot-i7":
            total = _through_halves(builder, total, own)
        else:
            for a, b in own:
                total = _instruction(builder, machine, usable[0], total, a, b)
        results.append(total)
    return builder.joined(results)


def _in_every_lane(builder: Builder, a: Value, like: Value) -> Value:
    if a.type.lanes == like.type.lanes:
        return a
    words = builder.spread(builder.cast("bitcast", a, I32), like.type.lanes // a.type.lanes)
    return builder.cast("bitcast", words, like.type)


def _through_halves(builder: Builder, so_far: Value, pairs: list[tuple[Value, Value]]) -> Value:
    """Emits one register's products, which are added in 16 bits before they are widened."""
    halves = with_lanes(I16, 2 * so_far.type.lanes)
    name = f"x86.{_BYTE_PAIRS[16 * halves.lanes]}"
    sums = reduce(
        partial(builder.binary, "add"), (builder.intrinsic(name, [], halves, *x) for x in pairs)
    )
    return _expanded(builder, DOTS["i16"], so_far, sums, builder.spread(I16(1), halves.lanes))


def _instruction(
    builder: Builder, machine: Target, instruction: str, so_far: Value, a: Value, b: Value
) -> Value:
    type_, bits = so_far.type, 32 * so_far.type.lanes
    if instruction == "dot-bf16":
        a, b = (builder.cast("bitcast", x, with_lanes(_BFLOAT, x.type.lanes)) for x in (a, b))
    if machine.architecture == "aarch64":
        stem = "bfdot" if instruction == "dot-bf16" else "sdot"
        return builder.intrinsic(f"aarch64.neon.{stem}", [type_, a.type], type_, so_far, a, b)
    stem = "avx512bf16.dpbf16ps" if instruction == "dot-bf16" else "avx512.vpdpbusd"
    return builder.intrinsic(f"x86.{stem}.{bits}", [], type_, so_far, a, b)


def _widened(builder: Builder, x: Value, dtype: DType) -> Value:
    lanes = x.type.lanes
    wide = builder.cast("sext" if dtype.kind == "i" else "zext", x, with_lanes(I32, lanes))
    if not dtype.is_float:
        return wide
    bits = builder.binary("shl", wide, builder.spread(I32(16), lanes))
    return builder.cast("bitcast", bits, with_lanes(element_type(F32), lanes))


def _expanded(builder: Builder, kind: DotKind, so_far: Value, a: Value, b: Value) -> Value:
    """Emits the products and their sums. For `i16`, LLVM makes one instruction of this form."""
    prefix, count = "f" * kind.first.is_float, a.type.lanes
    factors = _widened(builder, a, kind.first), _widened(builder, b, kind.second)
    sums = builder.binary(f"{prefix}mul", *factors)
    while count > so_far.type.lanes:
        halves = (builder.shuffle(sums, sums, range(at, count, 2)) for at in (0, 1))
        sums, count = builder.binary(f"{prefix}add", *halves), count // 2
    return builder.binary(f"{prefix}add", so_far, sums)
