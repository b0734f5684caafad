"""The threads that share a launch.

A launch is a list of items, each a range of one kernel's tasks. Every thread starts on its own
stretch of the list, which keeps the same data in the same core's cache from call to call, and then
helps with the others'. The caller works too and waits only for items that have been started, so a
worker that is slow to wake costs nothing. A caller that finds the workers taken runs alone.

numba's own thread pools abort when called from two threads, or after a fork, or start slowly.
"""

import ctypes
import os
import threading
from contextlib import suppress
from enum import IntEnum, auto
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from fusec.dialects.errors import FusecError
from fusec.runtime.ir_builder import WORD_BYTES, Code, Fields, Variable, Word
from fusec.runtime.signals import emit_poll
from fusec.targets.cpu.cores import core_count, run_on, usable_cores
from fusec.targets.cpu.engine import compile_lock, function_address

MAX_THREADS = 1024
SPINS_BEFORE_SLEEP = 1 << 14
SPINS_PER_YIELD = 256
LINE_WORDS = 16
"""Words that different threads write are this far apart, so that they share no cache line."""


class Tasks(NamedTuple):
    """One call of a kernel, before it is cut into items."""

    kernel: int
    parameters: list[int]
    number: int
    work: int
    most_threads: int = MAX_THREADS


class Item(Fields):
    KERNEL = auto()
    PARAMETERS = auto()
    BEGIN = auto()
    END = auto()


class Job(Fields):
    POLL = auto()
    """The function that a kernel calls within a long task, as `llvm_polling.py` describes."""
    ITEMS = auto()
    COUNT = auto()
    BASES = auto()
    SCRATCH = auto()
    SCRATCH_PER_THREAD = auto()
    WATCH = auto()
    """The `Watch` with which the caller looks for signals, or 0."""
    ENDING = auto()
    """What `emit_poll` gave. Once it is set, items are passed over."""
    WORKING = auto()
    """In a job that has a POLL, the number of threads that are taking items."""


class Pool(IntEnum):
    GENERATION = 0
    JOB = 1
    THREADS = 2
    """0 until the workers have been started in this process."""
    MEMBERS = LINE_WORDS
    """Twice the number of workers in the job, plus 1 while more may join."""
    TAKEN = 2 * LINE_WORDS
    FIRST_SEAT = 3 * LINE_WORDS


class Seat(Fields):
    NEXT_ITEM = auto()
    END_ITEM = auto()
    ASLEEP = auto()
    LOCK = auto()
    IS_TAKEN = auto()


def _seat(pool: Word, thread: Word) -> Word:
    return pool.at(thread * LINE_WORDS + Pool.FIRST_SEAT)


def _poll(code: Code, job: Word, thread: Word) -> None:
    """No handler may run once one has raised, as Python's error is set."""
    is_watcher = thread.equals(0) & job[Job.WATCH].differs(0)
    with code.when(is_watcher), code.when(job[Job.ENDING].equals(0)):
        ending = emit_poll(code, job[Job.WATCH])
        with code.when(ending):
            job.at(Job.ENDING).write_atomic(ending)


def _emit_kernels_poll(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 2)
    job, thread = code.arguments
    _poll(code, job, thread)
    code.return_(job.at(Job.ENDING).read_atomic())


def poll_address() -> int:
    return function_address("poll", _emit_kernels_poll)


def _run_item(code: Code, job: Word, number: Word, thread: Word) -> None:
    item = job[Job.ITEMS].at(number * len(Item))
    scratch = job[Job.SCRATCH] + thread * job[Job.SCRATCH_PER_THREAD]
    arguments = job[Job.BASES], item[Item.PARAMETERS], item[Item.BEGIN], item[Item.END], scratch
    with code.when(job.at(Job.ENDING).read_atomic().equals(0)):
        code.call(item[Item.KERNEL], *arguments, job, thread)
        _poll(code, job, thread)


def emit_drain(code: Code, pool: Word, thread: Word) -> None:
    job, threads = pool[Pool.JOB], pool[Pool.THREADS]
    number, has_long_tasks = Variable(code, 0), job[Job.POLL]
    with code.when(has_long_tasks):
        job.at(Job.WORKING).update_atomic("add", 1)
    with code.count(threads) as distance:
        seat = _seat(pool, (thread + distance) % threads)

        def claim() -> Word:
            number.set(seat.at(Seat.NEXT_ITEM).update_atomic("add", 1))
            return number.get() < seat[Seat.END_ITEM]

        with code.while_(claim):
            _run_item(code, job, number.get(), thread)
    with code.when(has_long_tasks):
        job.at(Job.WORKING).update_atomic("sub", 1)
        # The others' last items may be long, and only the caller can handle signals meanwhile.
        spins, working = Variable(code, 0), job.at(Job.WORKING).read_atomic
        with code.while_(
            lambda: thread.equals(0) & working().differs(0) & job[Job.ENDING].equals(0)
        ):
            _spin(code, spins)
            with code.when((spins.get() % SPINS_PER_YIELD).equals(0)):
                _poll(code, job, thread)


