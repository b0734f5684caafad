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

from fusec.dialects.function import estimate
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Broadcast, Gather, Movement, Reshape, Slice, UpdateSlice
from fusec.dialects.tensors import spec_of
from fusec.transforms.patterns import producer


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


def is_small_part(part: SSAValue, whole: SSAValue) -> bool:
    return 2 * estimate(spec_of(part).size) <= estimate(spec_of(whole).size)


def _leaves_only_margins(op: UpdateSlice) -> bool:
    """Returns whether the window is most of the tensor, whatever the sizes."""
    margins = (whole - size for whole, size in zip(op.spec.shape, op.window_shape, strict=True))
    is_fixed = all(isinstance(margin, int) for margin in margins)
    return is_fixed and not is_small_part(op.operands[1], op.result)


def _fused_with(op: UpdateSlice) -> list[UpdateSlice]:
    """Returns the updates that are best fused into one new tensor, if this one is a stencil.

    They are the op itself, and those before it back to the oldest version that it reads.
    """
    if not _leaves_only_margins(op):
        return []
    chain = [op]
    while (earlier := producer(chain[-1].operands[0], UpdateSlice)) and earlier.parent is op.parent:
        chain.append(earlier)
    versions = {each.operands[0] for each in chain}

    def is_leaf(value: SSAValue) -> bool:
        return value in versions or isinstance(value.owner, UpdateSlice)

    shifted = hazards_of([op.operands[1]], is_leaf, op).shifted
    count = max((n for n, each in enumerate(chain, 1) if each.operands[0] in shifted), default=0)
    return chain[:count]


def stencil_updates(ops: Iterable[Operation]) -> set[Operation]:
    """Returns the updates that a step makes by writing a new tensor, and not in place."""
    return {x for op in ops if isinstance(op, UpdateSlice) for x in _fused_with(op)}
