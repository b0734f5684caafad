"""Uses the ranges of the counters to decide sizes and branches, and to take checks out of loops."""

from functools import cache

from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    bound_in,
    fold_decided,
    host_ops,
    inner_blocks,
    known_value,
    replace_with_block,
)
from fusec.dialects.function import Sizes, map_sizes, preconditions, substitute_in_op
from fusec.dialects.graph.control import Bind, CallHost, ControlOp, Holds, Require
from fusec.dialects.index import Index, call_function, calls, depth, maximum, names, rebuild
from fusec.dialects.op import Op
from fusec.transforms import remarks
from fusec.transforms.control.bounds import is_in_loop
from fusec.transforms.control.facts import Counter, Facts, counter_binder, counter_of


def inline_names(function: FuncOp) -> None:
    """Replaces each name that a loop gives to a short formula, so that passes see the counters."""
    for op in host_ops(function.body.block):
        value = known_value(op.operands[0]) if isinstance(op, Bind) else None
        if isinstance(op, Bind) and value is not None and depth(value) < 3 and is_in_loop(op):
            block, formula = op.parent, {op.size.text: value}
            assert block is not None
            Rewriter.erase_op(op)
            for inner in host_ops(block):
                substitute_in_op(inner, formula)


def simplify_sizes(function: FuncOp, sizes: Sizes) -> None:
    """Removes the minima, maxima and remainders that a counter's range decides.

    Types must stay equal, so each is decided once, by what holds throughout the counter's loop.
    """
    ops = list(host_ops(function.body.block))
    loops = {x.name: op for op in ops if (x := counter_of(op)) and x.name}
    formulas = (x for op in ops if isinstance(op, Op) for x in op.expressions())
    if not any(not call.names.isdisjoint(loops) for x in formulas for call in calls(x)):
        return
    order = [name for op in ops if isinstance(op, ControlOp) for name in op.binds()]
    scopes = {x: Facts.at(op, sizes).inside(op.regions[0].block) for x, op in loops.items()}

    @cache
    def applied(function: str, left: Index, right: Index) -> Index:
        latest = max((names(left) | names(right)).intersection(order), key=order.index, default="")
        return (scopes[latest].applied if latest in scopes else call_function)(
            function, left, right
        )

    def changed(size: Index) -> Index:
        return rebuild(size, lambda _: True, applied, {}) if calls(size) else size

    map_sizes(function, cache(changed))


def _keeps_order(loop: Operation) -> bool:
    """Returns whether it shows if a check fails before the loop, and not in one of its steps."""
    return any(
        isinstance(x, CallHost) or (isinstance(x, Require) and x.is_guess) for x in walk(loop)
    )


def _earliest_place(check: Require, loop: Operation) -> Operation:
    """Returns the first op that a check can precede. Arguments are stored only after all checks."""
    while (op := loop.prev_op) is not None and not isinstance(op, Require):
        if _keeps_order(op) or bound_in(op) & names(check.constraint):
            break
        loop = op
    return loop


def _hoist_checks(loop: Operation, counter: Counter, facts: Facts) -> None:
    checks = [op for op in loop.regions[0].block.ops if isinstance(op, Require)]
    if not checks or _keeps_order(loop):
        return
    varying = bound_in(loop) - {counter.name}
    for check in checks:
        if varying & names(check.constraint) or (worst := counter.least(check.constraint)) is None:
            continue
        check.detach()
        check.constraint = (
            worst if facts.proves(counter.count - 1) else maximum(worst, -counter.count)
        )
        Rewriter.insert_op(check, InsertPoint.before(_earliest_place(check, loop)))
        remarks.record_fired("HoistCheck")


def _decide_branch(op: scf.IfOp, facts: Facts) -> bool:
    if not isinstance(test := op.cond.owner, Holds):
        return False
    if not (is_taken := facts.proves(test.constraint)) and not facts.proves(-1 - test.constraint):
        return False
    known = Holds.make((), test.result_types, test.location, constraint=0 if is_taken else -1)
    Rewriter.insert_op(known, InsertPoint.before(op))
    op.operands = [known.result]
    return fold_decided(op)


def inline_step(loop: scf.ForOp) -> None:
    """Replaces a loop of one step, from 0, with its body."""
    if (binder := counter_binder(loop)) is not None:
        Rewriter.erase_op(binder)
        for op in host_ops(loop.body.block):
            substitute_in_op(op, {binder.size.text: 0})
    replace_with_block(loop, loop.body.block, [loop.lb, *loop.iter_args])


def _unloop(op: Operation, facts: Facts) -> bool:
    """Removes a loop of no step, or inlines one of a single step, and returns whether it did."""
    if not isinstance(op, scf.ForOp) or (counter := counter_of(op)) is None:
        return False
    if counter.count == 1:
        inline_step(op)
    elif facts.proves(-counter.count):
        Rewriter.replace_op(op, [], op.iter_args)
    return op.parent is None


def _settle_block(block: Block, facts: Facts) -> None:
    # A proof takes each size to be in its range, which for one from data is itself checked.
    from_data: set[str] = set()
    counted = {counter.name for counter in facts.counters}
    op = block.first_op
    while op is not None:
        previous, following = op.prev_op, op.next_op
        if isinstance(op, Require) and counted and from_data.isdisjoint(names(op.constraint)):
            if facts.assures(op.constraint):
                Rewriter.erase_op(op)
                op = following
                continue
        elif isinstance(op, ControlOp):
            from_data.update(set(op.binds()) - counted)
        elif (isinstance(op, scf.IfOp) and _decide_branch(op, facts)) or _unloop(op, facts):
            op = block.first_op if previous is None else previous.next_op
            continue
        for inner in inner_blocks(op):
            _settle_block(inner, facts.inside(inner))
        if counter := counter_of(op):
            _hoist_checks(op, counter, facts)
        facts, op = facts.after(op), following


def settle_checks(function: FuncOp, sizes: Sizes) -> None:
    """Drops the checks and branches that are decided, and makes monotonic checks before loops."""
    _settle_block(function.body.block, Facts(sizes, preconditions(function)))
