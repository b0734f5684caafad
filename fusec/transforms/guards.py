"""The guards that named fusions share, and the one way in which they replace a match."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, LocationAttr, NoneAttr, UnknownLoc
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects import placement
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After
from fusec.dialects.literals import format_literal
from fusec.transforms.patterns import OpT, Pattern, Refusal, unordered, users

Understood = Mapping[type[GraphOp], Collection[str]]


class FusionPattern(Pattern[OpT]):
    """A pattern that replaces several ops with one."""

    understands: ClassVar[Understood] = {}
    """The parameters that may hold any value. All others must hold their defaults."""
    understood_attributes: ClassVar[Collection[str]] = ()
    guards_placement = True

    def understood(self, op: GraphOp) -> Collection[str]:
        return self.understands.get(type(op), ())

    def check_understood(self, op: GraphOp) -> None:
        if placement.is_apart(op):
            raise Refusal(placement.reason_apart(op))
        for name, value in op.stated.items():
            if name not in self.understood(op):
                raise Refusal(f"{op.name} has {name} = {format_literal(value)}")
        known = {placement.ATTRIBUTE, *self.understood_attributes}
        for name in sorted(op.attributes.keys() - known):
            raise Refusal(f"{op.name} has the unknown attribute '{name}'")

    def fuse(
        self,
        rewriter: PatternRewriter,
        matched: Sequence[GraphOp],
        fused_class: type[GraphOp],
        operands: Sequence[SSAValue],
        replaced: Sequence[SSAValue],
        **params: Any,
    ) -> None:
        """Replaces the matched ops with one, or refuses and changes nothing.

        The fused op's results take the place of `replaced`. It waits for all that the matched ops
        waited for, and whatever waited for one of them now waits for it.
        """
        for op in matched:
            self.check_understood(op)
        inside = _in_block_order([*matched, *_orderings_between(matched)])
        results = {result for op in inside for result in op.results}
        waits = (x for op in inside if isinstance(op, After) for x in op.operands[1:])
        awaited = [value for value in dict.fromkeys(waits) if value not in results]
        _check_private(inside, replaced)
        displaced = _displaced_ops(inside, [*operands, *awaited])

        location, made = joined_location(matched), list[Operation]()
        if awaited:
            made.append(After.build([operands[0], *awaited], location=location))
            operands = [*made[0].results, *operands[1:]]
        made.append(fused := _built(fused_class, operands, replaced, location, params))
        if any(map(placement.placement_of, matched)):
            placement.set_placement(fused, "native")
        rewriter.insert(made, InsertPoint.after(inside[-1]))
        for dependent in displaced:
            dependent.detach()
        rewriter.insert(displaced, InsertPoint.after(fused))
        for old, new in zip(replaced, fused.results, strict=True):
            new.name_hint = old.name_hint
            rewriter.replace_all_uses_with(old, new)
        for op in reversed(inside):
            for result in op.results:
                for use in [use for use in result.uses if use.operation not in inside]:
                    use.operation.operands[use.index] = fused.results[0]
            rewriter.erase(op)


def _built(
    fused_class: type[GraphOp],
    operands: Sequence[SSAValue],
    replaced: Sequence[SSAValue],
    location: LocationAttr,
    params: dict[str, Any],
) -> GraphOp:
    try:
        fused = fused_class.build(operands, location=location, **params)
    except FusecError as error:
        raise Refusal(f"{fused_class.name} {error.cause}") from None
    if list(fused.result_types) != [value.type for value in replaced]:
        fused.drop_all_references()
        raise Refusal(f"{fused_class.name} would give other types")
    return fused


def source_op(value: SSAValue, op_class: type[OpT]) -> OpT | None:
    """Returns the value's producer, looking through any `graph.after`, which `fuse` absorbs.

    `fuse` takes that in.

    It may be placed apart, so it must be given to `fuse` or `check_understood`, which say so.
    """
    owner = unordered(value)[0].owner
    return owner if isinstance(owner, op_class) else None


def readers(value: SSAValue) -> list[Operation]:
    """Returns the ops that read the value's elements, and not those that only wait for it."""
    found: list[Operation] = []
    for use in value.uses:
        if not isinstance(op := use.operation, After):
            found.append(op)
        elif use.index == 0:
            found += readers(op.result)
    return found


def _orderings_between(matched: Sequence[GraphOp]) -> list[GraphOp]:
    inside = set(matched)
    found: list[GraphOp] = []
    for value in (operand for op in matched for operand in op.operands):
        if unordered(value)[0].owner in inside:
            while isinstance(op := value.owner, After):
                found.append(op)
                value = op.operands[0]
    return found


def _in_block_order(ops: Sequence[GraphOp]) -> list[GraphOp]:
    """Returns the ops in program order, searching outwards from the last no further than needed."""
    anchor, wanted = ops[-1], set(ops) - {ops[-1]}
    for op in wanted:
        if op.parent is not anchor.parent:
            raise Refusal(f"{op.name} is in another region")
    found = deque([anchor])
    before, after = anchor.prev_op, anchor.next_op
    while len(found) <= len(wanted):
        if isinstance(before, GraphOp) and before in wanted:
            found.appendleft(before)
        if isinstance(after, GraphOp) and after in wanted:
            found.append(after)
        before, after = before and before.prev_op, after and after.next_op
    return list(found)


def _check_private(matched: Sequence[GraphOp], replaced: Sequence[SSAValue]) -> None:
    inside = set(matched)
    for op in matched:
        for use in (use for result in op.results if result not in replaced for use in result.uses):
            only_waits = isinstance(use.operation, After) and use.index > 0
            if use.operation not in inside and not only_waits:
                raise Refusal(f"the result of {op.name} is also read by {use.operation.name}")


def _displaced_ops(matched: Sequence[GraphOp], operands: Sequence[SSAValue]) -> list[Operation]:
    """Returns the ops amid the match that need its results, and so must follow the fused op.

    If the fused op needs one of them in turn, fusing would make a cycle.
    """
    inside = set(matched)
    tainted = {result for op in matched for result in op.results}
    escaping = (op for op in matched[:-1] if any(not inside >= set(users(x)) for x in op.results))
    cursor = next((op.next_op for op in escaping), None)
    displaced: list[Operation] = []
    while cursor is not None and cursor is not matched[-1]:
        reads = (operand for op in cursor.walk() for operand in op.operands)
        if cursor not in inside and not tainted.isdisjoint(reads):
            displaced.append(cursor)
            tainted.update(cursor.results)
        cursor = cursor.next_op
    if not tainted.isdisjoint(operands):
        raise Refusal("an operand is computed from a result, so fusing would make a cycle")
    return displaced


def joined_location(ops: Sequence[Operation]) -> LocationAttr:
    known = list(
        dict.fromkeys(op.location for op in ops if not isinstance(op.location, UnknownLoc))
    )
    if len(known) > 1:
        return FusedLoc(ArrayAttr(known), NoneAttr())
    return known[0] if known else UnknownLoc()
