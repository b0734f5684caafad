"""The interface of a target's dispatcher, which finds the program for a call and runs it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from fusec.dialects.errors import FusecError
from fusec.dialects.index import evaluate
from fusec.dialects.tensors import Strided
from fusec.programs.executable import Executable

MAX_SHAPES = 1024
"""The most shapes for which a test that is made in Python remembers its answer."""


class Dispatcher(Protocol):
    """A target's plans for the arguments seen so far, which are arrays, floats and ints."""

    @property
    def run(self) -> Any:
        """The function that runs a known plan, and otherwise gives None."""

    def plan_and_run(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Makes a plan if need be and runs it, or returns None if the arguments need copies."""

    def run_on_copies(self, executable: Executable, arguments: Sequence[Any]) -> Any:
        """Runs on copies of any arguments that need them, and copies the assignments back."""


class _Shaped(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


def python_filter(executable: Executable) -> Callable[[Sequence[Strided]], bool]:
    """Returns a test of whether arrays have the function's types and meet its guards."""

    @lru_cache(MAX_SHAPES)
    def accepts(*arrays: Any) -> bool:
        try:
            sizes = executable.bind(arrays)
        except FusecError:
            return False
        return all(evaluate(guard, sizes) >= 0 for guard in executable.guards)

    return lambda arrays: accepts(*[_Shaped(x.shape, x.dtype) for x in arrays])
