"""Lets a kernel whose tasks are long be stopped in the middle of one.

Such a kernel takes two more arguments, a job and a thread's number. The job's first word is a
function of those two, which gives nonzero if the kernel is to return with its work undone.
"""

from fusec.targets.cpu.emitter.indices import Builder
from fusec.targets.cpu.emitter.text import I64, POINTER, Value

POLL_TYPES = [POINTER, I64]
STEPS_BETWEEN_POLLS = 1 << 18


class Poller:
    """Emits the polls. It counts a loop's steps as it ends, so no innermost loop has a call."""

    def __init__(self, builder: Builder, job: Value, thread: Value) -> None:
        self.builder, self.job, self.thread = builder, job, thread
        self.steps = builder.alloca(I64)
        builder.store(I64(0), self.steps)

    def after_loop(self, start: Value, stop: Value) -> None:
        builder = self.builder
        length = builder.like_operands("smax", builder.binary("sub", stop, start), I64(1))
        builder.store(
            steps := builder.binary("add", builder.load(I64, self.steps), length), self.steps
        )
        with builder.when(
            builder.compare("icmp sgt", steps, I64(STEPS_BETWEEN_POLLS)), is_rare=True
        ):
            builder.store(I64(0), self.steps)
            ending = builder.call(builder.load(POINTER, self.job).name, I64, self.job, self.thread)
            with builder.when(builder.compare("icmp ne", ending, I64(0))):
                builder.write("ret void")
