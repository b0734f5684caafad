"""Chooses between a program that updates its arguments as it goes and one that does so at its end.

A call cannot be interrupted once it has begun to write to an argument, or it would leave that
half-written. So where much work would follow the first write, the new values are computed into
temporaries, as NumPy's are, and only their copying has to be waited for.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import return_op
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import Spec, spec_of
from fusec.runtime.arguments import Strided
from fusec.runtime.executable import Executable
from fusec.runtime.program import CpuProgram
from fusec.transforms.simplify import Simplify

LONGEST_UNWATCHED_WORK = 4_000_000_000
"""About 50 ms of one core at best."""
WORK_PER_COPIED_BYTE = 100
"""Less work than this is over in the time of a few copies, and one more would slow it."""


def _assign_last(function: FuncOp) -> None:
    """Makes every assignment wait behind one barrier, which waits for all that is computed."""
    end = return_op(function)

    def add(op: GraphOp) -> SSAValue:
        op.location = function.location
        Rewriter.insert_op(op, InsertPoint.before(end))
        return op.result

    assigns = [op for op in function.body.ops if isinstance(op, Assign)]
    values = [add(Barrier.build([op.operands[1]])) for op in assigns]
    token = add(Fill.build((), Spec((), BOOL), value=False))
    token = add(Barrier.build([add(After.build([token, *values, *end.operands]))]))
    for op, value in zip(assigns, values, strict=True):
        op.operands[1] = add(After.build([value, token]))
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(end))


def _late_program(function: FuncOp, policy: str) -> CpuProgram:
    # This narrows an assignment to the part that changes, which a barrier would hide.
    Simplify().apply(Context(), ModuleOp([function]))
    function.detach()
    _assign_last(function)
    return CpuProgram(function, policy)


def _writes_early(program: CpuProgram, sizes: Mapping[str, int]) -> bool:
    size, work = partial(evaluate, values=sizes), 0
    for op in program.split_at_first_write()[1]:
        if isinstance(op, host.Launch):
            work += sum(program.evaluate(call, "work", size) for call in op.calls)
        elif isinstance(op, host.Gemm):
            work += math.prod(map(size, op.sizes))
    written = (spec_of(program.function.args[n]).nbytes for n in program.written_arguments)
    return work > max(LONGEST_UNWATCHED_WORK, WORK_PER_COPIED_BYTE * sum(map(size, written)))


def program_for(
    executable: Executable, arrays: Sequence[Strided]
) -> tuple[CpuProgram, dict[str, int]]:
    """The choice depends on the sizes alone, so results are the same on any thread."""
    found = executable.program_for(arrays, CpuProgram)
    return executable.program_for(arrays, _late_program) if _writes_early(*found) else found
