"""The work-stealing thread pool that runs a launch.

A job is a list of items, each a range of one kernel's tasks. Every thread starts on its own
range of the list, which keeps the same data in the same core's cache from call to call, and then
steals from the others'. The caller works too and waits only for items that have been started, so a
worker that is slow to wake costs nothing. A caller that finds the workers taken runs alone.

numba's own thread pools abort when called from two threads, or after a fork, or start slowly.
"""

import ctypes
import os
import threading
from contextlib import suppress
from enum import IntEnum, auto
from functools import cache

from llvmlite import ir

from fusec.runtime.cpu.ir_builder import WORD_BYTES, Code, Fields, Variable, Word, subroutine
from fusec.runtime.cpu.signals import emit_poll
from fusec.targets.cpu.cores import MAX_THREADS, run_on, usable_cores, wanted_threads
from fusec.targets.cpu.engine import compile_lock, function_address

SPINS_BEFORE_SLEEP = 1 << 14
SPINS_PER_YIELD = 256
LINE_WORDS = 16
"""The distance between words that different threads write, which avoids false sharing."""


class Call(Fields):
    """One call of a kernel, whose tasks are cut into ITEMS ranges of about equal length."""

    KERNEL = auto()
    PARAMETERS = auto()
    TASKS = auto()
    FIRST_ITEM = auto()
    ITEMS = auto()


class Job(Fields):
    POLL = auto()
    """The function that a kernel calls within a long task, as `emitter/polling.py` describes."""
    CALLS = auto()
    CALL_COUNT = auto()
    COUNT = auto()
    """The number of items in all the calls."""
    FRAME = auto()
    SCRATCH = auto()
    SCRATCH_PER_THREAD = auto()
    WATCH = auto()
    """The `Watch` with which the caller looks for signals, or 0."""
    STATUS = auto()
    """The status that `emit_poll` returned. Once it is not 0, the remaining items are skipped."""
    WORKING = auto()
    """In a job that has a POLL, the number of threads that are taking items."""


class Pool(IntEnum):
    GENERATION = 0
    JOB = 1
    THREADS = 2
    """The number of threads, or 0 until the workers have been started in this process."""
    MEMBERS = LINE_WORDS
    """Twice the number of workers in the job, plus 1 while more may join."""
    TAKEN = 2 * LINE_WORDS
    FIRST_SLOT = 3 * LINE_WORDS


class Slot(Fields):
    """One thread's part of a pool: its range of items, and the lock on which it sleeps."""

    NEXT_ITEM = auto()
    END_ITEM = auto()
    ASLEEP = auto()
    LOCK = auto()
    IS_TAKEN = auto()


def _slot(pool: Word, thread: Word) -> Word:
    return pool.at(thread * LINE_WORDS + Pool.FIRST_SLOT)


@subroutine
def poll(code: Code, job: Word, thread: Word) -> Word:
    """Returns the job's STATUS. No handler may run once one has raised, as an error is set."""
    is_watcher = thread.equals(0) & job[Job.WATCH].differs(0)
    with code.when(is_watcher), code.when(job[Job.STATUS].equals(0)):
        status = emit_poll(code, job[Job.WATCH])
        with code.when(status):
            job.at(Job.STATUS).write_atomic(status)
    return job.at(Job.STATUS).read_atomic()


def _call_holding(code: Code, job: Word, item: Word) -> Word:
    """Returns the `Call` that an item belongs to, which it finds by bisection."""
    calls, low, high = job[Job.CALLS], Variable(code, 0), Variable(code, job[Job.CALL_COUNT])
    with code.while_(lambda: low.get() + 1 < high.get()):
        middle = (low.get() + high.get()) >> 1
        is_beyond = calls.at(middle * len(Call))[Call.FIRST_ITEM] > item
        low.set(is_beyond.choose(low.get(), middle))
        high.set(is_beyond.choose(middle, high.get()))
    return calls.at(low.get() * len(Call))


