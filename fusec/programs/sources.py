"""Names an op, and the control flow around it, in terms of the user's program."""

from collections.abc import Hashable

from xdsl.dialects import scf
from xdsl.dialects.builtin import ArrayAttr, FusedLoc, NameLoc, StringAttr
from xdsl.ir import Attribute, Operation

from fusec.dialects.control import STRUCTURED, is_zero_trip_guard
from fusec.dialects.errors import origins, places


def written_as(op: Operation) -> tuple[str, Hashable]:
    """Returns the name of the user's op that this one is part of, and a key for all its parts."""
    composites = origins(op.location)
    names = [name for name in composites if not name.startswith("fused.")] or composites
    return (names[-1], (names[-1], *places(op.location))) if names else (op.name, op)


def tag(op: Operation, number: int) -> Attribute:
    """Gives the op a location of its own, which every launch that is made from it inherits."""
    op.location = NameLoc(StringAttr(f"{op.name} {number}"), op.location)
    return op.location


def tags_of(launch: Operation) -> list[Attribute]:
    """Returns a launch's tag, or that of each launch whose place it has taken."""
    if isinstance(merged := launch.location, FusedLoc) and isinstance(merged.locations, ArrayAttr):
        return list(merged.locations)
    return [launch.location]


def at_place(op: Operation) -> str:
    return "".join(f" at {place}" for place in places(op.location)[:1])


def enclosing(op: Operation) -> list[str]:
    """Returns a description of each loop and branch around the op, the outermost first."""
    if not isinstance(parent := op.parent_op(), STRUCTURED):
        return []
    if is_zero_trip_guard(parent):
        return enclosing(parent)
    is_first = op.parent_region() is parent.regions[0]
    if isinstance(parent, scf.IfOp):
        part = "the first branch of the if" if is_first else "the second branch of the if"
    elif isinstance(parent, scf.WhileOp):
        part = "the condition of the while loop" if is_first else "the while loop"
    else:
        part = "the for loop"
    return [*enclosing(parent), part + at_place(parent)]
