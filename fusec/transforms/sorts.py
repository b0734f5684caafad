"""Prepares each `graph.sort` and `graph.left_pack`: a kernel of its own, or on a GPU other ops."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import block_of, replace_with_block
from fusec.dialects.dtypes import I32
from fusec.dialects.fusion import FusionRegion, StagePlan, Yield, set_plan
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.compaction import LeftPack, positions_by_scatter, taken_in_range
from fusec.dialects.graph.movement import Reshape, Slice
from fusec.dialects.graph.sorting import POSITION_BITS, Sort, along_rows
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, minimum
from fusec.transforms.control.bufferize import is_fresh
from fusec.transforms.control.updates import builder_before

REASONS = {
    Sort: "a sort needs whole rows in memory",
    LeftPack: "a mask decides where each element is stored",
}


def _by_layers(words: Tensor) -> Tensor:
    """Returns the sorted rows, from a loop whose every step is one layer of a bitonic network.

    Each comparator moves the greater element forwards, so those that reach past the end are left
    out, and the length need not be a power of two.
    """
    length, one = words.shape[-1], words.builder.fill(1, I32)

    def layer(run: Tensor, distance: Tensor, words: Tensor) -> list[Tensor]:
        # A merge of two sorted runs first compares mirror images, and then ever closer pairs.
        own = words.positions(-1, I32)
        partner = own ^ select(distance.equals(run), 2 * run - 1, distance)
        rivals = along_rows(words, select(partner < length, partner, own))
        merged = select((words < rivals).equals(own < partner), rivals, words)
        run = select(is_last := distance.equals(1), 2 * run, run)
        return [run, select(is_last, run, distance >> 1), merged]

    # A count that follows from sizes spares a GPU from reading a condition back at each step.
    count = sum((n + 1) * minimum(length // ((1 << n) + 1), 1) for n in range(POSITION_BITS))
    return flow.repeat(words.builder, count, [one, one, words], layer)[-1]


def _by_scatter(count: Index, mask: Tensor, ends: Tensor, *given: Tensor) -> Tensor:
    positions = positions_by_scatter(mask, count)
    return taken_in_range(given[0], 0, positions) if given else positions


def _found_in(root: Operation) -> list[Sort | LeftPack]:
    return [op for op in walk(root) if isinstance(op, Sort | LeftPack)]


def expand_sorts(root: Operation) -> None:
    for op in _found_in(root):
        if isinstance(region := op.parent_op(), FusionRegion):
            replace_with_block(region, region.body)
        builder = builder_before(op)
        operands = (Tensor(builder, x) for x in op.operands)
        new = _by_layers(*operands) if isinstance(op, Sort) else _by_scatter(op.count, *operands)
        Rewriter.replace_op(op, [], [new.value])


def _views_read_by(op: Operation) -> list[Operation]:
    """Returns the views that a left-pack reads through, producers first."""
    views = (x.owner for x in op.operands if isinstance(x.owner, Slice | Reshape))
    beside = [] if isinstance(op, Sort) else [x for x in views if x.parent is op.parent]
    return [*dict.fromkeys(x for view in beside for x in (*_views_read_by(view), view))]


def _own_region(op: Sort | LeftPack) -> FusionRegion:
    if isinstance(region := op.parent_op(), FusionRegion):
        if {*region.graph_ops} == {*_views_read_by(op), op} and [*region.yielded] == [op.result]:
            return region
        replace_with_block(region, region.body)
    region = FusionRegion.make((), op.result_types, op.location, stored=(REASONS[type(op)],))
    views, inside = _views_read_by(op), dict[SSAValue, SSAValue]()
    region.body.add_ops(each.clone(inside) for each in views)
    region.body.add_ops(
        [inner := op.clone(inside), Yield.make(inner.results, location=op.location)]
    )
    set_plan(inner, [StagePlan()])
    Rewriter.replace_op(op, region)
    for view in reversed(views):
        if view.results[0].first_use is None:
            Rewriter.erase_op(view)
    return region


def isolate_sorts(root: Operation) -> None:
    for region in map(_own_region, _found_in(root)):
        if isinstance(op := region.graph_ops[-1], LeftPack):
            continue
        if not is_fresh(rows := op.operands[0]) or block_of(rows) is not region.parent:
            copy = Copy.build([rows], location=op.location, order=tuple(range(op.spec.rank)))
            Rewriter.insert_op(copy, InsertPoint.before(region))
            op.operands[0] = copy.result


@dataclass(frozen=True)
class ExpandSorts(ModulePass):
    """Makes each sort a loop over the layers of a network, and each left-pack a scatter."""

    name = "expand-sorts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expand_sorts(op)


@dataclass(frozen=True)
class IsolateSorts(ModulePass):
    """Gives each sort or left-pack a region, and a sort an operand that it may sort in place."""

    name = "isolate-sorts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        isolate_sorts(op)