@subroutine
def run_item(code: Code, job: Word, item: Word, thread: Word) -> None:
    with code.when(job.at(Job.STATUS).read_atomic().equals(0)):
        call = _call_holding(code, job, item)
        tasks, items, own = call[Call.TASKS], call[Call.ITEMS], item - call[Call.FIRST_ITEM]
        begin, end = (tasks // items * n + tasks % items * n // items for n in (own, own + 1))
        scratch = job[Job.SCRATCH] + thread * job[Job.SCRATCH_PER_THREAD]
        given = job[Job.FRAME], call[Call.PARAMETERS], begin, end, scratch
        code.call(call[Call.KERNEL], *given, job, thread)
        poll(code, job, thread)


@subroutine
def emit_drain(code: Code, pool: Word, thread: Word) -> None:
    """Runs the thread's own items, and then steals the others' until none is left."""
    job, threads = pool[Pool.JOB], pool[Pool.THREADS]
    number, has_long_tasks = Variable(code, 0), job[Job.POLL]
    with code.when(has_long_tasks):
        job.at(Job.WORKING).update_atomic("add", 1)
    with code.count(threads) as distance:
        slot = _slot(pool, (thread + distance) % threads)

        def claim() -> Word:
            number.set(slot.at(Slot.NEXT_ITEM).update_atomic("add", 1))
            return number.get() < slot[Slot.END_ITEM]

        with code.while_(claim):
            run_item(code, job, number.get(), thread)
    with code.when(has_long_tasks):
        job.at(Job.WORKING).update_atomic("sub", 1)
        # The others' last items may be long, and only the caller can handle signals meanwhile.
        spins, working = Variable(code, 0), job.at(Job.WORKING).read_atomic
        with code.while_(
            lambda: thread.equals(0) & working().differs(0) & job[Job.STATUS].equals(0)
        ):
            _spin(code, spins)
            with code.when((spins.get() % SPINS_PER_YIELD).equals(0)):
                code.call(job[Job.POLL], job, thread)


def _spin(code: Code, spins: Variable) -> None:
    code.pause()
    spins.set(spins.get() + 1)
    with code.when((spins.get() % SPINS_PER_YIELD).equals(0)):
        code.call("sched_yield")


def emit_partition(code: Code, pool: Word, job: Word) -> None:
    """Gives each thread its own range of the job's items."""
    count, threads = job[Job.COUNT], pool[Pool.THREADS]
    pool[Pool.JOB] = job
    with code.count(threads) as thread:
        _slot(pool, thread)[Slot.NEXT_ITEM] = (count * thread + threads - 1) // threads
        _slot(pool, thread)[Slot.END_ITEM] = (count * (thread + 1) + threads - 1) // threads


def emit_run_on_pool(code: Code, pool: Word, job: Word) -> Word:
    """Runs the job with the workers, unless they are absent or taken. Returns whether it did."""
    is_shared, threads = Variable(code, 0), pool[Pool.THREADS]
    with code.when(threads), code.when(pool.at(Pool.TAKEN).update_atomic("xchg", 1).equals(0)):
        is_shared.set(1)
        emit_partition(code, pool, job)
        pool.at(Pool.MEMBERS).update_atomic("add", 1)
        pool.at(Pool.GENERATION).update_atomic("add", 1)
        with code.count(threads, start=1) as thread:
            slot = _slot(pool, thread)
            asleep = slot.at(Slot.ASLEEP)
            with code.when(asleep.read_atomic()), code.when(asleep.update_atomic("xchg", 0)):
                code.call("PyThread_release_lock", slot[Slot.LOCK])
        emit_drain(code, pool, code.word(0))
        # In the child of a signal handler that has forked, the bit is clear already.
        pool.at(Pool.MEMBERS).update_atomic("and", ~1)
        spins = Variable(code, 0)
        with code.while_(pool.at(Pool.MEMBERS).read_atomic):
            _spin(code, spins)
        pool.at(Pool.TAKEN).update_atomic("xchg", 0)
    return is_shared.get()


def _emit_worker(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 2)
    pool, thread = code.arguments
    slot, generation = _slot(pool, thread), pool.at(Pool.GENERATION)
    seen, spins = Variable(code, 0), Variable(code, 0)

    # A start of the workers that was interrupted is made again, and some slots are taken by then.
    with code.when(slot.at(Slot.IS_TAKEN).update_atomic("xchg", 1)):
        code.return_()
    slot[Slot.LOCK] = code.call("PyThread_allocate_lock")
    code.call("PyThread_acquire_lock", slot[Slot.LOCK], 1)

    def is_idle() -> Word:
        return generation.read_atomic().equals(seen.get())

    with code.while_(lambda: code.word(1)):
        spins.set(0)
        with code.while_(is_idle):
            _spin(code, spins)
            with code.when(spins.get() > SPINS_BEFORE_SLEEP):
                slot.at(Slot.ASLEEP).update_atomic("xchg", 1)
                # Whoever clears ASLEEP decides: if the caller did, it also releases the lock.
                must_wait = Variable(code, is_idle())
                with code.when(must_wait.get().equals(0)):
                    must_wait.set(slot.at(Slot.ASLEEP).update_atomic("xchg", 0).equals(0))
                with code.when(must_wait.get()):
                    code.call("PyThread_acquire_lock", slot[Slot.LOCK], 1)
        seen.set(generation.read_atomic())
        with code.when(pool.at(Pool.MEMBERS).update_atomic("add", 2) & 1):
            emit_drain(code, pool, thread)
        pool.at(Pool.MEMBERS).update_atomic("sub", 2)
    code.return_()


@cache
def thread_count() -> int:
    return wanted_threads()


def python_api(name: str, *arguments: int) -> int:
    """Calls a function of Python's C API on integers and addresses."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return int(prototype((name, ctypes.pythonapi))(*arguments))


_POOL_WORDS = Pool.FIRST_SLOT + MAX_THREADS * LINE_WORDS
# Never freed, because workers still run while the interpreter shuts down.
POOL_ADDRESS = python_api("PyMem_RawCalloc", _POOL_WORDS, WORD_BYTES)
_pool = (ctypes.c_int64 * _POOL_WORDS).from_address(POOL_ADDRESS)
os.register_at_fork(after_in_child=lambda: ctypes.memset(_pool, 0, ctypes.sizeof(_pool)))


def start_workers() -> None:
    with compile_lock:
        if _pool[Pool.THREADS]:
            return
        address, cores = function_address("worker", _emit_worker), usable_cores()
        work = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(address)
        # A forked child may have fewer cores than its parent. Plans have no scratch for more.
        count = min(thread_count(), wanted_threads())
        with suppress(RuntimeError):  # Those that do start take the work of those that cannot.
            for thread in range(1, count):
                worker = threading.Thread(None, work, "fusec", (POOL_ADDRESS, thread), daemon=True)
                worker.start()
                run_on(cores, worker.native_id or 0)  # It has inherited the caller's binding.
        _pool[Pool.THREADS] = count
