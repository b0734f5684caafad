"""Prepares each `graph.sort` for its target: a kernel of its own, or on a GPU a loop."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import block_of, replace_with_block
from fusec.dialects.dtypes import I32
from fusec.dialects.fusion import FusionRegion, StagePlan, Yield, set_plan
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.sorting import POSITION_BITS, Sort, along_rows
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import minimum
from fusec.transforms.control.bufferize import is_fresh
from fusec.transforms.control.updates import builder_before

SORTED = "a sort needs whole rows in memory"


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


def expand_sorts(root: Operation) -> None:
    for op in [op for op in walk(root) if isinstance(op, Sort)]:
        if isinstance(region := op.parent_op(), FusionRegion):
            replace_with_block(region, region.body)
        Rewriter.replace_op(op, [], [_by_layers(Tensor(builder_before(op), op.operands[0])).value])


def _own_region(op: Sort) -> FusionRegion:
    if isinstance(region := op.parent_op(), FusionRegion):
        if region.graph_ops == [op] and [*region.yielded] == [op.result]:
            return region
        replace_with_block(region, region.body)
    region = FusionRegion.make((), op.result_types, op.location, stored=(SORTED,))
    region.body.add_ops([inner := op.clone(), Yield.make(inner.results, location=op.location)])
    set_plan(inner, [StagePlan()])
    Rewriter.replace_op(op, region)
    return region


def isolate_sorts(root: Operation) -> None:
    for region in map(_own_region, [op for op in walk(root) if isinstance(op, Sort)]):
        (op,) = region.graph_ops
        if not is_fresh(rows := op.operands[0]) or block_of(rows) is not region.parent:
            copy = Copy.build([rows], location=op.location, order=tuple(range(op.spec.rank)))
            Rewriter.insert_op(copy, InsertPoint.before(region))
            op.operands[0] = copy.result


@dataclass(frozen=True)
class ExpandSorts(ModulePass):
    """Makes each sort a loop over the layers of a network, which suits a GPU's threads."""

    name = "expand-sorts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expand_sorts(op)


@dataclass(frozen=True)
class IsolateSorts(ModulePass):
    """Gives each sort a region of its own, and a row-major operand that it may sort in place."""

    name = "isolate-sorts"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        isolate_sorts(op)
