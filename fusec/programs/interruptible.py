"""Compiles a function again, for the sizes at which Ctrl-C would otherwise have long to wait.

A launch cannot be interrupted once the call has begun to write to an argument, or it would leave
that half-written. So where much work would follow the first write, the new values are computed into
temporaries, as NumPy's are, and only their copying has to be waited for.
"""

from collections import defaultdict
from collections.abc import Callable

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import host
from fusec.dialects.control import sizes_in
from fusec.dialects.dtypes import BOOL
from fusec.dialects.function import NOMINAL_SIZE, return_op
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Fill
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.tensors import Spec, spec_of
from fusec.runtime.bytecode import Evaluator, Number, all_of, at_least, choose
from fusec.runtime.cpu.program import CpuProgram
from fusec.transforms.simplify import Simplify

LONGEST_UNWATCHED_WORK = 4_000_000_000
"""The most work that may follow the first write: about 50 ms of one core at best."""
WORK_PER_COPIED_BYTE = 100
"""The least work per written byte at which one more copy is not a noticeable cost.
"""
BYTES_PER_WORK_OF_A_PART = 32
"""The bytes of a tensor per unit of its stores' work, above which they reach only a part."""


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


def with_late_writes(source: Callable[[], FuncOp]) -> FuncOp:
    # This narrows an assignment to the part that changes, which a barrier would hide.
    Simplify().apply(Context(), ModuleOp([function := source()]))
    function.detach()
    _assign_last(function)
    return function


def _is_read_again(program: CpuProgram) -> bool:
    """Returns whether an argument is read after the launch that first writes to it."""
    arguments, written = set(program.function.args), set[SSAValue]()
    for op in program.from_first_write():
        calls = op.calls if isinstance(op, host.Launch) else [op]
        if any(not written.isdisjoint(x.operands) for x in calls):
            return True
        written.update(
            x for call in program.writers.get(op, ()) for x in call.written if x in arguments
        )
    return False


def writes_early(source: FuncOp, program: CpuProgram, given: Evaluator) -> Number:
    """Returns whether the program writes so early that it needs a version that writes last.

    Only the arguments' sizes decide that, so any work that depends on a size from data is taken to
    be long.

    A scatter, or a write whose result is read, would then need a copy of its whole argument. One
    that changes a small part stays in place, until that copy is negligible beside the work.
    """
    if not (after := program.from_first_write()):
        return 0
    is_from_data = program.has_boundaries and any(
        sizes_in(op) - given.names.keys() for op in after if isinstance(op, host.Launch | host.Gemm)
    )
    size = Evaluator(defaultdict(lambda: NOMINAL_SIZE, given.names)) if is_from_data else given
    arguments = (program.function.args[n] for n in program.written_arguments)
    nbytes = sum(size(spec_of(x).nbytes) for x in arguments)
    work = program.work_of(after, size)

    def outweighs(per_byte: int) -> Number:
        return all_of(at_least(work, LONGEST_UNWATCHED_WORK), at_least(work // per_byte, nbytes))

    is_long = 1 if is_from_data else outweighs(WORK_PER_COPIED_BYTE)
    if not _is_read_again(program) and not any(isinstance(op, Scatter) for op in source.body.ops):
        return is_long
    storing = program.work_of((x for calls in program.writers.values() for x in calls), size)
    is_small_part = at_least(nbytes // BYTES_PER_WORK_OF_A_PART, storing)
    return choose(is_small_part, outweighs(WORK_PER_COPIED_BYTE**2), is_long)
