"""Keeps a function's plans, and makes one for arguments that none of them matches."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import starmap
from operator import setitem
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError
from fusec.dialects.tensors import Strided
from fusec.programs import interruptible
from fusec.programs.cpu import compile_for_cpu
from fusec.programs.executable import MAX_LAYOUTS, Executable
from fusec.runtime.arguments import is_addressable
from fusec.runtime.bytecode import Evaluator, equal
from fusec.runtime.cpu import entry
from fusec.runtime.cpu.plan import Conditions, Foreign, Plan, filter_for, plan_for

_MISMATCH = object()


def native_filter(executable: Executable) -> Callable[..., object]:
    """Returns a native test of whether NumPy arguments meet the function's types and guards.

    The test ignores their layouts, and returns None if they fail it.
    """
    constraints = (*executable.preconditions, *executable.guards)
    return entry.runner([(filter_for(executable.specs, constraints),)])


class CpuDispatcher:
    """The dispatcher for the CPU. It has a plan for each layout that the function has met."""

    def __init__(self, foreign: Foreign | None = None) -> None:
        self.foreign = foreign
        self.plans: list[tuple[Plan, ...]] = [()]
        """A cell that holds the tuple of plans. Other threads read that, so it is only replaced."""
        self._runner = partial(entry.runner, readers=foreign and foreign.readers)
        self.run = self._runner(self.plans)
        self._try = self._runner(self.plans, mismatch=_MISMATCH)

    def plan_and_run(
        self, executable: Executable, arguments: Sequence[Any], layouts: Sequence[Strided] = ()
    ) -> Any:
        """Runs a plan, which it makes if need be. `layouts` describe another library's tensors."""
        if (results := self._try(*arguments)) is not _MISMATCH:
            return results
        layouts = layouts or [*map(np.asarray, arguments)]
        if executable.needs_copies(layouts):
            return None
        # A plan works in 64 bits. If that is too few for some formula, its sizes become numbers.
        for is_exact in (False, True):
            plan = self._plan(executable, layouts, is_exact)
            self.plans[0] = *self.plans[0][1 - MAX_LAYOUTS :], plan
            if (
                results := self._runner([(plan,)], mismatch=_MISMATCH)(*arguments)
            ) is not _MISMATCH:
                return results
            self.plans[0] = tuple(each for each in self.plans[0] if each is not plan)
        raise FusecError("a size is past the limit of 64 bits", executable.function.location)

    def _plan(self, executable: Executable, layouts: Sequence[Strided], is_exact: bool) -> Plan:
        """Returns a new plan. Sizes alone decide its program, so no result depends on a thread."""
        chosen = executable.specialization(layouts, is_exact)
        program = usual = executable.program(chosen, compile_for_cpu)
        writes_early = partial(interruptible.writes_early, executable.function, usual)
        if is_late := writes_early(Evaluator({**chosen.sizes})):
            source = partial(interruptible.with_late_writes, chosen.source)
            program = executable.program(
                chosen._replace(key=(chosen.key, "late"), source=source), compile_for_cpu
            )
        conditions = Conditions(
            (*chosen.constraints, *usual.assumptions),
            executable.assigned,
            lambda size: equal(writes_early(size), is_late),
        )
        return plan_for(program, conditions, self.foreign)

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
