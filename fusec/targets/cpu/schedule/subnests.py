"""Narrows a tiled nest to some of its iterations, with loops around it for the rest."""

from collections.abc import Iterable, Sequence
from functools import reduce

from xdsl.ir import Operation
from xdsl.rewriter import InsertPoint, Rewriter

from fusec.dialects import loop
from fusec.dialects.index import Expr, Index, ceildiv, exact_quotient, minimum, variable
from fusec.lowering.calls import substitute_all


def moves_in(nest: loop.Nest) -> list[loop.Load | loop.Store]:
    return [op for op in nest.body.ops if isinstance(op, loop.Load | loop.Store)]


def wrap(nest: loop.Nest, var: Expr, stop: Index, start: Index = 0) -> None:
    """Puts the nest inside a new loop."""
    around = loop.For.make(var=var, start=start, stop=stop)
    Rewriter.insert_op(around, InsertPoint.before(nest))
    nest.detach()
    around.body.add_op(nest)


def copy_where(nest: loop.Nest, conditions: Iterable[Index]) -> loop.Nest:
    """Returns a copy of the nest, which runs in its place where all the conditions hold."""
    margin, copy = reduce(minimum, dict.fromkeys(conditions)), nest.clone()
    special, general = loop.If.make(when=(margin,)), loop.If.make(when=(-1 - margin,))
    Rewriter.insert_op([special, general], InsertPoint.before(nest))
    nest.detach()
    special.body.add_op(copy)
    general.body.add_op(nest)
    return copy


def hoist(nest: loop.Nest, loop_names: Sequence[str]) -> None:
    """Moves some of the nest's loops outside it."""
    for name in loop_names:
        wrap(nest, variable(name), nest.extents[name])
    nest.loops = tuple(each for each in nest.loops if each[0].text not in loop_names)


def restrict(nest: loop.Nest, name: str, start: Index, count: Index, step: int = 1) -> None:
    """Has one of the nest's loops take only `count` of its iterations, from `start`."""
    for op in nest.body.ops:
        substitute_all(op, {name: start + step * variable(name)})
    nest.loops = loop.pairs(nest.extents | {name: count})


def strip_mine(nest: loop.Nest, name: str, length: Index) -> Index:
    """Cuts a loop into strips of at most this length, and returns the length of the longest."""
    extent, strip = nest.extents[name], variable(f"{name}.strip")
    if isinstance(extent, int) and minimum(extent, length) == extent:
        return extent
    wrap(nest, strip, ceildiv(extent, length))
    is_even = exact_quotient(extent, length) is not None
    count = length if is_even else minimum(extent - strip * length, length)
    restrict(nest, name, strip * length, count)
    return length


def mask_last_vectors(nest: loop.Nest) -> None:
    """Has the nest's stores keep within their loop, whose last vector may now end anywhere."""
    for op in moves_in(nest):
        if isinstance(op, loop.Store) and isinstance(local := op.buffer.owner, loop.Local):
            local.padded = False


def kernel_of(op: Operation) -> loop.Kernel:
    parent = op.parent_op()
    assert parent is not None
    return parent if isinstance(parent, loop.Kernel) else kernel_of(parent)


def add_local(nest: loop.Nest, local: loop.Local) -> None:
    Rewriter.insert_op(local, InsertPoint.at_start(kernel_of(nest).body))
