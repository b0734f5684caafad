"""Whether batching a loop pays, and how many steps at a time keep its memory in bounds."""

from collections.abc import Iterator

from xdsl.dialects import scf
from xdsl.ir import Block, Operation, SSAValue

from fusec.costs import costs_of, power_of_two_within
from fusec.dialects.control import bound_in, host_ops, is_zero_trip_guard, reads_of
from fusec.dialects.function import Sizes
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.control import is_sized
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Slice, UpdateSlice, beneath_views
from fusec.dialects.graph.reductions import OverAxes, Scan
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.sources import Source
from fusec.dialects.index import Index, names
from fusec.dialects.target import MEMORY
from fusec.dialects.tensors import spec_of
from fusec.transforms.control.facts import Counter, Facts, counter_of
from fusec.transforms.loops.columns import loop_to_copy_before
from fusec.transforms.loops.dependences import dependences_of
from fusec.transforms.loops.stacking import Stacker
from fusec.transforms.loops.windows import is_short
from fusec.transforms.patterns import Refusal, users


def inner_loops(block: Block) -> list[scf.ForOp]:
    return [
        op for op in host_ops(block) if isinstance(op, scf.ForOp) and not is_zero_trip_guard(op)
    ]


def has_short_steps(block: Block) -> bool:
    """Returns whether the block's arithmetic is on too few elements to fill the lanes."""
    working = (op for op in host_ops(block) if isinstance(op, Elementwise | OverAxes | MatMul))
    return all(is_short(x.size, op) for op in working for x in op.operand_specs)


def _reads_across_rows(inner: scf.ForOp, counter: Counter, sizes: Sizes) -> bool:
    """Returns whether the counter picks rows along which the inner loop goes, in some matrix."""
    varying = bound_in(inner)
    for op in host_ops(inner.body.block):
        starts = [*map(names, op.start)] if isinstance(op, Slice | UpdateSlice) else []
        is_across = any(counter.name in x for x in starts[:-1]) and any(varying & x for x in starts)
        if is_across and not (isinstance(op, Slice) and loop_to_copy_before(op, sizes)):
            return True
    return False


def _is_in_independent_loop(op: Operation, sizes: Sizes) -> bool:
    if (parent := op.parent_op()) is None:
        return False
    if isinstance(parent, scf.ForOp) and (counter := counter_of(parent)) is not None:
        return not dependences_of(parent, counter, Facts.at(parent, sizes)).order
    return _is_in_independent_loop(parent, sizes)


def lanes_for_inner_loops(loop: scf.ForOp, counter: Counter, sizes: Sizes) -> int | None:
    """Returns how many steps go through the inner loops together, or None for all of them.

    A strip of steps stays in the nearest cache, and threads can share the strips.
    """
    costs, inner = costs_of(loop), inner_loops(loop.body.block)
    if not inner or costs.target.is_gpu:
        return None
    if not all(has_short_steps(each.body.block) for each in inner):
        raise Refusal("its inner loop fills the lanes already")
    if any(_reads_across_rows(each, counter, sizes) for each in inner):
        steps = most = power_of_two_within(costs.streams)
    else:
        steps = costs.target.lanes() * costs.chains
        most = costs.tile_elements // 4 if _is_in_independent_loop(loop, sizes) else 2 * steps
    return None if sizes.at_most(counter.count, most) else steps


def gains_reuse(stacker: Stacker) -> bool:
    """Returns whether the steps' products share an operand, so that they are now one product."""
    stacks = {x.tensor.value for x in stacker.values.values() if x.is_stacked}
    sources = set(map(beneath_views, stacks))
    return any(
        isinstance(op, MatMul | Contract)
        and op.result in sources
        and any(spec_of(x).rank < len(_domain(op)) or spec_of(x).shape[0] == 1 for x in op.operands)
        for op in stacker.block.ops
    )


def is_worth_masking(stacker: Stacker) -> bool:
    """Returns whether to do the work of a rectangle for a triangle. Only a product wins by it."""
    return gains_reuse(stacker) and all(
        isinstance(op, GraphOp | scf.YieldOp) for op in stacker.block.ops
    )


def _domain(op: MatMul | Contract) -> tuple[Index, ...]:
    return op.domain if isinstance(op, Contract) else op.spec.shape


def _is_stored(value: SSAValue) -> bool:
    """Returns whether fusion may keep a tensor in memory, and not compute it where it is read."""
    if isinstance(op := value.owner, Elementwise):
        return op.cost > 1 and len(users(value)) > 1
    return isinstance(
        op, OverAxes | Contract | MatMul | Scan | Scatter | UpdateSlice | scf.ForOp | scf.IfOp
    )


def _stored(stacker: Stacker, kept: list[SSAValue]) -> Iterator[Index]:
    """Yields the size of each stacked tensor that may be in memory."""
    stacks = [x.tensor.value for x in stacker.values.values() if x.is_stacked]
    ops = list(host_ops(stacker.block))
    read = [
        x for op in ops if isinstance(op, MatMul | Contract) or op.regions for x in reads_of(op)
    ]
    in_memory = {*map(beneath_views, (*read, *kept))}
    for value in {*map(beneath_views, stacks)}.intersection(x for op in ops for x in op.results):
        is_computed = not isinstance(value.owner, Source)
        if is_computed and (value in in_memory or _is_stored(value)):
            yield spec_of(value).size


def steps_at_a_time(stacker: Stacker, kept: list[SSAValue]) -> int | None:
    """Returns how many steps to batch together, or None for all of them.

    A stack may outgrow the cache only if the loop has a tensor about that large anyway. `kept` are
    stacks that will be stored in any case.
    """
    loop, facts = stacker.loop, stacker.facts
    costs = costs_of(loop)
    given = {spec_of(x).size for x in reads_of(loop) if is_sized(x.type)}
    is_gpu = costs.target.is_gpu
    cached = costs.elements_within(costs.shared_level) if is_gpu else costs.cached_elements
    limits = sorted((2 * size + cached for size in given | {0}), key=str)
    large = [
        n
        for n in sorted({*_stored(stacker, kept)}, key=str)
        if not any(facts.assures(x - n) for x in limits)
    ]
    if not large:
        return None
    each = max(map(facts.sizes.typical, large)) / max(facts.sizes.typical(stacker.counter.count), 1)
    steps = power_of_two_within(cached / max(each, 1))
    if gains_reuse(stacker) and stacker.ragged is None:
        return max(steps, costs.rows_to_amortize(MEMORY))
    if stacker.ragged or steps == 1 or not (is_gpu or has_short_steps(loop.body.block)):
        raise Refusal("the values of all its steps would take too much memory")
    return steps
