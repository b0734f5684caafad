"""Replaces composites with primitives."""

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import blocks_in
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.placement import placement_of
from fusec.transforms import remarks
from fusec.transforms.isolate import isolate_placed


def _decompose_block(block: Block) -> None:
    """Decomposes the block's composites, building their common subexpressions only once."""
    known: dict[object, GraphOp] = {}
    for op in list(block.ops):
        if isinstance(op, Composite) and placement_of(op) != "library":
            results = op.expand(partial(block.insert_op_before, existing_op=op), known)
            Rewriter.replace_op(op, [], results)
            remarks.record_fired("DecomposeComposite")


def decompose(root: Operation) -> None:
    isolate_placed(root)
    for block in blocks_in(root):
        _decompose_block(block)


@dataclass(frozen=True)
class Decompose(ModulePass):
    """Replaces every composite with its decomposition, unless it is placed on a library."""

    name = "decompose"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        decompose(op)
