"""Softmax and its kin."""

from collections.abc import Callable
from functools import partial

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import ArgMax
from fusec.dialects.index import product
from fusec.dialects.nn.softmax import LogSoftmax, Softmax
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import axis_of, converts
from fusec.transforms.patterns import producer


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """ONNX wants results near 0 to be accurate."""
    return x.apply(LogSoftmax, axis=axis, precise=True)


_ROW_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": lambda x, axis: x.apply(Softmax, axis=axis),
    "LogSoftmax": _log_softmax,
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
    """`(x - max(x)) - log(sum(exp(x - max(x))))` is the standard's body for LogSoftmax.

    The standard holds it to the op's accuracy. Op by op it has less, so this is no identity.
    """
    log, shift = producer(subtrahend, ew.Log), producer(shifted, ew.Sub)
    total = log and producer(log.operands[0], reductions.Sum)
    exp = total and producer(total.operands[0], ew.Exp)
    top = shift and producer(shift.operands[1], reductions.Max)
    if not (shift and total and exp and top and total.keepdims and top.keepdims):
        return None
    if exp.operands[0] is not shifted.value or top.operands[0] is not shift.operands[0]:
        return None
    if top.reduced_axes != total.reduced_axes or len(top.reduced_axes) != 1:
        return None
    return _log_softmax(Tensor(shifted.builder, shift.operands[0]), *top.reduced_axes)


@converts("Sub")
def subtract(c: Context, a: Tensor, b: Tensor) -> Tensor:
    return _inlined_log_softmax(a, b) or c.apply(ew.Sub, a, b)
