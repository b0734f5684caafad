"""NumPy's functions whose result has as many elements as a mask has true ones."""

from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph import compaction, flow
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.compaction import taken_in_range
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.moves import narrowed, stacked
from fusec.dialects.graph.ordering import Sorted
from fusec.dialects.graph.reductions import CumSum
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.index import Index
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.operands import as_array, as_axes, as_tensor, deliver
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.sorting import stable_order
from fusec.frontends.numpy.trace import current_trace


def same_value(left: SSAValue, right: SSAValue) -> bool:
    """Returns whether both are computed in the same way from the same arguments."""
    pending, seen = [(left, right)], set()
    while pending:
        if (pair := pending.pop()) in seen or pair[0] is pair[1]:
            continue
        seen.add(pair)
        a, b = (value.owner for value in pair)
        if not isinstance(a, GraphOp) or not isinstance(b, GraphOp) or len(a.results) > 1:
            return False
        forms = [(op.name, op.properties, op.result_types, len(op.operands)) for op in (a, b)]
        if forms[0] != forms[1]:
            return False
        pending += zip(a.operands, b.operands, strict=True)
    return True


def _counted(mask: Tensor) -> tuple[Tensor, Index]:
    """Returns the first mask that equals this one, and the size that its count is bound to."""
    scope = (trace := current_trace()).scope
    for key, count in scope.bound.items():
        if type(key) is Tensor and same_value(key.value, mask.value):
            return key, count
    scope.bound[mask] = count = flow.size_from(compaction.count_true(mask))
    scope.premises = trace.premises.with_fact(mask.spec.size - count)
    return mask, count


def true_positions(mask: Tensor) -> Tensor:
    """Returns the row-major positions of the true elements. Equal masks give one length."""
    if (known := current_trace().known_value(mask.value)) is not None:
        return as_tensor(np.flatnonzero(known))
    return (
        mask.builder.iota(0) if mask.spec.size == 0 else compaction.true_positions(*_counted(mask))
    )


def compressed(x: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Returns the slices along the axis that a mask, of any shape but as many elements, picks."""
    if mask.spec.size == 0 or current_trace().known_slice(mask.value) is not None:
        return taken_in_range(x, axis, true_positions(mask))
    mask, count = _counted(mask)
    return x.apply(compaction.Compress, mask.reshape([mask.spec.size]), count=count, axis=axis)


def _coordinates(a: Any) -> list[Tensor]:
    mask = as_tensor(a, BOOL)
    return compaction.coordinates_at(true_positions(mask), mask.shape)


@implements(np.nonzero)
def nonzero(a: Any) -> Any:
    if np.ndim(a) == 0:
        raise FusecValueError("an array with no axes has no coordinates")
    return tuple(deliver(each, None) for each in _coordinates(a))


@implements(np.flatnonzero)
def flatnonzero(a: Any) -> Any:
    return deliver(true_positions(as_tensor(a, BOOL)), None)


@implements(np.argwhere)
def argwhere(a: Any) -> Any:
    rows = deliver(stacked(_coordinates(np.atleast_1d(a)), 0), None)
    return (rows if np.ndim(a) else rows[:0]).T


@implements(np.compress)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    if np.ndim(condition) != 1:
        raise FusecValueError("the condition must have one axis")
    return np.take(as_array(a), flatnonzero(condition), axis, out)


@implements(np.extract)
def extract(condition: Any, arr: Any) -> Any:
    return np.take(as_array(arr), flatnonzero(condition))


def _starts_a_run(ordered: Tensor, equal_nan: bool) -> Tensor:
    before = narrowed(ordered.apply(Pad, 0, before=(1,), after=(0,)), 0, 0, ordered.shape[0])
    is_repeat = ordered.equals(before)
    if equal_nan and ordered.dtype.is_float:
        is_repeat |= before.apply(ew.IsNan)
    return ~is_repeat | ordered.positions(0, I64).equals(0)


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = as_tensor(ar)
    if axis is not None and (x.rank != 1 or as_axes(axis, 1) != (0,)):
        raise FusecError("numpy.unique is not supported along an axis")
    flat = x.reshape([length := x.spec.size])
    order = stable_order(flat) if return_index or return_inverse else None
    ordered = flat.apply(Sorted) if order is None else taken_in_range(flat, 0, order)
    is_start = _starts_a_run(ordered, equal_nan)
    results = [compressed(ordered, 0, is_start)]
    if order is not None and return_index:
        results.append(compressed(order, 0, is_start))
    if order is not None and return_inverse:
        runs = is_start.cast(I64).apply(CumSum) - 1
        results.append(
            x.builder.fill(0, I64, (length,)).apply(Scatter, runs, order).reshape(x.shape)
        )
    if return_counts:
        starts = true_positions(is_start)
        results.append(narrowed(starts.pad_last(1, length), 0, 1, starts.shape[0]) - starts)
    arrays = tuple(TracedArray.new(each, scalar=False) for each in results)
    return arrays if len(arrays) > 1 else arrays[0]
