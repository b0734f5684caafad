"""Calls a user's compiled function for each lane that is wanted. Its module is linked in."""

from collections.abc import Sequence

from fusec.dialects.scalar_functions import scalar_function
from fusec.targets.cpu.emitter.text import I1, I8, I32, I64, Function, Value, with_lanes


def emit_call(builder: Function, callee: str, operands: Sequence[Value]) -> Value:
    """Emits a loop over the lanes, so that LLVM inlines one copy of the function."""
    lanes = operands[0].type.lanes
    widened = [
        builder.cast("zext", x, with_lanes(I8, lanes)) if x.type.element is I1 else x
        for x in operands
    ]
    results, status = builder.alloca(with_lanes(I64, lanes)), builder.alloca(I32)
    cells = [builder.alloca(x.type) for x in widened]
    for value, cell in zip(widened, cells, strict=True):
        builder.store(value, cell)
    with builder.loop(I64(0), I64(lanes), I64(1)) as lane:
        is_wanted, *arguments = (
            builder.load(x.type.element, builder.offset(cell, x.type.element, lane))
            for x, cell in zip(widened, cells, strict=True)
        )
        builder.store(I64(0), place := builder.offset(results, I64, lane))
        with builder.when(builder.compare("icmp ne", is_wanted, I8(0))):
            builder.store(builder.call(f'@"{callee}"', I64, status, *arguments), place)
    types = ", ".join(x.type.text for x in (status, *arguments))
    builder.module.globals[callee] = f'declare i64 @"{callee}"({types})'
    builder.module.linked[callee] = f"; ModuleID = '{callee}'\n{scalar_function(callee).llvm_ir}"
    return builder.load(with_lanes(I64, lanes), results)
