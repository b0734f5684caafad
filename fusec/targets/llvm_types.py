"""The llvmlite types of fusec's elements and vectors, and calls typed by their operands."""

from collections.abc import Sequence

from llvmlite import ir

from fusec.dialects.dtypes import BF16, F16, F32, F64, DType

I8, I32, I64 = (ir.IntType(bits) for bits in (8, 32, 64))
POINTER = ir.PointerType()
VOID = ir.VoidType()

# A bfloat16 is only ever moved or reinterpreted here; expand-math has rewritten its conversions.
_FLOATS = {F16: ir.HalfType(), BF16: ir.IntType(16), F32: ir.FloatType(), F64: ir.DoubleType()}


def element_type(dtype: DType) -> ir.Type:
    return _FLOATS[dtype] if dtype.is_float else ir.IntType(dtype.bits)


def with_lanes(element: ir.Type, lanes: int) -> ir.Type:
    return element if lanes == 1 else ir.VectorType(element, lanes)


def lanes_of(value: ir.Value) -> int:
    return value.type.count if isinstance(value.type, ir.VectorType) else 1


def call_by_name(
    builder: ir.IRBuilder, name: str, result: ir.Type, operands: Sequence[ir.Value]
) -> ir.Value:
    """Emits a call to an intrinsic or an external function, which is declared at its first use."""
    module, signature = builder.module, ir.FunctionType(result, [x.type for x in operands])
    return builder.call(module.globals.get(name) or ir.Function(module, signature, name), operands)
