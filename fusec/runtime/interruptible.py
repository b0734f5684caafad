"""Compiles a function again, for the sizes at which Ctrl-C would otherwise have long to wait.

A call cannot be interrupted once it has begun to write to an argument, or it would leave that
half-written. So where much work would follow the first write, the new values are computed into
temporaries, as NumPy's are, and only their copying has to be waited for.

Nor are signals seen within a task, unless its kernel polls. That costs a little in every loop, so
only kernels whose tasks are long do it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class _Builder:
    writes_late: bool
    polling: tuple[str, ...] = ()

    def __call__(self, function: FuncOp, policy: str) -> CpuProgram:
        if self.writes_late:
            # This narrows an assignment to the part that changes, which a barrier would hide.
            Simplify().apply(Context(), ModuleOp([function]))
            function.detach()
            _assign_last(function)
        return CpuProgram(function, policy, self.polling)


def _writes_early(program: CpuProgram, sizes: Mapping[str, int]) -> bool:
    size, work = partial(evaluate, values=sizes), 0
    for op in program.split_at_first_write()[1]:
        if isinstance(op, host.Launch):
            work += sum(program.evaluate(call, "work", size) for call in op.calls)
        elif isinstance(op, host.Gemm):
            work += math.prod(map(size, op.sizes))
    written = (spec_of(program.function.args[n]).nbytes for n in program.written_arguments)
    return work > max(LONGEST_UNWATCHED_WORK, WORK_PER_COPIED_BYTE * sum(map(size, written)))


def _kernels_with_long_tasks(program: CpuProgram, sizes: Mapping[str, int]) -> tuple[str, ...]:
    size, found = partial(evaluate, values=sizes), set()
    for op in program.split_at_first_write()[0]:
        for call in op.calls if isinstance(op, host.Launch) else ():
            tasks = program.evaluate(call, "work", size) // LONGEST_UNWATCHED_WORK
            if tasks and tasks >= program.evaluate(call, "tasks", size):
                found.add(call.kernel)
    return tuple(sorted(found))


def program_for(
    executable: Executable, arrays: Sequence[Strided]
) -> tuple[CpuProgram, dict[str, int]]:
    """The choice depends on the sizes alone, so results are the same on any thread."""
    found = executable.program_for(arrays, CpuProgram)
    if writes_late := _writes_early(*found):
        found = executable.program_for(arrays, _Builder(writes_late))
    if polling := _kernels_with_long_tasks(*found):
        found = executable.program_for(arrays, _Builder(writes_late, polling))
    return found
