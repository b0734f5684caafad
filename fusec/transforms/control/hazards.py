"""Finds how the new value of an update reads the tensor that it is to be stored in.

    x[1:-1] += y             pointwise: each element is read just before it is replaced
    x[1:] -= x[0]            broadcast: one element is read all along, so it is saved first
    x[1:-1] = x[2:] + x[:-2] shifted: a store would overwrite what a later element needs

The engine gives any of these the right result, but for the last two it takes a temporary and a
second pass.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from xdsl.ir import Operation, SSAValue

from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Broadcast, Gather, Movement, Reshape, Slice, UpdateSlice
from fusec.dialects.tensors import spec_of


@dataclass
class Hazards:
    pointwise: set[SSAValue] = field(default_factory=set)
    """The tensors of which only the replaced element is read, on some path."""
    shifted: set[SSAValue] = field(default_factory=set)
    """The tensors of which other elements are read."""
    broadcast: dict[SSAValue, set[SSAValue]] = field(default_factory=dict)
    """Each value that is broadcast, with the tensors that it is computed from."""


def _leaves(value: SSAValue, is_leaf: Callable[[SSAValue], bool]) -> set[SSAValue]:
    """Returns the leaves that a loop over the value would load from."""
    found, pending = {value}, [value]
    while pending:
        op = (value := pending.pop()).owner
        if not is_leaf(value) and isinstance(op, Elementwise | Movement | Gather):
            pending += (new := {*op.operands} - found)
            found |= new
    return set(filter(is_leaf, found))


def hazards_of(
    values: Iterable[SSAValue],
    is_leaf: Callable[[SSAValue], bool],
    window: UpdateSlice | None = None,
) -> Hazards:
    """Returns how the values read the leaves, if they replace the `window`, or else all, of one."""
    hazards = Hazards()
    pending = [(value, True) for value in values]
    seen = set(pending)
    while pending:
        value, is_aligned = pending.pop()
        op = value.owner
        if is_leaf(value):
            (hazards.pointwise if is_aligned else hazards.shifted).add(value)
            continue
        if not isinstance(op, Elementwise | Movement | Gather):
            continue
        is_aligned &= _keeps_places(op, window, is_leaf)
        for operand in op.operands:
            if isinstance(op, Elementwise | Broadcast) and spec_of(operand).size != op.spec.size:
                hazards.broadcast[operand] = _leaves(operand, is_leaf)
            elif (operand, is_aligned) not in seen:
                seen.add((operand, is_aligned))
                pending.append((operand, is_aligned))
    return hazards


def _keeps_places(
    op: Operation, window: UpdateSlice | None, is_leaf: Callable[[SSAValue], bool]
) -> bool:
    if isinstance(op, Slice):
        return window is not None and op.axes == window.axes and is_leaf(op.operands[0])
    return isinstance(op, Elementwise | Reshape | Broadcast)
