"""Where an op runs: its `placement` attribute. Ops of different placement do not fuse."""

from typing import Literal, get_args

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Operation

from fusec.dialects.errors import FusecError

Placement = Literal["native", "library", "unfused"]
PLACEMENTS: tuple[Placement, ...] = get_args(Placement)
ATTRIBUTE = "placement"


def placement_named(name: object) -> Placement:
    for each in PLACEMENTS:
        if isinstance(name, str) and name == each:
            return each
    raise FusecError(f"unknown placement {name!r} (there are: {', '.join(PLACEMENTS)})")


def placement_of(op: Operation) -> Placement | None:
    """Returns the op's stated placement, or None. An op with none is compiled as a native one."""
    if (stated := op.attributes.get(ATTRIBUTE)) is None:
        return None
    return placement_named(stated.data if isinstance(stated, StringAttr) else str(stated))


def set_placement(op: Operation, placement: Placement | None) -> None:
    if placement is None:
        op.attributes.pop(ATTRIBUTE, None)
    else:
        op.attributes[ATTRIBUTE] = StringAttr(placement)


def is_apart(op: Operation) -> bool:
    """Returns whether the op's placement keeps it from being fused or rewritten with others."""
    return ATTRIBUTE in op.attributes and placement_of(op) != "native"


def reason_apart(op: Operation) -> str:
    if placement_of(op) == "library":
        return f"{op.name} is placed on a library, and ops of different placement do not fuse"
    return f"{op.name} is placed unfused, so it has kernels of its own"


def is_plain(op: Operation) -> bool:
    """Returns whether the op has no attribute that a rewrite would have to understand."""
    return not op.attributes or (op.attributes.keys() == {ATTRIBUTE} and not is_apart(op))
