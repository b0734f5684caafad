"""Softmax, log-softmax and hardmax."""

from collections.abc import Callable
from functools import partial

from fusec.dialects.dtypes import I64
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import ArgMax
from fusec.dialects.index import product
from fusec.dialects.nn.softmax import LogSoftmax, Softmax
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.registry import axis_of, converts

_ROW_FUNCTIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "Softmax": lambda x, axis: x.apply(Softmax, axis=axis),
    # ONNX wants results near 0 to be accurate.
    "LogSoftmax": lambda x, axis: x.apply(LogSoftmax, axis=axis, precise=True),
    "Hardmax": lambda x, axis: x.positions(axis, I64).equals(x.reduce(ArgMax, [axis], True)),
}


def along_axis(name: str, c: Context, x: Tensor, *, axis: int | None = None) -> Tensor:
    """Applies a function to each row. Before opset 13, a row is all the axes from `axis` on."""
    is_old = c.opset < 13
    axis = axis_of(x, (1 if is_old else -1) if axis is None else axis)
    rows = x.reshape((*x.shape[:axis], product(x.shape[axis:]))) if is_old else x
    if name == "Hardmax":  # An empty row has no greatest element.
        y = _ROW_FUNCTIONS[name](c.nonempty(rows, axis), axis).slice([0] * rows.rank, rows.shape)
    else:
        y = _ROW_FUNCTIONS[name](rows, axis)
    return y.cast(x.dtype).reshape(x.shape)


for _name in _ROW_FUNCTIONS:
    converts(_name)(partial(along_axis, _name))
