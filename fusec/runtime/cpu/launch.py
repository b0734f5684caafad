"""Runs a launch: cuts its calls into items of about equal work, a few for each thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import auto
from typing import NamedTuple

from fusec.costs import cost_model
from fusec.dialects.target import MEMORY
from fusec.runtime.bytecode import Number
from fusec.runtime.cpu import external_pool, threads
from fusec.runtime.cpu.ir_builder import (
    Code,
    Fields,
    Variable,
    Word,
    address_of_subroutine,
    subroutine,
)
from fusec.runtime.cpu.signals import RAISED, Watch
from fusec.runtime.cpu.state import (
    WORK_TO_WATCH,
    Instruction,
    State,
    Table,
    call_python,
    count_work,
    integer_in,
)
from fusec.runtime.cpu.threads import Call, Job, Pool
from fusec.targets.cpu.cores import MAX_THREADS
from fusec.targets.cpu.description import default_cpu
from fusec.targets.cpu.schedule.work import ACCESS_COST

ITEMS_PER_THREAD = 64
"""The most items for each thread. None then waits for over 1/64 of an even launch."""
LONGEST_ITEM = 100_000_000
"""The most work between two polls for signals: a millisecond at best, seldom over fifty."""
MOST_ITEMS = 1 << 18
LONGEST_TASK = 4_000_000_000
"""The work, about 50 ms of one core at best, above which a task must poll for signals."""
ALWAYS_POLLS = -1
"""The `polling` of a kernel that has no other version."""


class Limits(Fields):
    """The first operands of LAUNCH. Each call follows, as a `_Listed` and then its parameters."""

    WORK = auto()
    CALLS = auto()
    """The first of the registers that have room for a `Call` record for each call."""
    WORK_PER_THREAD = auto()
    WORK_PER_ITEM = auto()
    WORK_TO_STAY_SHARED = auto()
    LONGEST_TASK = auto()


def grain() -> tuple[int, int]:
    """Returns the least work that is worth a thread, and the least that is worth another item."""
    costs = cost_model(default_cpu())
    return costs.operations_in(costs.launch), costs.task_operations


def work_to_stay_shared() -> int:
    """Returns the least work that is worth a thread once the call has shared a launch.

    The operands are then likely to lie in several cores' caches. One thread alone would fetch them
    at about the speed of memory, and the others would have to fetch them back.
    """
    slowdown = cost_model(default_cpu()).balance(MEMORY) // ACCESS_COST
    return max(grain()[0] // max(slowdown, 1), 1)


def _work_per_thread(state: Word, launch: Instruction) -> Word:
    limits = launch[Limits.WORK_TO_STAY_SHARED], launch[Limits.WORK_PER_THREAD]
    return state[State.HAS_SHARED].choose(*limits)


class _Listed(Fields):
    KERNEL = auto()
    TASKS = auto()
    WORK = auto()
    MOST_THREADS = auto()
    POLLING = auto()
    PARAMETER_COUNT = auto()


class Tasks(NamedTuple):
    """One call of a kernel. The kernel reads each parameter from the register that holds it."""

    kernel: int
    parameters: list[Number]
    number: Number
    work: Number
    most_threads: int = MAX_THREADS
    polling: int = 0
    """A Python function that returns the address of the kernel's polling version, 0 if there is
    none, or ALWAYS_POLLS."""

    @property
    def operands(self) -> list[Number]:
        listed = self.kernel, self.number, self.work, self.most_threads, self.polling
        return [*listed, len(self.parameters), *self.parameters]


@contextmanager
def _each_call(code: Code, launch: Instruction) -> Iterator[Instruction]:
    """Loops over the calls that have any tasks."""
    cursor, end = (
        Variable(code, launch.operands.at(len(Limits))),
        launch.address.at(launch.address[1]),
    )
    with code.while_(lambda: cursor.get() < end):
        call = Instruction(cursor.get(), launch.frame, first=0)
        cursor.set(call.operands.at(call[_Listed.PARAMETER_COUNT] + len(_Listed)))
        with code.when(call[_Listed.TASKS] > 0):
            yield call


@subroutine
def start_workers(code: Code, state: Word) -> Word:
    """Starts fusec's own pool if the call would use it. Returns 0, or RAISED."""
    table = state[State.TABLE]
    is_wanted = (state[State.THREADS] > 1) & table[Table.PARALLEL].equals(0)
    with code.when(is_wanted & table[Table.POOL][Pool.THREADS].equals(0)):
        result = call_python(code, state, table[Table.START_WORKERS], state[Job.FRAME])
        code.call("Py_DecRef", result)
        code.return_(result.choose(0, RAISED))
    return code.word(0)


@subroutine
def _poll_within_task(code: Code, state: Word, thread: Word) -> Word:
    """Polls for a kernel. The call is long by now, whatever its estimate of work has said."""
    with code.when(thread.equals(0)):
        count_work(code, state, code.word(WORK_TO_WATCH))
        _watch_job(state)
    return threads.poll(code, state, thread)


