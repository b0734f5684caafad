"""Makes a plan for a call on the CPU that none of a function's plans matches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from operator import setitem
from typing import Any, cast

import numpy as np

from fusec.dialects.tensors import Strided
from fusec.programs import interruptible
from fusec.programs.cpu import compile_for_cpu
from fusec.programs.executable import Executable
from fusec.programs.native_dispatch import MISMATCH, NativeDispatcher
from fusec.runtime.arguments import is_addressable
from fusec.runtime.bytecode import Evaluator, Number, all_of, equal
from fusec.runtime.cpu import entry
from fusec.runtime.cpu.plan import Conditions, Foreign, Plan, filter_for, plan_for


def native_filter(executable: Executable) -> Callable[..., object]:
    """Returns a native test of whether NumPy arguments meet the function's types and guards.

    The test ignores their layouts, and returns None if they fail it.
    """
    constraints = (*executable.preconditions, *executable.guards)
    return entry.runner([(filter_for(executable.specs, constraints),)])


class CpuDispatcher(NativeDispatcher):
    def __init__(self, foreign: Foreign | None = None) -> None:
        super().__init__(entry.Reading.TENSORS if foreign else entry.Reading.ARRAYS)
        self.foreign, self.run = foreign, self._run

    def plan_and_run(
        self, executable: Executable, arguments: Sequence[Any], layouts: Sequence[Strided] = ()
    ) -> Any:
        """Runs a plan, which it makes if need be. `layouts` describe another library's tensors."""
        if (results := self._try(*arguments)) is not MISMATCH:
            return results
        layouts = layouts or [*map(np.asarray, arguments)]
        if executable.needs_copies(layouts):
            return None
        make_plan = partial(self._plan, executable, layouts)
        return self._add_and_run(executable, make_plan, lambda runner: runner(*arguments))

    def _plan(self, executable: Executable, layouts: Sequence[Strided], is_exact: bool) -> Plan:
        """Returns a new plan. Sizes alone decide its program, so no result depends on a thread."""
        chosen = executable.specialization(layouts, is_exact)
        program = usual = executable.program(chosen, compile_for_cpu)

        def needed(size: Evaluator) -> tuple[Number, Number]:
            if not executable.defers_writes:
                return 0, interruptible.Writes.EARLY.value
            return interruptible.deferral(executable.function, usual, size)

        answers = cast(tuple[int, int], needed(Evaluator({**chosen.sizes})))
        if writes := interruptible.Writes(answers[1]):
            source = partial(interruptible.with_late_writes, chosen.source, writes)
            program = executable.program(
                chosen._replace(key=(chosen.key, writes), source=source), compile_for_cpu
            )
        conditions = Conditions(
            (*chosen.constraints, *usual.assumptions),
            executable.assigned,
            lambda size: all_of(*map(equal, needed(size), answers)),
        )
        program = program.on_copies() if answers[0] else program
        return plan_for(program, conditions, self.foreign and self.foreign.at(chosen.fixed))

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        copies = [
            x.astype(x.dtype.newbyteorder("="))
            if isinstance(x, np.ndarray) and (i in executable.assigned or not is_addressable(x))
            else x
            for i, x in enumerate(arguments)
        ]
        result = self.plan_and_run(executable, copies)
        # This loop runs in C, so Ctrl-C cannot come between two of the stores.
        list(starmap(setitem, [(arguments[n], ..., copies[n]) for n in executable.assigned]))
        return result
