"""Reductions, scans and selections along axes."""

from collections.abc import Callable, Sequence
from functools import partial

from fusec.dialects.dtypes import F64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.arithmetic import accumulated
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import ArgMax, ArgMin, Flip, Mean
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.selection import TopK
from fusec.dialects.nn.softmax import LogSumExp
from fusec.dialects.tensors import normalize_axes
from fusec.frontends.onnx.context import Context
from fusec.frontends.onnx.ops.elementwise import divide
from fusec.frontends.onnx.ops.registry import Integers, axis_of, converts

Over = Callable[[Tensor, type[GraphOp]], Tensor]
"""A function that applies a reduction over the node's axes."""


def _real(x: Tensor) -> Tensor:
    return x.widen() if x.dtype.is_float else x.cast(F64)


def _mean(c: Context, x: Tensor, over: Over) -> Tensor:
    if x.dtype.is_float:
        return over(x, Mean)
    ones = c.builder.fill(1, x.dtype, x.shape)
    return divide(c, over(x, reductions.Sum), over(ones, reductions.Sum))


def _squares(x: Tensor, over: Over) -> Tensor:
    return over(x * x, reductions.Sum)


_FORMULAS: dict[str, Callable[[Context, Tensor, Over], Tensor]] = {
    "Sum": lambda c, x, over: over(x, reductions.Sum),
    "Prod": lambda c, x, over: over(x, reductions.Prod),
    "Max": lambda c, x, over: over(x, reductions.Max),
    "Min": lambda c, x, over: over(x, reductions.Min),
    "Mean": _mean,
    "L1": lambda c, x, over: over(abs(x), reductions.Sum),
    "L2": lambda c, x, over: _squares(_real(x), over).sqrt(),
    "SumSquare": lambda c, x, over: _squares(x.widen(), over),
    "LogSum": lambda c, x, over: over(_real(x), reductions.Sum).apply(ew.Log),
    "LogSumExp": lambda c, x, over: over(_real(x), LogSumExp),
}


def _reduce(
    name: str,
    c: Context,
    x: Tensor,
    axes: Integers | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    chosen: Sequence[int] = () if axes is None else normalize_axes(c.integers(axes), x.rank)
    if not chosen and not noop_with_empty_axes:
        chosen = range(x.rank)

    def over(terms: Tensor, op_class: type[GraphOp]) -> Tensor:
        # An empty axis gives the neutral value, and one whose length is bound may be empty.
        extra = tuple(int(a in chosen and c.may_be_empty(n)) for a, n in enumerate(x.shape))
        if op_class in (reductions.Max, reductions.Min) and any(extra):
            neutral = x.dtype.limits[op_class is reductions.Min]
            terms = terms.apply(Pad, neutral, before=(0,) * x.rank, after=extra)
        return terms.reduce(op_class, chosen, bool(keepdims)) if chosen else terms

    return _FORMULAS[name](c, x, over).cast(x.dtype)


def _arg_extreme(
    op_class: type[GraphOp],
    c: Context,
    x: Tensor,
    *,
    axis: int = 0,
    keepdims: int = 1,
    select_last_index: int = 0,
) -> Tensor:
    if not select_last_index:
        return x.reduce(op_class, [axis], bool(keepdims))
    from_end = x.apply(Flip, axes=(axis,)).reduce(op_class, [axis], bool(keepdims))
    return from_end.like(x.shape[axis] - 1) - from_end


def _scan(
    op_class: type[reductions.Scan],
    c: Context,
    x: Tensor,
    along: Tensor,
    *,
    exclusive: int = 0,
    reverse: int = 0,
) -> Tensor:
    axis = axis_of(x, c.number(along))
    return accumulated(op_class, x, axis, bool(exclusive), bool(reverse))


for _name in _FORMULAS:
    converts(f"Reduce{_name}")(partial(_reduce, _name))
converts("ArgMax")(partial(_arg_extreme, ArgMax))
converts("ArgMin")(partial(_arg_extreme, ArgMin))
converts("CumSum")(partial(_scan, reductions.CumSum))
converts("CumProd")(partial(_scan, reductions.CumProd))


@converts("TopK")
def top_k(
    c: Context, x: Tensor, k: Tensor | int, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> list[Tensor]:
    (count,), axis = c.indices([k] if isinstance(k, int) else k), axis_of(x, axis)
    return c.builder.results(TopK, x, k=count, axis=axis, largest=bool(largest))
