"""Replaces composites with primitives."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.transforms import remarks


def _decompose_block(block: Block) -> None:
    """What several decompositions work out alike, as an optimiser's do, is built once."""
    known: dict[object, GraphOp] = {}
    for op in list(block.ops):
        if isinstance(op, Composite):
            _replace(op, block, known)


def _replace(op: Composite, block: Block, known: dict[object, GraphOp]) -> None:
    made: list[Operation] = []
    results = op.expand(made.append, known)
    block.insert_ops_before(made, op)
    Rewriter.replace_op(op, [], results)
    remarks.record_fired("DecomposeComposite")
    for inner in made:
        if isinstance(inner, Composite):
            _replace(inner, block, known)


def decompose(root: Operation) -> None:
    for block in list(root.walk_blocks()):
        _decompose_block(block)


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Replaces every composite with its decomposition."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        decompose(op)
