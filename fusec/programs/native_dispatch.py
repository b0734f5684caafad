"""Keeps a function's plans for the native entry, which tries them in turn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fusec.dialects.errors import FusecError
from fusec.programs.executable import MAX_LAYOUTS, Executable
from fusec.runtime.cpu import entry
from fusec.runtime.cpu.plan import Plan

MISMATCH = object()


class NativeDispatcher:
    """The base of the dispatchers that have a plan for each layout that the function has met."""

    def __init__(self, reading: entry.Reading) -> None:
        self.plans: list[tuple[Plan, ...]] = [()]
        """A cell that holds the tuple of plans. Other threads read that, so it is only replaced."""
        self._runner = partial(entry.runner, reading=reading)
        self._run = self._runner(self.plans)
        self._try = self._runner(self.plans, mismatch=MISMATCH)

    def runner_with(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a native function that runs a known plan, and otherwise calls `fallback`."""
        return self._runner(self.plans, fallback=fallback)

    def _add_and_run(
        self,
        executable: Executable,
        make_plan: Callable[[bool], Plan],
        call: Callable[[Callable[..., Any]], Any],
    ) -> Any:
        """Keeps a new plan, and returns what `call` gives for a runner of it.

        A plan works in 64 bits. If that is too few for some formula, `make_plan` is asked for an
        exact one, whose sizes are numbers.
        """
        for is_exact in (False, True):
            plan = make_plan(is_exact)
            self.plans[0] = *self.plans[0][1 - MAX_LAYOUTS :], plan
            if (results := call(self._runner([(plan,)], mismatch=MISMATCH))) is not MISMATCH:
                return results
            self.plans[0] = tuple(each for each in self.plans[0] if each is not plan)
        raise FusecError("a size is past the limit of 64 bits", executable.function.location)
