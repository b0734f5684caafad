"""Applies an op to arrays: as part of the graph inside `@fusec.jit`, and in NumPy outside."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from xdsl.ir import Block

from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.movement import After
from fusec.dialects.index import Index
from fusec.dialects.nn import checks, optimizers
from fusec.dialects.tensors import Spec, normalize_axes, tensor_type
from fusec.frontends.numpy.operands import as_array, as_tensor, deliver
from fusec.frontends.numpy.trace import active_trace, dtype_of
from fusec.transforms.reference import Evaluator

_OF_ANY_SHAPES = (checks.StatusOp, optimizers.SquareSum, After)


def apply(op_class: type[GraphOp], *operands: Any, **params: Any) -> Any:
    """One result comes bare, and several as a tuple."""
    results: list[Any]
    if (trace := active_trace()) is not None:
        tensors = [as_tensor(operand) for operand in operands]
        if not issubclass(op_class, _OF_ANY_SHAPES):
            sizes = {size for tensor in tensors for size in tensor.shape}
            for left, right in itertools.combinations(sorted(sizes, key=str), 2):
                trace.shapes.unify(left, right)
        results = [
            deliver(x, None, operands) for x in trace.builder.results(op_class, *tensors, **params)
        ]
    else:
        arrays = [np.asarray(operand) for operand in operands]
        block = Block(arg_types=[tensor_type(Spec(x.shape, dtype_of(x.dtype))) for x in arrays])
        op = op_class.build(block.args, **params)
        evaluator = Evaluator(dict(zip(block.args, arrays, strict=True)))
        evaluator.run([op])
        values = (evaluator.values[result] for result in op.results)
        results = [
            (x.copy() if any(np.may_share_memory(x, a) for a in arrays) else x)[()] for x in values
        ]
    return results[0] if len(results) == 1 else tuple(results)


def fix_length(x: Any, axis: int) -> None:
    """Makes an axis's length a number in the graph. The trace then applies to no other length."""
    if (trace := active_trace()) is not None:
        shape = as_tensor(x).shape
        trace.shapes.fix(shape[normalize_axes([operator.index(axis)], len(shape))[0]])


def relate_sizes(pair: Callable[..., tuple[Index, Index]], *arrays: Any) -> None:
    """Tells the trace that two sizes, which `pair` works out from the arrays' types, are equal."""
    if (trace := active_trace()) is not None:
        trace.shapes.unify(*pair(*(as_tensor(x).spec for x in arrays)))


def as_operand(value: Any) -> Any:
    """A number as an array, so that many ops can share it."""
    return np.asarray(value) if active_trace() is None else as_array(value)
