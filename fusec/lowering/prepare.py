"""Brings a function to the form that is lowered: constants, then regions of primitives.

Each region result is then a tensor that its region computes, and each argument still holds its
value on entry wherever it is read.
"""

from xdsl.dialects.func import FuncOp
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import (
    STRUCTURED,
    TERMINATORS,
    host_ops,
)
from fusec.dialects.errors import FusecError
from fusec.dialects.fusion import FusionRegion, Yield
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.graph.sources import Data
from fusec.dialects.graph.storage import Assign, Barrier
from fusec.dialects.placement import is_apart
from fusec.transforms.complex.expand import expand_complex
from fusec.transforms.contractions import ExpandContraction
from fusec.transforms.control.bufferize import bufferize
from fusec.transforms.control.guards import guard_sizes
from fusec.transforms.control.segments import form_segments
from fusec.transforms.decompose import decompose
from fusec.transforms.isolate import isolate_placed
from fusec.transforms.ownership import (
    copy_borrowed_values,
    copy_overwritten_tensors,
    forward,
    localize_destinations,
)
from fusec.transforms.patterns import apply_patterns
from fusec.transforms.sorts import expand_sorts, isolate_sorts


def decompose_in_regions(function: FuncOp) -> None:
    """Decomposes composites. One that was not fused first becomes a region of its own."""
    if not any(isinstance(op, Composite) or is_apart(op) for op in walk(function)):
        return
    isolate_placed(function)
    for op in host_ops(function.body.block):
        if isinstance(op, Composite) and not op.holds_control_flow:
            _wrap(op)
    decompose(function)


def legalize(function: FuncOp, target: str) -> None:
    """Runs those passes of `fuse` that no function can be lowered without."""
    guard_sizes(function)
    expand_complex(function)
    decompose_in_regions(function)
    if target == "cuda":
        expand_sorts(function)
    form_segments(function)
    bufferize(function)


def prepare(function: FuncOp) -> None:
    for op in list(walk(function)):
        if isinstance(op, Barrier):
            forward(op.result, op.operands[0])
            Rewriter.erase_op(op)
        elif isinstance(op, Assign) and not isinstance(op.parent_op(), FusionRegion):
            _wrap(op)
    isolate_sorts(function)
    localize_destinations(function)
    _wrap_loose_ops(function)
    if any(isinstance(op, Contract) for op in walk(function)):
        apply_patterns(function, [ExpandContraction()])
    for op in list(walk(function)):
        if isinstance(op, Data):
            op.detach()
            Rewriter.insert_op(op, InsertPoint.at_start(function.body.block))
    copy_borrowed_values(function)
    copy_overwritten_tensors(function)
    _wrap_loose_ops(function)


def _wrap(op: GraphOp) -> None:
    region = FusionRegion.make(types=op.result_types, location=op.location)
    region.body.add_op(copy := op.clone())
    region.forget_plan()
    region.body.add_op(Yield.make(copy.results))
    Rewriter.replace_op(op, region)


def _wrap_loose_ops(function: FuncOp) -> None:
    for op in host_ops(function.body.block):
        if not isinstance(op, (GraphOp, FusionRegion, ControlOp, *STRUCTURED, *TERMINATORS)):
            raise FusecError(f"{op.name} cannot be compiled", op.location)
        if isinstance(op, GraphOp) and not isinstance(op, Data):
            _wrap(op)
