"""Removes the values that a loop or a branch passes on for nothing: unchanged and dead ones."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    STRUCTURED,
    block_of,
    host_ops,
    inner_blocks,
    terminator_of,
)
from fusec.dialects.graph.control import Bind, is_sized
from fusec.transforms import remarks
from fusec.transforms.control.facts import counter_binder


class Slot(NamedTuple):
    """One value that a loop or a branch passes on."""

    sent: list[SSAValue]
    """What goes in: a loop's initial value, and then the operand of each block's terminator."""
    received: list[SSAValue]
    """What comes out: the argument of each of a loop's blocks, and then the result."""


def slots_of(op: Operation) -> list[Slot]:
    """Returns the slots, or none for a while loop whose two blocks take different types."""
    blocks, count = inner_blocks(op), len(op.results)
    if isinstance(op, scf.WhileOp) and op.operand_types != op.result_types:
        return []
    senders = [*map(terminator_of, blocks)]
    if isinstance(op, scf.IfOp):
        blocks = []
    else:
        senders.insert(0, op)
    return [
        Slot(
            [x.operands[back] for x in senders], [*(x.args[back] for x in blocks), op.results[back]]
        )
        for back in range(-count, 0)
    ]


def _without(values: Collection[SSAValue], count: int, dropped: Collection[int]) -> list[SSAValue]:
    return [x for n, x in enumerate(values, count - len(values)) if n not in dropped]


def drop_slots(op: Operation, dropped: Collection[int]) -> Operation:
    """Replaces the op with one that lacks these slots. Only dead ops may still read them."""
    count, blocks = len(op.results), inner_blocks(op)
    for block in blocks:
        end = terminator_of(block)
        end.operands = _without(end.operands, count, dropped)
        for argument in [block.args[n - count] for n in dropped if block.args]:
            block.erase_arg(argument, safe_erase=False)
    kept = _without(op.results, count, dropped)
    new = type(op).create(
        operands=op.operands if isinstance(op, scf.IfOp) else _without(op.operands, count, dropped),
        result_types=[x.type for x in kept],
        attributes=op.attributes,
        regions=[op.detach_region(region) for region in list(op.regions)],
    )
    new.location = op.location
    Rewriter.insert_op(new, InsertPoint.before(op))
    for old, result in zip(kept, new.results, strict=True):
        old.replace_all_uses_with(result)
    Rewriter.erase_op(op, safe_erase=False)
    return new


def _bypass_unchanged(op: Operation) -> None:
    for sent, received in slots_of(op):
        first = sent[0]
        is_outside = block_of(first) not in inner_blocks(op) and is_sized(first.type)
        if is_outside and all(x is first or x in received for x in sent):
            for value in received:
                value.replace_all_uses_with(first)


def _has_effect(op: Operation) -> bool:
    if isinstance(op, Bind) and isinstance(loop := op.parent_op(), scf.ForOp):
        return counter_binder(loop) is not op
    return not op.has_trait(Pure) and not isinstance(op, scf.YieldOp | scf.ForOp | scf.IfOp)


def _roots(op: Operation) -> Iterator[SSAValue]:
    """Yields the operands that are needed whatever becomes of the op's results."""
    if isinstance(op, STRUCTURED):
        yield from op.operands[: {scf.ForOp: 3, scf.IfOp: 1, scf.WhileOp: 0}[type(op)]]
        if not slots_of(op):
            ends = map(terminator_of, inner_blocks(op))
            yield from (x for each in (op, *ends) for x in each.operands)
    elif isinstance(op, scf.ConditionOp):
        yield op.operands[0]
    elif _has_effect(op) or op.regions:
        yield from (x for inner in walk(op) for x in inner.operands)


def _live_values(ops: list[Operation]) -> set[SSAValue]:
    sources: dict[SSAValue, list[SSAValue]] = {}
    for op in ops:
        if isinstance(op, STRUCTURED):
            sources |= {x: [*a, *b] for a, b in slots_of(op) for x in b}
        else:
            sources |= {x: list(op.operands) for x in op.results}
    live, pending = set[SSAValue](), [x for op in ops for x in _roots(op)]
    while pending:
        if (value := pending.pop()) not in live:
            live.add(value)
            pending += sources.get(value, ())
    return live


def drop_unused(function: FuncOp) -> None:
    """Removes unchanged and dead slots, with the ops that fed them, and loops that do nothing."""
    ops = list(host_ops(function.body.block))
    for op in reversed(ops):
        if isinstance(op, STRUCTURED):
            _bypass_unchanged(op)
    live = _live_values(ops)
    for op in reversed(ops):
        if not isinstance(op, STRUCTURED):
            if op.results and live.isdisjoint(op.results) and op.has_trait(Pure):
                Rewriter.erase_op(op, safe_erase=False)
            continue
        if dead := [n for n, slot in enumerate(slots_of(op)) if slot.received[-1] not in live]:
            op = drop_slots(op, dead)
            remarks.record_fired("DropCarriedValue", len(dead))
        if not op.results and not any(map(_has_effect, walk(op))):
            Rewriter.erase_op(op)
