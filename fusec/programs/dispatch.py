"""What every target's dispatcher does: it finds the program for a call, and runs it."""

from collections.abc import Sequence
from typing import Any, Protocol

from fusec.programs.executable import Executable

MAX_PLANS = 1024
"""The shapes that a dispatcher remembers, if it works sizes out in Python."""


class Dispatcher(Protocol):
    """A target's plans for the arguments seen so far, which are arrays, floats and ints."""

    @property
    def run(self) -> Any:
        """The function that runs a known plan, and otherwise gives None."""

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Gives None if the arguments cannot be used where they lie."""

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Runs on private copies of any awkward arguments, and copies the assignments back."""
