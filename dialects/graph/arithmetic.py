"""Common arithmetic, built from the primitives."""

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.builder import Operand, Tensor
from fusec.dialects.graph.composites import Flip
from fusec.dialects.graph.movement import Pad
from fusec.dialects.graph.moves import narrowed, replaced


def clipped(x: Tensor, low: Operand | None, high: Operand | None) -> Tensor:
    """Returns x, clamped to the bounds that are given. Each has one element."""
    for op_class, bound in ((ew.Maximum, low), (ew.Minimum, high)):
        x = x if bound is None else x.apply(op_class, x.like(bound).reshape(()))
    return x


def truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Returns the quotient of two integers, rounded towards 0."""
    return (a - a.apply(ew.Fmod, b) if a.dtype.kind == "i" else a).apply(ew.FloorDiv, b)


def accumulated(
    op_class: type[reductions.Scan], x: Tensor, axis: int, exclusive: bool, reverse: bool
) -> Tensor:
    """Returns a scan, which may leave each element out of its own result, or start from the end."""
    y = x.apply(Flip, axes=(axis,)) if reverse else x
    if exclusive:
        zeros = (0,) * x.rank
        neutral = op_class.reducer.identity(x.dtype)
        y = y.apply(Pad, neutral, before=replaced(zeros, axis, 1), after=zeros)
        y = narrowed(y, axis, 0, x.shape[axis])
    y = y.apply(op_class, axis=axis)
    return y.apply(Flip, axes=(axis,)) if reverse else y
