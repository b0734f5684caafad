"""Finds the plan for a call's arguments, or makes one."""

from collections.abc import Hashable, Sequence
from itertools import starmap
from operator import setitem
from typing import Any, Protocol

import numpy as np

from fusec.runtime import entry, interruptible, threads
from fusec.runtime.arguments import is_addressable
from fusec.runtime.executable import Executable
from fusec.runtime.plan import Planner

MAX_PLANS = 1024


class Dispatcher(Protocol):
    """A target's plans for the arguments seen so far, which are arrays, floats and ints."""

    @property
    def run(self) -> Any:
        """The function that runs a known plan, and otherwise gives None."""

    def key_of(self, arguments: Sequence[Any]) -> Hashable:
        """Equal for arguments that have the same plan."""

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Gives None if the arguments cannot be used where they lie."""

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Runs on private copies of any awkward arguments, and copies the assignments back."""


class CpuDispatcher:
    def __init__(self) -> None:
        self.plans: dict[bytes, Any] = {}
        self.run = entry.runner(self.plans)

    def key_of(self, arguments: Sequence[Any]) -> Hashable:
        return entry.key_of(*arguments)

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        key = entry.key_of(*arguments)
        if (plan := self.plans.get(key)) is None:
            arrays = [np.asarray(x) for x in arguments]
            if executable.needs_copies(arrays):
                return None
            program, sizes = interruptible.program_for(executable, arrays)
            plan = Planner(program, sizes, arguments).plan()
        if plan[0][entry.Table.NEEDS_WORKERS]:
            threads.start_workers()
        if len(self.plans) >= MAX_PLANS:
            self.plans.clear()
        self.plans[key] = plan
        return entry.runner({key: plan})(*arguments)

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
