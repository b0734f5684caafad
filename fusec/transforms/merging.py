"""Common-subexpression elimination. xDSL's takes five times as long, hashing types."""

from xdsl.ir import Block, Operation
from xdsl.rewriter import Rewriter

from fusec._private.xdsl import blocks_in
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.placement import ATTRIBUTE, placement_of
from fusec.dialects.tensors import spec_of


def _merge_in(block: Block) -> None:
    known: dict[object, GraphOp] = {}
    for op in list(block.ops):
        if isinstance(op, GraphOp) and op.results and op.attributes.keys() <= {ATTRIBUTE}:
            # Parameters are compared as text, so that 0.0 and -0.0 differ.
            params = repr(sorted(op.stated.items())) if op.properties else ""
            key = type(op), *op.operands, params, spec_of(op.results[0]), placement_of(op)
            first = known.setdefault(key, op)
            if first is not op and op.is_mergeable:
                Rewriter.replace_op(op, [], first.results)


def merge_equal_ops(root: Operation) -> None:
    for block in blocks_in(root):
        _merge_in(block)
