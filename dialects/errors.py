"""The errors that users see, and the source locations that they quote."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from numpy.exceptions import AxisError
from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, FusedLoc, IntAttr, NameLoc, StringAttr
from xdsl.ir import Attribute


def printable(text: str) -> str:
    """Escapes a user's name, so that it stays on one line and cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class FusecError(Exception):
    """The base of every error that a user can cause. Its message starts with the location."""

    def __init__(self, cause: str, place: Attribute | str | None = None) -> None:
        if isinstance(place, Attribute):
            place = next(iter(places(place)), None)
        message = f"{place}: {cause}" if place else cause
        Exception.__init__(self, "\n".join(map(printable, message.split("\n"))))
        self.cause = cause
        self.place = place
        if (record := _record.get()) is not None:
            record.append(self)

    def at(self, place: Attribute | str | None, cause: str | None = None) -> Self:
        """Returns an error of the same type and traceback, with another location or cause."""
        moved = type(self).__new__(type(self))
        FusecError.__init__(moved, self.cause if cause is None else cause, place)
        return moved.with_traceback(self.__traceback__)


_record: ContextVar[list[FusecError] | None] = ContextVar("errors", default=None)


@contextmanager
def recorded_errors() -> Iterator[list[FusecError]]:
    """Lists the errors that are made within it, whether or not a handler catches them."""
    token = _record.set(errors := list[FusecError]())
    try:
        yield errors
    finally:
        _record.reset(token)


class FusecValueError(FusecError, ValueError):
    """A FusecError that is also the standard error for the same input, as are the classes below."""


class FusecIndexError(FusecError, IndexError):
    pass


class FusecAxisError(FusecValueError, FusecIndexError, AxisError):
    axis = ndim = None
    __str__ = Exception.__str__


class FusecTypeError(FusecError, TypeError):
    pass


class FusecOverflowError(FusecError, OverflowError):
    pass


class FusecZeroDivisionError(FusecError, ZeroDivisionError):
    pass


class FusecMemoryError(FusecError, MemoryError):
    pass


class FusecRuntimeError(FusecError, RuntimeError):
    pass


class FusecLimitError(FusecError):
    """The refusal of input so large that running it unjitted would only fail more slowly."""


class FusecAttributeError(FusecError, AttributeError):
    pass


ERRORS: dict[type[Exception], type[FusecError]] = {
    AxisError: FusecAxisError,
    ValueError: FusecValueError,
    IndexError: FusecIndexError,
    TypeError: FusecTypeError,
    OverflowError: FusecOverflowError,
    ZeroDivisionError: FusecZeroDivisionError,
    AttributeError: FusecAttributeError,
}
"""Maps each standard error to the FusecError that is its subclass."""
ERRORS_BY_NAME = {standard.__name__: error for standard, error in ERRORS.items()}


def located(error: Exception, place: Attribute | str | None) -> FusecError:
    """Converts any error to a FusecError of the same kind, keeping its location if it has one."""
    if isinstance(error, FusecError):
        return error.at(error.place or place)
    kind = next((ERRORS[base] for base in type(error).__mro__ if base in ERRORS), FusecError)
    return kind(str(error), place)


def _parts(location: Attribute) -> list[Attribute]:
    """Returns the location and every location nested in it, outermost first."""
    nested: list[Attribute] = []
    if isinstance(location, NameLoc):
        nested = [location.location]
    elif isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        nested = list(location.locations)
    return [location, *(part for inner in nested for part in _parts(inner))]


def named_place(text: str) -> FileLineColLoc:
    """Returns a location in a source that has no lines, such as a node of an ONNX model."""
    return FileLineColLoc(StringAttr(text), IntAttr(0), IntAttr(0))


def lines(location: Attribute) -> list[tuple[str, int, int]]:
    """Returns each file, line and column that a location covers. A named place has the line 0."""
    found = (part for part in _parts(location) if isinstance(part, FileLineColLoc))
    return [(printable(part.filename.data), part.line.data, part.column.data) for part in found]


def places(location: Attribute) -> list[str]:
    """Returns each `file:line:column`, or named place, that a location covers."""
    return [f"{file}:{line}:{column}" if line else file for file, line, column in lines(location)]


def node_place(kind: str, name: str) -> str:
    return f"{printable(kind)} node {name!r}"


def node_names(location: Attribute) -> list[str]:
    """Returns the names of the model nodes that a location covers, as messages show them."""
    named = (text.partition(" node ")[2] for text, line, _ in lines(location) if not line)
    return [quoted[1:-1] for quoted in named if quoted]


def origins(location: Attribute) -> list[str]:
    """Returns the names of the composites that an op was decomposed from, nearest first."""
    return [printable(x.desc.data) for x in _parts(location) if isinstance(x, NameLoc)]
