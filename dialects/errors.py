"""The error that users see, and the source locations that it quotes."""

from xdsl.dialects.builtin import ArrayAttr, FileLineColLoc, FusedLoc, IntAttr, NameLoc, StringAttr
from xdsl.ir import Attribute


def printable(text: str) -> str:
    """A user's name, such that it stays on its line and sends no commands to a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class FusecError(Exception):
    """Base of every error that a user can cause. The message starts with the place."""

    def __init__(self, cause: str, place: Attribute | str | None = None) -> None:
        if isinstance(place, Attribute):
            place = next(iter(places(place)), None)
        message = f"{place}: {cause}" if place else cause
        super().__init__("\n".join(map(printable, message.split("\n"))))
        self.cause = cause
        self.place = place


def _parts(location: Attribute) -> list[Attribute]:
    """The location and every location nested in it, outermost first."""
    nested: list[Attribute] = []
    if isinstance(location, NameLoc):
        nested = [location.location]
    elif isinstance(location, FusedLoc) and isinstance(location.locations, ArrayAttr):
        nested = list(location.locations)
    return [location, *(part for inner in nested for part in _parts(inner))]


def named_place(text: str) -> FileLineColLoc:
    """A place in a source that has no lines, such as a node of an ONNX model."""
    return FileLineColLoc(StringAttr(text), IntAttr(0), IntAttr(0))


def lines(location: Attribute) -> list[tuple[str, int, int]]:
    """Each file, line and column that a location covers. A named place has the line 0."""
    found = (part for part in _parts(location) if isinstance(part, FileLineColLoc))
    return [(printable(part.filename.data), part.line.data, part.column.data) for part in found]


def places(location: Attribute) -> list[str]:
    """Each `file:line:column`, or named place, that a location covers."""
    return [f"{file}:{line}:{column}" if line else file for file, line, column in lines(location)]


def node_place(kind: str, name: str) -> str:
    return f"{printable(kind)} node {name!r}"


def node_names(location: Attribute) -> list[str]:
    """Those of the nodes of a model that a location covers, as messages show them."""
    named = (text.partition(" node ")[2] for text, line, _ in lines(location) if not line)
    return [quoted[1:-1] for quoted in named if quoted]


def origins(location: Attribute) -> list[str]:
    """The names of the composites that an op was decomposed from, nearest first."""
    return [printable(x.desc.data) for x in _parts(location) if isinstance(x, NameLoc)]
