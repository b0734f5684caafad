"""Calls a `Borrower` from a plan, on views of the plan's memory.

Each call site gets a Python function of its own, which reads addresses and sizes straight from the
frame. That takes about a microsecond, where a general one would take twenty.
"""

import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.dialects.graph.borrowing import Borrower
from fusec.dialects.graph.control import CallHost
from fusec.dialects.limits import MAX_INTEGER
from fusec.runtime.bytecode import WORD_BYTES, Assembler, Evaluator, Number, Opcode, Register
from fusec.runtime.callbacks import READ_ONLY, WRITABLE, memory_at

# These span all memory but its first word, since a memoryview cannot start at 0.
_BYTES = memory_at(WORD_BYTES, MAX_INTEGER + 1 - WORD_BYTES, READ_ONLY)
_WORDS = memory_at(WORD_BYTES, MAX_INTEGER + 1 - WORD_BYTES, WRITABLE).cast("q")


def _text(value: Number) -> str:
    return f"words[first + {value.number - 1}]" if isinstance(value, Register) else str(value)


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _with_room(empty: Array) -> Array:
    """Returns the memory that kernels may read in place of an empty array's."""
    return np.zeros(math.prod(max(size, 1) for size in empty.shape), empty.dtype)


def _drop_views(error: BaseException | None) -> None:
    """Clears the frames that an error holds, whose arrays would outlive their memory."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def emit_call(
    op: CallHost, callee: Borrower, addresses: Sequence[Number], code: Assembler, size: Evaluator
) -> list[Sequence[Number]]:
    """Emits the call. It returns each result's address, and the sizes that its type leaves open."""
    scope: dict[str, Any] = {"words": _WORDS, "memory": _BYTES, "array": np.ndarray}
    scope |= {"callee": callee.call, "check": op.check_results}
    scope |= {"with_room": _with_room, "drop_views": _drop_views}
    views = []
    for n, ((given, dtype), address) in enumerate(zip(op.seen_operands, addresses, strict=True)):
        scope[f"given{n}"], extents = dtype.numpy, _tuple([_text(size(x or 0)) for x in given])
        views.append(f"array({extents}, given{n}, memory, {_text(address)} - {WORD_BYTES})")
    patterns = op.seen_results
    shapes = [[None if x is None else size(x) for x in shape] for shape, _ in patterns]
    outputs = [[code.variable() for _ in range(1 + shape.count(None))] for shape in shapes]
    declared = _tuple([_tuple(["None" if x is None else _text(x) for x in s]) for s in shapes])
    results = _tuple([f"result{n}" for n in range(len(shapes))])
    checks, stores = list[str](), list[str]()
    for n, (shape, (whole, *bound)) in enumerate(zip(shapes, outputs, strict=True)):
        scope[f"dtype{n}"], result = patterns[n][1].numpy, f"result{n}"
        actual = [f"{result}.shape[{axis}]" for axis, x in enumerate(shape) if x is None]
        remaining = iter(actual)
        wanted = _tuple([next(remaining) if x is None else _text(x) for x in shape])
        checks.append(
            f"{result}.dtype != dtype{n} or {result}.ndim != {len(shape)} "
            f"or {result}.shape != {wanted}"
        )
        stores += (f"{_text(x)} = {value}" for x, value in zip(bound, actual, strict=True))
        stores.append(f"if not {result}.size: {result} = with_room({result})")
        stores.append(f"{_text(whole)} = id({result})")
    lines = [
        f"first = frame // {WORD_BYTES}",
        f"try: {results} = callee({', '.join(views)})",
        "except BaseException as error: drop_views(error); raise",
        f"if {' or '.join(checks) or False}: check({results}, {declared})",
        *stores,
        f"return {results}",
    ]
    exec(compile("\n    ".join(["def call(frame):", *lines]), "<fusec>", "exec"), scope)
    call: Callable[[int], object] = scope.pop("call")
    code.emit(Opcode.CALL_PYTHON, code.address_of(call))
    return [[code.define(Opcode.ADOPT, whole), *bound] for whole, *bound in outputs]
