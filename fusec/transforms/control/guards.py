"""Has the host check the constraints on sizes that cannot be checked when a call starts.

Those are the constraints of ops that may not run, and those on sizes that are bound on the way.
What the loops and branches around an op prove needs no check.
This comes before any rewrite, since rewrites take every op to be valid.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import scf
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import has_boundaries, inner_blocks, known_value
from fusec.dialects.function import Sizes, functions, preconditions
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import Bind, ControlOp, Require
from fusec.dialects.graph.movement import Gather, Window
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import Index, least_value, maximum, names, product
from fusec.dialects.ranges import is_nonnegative
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.facts import Facts, counter_binder


def _unless_empty(constraint: Index, count: Index) -> Index:
    """Returns the constraint, weakened to hold also where `count` is 0."""
    is_decided = is_nonnegative(constraint, {}) or is_nonnegative(count - 1, {})
    return constraint if is_decided else maximum(constraint, -count)


def _constraints(op: GraphOp) -> Iterator[tuple[Index, str, str]]:
    """Yields each of the op's constraints, with its message and the name of its error."""
    for spec in map(spec_of, op.results):
        for size in spec.shape:
            yield size, f"the shape {list(spec.shape)} has a negative size", "ValueError"
    for constraint, complaint in op.requirements():
        if isinstance(op, Window):
            constraint = _unless_empty(constraint, product(op.window_shape))
        yield constraint, complaint, "ValueError"
    if isinstance(op, Gather | Scatter):
        table, *others = op.operand_specs
        picked = op.spec if isinstance(op, Gather) else others.pop(0)
        for size in table.shape[: len(others)]:
            yield _unless_empty(size - 1, picked.size), op.complaint, "IndexError"


def _is_met(constraint: Index, op: GraphOp, facts: Facts) -> bool:
    if isinstance(op, Window) and constraint not in (*op.spec.shape, *op.window_shape):
        facts = facts.given(*(size - 1 for size in op.window_shape))  # An empty one fits anywhere.
    return facts.assures(constraint)


def is_valid(op: GraphOp, facts: Facts) -> bool:
    """Returns whether the facts assure all the op's constraints, so that it needs no check."""
    return all(_is_met(constraint, op, facts) for constraint, _, _ in _constraints(op))


def _needs_range_check(op: ControlOp, name: str) -> bool:
    if not isinstance(op, Bind):
        return bool(least_value(name))
    loop = op.parent_op()
    low = (
        known_value(loop.lb) if isinstance(loop, scf.ForOp) and counter_binder(loop) is op else None
    )
    return low is None or not is_nonnegative(low - least_value(name), {})


def _guard_block(block: Block, facts: Facts, is_conditional: bool) -> None:
    stated = {op.constraint for op in block.ops if isinstance(op, Require)}
    binders: dict[str, tuple[int, Operation]] = {}
    guards: dict[Operation | None, list[Require]] = {}

    def binder_of(constraint: Index) -> Operation | None:
        return max((binders[n] for n in names(constraint) if n in binders), default=(0, None))[1]

    def add(guard: Require) -> None:
        if guard.constraint not in stated:
            stated.add(guard.constraint)
            guards.setdefault(binder_of(guard.constraint), []).append(guard)

    for position, op in enumerate(block.ops):
        for name in op.binds() if isinstance(op, ControlOp) else ():
            binders[name] = position, op
            if isinstance(op, ControlOp) and _needs_range_check(op, name):
                add(Require.of_bound_size(name, op.location))
        for constraint, complaint, error in _constraints(op) if isinstance(op, GraphOp) else ():
            if constraint in stated or not (is_conditional or binder_of(constraint)):
                continue
            if isinstance(op, GraphOp) and not _is_met(constraint, op, facts):
                failure = {"message": f"{op.name}: {complaint}", "error": error}
                add(Require.make((), (), op.location, constraint=constraint, **failure))
        for inner in inner_blocks(op):
            _guard_block(inner, facts.inside(inner), is_conditional=True)
        facts = facts.after(op)
    for binder, added in guards.items():
        # The program's own checks have the better messages, so they go first.
        following = block.first_op if binder is None else binder.next_op
        while isinstance(following, Require):
            following = following.next_op
        assert following is not None
        Rewriter.insert_op(added, InsertPoint.before(following))


def guard_sizes(function: FuncOp) -> None:
    if has_boundaries(function):
        facts = Facts(Sizes(function), preconditions(function))
        _guard_block(function.body.block, facts, is_conditional=False)


@dataclass(frozen=True)
class GuardSizes(ModulePass):
    """Adds a `graph.require` for each constraint on sizes that has to wait for the call to run."""

    name = "guard-sizes"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            guard_sizes(function)
