"""Splits a loop's steps among several loops, which keep their order."""

from xdsl.dialects import scf
from xdsl.ir import Block, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects.control import bound_in, host_ops, new_size_names
from fusec.dialects.function import function_around, substitute_in_op
from fusec.dialects.graph.control import Bind, Size
from fusec.dialects.index import Index, ceildiv, minimum, variable
from fusec.transforms.control.facts import Counter, counter_binder
from fusec.transforms.loops.checks import inline_step


def _size_before(loop: scf.ForOp, value: Index) -> SSAValue:
    op = Size.make((), [loop.ub.type], loop.location, value=value)
    Rewriter.insert_op(op, InsertPoint.before(loop))
    return op.result


def _narrow(loop: scf.ForOp, first: Index, count: Index) -> None:
    """Makes the loop take only `count` of its steps, from the `first`."""
    if (binder := counter_binder(loop)) is not None:
        for op in [op for op in host_ops(loop.body.block) if op is not binder]:
            substitute_in_op(op, {binder.size.text: first + binder.size})
    loop.operands[1] = _size_before(loop, count)


def strip_mine(loop: scf.ForOp, counter: Counter, steps: int) -> scf.ForOp:
    """Makes the loop take one strip of so many steps, inside a new loop over the strips."""
    taken, name = bound_in(function_around(loop)), f"{counter.name or '_i'}_strip"
    while name in taken:
        name += "_"
    first, block = steps * variable(name), Block(arg_types=loop.body.block.arg_types)
    strips = _size_before(loop, ceildiv(counter.count, steps))
    outer = scf.ForOp(loop.lb, strips, loop.step, loop.iter_args, block)
    outer.location = loop.location
    Rewriter.insert_op(outer, InsertPoint.before(loop))
    for old, new in zip(loop.results, outer.results, strict=True):
        old.replace_all_uses_with(new)
    loop.detach()
    loop.operands = [*loop.operands[:3], *block.args[1:]]
    binder = Bind.make(block.args[:1], (), loop.location, size=variable(name))
    block.add_ops([binder, loop, scf.YieldOp(*loop.results)])
    _narrow(loop, first, minimum(steps, counter.count - first))
    return outer


def split_at(loop: scf.ForOp, counter: Counter, step: Index) -> list[scf.ForOp]:
    """Takes one step out of the loop, and returns the loops over those before and after it."""
    taken, copies = bound_in(function_around(loop)), list[scf.ForOp]()
    for first, count in ((0, step), (step, 1)):
        Rewriter.insert_op(copy := loop.clone(), InsertPoint.before(loop))
        renamed = new_size_names(copy, taken)
        for op in list(host_ops(copy.body.block)):
            substitute_in_op(op, renamed)
        _narrow(copy, first, count)
        loop.operands = [*loop.operands[:3], *copy.results]
        copies.append(copy)
    inline_step(copies[1])
    _narrow(loop, step + 1, counter.count - step - 1)
    return [copies[0], loop]
