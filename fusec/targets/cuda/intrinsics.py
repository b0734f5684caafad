"""Emits the primitives in NVVM's dialect of LLVM IR."""

from llvmlite import ir

from fusec.dialects.dtypes import BOOL, F32
from fusec.targets.cuda.schedule.block_shape import WIDEST_ACCESS
from fusec.targets.llvm_types import (
    I8,
    I32,
    I64,
    VOID,
    call_by_name,
    element_type,
    lanes_of,
    with_lanes,
)
from fusec.targets.python.intrinsics import emit_instruction
from fusec.targets.python.primitives import Primitive

_GLOBAL_MEMORY = 1
_TRUE = ir.IntType(1)(1)
_MEET = "barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
_BARRIERS = {
    "meet": _MEET,
    "meet_locals": f"fence.release.sync_restrict::shared::cta.cluster; {_MEET}",
    "meet_all": _MEET.replace("relaxed", "release"),
}


def _lanes(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    count = lanes_of(value)
    return [builder.extract_element(value, I32(n)) for n in range(count)] if count > 1 else [value]


def _joined(builder: ir.IRBuilder, values: list[ir.Value]) -> ir.Value:
    if len(values) == 1:
        return values[0]
    whole = ir.Constant(ir.VectorType(values[0].type, len(values)), None)
    for position, value in enumerate(values):
        whole = builder.insert_element(whole, value, I32(position))
    return whole


class _Access:
    """A global load or store. Small elements move as words, as NVVM splits vectors of over four."""

    def __init__(
        self, builder: ir.IRBuilder, primitive: Primitive, address: ir.Value, index: ir.Value
    ) -> None:
        self.builder = builder
        self.primitive = primitive
        self.element = I8 if primitive.dtype is BOOL else element_type(primitive.dtype)
        item = primitive.dtype.numpy.itemsize
        self.bytes = item * primitive.lanes
        self.per_word = min(max(4 // item, 1), primitive.lanes)
        self.word = ir.IntType(8 * item * self.per_word)
        self.moved = with_lanes(self.word, primitive.lanes // self.per_word)
        start = builder.inttoptr(address, self.element.as_pointer(_GLOBAL_MEMORY))
        first = builder.gep(start, [builder.sext(index, I64)], inbounds=True)
        self.pointer = builder.bitcast(first, self.moved.as_pointer(_GLOBAL_MEMORY))

    def _load(self) -> ir.Value:
        loaded = self.builder.load(self.pointer, align=self.bytes)
        if self.primitive.kind == "read":
            loaded.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return loaded

    def _load_if(self, condition: ir.Value) -> ir.Value:
        builder, skipped = self.builder, self.builder.block
        with builder.if_then(condition):
            loaded, taken = self._load(), builder.block
        whole = builder.phi(self.moved)
        whole.add_incoming(loaded, taken)
        whole.add_incoming(ir.Constant(self.moved, None), skipped)
        return whole

    def load(self, condition: ir.Value | None = None) -> list[ir.Value]:
        builder, bits = self.builder, self.word.width // self.per_word
        words = _lanes(builder, self._load() if condition is None else self._load_if(condition))
        fields = (
            builder.trunc(builder.lshr(word, self.word(start)), ir.IntType(bits))
            for word in words
            for start in range(0, self.word.width, bits)
        )
        if self.primitive.dtype is BOOL:
            return [builder.icmp_unsigned("!=", field, I8(0)) for field in fields]
        return [builder.bitcast(field, self.element) for field in fields]

    def store(self, operands: list[ir.Value]) -> None:
        builder, lanes = self.builder, self.primitive.lanes
        values, conditions = operands[:lanes], operands[lanes:]
        if self.primitive.dtype is BOOL:
            values = [builder.zext(value, I8) for value in values]
        words = [
            builder.bitcast(_joined(builder, values[start : start + self.per_word]), self.word)
            for start in range(0, lanes, self.per_word)
        ]
        if conditions:
            self._store_if(words, *conditions)
        else:
            builder.store(_joined(builder, words), self.pointer, align=self.bytes)

    def add(self, value: ir.Value, condition: ir.Value = _TRUE) -> None:
        with self.builder.if_then(condition):
            self.builder.atomic_rmw("add", self.pointer, value, "monotonic")

    def _store_if(self, words: list[ir.Value], condition: ir.Value) -> None:
        """Emits one predicated store. With a branch, LLVM would sink loads into it."""
        builder, bits, count = self.builder, self.word.width, len(words)
        words = [builder.zext(word, ir.IntType(max(bits, 16))) for word in words]
        operands = [builder.zext(condition, I32), builder.ptrtoint(self.pointer, I64), *words]
        form = f"v{count}.b{bits}" if count > 1 else f"b{bits}"
        data = ", ".join(f"${2 + n}" for n in range(count))
        text = f"{{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.global.{form} [$1], {{{data}}}; }}"
        registers = {64: "l", 32: "r"}.get(bits, "h") * count
        constraints = ",".join(["r", "l", *registers, "~{memory}"])
        signature = ir.FunctionType(VOID, [operand.type for operand in operands])
        builder.asm(signature, text, constraints, operands, side_effect=True)


def emit_primitive(
    builder: ir.IRBuilder, primitive: Primitive, operands: list[ir.Value]
) -> list[ir.Value]:
    """Emits the primitive, and returns its results."""
    kind, dtype = primitive.kind, primitive.dtype
    result = element_type(dtype)
    match kind:
        case "load" | "read":
            return _Access(builder, primitive, *operands[:2]).load(*operands[2:])
        case "store":
            _Access(builder, primitive, *operands[:2]).store(operands[2:])
            return []
        case "atomic_add":
            _Access(builder, primitive, *operands[:2]).add(*operands[2:])
            return []
        case "meet" | "meet_locals" | "meet_all":
            builder.asm(ir.FunctionType(VOID, []), _BARRIERS[kind], "~{memory}", [], True)
            return []
        case "load_shared":
            first = builder.gep(operands[0], [operands[1]], inbounds=True)
            pointer = builder.bitcast(first, with_lanes(result, primitive.lanes).as_pointer())
            alignment = min(primitive.lanes * dtype.numpy.itemsize, WIDEST_ACCESS)
            return _lanes(builder, builder.load(pointer, align=alignment))
        case "in_block":
            pointer, rank = operands
            given = [builder.ptrtoint(pointer, I64), builder.trunc(rank, I32)]
            signature = ir.FunctionType(I64, [I64, I32])
            mapped = builder.asm(signature, "mapa.u64 $0, $1, $2;", "=l,l,r", given, False)
            return [builder.inttoptr(mapped, pointer.type)]
        case "ballot":
            return [call_by_name(builder, "llvm.nvvm.vote.ballot.sync", I32, [I32(-1), *operands])]
        case "first_set":
            return [builder.cttz(operands[0], _TRUE)]
        case "quotient" | "remainder" | "bitcast" | "select":
            return [emit_instruction(builder, primitive, operands)]
        case "opaque_select":
            text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.{dtype} $0, $2, $3, p; }}"
            operands = [builder.zext(operands[0], I32), *operands[1:]]
            signature = ir.FunctionType(result, [operand.type for operand in operands])
            constraints = "=f,r,f,f" if dtype is F32 else "=d,r,d,d"
            return [builder.asm(signature, text, constraints, operands, side_effect=False)]
        case "widen" | "narrow":
            form = ("f32.f16", "=f,h") if kind == "widen" else ("rn.f16.f32", "=h,f")
            signature = ir.FunctionType(result, [operands[0].type])
            return [builder.asm(signature, f"cvt.{form[0]} $0, $1;", form[1], operands, False)]
        case "truncate":
            target = {"i32": "int", "i64": "ll", "ui64": "ull"}[dtype.name]
            return [call_by_name(builder, f"__nv_{operands[0].type}2{target}_rz", result, operands)]
    return [call_by_name(builder, f"__nv_{kind}{'f' * (dtype is F32)}", result, operands)]
