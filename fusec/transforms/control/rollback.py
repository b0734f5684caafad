"""Lets an argument be updated in place although a check depends on the update.

An error must leave the caller's arrays as they were. So each store first saves the elements that
it replaces, and the checks wait until the stores have been undone, from the last, if one fails:

    graph.assign %w, %v             %old = graph.copy %w
    ...                      -->    graph.assign %w, %v
    graph.check %bad                ...
                                    graph.assign %w, select(%bad, %old, %w)
                                    graph.check %bad
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any

from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import beneath_fences, is_argument
from fusec.dialects.dtypes import I64
from fusec.dialects.graph.accumulations import AnyOf, Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.control import Fence
from fusec.dialects.graph.movement import Gather
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.storage import Assign, Barrier, Copy
from fusec.transforms import remarks
from fusec.transforms.control.segments import is_rematerialized
from fusec.transforms.control.updates import builder_before, fenced, through
from fusec.transforms.patterns import users


def _move_before(ops: Sequence[Operation], end: Operation) -> None:
    for op in ops:
        op.detach()
        Rewriter.insert_op(op, InsertPoint.before(end))


def _lies_in_argument(value: SSAValue) -> bool:
    """Returns whether a reader of the value, in whichever segment, reads an argument's memory."""
    if isinstance(op := value.owner, Operation) and (is_rematerialized(op) or type(op) is Barrier):
        return any(map(_lies_in_argument, op.operands))
    return is_argument(value)


def _copy_borrowed_operands(op: Operation) -> None:
    for position in range(isinstance(op, Assign), len(op.operands)):
        if _lies_in_argument(value := op.operands[position]):
            op.operands[position] = Tensor(builder_before(op), value).apply(Copy).value


class _Undo:
    """The elements that one store replaces, and their positions if it is a scatter's."""

    def __init__(self, store: Assign) -> None:
        self.store, builder = store, builder_before(store)
        window = Tensor(builder, through(store.views(), store.argument, builder))
        self.positions: list[SSAValue] = []
        self.batch = store.batch if isinstance(store, AssignAt) else 0
        for given, size in zip(store.operands[2:], window.shape[self.batch :], strict=False):
            at = from_the_front(Tensor(builder, given), size)
            self.positions.append(select(is_outside(at, 0, size), size - 1, at).apply(Copy).value)
        self.saved = self._read(window).apply(Copy).value

    def _read(self, window: Tensor) -> Tensor:
        positions = [Tensor(window.builder, x) for x in self.positions]
        counted = (positions[0].positions(axis, I64) for axis in range(self.batch))
        return window.apply(Gather, *counted, *positions, clamp=True) if positions else window

    def make(self, tensor: SSAValue, failed: SSAValue, end: Operation) -> SSAValue:
        """Puts the elements back in the tensor if `failed`, and returns it after that store."""
        builder = builder_before(end)
        builder.location = self.store.location
        window = Tensor(builder, through(self.store.views(), tensor, builder))
        condition, saved, *at = (Tensor(builder, x) for x in (failed, self.saved, *self.positions))
        values = select(condition, saved, self._read(window))
        params: dict[str, Any] = {"batch": self.batch} if self.batch else {}
        builder.results(AssignAt if at else Assign, window, values, *at, **params)
        return fenced(tensor, builder)


class Rollback:
    """Defers some checks of a function's last segment to its `end`."""

    def __init__(self, checks: Sequence[Check], end: Operation) -> None:
        self.checks, self.end = checks, end
        self.waiting: list[Assign] = []
        """The assignments that no fence follows. They come after the checks."""
        for check in checks:
            check.operands = [Tensor(builder_before(check), check.operands[0]).apply(AnyOf).value]
        _move_before(checks, end)

    def undo_stores(self, ops: Sequence[Operation]) -> None:
        """Adds the undoing of each store to an argument that these ops make in place."""
        undos: list[_Undo] = []
        latest: dict[SSAValue, SSAValue] = {}
        for op in ops:
            if isinstance(op, Assign) and is_argument(op.argument):
                if fence := next((x for x in users(op.argument) if isinstance(x, Fence)), None):
                    undos.append(_Undo(op))
                    latest[beneath_fences(op.argument)] = fence.results[0]
                else:
                    self.waiting.append(op)
        if not undos:
            return
        for op in (*self.waiting, self.end):
            _copy_borrowed_operands(op)
        flags = (Tensor(builder_before(self.end), check.operands[0]) for check in self.checks)
        failed = reduce(operator.or_, flags).value
        for undo in reversed(undos):
            argument = beneath_fences(undo.store.argument)
            latest[argument] = undo.make(latest[argument], failed, self.end)
            remarks.record_fired("UndoUpdateOnError")
        for op in self.waiting:
            op.operands[0] = latest.get(beneath_fences(op.operands[0]), op.operands[0])
        self.finish()

    def finish(self) -> None:
        """Puts the checks, and the assignments that wait for them, after every fence."""
        _move_before([*self.checks, *self.waiting], self.end)
