"""Applies an op to arrays: as part of the graph inside `@fusec.jit`, and in NumPy outside."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.ir import Block

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.tensors import Spec, tensor_type
from fusec.frontends.numpy.operands import as_array
from fusec.frontends.numpy.ops import trace_op
from fusec.frontends.numpy.trace import active_trace, dtype_of
from fusec.transforms.reference import Evaluator


def _evaluate_op(
    op_class: type[GraphOp], operands: Sequence[Any], params: dict[str, Any]
) -> list[Any]:
    arrays = [np.asarray(operand) for operand in operands]
    block = Block(arg_types=[tensor_type(Spec(x.shape, dtype_of(x.dtype))) for x in arrays])
    op = op_class.build(block.args, **params)
    evaluator = Evaluator(dict(zip(block.args, arrays, strict=True)))
    evaluator.run([op])
    values = (evaluator.values[result] for result in op.results)
    return [(x.copy() if any(np.may_share_memory(x, a) for a in arrays) else x)[()] for x in values]


def apply(op_class: type[GraphOp], *operands: Any, **params: Any) -> Any:
    """Returns the op's one result bare, or its several results as a tuple."""
    results = (_evaluate_op if active_trace() is None else trace_op)(op_class, operands, params)
    return results[0] if len(results) == 1 else tuple(results)


def as_operand(value: Any) -> Any:
    """Returns a number as an array, so that many ops can share it."""
    return np.asarray(value) if active_trace() is None else as_array(value)