def _spin(code: Code, spins: Variable) -> None:
    code.pause()
    spins.set(spins.get() + 1)
    with code.when((spins.get() % SPINS_PER_YIELD).equals(0)):
        code.call("sched_yield")


def emit_seating(code: Code, pool: Word, job: Word) -> None:
    """Gives each thread its stretch of the job's items."""
    count, threads = job[Job.COUNT], pool[Pool.THREADS]
    pool[Pool.JOB] = job
    with code.count(threads) as thread:
        _seat(pool, thread)[Seat.NEXT_ITEM] = (count * thread + threads - 1) // threads
        _seat(pool, thread)[Seat.END_ITEM] = (count * (thread + 1) + threads - 1) // threads


def emit_launch(code: Code, pool: Word, job: Word, is_parallel: Word) -> None:
    """Runs every item of the job."""
    count = job[Job.COUNT]
    is_shared = Variable(code, 0)
    with code.when(is_parallel):
        is_shared.set(pool.at(Pool.TAKEN).update_atomic("xchg", 1).equals(0))
    with code.when(is_shared.get().equals(0)), code.count(count) as number:
        _run_item(code, job, number, code.word(0))
    with code.when(is_shared.get()):
        threads = pool[Pool.THREADS]
        emit_seating(code, pool, job)
        pool.at(Pool.MEMBERS).update_atomic("add", 1)
        pool.at(Pool.GENERATION).update_atomic("add", 1)
        with code.count(threads, start=1) as thread:
            seat = _seat(pool, thread)
            asleep = seat.at(Seat.ASLEEP)
            with code.when(asleep.read_atomic()), code.when(asleep.update_atomic("xchg", 0)):
                code.call("PyThread_release_lock", seat[Seat.LOCK])
        emit_drain(code, pool, code.word(0))
        # In the child of a signal handler that has forked, the bit is clear already.
        pool.at(Pool.MEMBERS).update_atomic("and", ~1)
        spins = Variable(code, 0)
        with code.while_(pool.at(Pool.MEMBERS).read_atomic):
            _spin(code, spins)
        pool.at(Pool.TAKEN).update_atomic("xchg", 0)


def _emit_worker(module: ir.Module, symbol: str) -> None:
    code = Code(module, symbol, 2)
    pool, thread = code.arguments
    seat, generation = _seat(pool, thread), pool.at(Pool.GENERATION)
    seen, spins = Variable(code, 0), Variable(code, 0)

    # A start of the workers that was interrupted is made again, and some seats are taken by then.
    with code.when(seat.at(Seat.IS_TAKEN).update_atomic("xchg", 1)):
        code.return_()
    seat[Seat.LOCK] = code.call("PyThread_allocate_lock")
    code.call("PyThread_acquire_lock", seat[Seat.LOCK], 1)

    def is_idle() -> Word:
        return generation.read_atomic().equals(seen.get())

    with code.while_(lambda: code.word(1)):
        spins.set(0)
        with code.while_(is_idle):
            _spin(code, spins)
            with code.when(spins.get() > SPINS_BEFORE_SLEEP):
                seat.at(Seat.ASLEEP).update_atomic("xchg", 1)
                # Whoever clears ASLEEP decides: if the caller did, it also releases the lock.
                must_wait = Variable(code, is_idle())
                with code.when(must_wait.get().equals(0)):
                    must_wait.set(seat.at(Seat.ASLEEP).update_atomic("xchg", 0).equals(0))
                with code.when(must_wait.get()):
                    code.call("PyThread_acquire_lock", seat[Seat.LOCK], 1)
        seen.set(generation.read_atomic())
        with code.when(pool.at(Pool.MEMBERS).update_atomic("add", 2) & 1):
            emit_drain(code, pool, thread)
        pool.at(Pool.MEMBERS).update_atomic("sub", 2)
    code.return_()


def _wanted_threads() -> int:
    if not (chosen := os.environ.get("FUSEC_NUM_THREADS")):
        return min(core_count(), MAX_THREADS)
    if not chosen.strip().isdecimal() or not 1 <= int(chosen) <= MAX_THREADS:
        raise FusecError(f"FUSEC_NUM_THREADS must be from 1 to {MAX_THREADS}, not '{chosen}'")
    return int(chosen)


@cache
def thread_count() -> int:
    return _wanted_threads()


def python_api(name: str, *arguments: int) -> int:
    """Calls a function of Python's C API on integers and addresses."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(arguments))
    return int(prototype((name, ctypes.pythonapi))(*arguments))


_POOL_WORDS = Pool.FIRST_SEAT + MAX_THREADS * LINE_WORDS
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
        count = min(thread_count(), _wanted_threads())
        with suppress(RuntimeError):  # Those that do start take the work of those that cannot.
            for thread in range(1, count):
                worker = threading.Thread(None, work, "fusec", (POOL_ADDRESS, thread), daemon=True)
                worker.start()
                run_on(cores, worker.native_id or 0)  # It has inherited the caller's binding.
        _pool[Pool.THREADS] = count
