"""The errors that NumPy raises because of what an array holds, as checks in the graph."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from fusec.dialects.dtypes import F64, I64, DType
from fusec.dialects.errors import FusecIndexError
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.indexing import Indexed
from fusec.dialects.graph.movement import Broadcast, Gather, Reshape, Transpose
from fusec.dialects.graph.positions import from_the_front, is_outside
from fusec.dialects.graph.sources import Constant, Fill, Iota
from fusec.dialects.index import Index, maximum
from fusec.dialects.ranges import is_nonnegative
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.trace import current_trace

_OUTSIDE = "an index is out of bounds for the array that it indexes"
_masks: ContextVar[tuple[Tensor, ...]] = ContextVar("masks", default=())


@contextmanager
def only_where(mask: Tensor) -> Iterator[None]:
    """Limits the checks of an elementwise op to the elements that NumPy would compute."""
    token = _masks.set((*_masks.get(), mask))
    try:
        yield
    finally:
        _masks.reset(token)


def forbid(failed: Tensor, error: type[Exception], message: str) -> None:
    """Makes the call raise that error, at the current line, if any element is true."""
    trace = current_trace()
    for mask in _masks.get():
        trace.shapes.align(failed.shape, mask.shape)
        failed &= mask
    failed.apply(Check, message=message, error=error.__name__)


def refute(failed: Tensor, error: type[Exception], message: str) -> None:
    """Has the plain function make the call if any element is true. It may raise no error."""
    current_trace().may_be_refuted = True
    forbid(failed, error, message)


def forbid_non_finite(x: Tensor) -> None:
    """Adds checks for the errors of converting a float to a Python integer."""
    if x.dtype.is_float:
        forbid(x.apply(ew.IsNan), ValueError, "cannot convert a NaN to an integer")
        forbid(x.apply(ew.IsInf), OverflowError, "cannot convert an infinity to an integer")


def forbid_misfit(x: Tensor, dtype: DType) -> None:
    """Adds checks for the errors of converting numbers to Python integers, and those to `dtype`."""
    forbid_non_finite(x)
    low, high = map(int, dtype.limits)
    if x.dtype.is_float:
        whole = x.cast(F64).apply(ew.Trunc)
        failed = (whole < low) | whole.apply(ew.GreaterEqual, high + 1)
    else:
        failed = (x < max(low, x.dtype.limits[0])) | (x > min(high, x.dtype.limits[1]))
    forbid(failed, OverflowError, f"a number is out of bounds for {dtype.numpy}")


def out_of_bounds(position: int, size: int) -> FusecIndexError:
    return FusecIndexError(f"index {position} is out of bounds for an axis of size {size}")


def _known_extremes(positions: Tensor) -> tuple[Index, Index] | None:
    value = positions.value
    while isinstance(op := value.owner, Reshape | Transpose | Broadcast):
        value = op.operands[0]
    if isinstance(op, Iota) and op.spec.dtype is I64:
        return 0, op.spec.shape[op.axis] - 1
    if isinstance(op, Fill) and op.number is not None:
        return int(op.number), int(op.number)
    known = op.evaluate() if isinstance(op, Constant) else current_trace().constants.get(value)
    return None if known is None else (int(known.min()), int(known.max()))


def require_in_bounds(positions: Tensor, size: Index) -> None:
    """Checks every index, as NumPy does.

    A gather alone checks only those of the elements that are used.
    """
    shapes = current_trace().shapes
    if positions.spec.size == 0:
        return
    if (extremes := _known_extremes(positions)) is None:
        forbid(is_outside(positions, -size, size), IndexError, _OUTSIDE)
        return
    for position, constraint in zip(
        extremes, (extremes[0] + size, size - 1 - extremes[1]), strict=True
    ):
        if is_bound(constraint):
            current_trace().require(maximum(constraint, -positions.spec.size), _OUTSIDE, IndexError)
        elif not shapes.holds(constraint):
            raise out_of_bounds(shapes.example(position), shapes.example(size))


def _from_the_front(table: Tensor, index_arrays: Sequence[Tensor]) -> Iterator[Tensor]:
    for index_array, size in zip(index_arrays, table.shape, strict=False):
        extremes = _known_extremes(index_array)
        if index_array.dtype.kind == "i" and not (extremes and is_nonnegative(extremes[0], {})):
            index_array = from_the_front(index_array, size)
        yield index_array


def gathered(indexed: Indexed) -> Tensor:
    """Returns a gather whose indices `require_in_bounds` has seen, and so are not checked again."""
    table, index_arrays = indexed.table, indexed.positions
    if 0 in table.shape or 0 in indexed.shape:
        return table.apply(Gather, *index_arrays)
    return table.apply(Gather, *_from_the_front(table, index_arrays), clamp=True)
