"""Lets a kernel whose tasks are long be stopped in the middle of one.

Such a kernel takes two more arguments, a job and a thread's number. The job's first word is a
function of those two, which gives nonzero if the kernel is to return with its work undone.

A loop's steps are counted as it ends, so an innermost loop has no call in it and can be vectorised.
Only a `loop.while` counts each step. A counted loop that nothing keeps short goes in strips.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.ir import Operation

from fusec._private.xdsl import walk
from fusec.dialects import loop
from fusec.dialects.index import coefficient
from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.text import I64, POINTER, Value

POLL_TYPES = [POINTER, I64]
STEPS_BETWEEN_POLLS = 1 << 18
LONGEST_UNCOUNTED = 64
"""The most steps of an outlined loop that count as part of one step of the loop around it."""


def is_outlined_loop(op: Operation) -> bool:
    return isinstance(op, loop.While) or (isinstance(op, loop.For) and op.outlined)


def _is_long(op: Operation) -> bool:
    if not isinstance(op, loop.For):
        return isinstance(op, loop.While)
    return not isinstance(length := op.stop - op.start, int) or length > LONGEST_UNCOUNTED


def has_long_loops(scope: loop.Scope) -> bool:
    return any(_is_long(op) for op in walk(scope) if op is not scope)


def _is_counted(op: loop.For) -> bool:
    """Returns whether an outlined kernel counts a loop's steps. Of a nest, the outermost do."""
    around = op.parent_op()
    while isinstance(around, loop.If):
        around = around.parent_op()
    is_inner = isinstance(around, loop.For) and not around.outlined and _is_long(around)
    return _is_long(op) and not is_inner


def _needs_strips(op: loop.For) -> bool:
    """Returns whether an innermost loop goes in strips, which would slow a short one in another.

    One that walks through a tensor cannot be much longer than a pass over memory.
    """
    is_whole = isinstance(op.step, int) and STEPS_BETWEEN_POLLS % op.step == 0
    if not is_whole or not _is_long(op) or has_long_loops(op):
        return False
    if isinstance(length := op.stop - op.start, int):
        return length > STEPS_BETWEEN_POLLS
    accesses = (x for x in op.body.ops if isinstance(x, loop.Access))
    is_walk = any(coefficient(x.at, op.var.text) not in (0, None) for x in accesses)
    is_alone = isinstance(around := op.parent_op(), loop.Kernel) and not around.grid
    return not is_walk or (op.outlined and is_alone)


class Poller:
    """Emits the polls, and the count of the steps that are left until the next."""

    def __init__(self, builder: Builder, kernel: loop.Kernel, job: Value, thread: Value) -> None:
        self.builder, self.kernel, self.job, self.thread = builder, kernel, job, thread
        self.left = builder.alloca(I64)
        builder.store(I64(STEPS_BETWEEN_POLLS), self.left)

    @contextmanager
    def over(self, op: loop.For, start: Value, stop: Value) -> Iterator[tuple[Value, Value]]:
        """Goes around a loop, and yields the bounds that the loop is to have."""
        builder = self.builder
        if _needs_strips(op):
            with builder.loop(start, stop, strip := I64(STEPS_BETWEEN_POLLS)) as first:
                length = builder.like_operands("smin", builder.binary("sub", stop, first), strip)
                yield first, builder.binary("add nsw", first, length)
                self._poll_if_due(self._count(length))
            return
        yield start, stop
        if self.kernel.outlined and not _is_counted(op):
            return
        left = self._count(
            builder.like_operands("smax", builder.binary("sub", stop, start), I64(1))
        )
        if not self.kernel.outlined:  # Otherwise the outlined loop around it polls.
            self._poll_if_due(left)

    def after_step(self) -> None:
        self._poll_if_due(self._count(I64(1)))

    def _count(self, steps: Value) -> Value:
        builder = self.builder
        builder.store(left := builder.binary("sub", builder.load(I64, self.left), steps), self.left)
        return left

    def _poll_if_due(self, left: Value) -> None:
        builder = self.builder
        with builder.when(builder.compare("icmp slt", left, I64(0)), is_rare=True):
            builder.store(I64(STEPS_BETWEEN_POLLS), self.left)
            ending = builder.call(builder.load(POINTER, self.job).name, I64, self.job, self.thread)
            with builder.when(builder.compare("icmp ne", ending, I64(0))):
                builder.write("ret void")
