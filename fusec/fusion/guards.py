"""The guards that named fusions share, and the one way in which they replace a match."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from xdsl.dialects.builtin import ArrayAttr, FusedLoc, LocationAttr, NoneAttr, UnknownLoc
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter
from xdsl.rewriter import InsertPoint

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.literals import format_literal
from fusec.transforms.patterns import OpT, Pattern, Refusal, users

Understood = Mapping[type[GraphOp], Collection[str]]


class FusionPattern(Pattern[OpT]):
    """A pattern that replaces several ops with one."""

    understands: ClassVar[Understood] = {}
    """The parameters that may hold any value. All others must hold their defaults."""

    def check_understood(self, op: GraphOp) -> None:
        for name, value in op.stated.items():
            if name not in self.understands.get(type(op), ()):
                raise Refusal(f"{op.name} has {name} = {format_literal(value)}")
        for name in op.attributes:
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
        """Replaces the matched ops, listed producers first, or refuses and changes nothing.

        The fused op's results take the place of `replaced`. The last matched op must be the last
        in its block too.
        """
        for op in matched:
            self.check_understood(op)
        _check_private(matched, replaced)
        displaced = _displaced_ops(matched, operands, replaced)
        fused = fused_class.build(operands, location=_joined(matched), **params)
        rewriter.insert(fused, InsertPoint.after(matched[-1]))
        for dependent in displaced:
            dependent.detach()
        rewriter.insert(displaced, InsertPoint.after(fused))
        for old, new in zip(replaced, fused.results, strict=True):
            new.name_hint = old.name_hint
            rewriter.replace_all_uses_with(old, new)
        for op in reversed(matched):
            rewriter.erase(op)


def _check_private(matched: Sequence[GraphOp], replaced: Sequence[SSAValue]) -> None:
    inside = set(matched)
    for op in matched:
        if op.parent is not matched[-1].parent:
            raise Refusal(f"{op.name} is in another region")
        for result in op.results:
            outside = [user for user in users(result) if user not in inside]
            if outside and result not in replaced:
                raise Refusal(f"the result of {op.name} is also read by {outside[0].name}")


def _displaced_ops(
    matched: Sequence[GraphOp], operands: Sequence[SSAValue], replaced: Sequence[SSAValue]
) -> list[Operation]:
    """The ops that stand before the match ends but need its results, so must follow the fused op.

    If the fused op needs one of them in turn, fusing would make a cycle.
    """
    inside = set(matched)
    tainted = {value for value in replaced if value.owner is not matched[-1]}
    cursor = next((op.next_op for op in matched if tainted.intersection(op.results)), None)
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


def _joined(ops: Sequence[Operation]) -> LocationAttr:
    known = list(
        dict.fromkeys(op.location for op in ops if not isinstance(op.location, UnknownLoc))
    )
    if len(known) > 1:
        return FusedLoc(ArrayAttr(known), NoneAttr())
    return known[0] if known else UnknownLoc()
