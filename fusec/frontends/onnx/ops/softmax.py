"""Softmax and its kin."""

from collections.abc import Callable, Sequence
from functools import partial

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.composites import ArgMax
from fusec.dialects.index import product
from fusec.dialects.nn.softmax import Softmax
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.transforms.patterns import producer


def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """The maximum's own 1 is kept out of the sum, as ONNX wants results near 0 to be accurate."""
    if x.spec.size == 0:
        return x
    shifted = x.widen() - x.widen().max(axes, keepdims=True)
    is_top = shifted.equals(0)
    others = select(is_top, 0, shifted.apply(ew.Exp)).sum(axes, keepdims=True)
    ties = is_top.cast(others.dtype).sum(axes, keepdims=True) - 1
    return (shifted - (others + ties).apply(ew.Log1p)).cast(x.dtype)


_ROW_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": lambda x, axis: x.apply(Softmax, axis=axis),
    "LogSoftmax": lambda x, axis: _log_softmax(x, [axis]),
    "Hardmax": lambda x, axis: x.positions(axis, I64).equals(x.reduce(ArgMax, [axis], True)),
}


def along_axis(name: str, c: Context, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Before opset 13, a row is all the axes from `axis` on."""
    is_old = c.opset < 13
    axis = axis_of(x, (1 if is_old else -1) if axis is None else axis)
    rows = x.reshape((*x.shape[:axis], product(x.shape[axis:]))) if is_old else x
    return _ROW_FUNCTIONS[name](rows, axis).cast(x.dtype).reshape(x.shape)


for _name in _ROW_FUNCTIONS:
    converts(_name)(partial(along_axis, _name))


def _inlined_log_softmax(shifted: Tensor, subtrahend: Tensor) -> Tensor | None:
    """`(x - max(x)) - log(sum(exp(x - max(x))))` is the standard's body for LogSoftmax."""
    log, shift = producer(subtrahend, ew.Log), producer(shifted, ew.Sub)
    total = log and producer(log.operands[0], reductions.Sum)
    exp = total and producer(total.operands[0], ew.Exp)
    top = shift and producer(shift.operands[1], reductions.Max)
    if not (shift and total and exp and top and total.keepdims and top.keepdims):
        return None
    if exp.operands[0] is not shifted.value or top.operands[0] is not shift.operands[0]:
        return None
    x = Tensor(shifted.builder, shift.operands[0])
    return _log_softmax(x, top.reduced_axes) if top.reduced_axes == total.reduced_axes else None


@converts("Sub")
def subtract(c: Context, a: Tensor, b: Tensor) -> Tensor:
    return _inlined_log_softmax(a, b) or c.apply(ew.Sub, a, b)
