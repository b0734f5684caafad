"""The base of fusec's rewrite patterns, and the pass that applies some."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Generic, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.transforms.dead_code_elimination import is_trivially_dead

from fusec._private.xdsl import SelectiveWalker
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.movement import After
from fusec.dialects.placement import is_apart
from fusec.transforms import remarks

OpT = TypeVar("OpT", bound=Operation)


class Refusal(Exception):
    """Raised, before anything has changed, by a pattern that matched but whose guard failed."""


class Pattern(RewritePattern, Generic[OpT]):
    """A rewrite that starts from ops of the `root` types. Firings and refusals are recorded."""

    root: ClassVar[type[Operation] | tuple[type[Operation], ...]]
    guards_placement: ClassVar[bool] = False
    """If true, the pattern itself refuses ops that are placed apart. If false, it sees none."""

    @classmethod
    def may_apply(cls, kind: type, *sources: type) -> bool:
        """Returns whether the pattern may match, given the types of the op and its producers."""
        return issubclass(kind, cls.root)

    def rewrite(self, op: OpT, rewriter: PatternRewriter) -> None:
        raise NotImplementedError

    def match_and_rewrite(self, op: Any, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, self.root) or (is_apart(op) and not self.guards_placement):
            return
        block = op.parent
        try:
            self.rewrite(op, rewriter)  # type: ignore[arg-type]
        except Refusal as refusal:
            remarks.record_refusal(type(self).__name__, op, str(refusal))
        if rewriter.has_done_action:
            remarks.record_fired(type(self).__name__)
            if isinstance(region := None if block is None else block.parent_op(), FusionRegion):
                region.forget_plan()


class Identity(Pattern[OpT]):
    """A rewrite of one op to an equal expression, which inherits any `graph.after` ordering."""

    producers: ClassVar[tuple[type[Operation], ...]] = ()
    """If not empty, match only when an operand comes from one of these op types."""
    needs_all_producers: ClassVar[bool] = False
    """If true, match only when all operands come from one of the op types in `producers`."""

    @classmethod
    def may_apply(cls, kind: type, *sources: type) -> bool:
        fits = [issubclass(each, (*cls.producers, After)) for each in sources]
        suits = not cls.producers or (all if cls.needs_all_producers else any)(fits)
        return suits and super().may_apply(kind)

    def equivalent(self, op: OpT, *operands: Tensor) -> Tensor | None:
        """Returns the replacement, or None. It builds nothing unless it returns one."""
        raise NotImplementedError

    def rewrite(self, op: OpT, rewriter: PatternRewriter) -> None:
        builder = GraphBuilder(rewriter.insert, op.location)
        sources, awaited = zip(*map(unordered, op.operands), strict=True)
        result = self.equivalent(op, *(Tensor(builder, source) for source in sources))
        if result is not None:
            waits = [Tensor(builder, value) for values in awaited for value in values]
            rewriter.replace(op, [], [(result.apply(After, *waits) if waits else result).value])


def unordered(value: SSAValue) -> tuple[SSAValue, list[SSAValue]]:
    """Returns the value beneath any `graph.after` ops, and the values that those wait for."""
    awaited: list[SSAValue] = []
    while isinstance(op := value.owner, After):
        value = op.operands[0]
        awaited += op.operands[:0:-1]
    return value, awaited[::-1]


def producer(value: SSAValue | Tensor, op_class: type[OpT]) -> OpT | None:
    """Returns the value's producer if it has this class and is not placed apart, else None."""
    owner = (value.value if isinstance(value, Tensor) else value).owner
    return owner if isinstance(owner, op_class) and not is_apart(owner) else None


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))


@lru_cache(maxsize=256)
def _candidates(*patterns: type) -> dict[object, list[int]]:
    """Returns the cache, shared among passes, of which patterns suit an op and its producers."""
    return {}


class _Dispatcher(RewritePattern):
    """Erases dead ops, and offers each other op to the patterns that may apply, in order."""

    def __init__(self, patterns: Sequence[Pattern[Any]]) -> None:
        self.patterns = patterns
        self.known = _candidates(*map(type, patterns))

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if op.results and op.results[0].first_use is None and is_trivially_dead(op):
            rewriter.erase(op)
            return
        for position in self.candidates(op):
            self.patterns[position].match_and_rewrite(op, rewriter)
            if rewriter.has_done_action:
                return

    def candidates(self, op: Operation) -> list[int]:
        key = type(op), frozenset([type(operand.owner) for operand in op.operands])
        if (found := self.known.get(key)) is None:
            suited = (each.may_apply(key[0], *key[1]) for each in self.patterns)
            found = self.known[key] = [position for position, does in enumerate(suited) if does]
        return found


class _Walker(SelectiveWalker):
    pattern: _Dispatcher

    def is_candidate(self, op: Operation) -> bool:
        """Returns whether some pattern may apply to the op, or the op may be unused."""
        return bool(self.pattern.candidates(op) or (op.results and not op.results[0].first_use))


def apply_patterns(
    op: Operation, patterns: Sequence[Pattern[Any]], repeat: bool = True, backwards: bool = False
) -> bool:
    """Rewrites the ops in `op`, to a fixed point if `repeat`, and returns whether any changed."""
    walker = _Walker(_Dispatcher(patterns), apply_recursively=repeat, walk_reverse=backwards)
    return walker.rewrite_region(op.regions[0])


@dataclass(frozen=True)
class PatternPass(ModulePass):
    backwards: ClassVar[bool] = False
    """If true, an op is offered to the patterns before its producers are."""
    repeats: ClassVar[bool] = True
    """If true, the ops are swept until no pattern applies. If false, each op is offered once."""

    def patterns(self) -> Sequence[Pattern[Any]]:
        raise NotImplementedError

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        patterns = self.patterns()
        for pattern in patterns:
            remarks.record_fired(type(pattern).__name__, 0)
        apply_patterns(op, patterns, self.repeats, self.backwards)