def _watch_job(state: Word) -> None:
    watch = state.at(State.WATCH)
    is_watched = state[State.HAS_WRITTEN].equals(0) & watch[Watch.DEADLINE].differs(0)
    state[Job.WATCH] = is_watched.choose(watch, 0)


def _kernel_for(code: Code, state: Word, launch: Instruction, call: Instruction) -> Word:
    """Returns the call's kernel, or its polling version if a single task would delay Ctrl-C."""
    kernel, longest = Variable(code, call[_Listed.KERNEL]), launch[Limits.LONGEST_TASK]
    is_watched = state[State.HAS_WRITTEN].equals(0) & (call[_Listed.POLLING] > 0)
    with code.when(call[_Listed.POLLING].equals(ALWAYS_POLLS)):
        state[Job.POLL] = address_of_subroutine(code, _poll_within_task)
    with (
        code.when(is_watched & (call[_Listed.WORK] > longest - 1)),
        code.when(call[_Listed.WORK] // longest > call[_Listed.TASKS] - 1),
    ):
        kernel.set(integer_in(code, call_python(code, state, call[_Listed.POLLING], launch.frame)))
        with code.when(kernel.get().equals(-1)):
            code.return_(RAISED)
        state[Job.POLL] = address_of_subroutine(code, _poll_within_task)
    return kernel.get()


def _cut(code: Code, state: Word, launch: Instruction, team: Word) -> None:
    """Fills in the job's calls."""
    total = launch[Limits.WORK]
    each = total // team // launch[Limits.WORK_PER_ITEM]
    wanted = team * each.at_least(1).at_most(ITEMS_PER_THREAD)
    wanted = wanted.at_least((total // LONGEST_ITEM).at_most(MOST_ITEMS))
    share = (total // wanted).at_least(1)
    state[Job.CALLS] = calls = launch.frame.at(launch.operands[Limits.CALLS])
    state[Job.POLL] = 0
    count, first = Variable(code, 0), Variable(code, 0)
    with _each_call(code, launch) as listed:
        call, tasks = calls.at(count.get() * len(Call)), listed[_Listed.TASKS]
        items = ((listed[_Listed.WORK].at_least(0) + (share >> 1)) // share).at_least(1)
        most = listed[_Listed.MOST_THREADS]
        items = items.at_most((most < state[State.THREADS]).choose(most.at_most(tasks), tasks))
        call[Call.KERNEL] = _kernel_for(code, state, launch, listed)
        call[Call.PARAMETERS], call[Call.TASKS] = listed.operands.at(len(_Listed)), tasks
        call[Call.FIRST_ITEM], call[Call.ITEMS] = first.get(), items
        first.set(first.get() + items)
        count.set(count.get() + 1)
    state[Job.CALL_COUNT], state[Job.COUNT] = count.get(), first.get()


@subroutine
def _run_in_items(code: Code, state: Word, address: Word) -> Word:
    launch, table = Instruction(address, state[Job.FRAME]), state[State.TABLE]
    team = (launch[Limits.WORK] // _work_per_thread(state, launch)).at_least(1)
    team = team.at_most(state[State.THREADS])
    _cut(code, state, launch, team)
    is_parallel, may_stop = (team > 1) & (state[Job.COUNT] > 1), state[State.HAS_WRITTEN].equals(0)
    with code.when(is_parallel & may_stop), code.when(start_workers(code, state)):
        code.return_(RAISED)
    count_work(code, state, launch[Limits.WORK])
    _watch_job(state)
    is_done = Variable(code, 0)
    with code.when(is_parallel), code.either(table[Table.PARALLEL]) as (then, otherwise):
        with then:
            external_pool.run_on_team(code, state)
            is_done.set(1)
        with otherwise:
            is_done.set(threads.emit_run_on_pool(code, table[Table.POOL], state))
    state[State.HAS_SHARED] = state[State.HAS_SHARED] | is_done.get()
    with code.when(is_done.get().equals(0)), code.count(state[Job.COUNT]) as item:
        threads.run_item(code, state, item, 0)
    return state[Job.STATUS]


def emit_launch(code: Code, state: Word, launch: Instruction) -> Word:
    """Returns 0, RAISED or NOT_RUN. A launch with little work calls each kernel directly."""
    status, work = Variable(code, 0), launch[Limits.WORK]
    with code.either(work < _work_per_thread(state, launch) * 2) as (then, otherwise):
        with then:
            count_work(code, state, work.at_least(0))
            state[Job.POLL] = address_of_subroutine(code, _poll_within_task)
            with _each_call(code, launch) as call:
                given = call.operands.at(len(_Listed)), 0, call[_Listed.TASKS], state[Job.SCRATCH]
                code.call(call[_Listed.KERNEL], launch.frame, *given, state, 0)
            status.set(state[Job.STATUS])
        with otherwise:
            status.set(_run_in_items(code, state, launch.address))
    return status.get()
