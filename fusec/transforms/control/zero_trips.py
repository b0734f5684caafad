"""Puts a loop under a zero-trip guard, inside which it is known to take a step.

    scf.for %i = %a to %b step %c        scf.for %_ = %a to %b step MAX_INTEGER {
                                   -->     scf.for %i = %a to %b step %c
                                         }

The guard is a loop of one step or none. Unlike a branch, it passes on the carried tensors with no
further copy. For an `scf.while`, the bound comes from a copy of the loop's test.
"""

from xdsl.dialects import scf
from xdsl.dialects.builtin import i64
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import (
    STRUCTURED,
    bound_in,
    is_zero_trip_guard,
    known_value,
    new_size_names,
    terminator_of,
    trip_span,
)
from fusec.dialects.dtypes import I64
from fusec.dialects.function import function_around, substitute_in_op
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.control import BindShape, CallHost, ForgetShape, Holds, Item, Size
from fusec.dialects.index import Index, names
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import OpT

Loop = scf.ForOp | scf.WhileOp


def always_runs(block: Block, loop: Loop) -> bool:
    """Returns whether this block of the loop runs at least once."""
    if is_zero_trip_guard(loop.parent_op()) and isinstance(loop.next_op, scf.YieldOp):
        return True
    if isinstance(loop, scf.ForOp):
        return (span := trip_span(loop)) is not None and is_nonnegative(span - 1, {})
    return block is loop.before_region.block


def _beneath_shapes(value: SSAValue) -> SSAValue:
    while isinstance(op := value.owner, ForgetShape | BindShape):
        value = op.operands[0]
    return value


def can_guard(loop: Loop) -> bool:
    """Returns whether the loop can have a guard. A test must be safe and short to repeat."""
    if isinstance(loop, scf.ForOp):
        return not is_zero_trip_guard(loop)
    test = loop.before_region.block
    passed = tuple(map(_beneath_shapes, terminator_of(test).operands[1:]))
    return passed == test.args and not any(isinstance(x, (CallHost, *STRUCTURED)) for x in test.ops)


class _Guard:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop

    def _emit(self, op: OpT) -> OpT:
        op.location = self.loop.location
        Rewriter.insert_op(op, InsertPoint.before(self.loop))
        return op

    def _size(self, value: Index, like: SSAValue | None = None) -> SSAValue:
        return self._emit(Size.make((), [i64 if like is None else like.type], value=value)).result

    def _first_test(self, loop: scf.WhileOp) -> list[SSAValue]:
        """Runs a copy of the test before the loop, and returns the condition and the states."""
        function = function_around(loop)
        given = (size for x in function.args for size in spec_of(x).shape)
        taken = bound_in(function).union(*map(names, given))
        copies: dict[SSAValue, SSAValue] = dict(
            zip(loop.before_region.block.args, loop.operands, strict=True)
        )
        *ops, end = loop.before_region.block.ops
        renamed = {old: new for op in ops for old, new in new_size_names(op, taken).items()}
        added: list[Operation] = [op.clone(copies) for op in (*ops, end)]
        Rewriter.insert_op(added, InsertPoint.before(loop))
        for inner in [inner for op in added for inner in op.walk()]:
            substitute_in_op(inner, renamed)
        passed = list(added[-1].operands)
        Rewriter.erase_op(added[-1])
        return passed

    def _count(self, condition: SSAValue) -> SSAValue:
        """Returns an integer that is positive just where the condition holds."""
        if isinstance(op := condition.owner, Item):
            count = Tensor(GraphBuilder(self._emit), op.operands[0]).cast(I64)
            return self._emit(Item.make([count.value], [i64])).result
        return self._size(
            op.constraint + 1 if isinstance(op, Holds) else known_value(condition) or 0
        )

    def insert(self) -> None:
        if isinstance(loop := self.loop, scf.ForOp):
            low, high, states = loop.lb, loop.ub, list(loop.iter_args)
        else:
            condition, *states = self._first_test(loop)
            low, high = self._size(0), self._count(condition)
        block = Block(arg_types=[low.type, *loop.result_types])
        guard = self._emit(scf.ForOp(low, high, self._size(MAX_INTEGER, low), states, block))
        for old, new in zip(loop.results, guard.results, strict=True):
            old.replace_all_uses_with(new)
        assert loop.parent is not None
        loop.parent.detach_op(loop)
        loop.operands = [*loop.operands[: len(loop.operands) - len(states)], *block.args[1:]]
        block.add_ops([loop, scf.YieldOp(*loop.results)])


def add_guard(loop: Loop) -> None:
    _Guard(loop).insert()
