"""Host functions that work on a program's own memory, so that a call of one copies nothing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.scalar import Scalar


class WrongResult(FusecError):
    """A host function has given a result that is not of the declared type.

    `axes` has the number of a result and an axis for each wrong size, if nothing else is wrong.
    """

    callee = ""
    axes: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class NativeCall:
    """A C function `(state, *arguments, out)` that writes a host function's one scalar result."""

    addresses: str
    """The host function that gives the addresses of the function and its state, for a whole run."""
    arguments: Callable[..., Sequence[Scalar | int]]
    """Gives the integers that follow the state, from the call's operands, which are scalars."""


@dataclass(frozen=True)
class Borrower:
    """A host function that neither writes to its operands nor keeps them.

    `call` takes read-only arrays. It returns a row-major, writable array for each result, to which
    it keeps no reference.
    """

    call: Callable[..., Sequence[Array]]
    key: Hashable = None
    """A value that is equal only for functions that do the same."""
    native: NativeCall | None = None
    """A quicker way to make the call, for a target that can take it."""

    def __call__(self, *copies: Array) -> Array | Sequence[Array]:
        """Makes the call as any other host function takes it."""
        for each in copies:
            each.flags.writeable = False
        results = self.call(*copies)
        return results[0] if len(results) == 1 else results
