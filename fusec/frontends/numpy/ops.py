"""Adds an op of any dialect to the trace, for `fusec.nn` and for users' ops."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After
from fusec.dialects.index import Index
from fusec.dialects.nn import checks, optimizers
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.operands import as_tensor, deliver
from fusec.frontends.numpy.trace import active_trace, current_trace

_OF_ANY_SHAPES = (checks.StatusOp, optimizers.SquareSum, After)


def trace_op(
    op_class: type[GraphOp], operands: Sequence[Any], params: dict[str, Any]
) -> list[TracedArray]:
    trace, tensors = current_trace(), [as_tensor(operand) for operand in operands]
    if not issubclass(op_class, _OF_ANY_SHAPES):
        sizes = {size for tensor in tensors for size in tensor.shape}
        for left, right in itertools.combinations(sorted(sizes, key=str), 2):
            trace.shapes.unify(left, right)
    return [deliver(x, None, operands) for x in trace.builder.results(op_class, *tensors, **params)]


def fix_length(x: Any, axis: int) -> None:
    """Makes an axis's length a number in the graph. The trace then applies to no other length."""
    if (trace := active_trace()) is not None:
        shape = as_tensor(x).shape
        trace.shapes.fix(shape[normalize_axes([operator.index(axis)], len(shape))[0]])


def relate_sizes(pair: Callable[..., tuple[Index, Index]], *arrays: Any) -> None:
    """Tells the trace that two sizes, which `pair` works out from the arrays' types, are equal."""
    if (trace := active_trace()) is not None:
        trace.shapes.unify(*pair(*(as_tensor(x).spec for x in arrays)))
