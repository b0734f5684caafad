"""Works a program out for concrete sizes: where each buffer lies and who runs which tasks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects import host
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import return_op
from fusec.dialects.graph.sources import Data
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import spec_of
from fusec.runtime import blas
from fusec.runtime.arena import pack, storage_of, temporaries
from fusec.runtime.arguments import NO_SPAN, byte_span
from fusec.runtime.entry import Step, Table
from fusec.runtime.gemm import gemm_of, operands_of
from fusec.runtime.program import CpuProgram
from fusec.runtime.recycling import allocator
from fusec.runtime.signals import MAIN_THREAD_ADDRESS
from fusec.runtime.threads import Tasks, poll_address, thread_count
from fusec.targets.cpu.description import CACHE_LINE

WORK_PER_THREAD = 150_000
"""About two microseconds: less is not worth handing over."""
WORK_PER_ITEM = 2_000_000
ITEMS_PER_THREAD = 64
WORK_TO_RELEASE_GIL = 300_000
WORK_TO_WATCH = 10_000_000
"""A shorter call is over too soon to be worth looking for signals in."""
LONGEST_ITEM = 100_000_000
"""Signals are handled between items. This is a millisecond at best, and seldom more than fifty."""
MOST_ITEMS = 1 << 18


def _fail(check: host.Check) -> NoReturn:
    raise check.failure()


def _span(argument: Any) -> tuple[int, int]:
    return byte_span(argument) if isinstance(argument, np.ndarray) else NO_SPAN


class Planner:
    def __init__(
        self,
        program: CpuProgram,
        sizes: Mapping[str, int],
        arguments: Sequence[Any],
        threads: int | None = None,
    ) -> None:
        self.threads = threads or thread_count()
        self.program = program
        self.size = cache(partial(evaluate, values=sizes))
        self.arguments = arguments
        self.ops = list(program.function.body.ops)
        self.results = list(return_op(program.function).operands)
        self.kept: list[object] = [(type(x), getattr(x, "dtype", None)) for x in arguments]
        """Whatever the table or its key points to."""
        self.places: dict[SSAValue, tuple[int, int]] = {}
        self.work = self.scratch_bytes = 0
        self.is_parallel = False

    def plan(self) -> tuple[Array, list[object]]:
        calls = [call for op in self.ops if isinstance(op, host.Launch) for call in op.calls]
        per_thread = max((self._evaluate(call, "scratch_bytes") for call in calls), default=0)
        allocators = self._place_buffers(per_thread * self.threads)
        watched, unwatched = (
            [step for op in ops if (step := self._step(op)) is not None]
            for ops in self.program.split_at_first_write()
        )
        steps = watched + unwatched
        written = self.program.written_arguments
        table = {
            Table.ALLOCATORS: self._words(map(self._address_of, allocators)),
            Table.ALLOCATOR_COUNT: len(allocators),
            Table.RESULT_COUNT: len(self.results),
            Table.STEPS: self._words(step.get(field, 0) for step in steps for field in Step),
            Table.STEP_COUNT: len(steps),
            Table.SPANS: self._words(at for x in self.arguments if written for at in _span(x)),
            Table.DISJOINT_BASES: self._words([0] * (1 + len(self.arguments))),
            Table.WRITTEN: self._words(written),
            Table.WRITTEN_COUNT: len(written),
            Table.SCRATCH_PER_THREAD: per_thread,
            Table.RELEASES_GIL: self.work >= WORK_TO_RELEASE_GIL,
            Table.NEEDS_WORKERS: self.is_parallel,
            Table.WATCHED_STEPS: len(watched) if self.work >= WORK_TO_WATCH else 0,
            Table.MAIN_THREAD: MAIN_THREAD_ADDRESS,
            Table.POLL: poll_address() if self.program.polling else 0,
        }
        return np.array([table[field] for field in Table], np.int64), self.kept

    def _words(self, values: Iterable[int]) -> int:
        self.kept.append(array := np.fromiter(values, np.int64))
        return array.ctypes.data

    def _address_of(self, function: Callable[[], object]) -> int:
        self.kept.append(function)
        return id(function)

    def _evaluate(self, call: host.Call, quantity: str) -> int:
        return self.program.evaluate(call, quantity, self.size)

    def _place_buffers(self, reserved: int) -> list[Callable[[], Array]]:
        """Fills `places`, and returns the allocators."""
        spans = temporaries(self.program.function, self.size)
        bases = [*self.program.function.args, *self.results]
        self.places.update({value: (base, 0) for base, value in enumerate(bases)})
        allocators = [allocator(*storage_of(result, self.size)) for result in self.results]

        offsets, end = pack(list(spans.values()), reserved, CACHE_LINE)
        self.places.update(
            {value: (len(bases), at) for value, at in zip(spans, offsets, strict=True)}
        )
        if spans or reserved:
            self.scratch_bytes = end + CACHE_LINE
            allocators.append(allocator((self.scratch_bytes,), np.dtype(np.uint8), (1,)))

        absolute = len(self.arguments) + len(allocators)
        for op in self.ops:
            if isinstance(op, Data):
                self.kept.append(values := np.require(op.evaluate(), requirements=("C", "A")))
                self.places[op.result] = absolute, values.ctypes.data
        return allocators

    def _step(self, op: object) -> dict[Step, int] | None:
        if isinstance(op, host.Launch):
            return self._launch([*map(self._tasks, op.calls)])
        if isinstance(op, host.Gemm):
            return self._launch([self._library_tasks(op)])
        if isinstance(op, host.Alloc) and op.zeroed:
            action = {Step.CLEAR_BYTES: self.size(spec_of(op.result).nbytes)}
            base, offset = self.places[op.result]
        elif isinstance(op, host.Check):
            action = {Step.FAILURE: self._address_of(partial(_fail, op))}
            base, offset = self.places[op.operands[0]]
        else:
            return None
        return action | {Step.BASE: base, Step.OFFSET: offset}

    def _tasks(self, call: host.Call) -> Tasks:
        places = (word for operand in call.operands for word in self.places[operand])
        return Tasks(
            self.program.kernels[call.kernel].address,
            [*places, *map(self.size, call.sizes)],
            self._evaluate(call, "tasks"),
            self._evaluate(call, "work"),
        )

    def _library_tasks(self, op: host.Gemm) -> Tasks:
        places = [
            (self.places[x][0], self.places[x][1] + at) for x, at in operands_of(op, self.size)
        ]
        try:
            return blas.tasks_of(gemm_of(op, self.size), places)
        except FusecError as error:
            raise FusecError(error.cause, op.location) from None

    def _launch(self, calls: Sequence[Tasks]) -> dict[Step, int]:
        """Cuts the calls into items of about equal work, a few for each thread."""
        total = sum(call.work for call in calls)
        threads = min(self.threads, max(total // WORK_PER_THREAD, 1))
        wanted = threads * min(max(total // (threads * WORK_PER_ITEM), 1), ITEMS_PER_THREAD)
        items: list[tuple[int, int, int, int]] = []
        wanted = max(wanted, min(total // LONGEST_ITEM, MOST_ITEMS))
        for address, words, tasks, work, most_threads in calls:
            pieces = min(max(round(wanted * work / max(total, 1)), 1), tasks)
            if most_threads < self.threads:
                pieces = min(pieces, most_threads)
            parameters = self._words(words)
            items += [
                (address, parameters, tasks * piece // pieces, tasks * (piece + 1) // pieces)
                for piece in range(pieces)
            ]
        is_parallel = threads > 1 and len(items) > 1
        self.work += total
        self.is_parallel |= is_parallel
        return {
            Step.ITEMS: self._words(word for item in items for word in item),
            Step.ITEM_COUNT: len(items),
            Step.IS_PARALLEL: is_parallel,
        }
