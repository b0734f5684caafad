"""Finds out whether an op may take over a tensor's memory, because nothing needs it afterwards."""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import ancestor_in, block_of, find_ancestor_in, is_boundary
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.transforms.control.segments import is_rematerialized

_LEAST_GAP = 1e-6


def readers_of(value: SSAValue) -> Iterator[Operation]:
    """Yields the ops that read the tensor's memory, directly or through rematerialised ops."""
    seen: set[Operation] = set()
    stack = [value]
    while stack:
        for use in stack.pop().uses:
            op = use.operation
            if op in seen or (isinstance(op, Assign) and use.index == 0):
                continue
            seen.add(op)
            if isinstance(region := op.parent_op(), FusionRegion):
                stack += [region.results[use.index]] if isinstance(op, Yield) else []
                yield region
                continue
            if is_rematerialized(op) or isinstance(op, Barrier):
                stack += op.results
            if not is_rematerialized(op):
                yield op


class Order:
    """The positions of ops in their blocks, which xDSL takes linear time to find."""

    def __init__(self) -> None:
        self._positions: dict[Operation, float] = {}

    def position(self, op: Operation) -> float:
        if op not in self._positions:
            self._number_around(op)
        return self._positions[op]

    def _number_around(self, op: Operation) -> None:
        """Gives the new ops that stand around this one positions between their neighbours'."""
        while op.prev_op is not None and op.prev_op not in self._positions:
            op = op.prev_op
        run, following = [op], op.next_op
        while following is not None and following not in self._positions:
            run.append(following)
            following = following.next_op
        if op.prev_op is not None and following is not None:
            low, high = self._positions[op.prev_op], self._positions[following]
            if (step := (high - low) / (len(run) + 1)) > _LEAST_GAP:
                self._positions.update({x: low + n * step for n, x in enumerate(run, 1)})
                return
        assert op.parent is not None
        self._positions.update({x: n for n, x in enumerate(op.parent.ops)})

    def move(self, ops: list[Operation], point: Operation) -> None:
        for op in ops:
            op.detach()
            self._positions.pop(op, None)
        Rewriter.insert_op(ops, InsertPoint.before(point))

    def is_after(self, op: Operation, point: Operation) -> bool:
        """Returns whether the op, or its ancestor in the point's block, comes after the point."""
        assert point.parent is not None
        return self.position(ancestor_in(point.parent, op)) > self.position(point)

    def move_up(self, ops: list[Operation], point: Operation) -> bool:
        """Moves the ops and their backward slice before the point, and returns whether it could.

        It cannot if that would move the point itself or a boundary.
        """
        moved: set[Operation] = set()
        stack = list(ops)
        while stack:
            op = stack.pop()
            is_late = op.parent is point.parent and self.is_after(op, point)
            if op is point or (is_late and is_boundary(op)):
                return False
            if is_late and op not in moved:
                moved.add(op)
                owners = (x.owner for inner in walk(op) for x in inner.operands)
                stack += (owner for owner in owners if isinstance(owner, Operation))
        self.move(sorted(moved, key=self.position), point)
        return True


def late_readers(value: SSAValue, taker: Operation, order: Order) -> list[Operation] | None:
    """Returns the tensor's readers that follow `taker` in its block, or that lie inside it.

    It gives None if the tensor is needed after a branch that holds the op, or by a later step.
    """
    readers = [op for op in readers_of(value) if op is not taker]
    point = taker
    beside = filter(None, (find_ancestor_in(taker.parent, op) for op in readers))
    late = [op for op in beside if op is taker or order.is_after(op, taker)]
    while point.parent is not block_of(value):
        if not isinstance(around := point.parent_op(), scf.IfOp):
            return None
        point = around
        if any(find_ancestor_in(point.parent, op) and order.is_after(op, point) for op in readers):
            return None
    return late
