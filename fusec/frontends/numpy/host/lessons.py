"""What a function's earlier traces and runs have shown about its host calls and sizes."""

from collections.abc import Hashable
from typing import Any

from fusec.dialects.graph.borrowing import WrongResult
from fusec.frontends.numpy.host.running import HostError


class Retrace(BaseException):
    """Starts a trace again from nothing, so that a failed attempt at a call leaves no mark."""


class Lessons:
    def __init__(self, is_strict: bool = False, is_for_cpu: bool = True) -> None:
        self.is_strict = is_strict
        """True if a host call is an error, so that a new trace is the better choice."""
        self.is_for_cpu = is_for_cpu
        """False if the target launches every step of a loop, so that LAPACK is the quicker."""
        self.has_breakdowns = False
        """True if a compiled solver has met a matrix that only LAPACK can judge."""
        self.opaque: set[Hashable] = set()
        """The library functions whose source cannot be traced."""
        self.prints_in_order = False
        """True if no `print` may wait for the kernels, as a host call prints after it."""
        self.calls: dict[str, Hashable] = {}
        """The key of the template behind each callee."""
        self.open_sizes: set[Hashable] = set()
        """The sizes that were guessed wrong, each as a template's key, a result and an axis."""
        self.refused: set[Hashable] = set()
        """The keys of the templates that have to be graph breaks."""
        self.has_negative_sizes = False
        """True if a bound of a slice or a range that comes from data has been negative."""
        self.breaks = 0
        """The number of attempts that have ended in a graph break."""
        self.outcomes: dict[Hashable, Any] = {}
        """What the probes of the present trace have found, for its later attempts."""

    @property
    def version(self) -> int:
        """A number that grows with each lesson which outdates the present trace."""
        return len(self.opaque) + self.prints_in_order

    def learn(self, error: Exception) -> bool:
        """Notes what a failed run shows, and returns whether its trace would fail again."""
        if not isinstance(error, HostError | WrongResult) or error.callee not in self.calls:
            return False
        key = self.calls[error.callee]
        if isinstance(error, WrongResult) and error.axes:
            self.open_sizes.update((key, *place) for place in error.axes)
        elif isinstance(error, WrongResult) or error.is_lasting:
            self.refused.add(key)
        else:
            return False
        return True
