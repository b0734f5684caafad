"""The primitives as NVVM's dialect of LLVM has them."""

from typing import Any

from llvmlite import ir

from fusec.backends.cuda.primitives import Primitive
from fusec.backends.llvm_values import I8, I32, I64, VOID, element_type, lanes_of, with_lanes
from fusec.dialects.dtypes import BOOL, F32

_GLOBAL_MEMORY = 1


def _library_call(builder: ir.IRBuilder, name: str, result: ir.Type, operands: Any) -> ir.Value:
    """A function of NVIDIA's libdevice, which is inlined."""
    module, signature = builder.module, ir.FunctionType(result, [x.type for x in operands])
    return builder.call(module.globals.get(name) or ir.Function(module, signature, name), operands)


def _lanes(builder: ir.IRBuilder, value: ir.Value) -> list[ir.Value]:
    count = lanes_of(value)
    return [builder.extract_element(value, I32(n)) for n in range(count)] if count > 1 else [value]


class _Access:
    def __init__(
        self, builder: ir.IRBuilder, primitive: Primitive, address: ir.Value, index: ir.Value
    ) -> None:
        self.builder = builder
        self.primitive = primitive
        self.element = I8 if primitive.dtype is BOOL else element_type(primitive.dtype)
        self.type = with_lanes(self.element, primitive.lanes)
        self.bytes = primitive.dtype.numpy.itemsize * primitive.lanes
        # NVVM splits a vector of 8 small elements, but keeps one of 4 words whole.
        is_packed = primitive.dtype.bits < 32 and self.bytes >= 8
        self.moved = ir.VectorType(I32, self.bytes // 4) if is_packed else self.type
        start = builder.inttoptr(address, self.element.as_pointer(_GLOBAL_MEMORY))
        first = builder.gep(start, [builder.sext(index, I64)], inbounds=True)
        self.pointer = builder.bitcast(first, self.moved.as_pointer(_GLOBAL_MEMORY))

    def _load(self) -> ir.Value:
        loaded = self.builder.load(self.pointer, align=self.bytes)
        if self.primitive.kind == "read":
            loaded.set_metadata("invariant.load", self.builder.module.add_metadata([]))
        return loaded

    def load(self, condition: ir.Value | None = None) -> list[ir.Value]:
        builder = self.builder
        if condition is None:
            whole = self._load()
        else:
            skipped = builder.block
            with builder.if_then(condition):
                loaded, taken = self._load(), builder.block
            whole = builder.phi(self.moved)
            whole.add_incoming(loaded, taken)
            whole.add_incoming(ir.Constant(self.moved, None), skipped)
        values = _lanes(builder, builder.bitcast(whole, self.type))
        is_bool = self.primitive.dtype is BOOL
        return [builder.icmp_unsigned("!=", x, I8(0)) for x in values] if is_bool else values

    def store(self, operands: list[ir.Value]) -> None:
        builder, lanes = self.builder, self.primitive.lanes
        values, conditions = operands[:lanes], operands[lanes:]
        if self.primitive.dtype is BOOL:
            values = [builder.zext(value, I8) for value in values]
        whole = values[0] if lanes == 1 else ir.Constant(self.type, None)
        for position, value in enumerate(values if lanes > 1 else ()):
            whole = builder.insert_element(whole, value, I64(position))
        if conditions:
            self._store_if(whole, *conditions)
        else:
            builder.store(builder.bitcast(whole, self.moved), self.pointer, align=self.bytes)

    def _store_if(self, whole: ir.Value, condition: ir.Value) -> None:
        """One predicated instruction. LLVM would move loads into a branch, and so make them late."""
        builder, bits, count = self.builder, min(8 * self.bytes, 32), max(self.bytes // 4, 1)
        packed = builder.bitcast(whole, with_lanes(ir.IntType(bits), count))
        words = [builder.zext(x, ir.IntType(max(bits, 16))) for x in _lanes(builder, packed)]
        operands = [builder.zext(condition, I32), builder.ptrtoint(self.pointer, I64), *words]
        form = f"v{count}.b{bits}" if count > 1 else f"b{bits}"
        data = ", ".join(f"${2 + n}" for n in range(count))
        text = f"{{ .reg .pred p; setp.ne.b32 p, $0, 0; @p st.global.{form} [$1], {{{data}}}; }}"
        constraints = ",".join(["r", "l", *("r" if bits == 32 else "h") * count, "~{memory}"])
        signature = ir.FunctionType(VOID, [operand.type for operand in operands])
        builder.asm(signature, text, constraints, operands, side_effect=True)


def emit_primitive(
    builder: ir.IRBuilder, primitive: Primitive, operands: list[ir.Value]
) -> list[ir.Value]:
    """Gives its results."""
    kind, dtype = primitive.kind, primitive.dtype
    result = element_type(dtype)
    match kind:
        case "load" | "read":
            return _Access(builder, primitive, *operands[:2]).load(*operands[2:])
        case "store":
            _Access(builder, primitive, *operands[:2]).store(operands[2:])
            return []
        case "quotient" | "remainder":
            return [(builder.sdiv if kind == "quotient" else builder.srem)(*operands)]
        case "bitcast":
            return [builder.bitcast(operands[0], result)]
        case "select":
            return [builder.select(*operands)]
        case "widen" | "narrow":
            form = ("f32.f16", "=f,h") if kind == "widen" else ("rn.f16.f32", "=h,f")
            signature = ir.FunctionType(result, [operands[0].type])
            return [builder.asm(signature, f"cvt.{form[0]} $0, $1;", form[1], operands, False)]
        case "truncate":
            target = {"i32": "int", "i64": "ll", "ui64": "ull"}[dtype.name]
            return [
                _library_call(builder, f"__nv_{operands[0].type}2{target}_rz", result, operands)
            ]
    return [_library_call(builder, f"__nv_{kind}{'f' * (dtype is F32)}", result, operands)]
