"""Narrow weights: those that are stored in fewer bits than the ops that read them compute in.

    parameter -> unpack -> dequantize -> transpose -> matmul
                 \\______ widening ________________/

The ops that widen such a weight stay in the graph, so that a kernel can do them in registers.
"""

from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue, Use

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.composites import MatMul, Unpack
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Gather, View
from fusec.dialects.nn.convolution import Conv
from fusec.dialects.nn.quantization import Dequantize
from fusec.dialects.placement import is_apart


def _widens(op: object) -> bool:
    if not isinstance(op, Unpack | Dequantize | ew.Cast):
        return False
    given = op.operand_specs[0].dtype
    is_narrow = given.bits <= (16 if given.is_float else 8) and given.bits < op.spec.dtype.bits
    return is_narrow or isinstance(op, Unpack)


def _passes_on(op: object) -> bool:
    """Returns whether the op may lie between a narrow weight and its reader."""
    is_centring = isinstance(op, ew.Sub) and op.spec.dtype.is_integer
    return is_centring or isinstance(op, View | Unpack | Dequantize | ew.Cast)


def is_widened(value: SSAValue) -> bool:
    """Returns whether the value is narrower numbers, widened and perhaps viewed."""
    while _passes_on(op := value.owner) and not _widens(op):
        assert isinstance(op, Operation)
        value = op.operands[0]
    return _widens(op)


def uses_beyond_widening(value: SSAValue) -> Iterator[Use]:
    pending, seen = [value], set[Operation]()
    while pending:
        for use in pending.pop().uses:
            if not _passes_on(reader := use.operation):
                yield use
            elif reader not in seen:
                seen.add(reader)
                pending.append(reader.results[0])


def is_as_table(use: Use) -> bool:
    return isinstance(use.operation, Gather) and use.index == 0


def is_as_weight(use: Use) -> bool:
    """Returns whether a matrix product or a dense convolution reads the value in its own kernel."""
    op = use.operation
    is_filter = isinstance(op, Conv) and op.groups == 1 and use.index == 1
    return (is_filter or isinstance(op, MatMul | Contract)) and not is_apart(op)
