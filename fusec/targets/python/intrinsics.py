"""Gives primitives to numba, as functions that emit LLVM IR."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from fusec.targets.llvm_types import element_type
from fusec.targets.python.primitives import Primitive

Emit = Callable[[Any, Any, Any, list[Any]], Any]
"""A function of numba's context, the IR builder, the operands' types and their values."""


def as_intrinsic(types: Any, extending: Any, name: str, result: Any, emit: Emit) -> Any:
    """Returns a function that numba has `emit` translate. numba-cuda has modules of its own."""

    def codegen(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        given = signature.args[0]
        operands = [builder.extract_value(arguments[0], n) for n in range(len(given))]
        return emit(context, builder, given, operands)

    def typing(context: Any, *given: Any) -> Any:
        return result(types.StarArgTuple.from_types([*map(types.unliteral, given)])), codegen

    typing.__name__ = name
    return extending.intrinsic(typing)


def emit_instruction(
    builder: ir.IRBuilder, primitive: Primitive, operands: list[ir.Value]
) -> ir.Value:
    """Emits a primitive that is a single instruction of LLVM."""
    if primitive.kind == "bitcast":
        return builder.bitcast(operands[0], element_type(primitive.dtype))
    opcodes = {"quotient": "sdiv", "remainder": "srem", "select": "select", "fmod": "frem"}
    return getattr(builder, opcodes[primitive.kind])(*operands)
