"""A `host.gemm` for concrete sizes, in the column-major terms of BLAS and cuBLAS.

A row-major matrix is its own transpose in those terms, so `c = a @ b` is asked for as
`c' = b' @ a'`. Everything is counted in elements.
"""

from collections.abc import Callable
from typing import NamedTuple

from xdsl.ir import SSAValue

from fusec.dialects import host
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index
from fusec.dialects.tensors import dense_strides, spec_of

LARGEST_INT = (1 << 31) - 1


class Axis(NamedTuple):
    """How far the first operand, the second and the result each move in a step along it."""

    extent: int
    steps: tuple[int, int, int]


class Matrix(NamedTuple):
    is_transposed: bool
    leading: int

    @property
    def steps(self) -> tuple[int, int]:
        """From one row to the next, and from one column to the next."""
        return (self.leading, 1) if self.is_transposed else (1, self.leading)


class Gemm(NamedTuple):
    """For each point of `batch`, a `rows` by `depth` matrix times a `depth` by `columns` one."""

    dtype: DType
    rows: Axis
    columns: Axis
    depth: int
    batch: tuple[Axis, ...]
    first: Matrix
    second: Matrix
    result_leading: int


def _matrix(rows: int, row_step: int, columns: int, column_step: int) -> Matrix | None:
    if (rows == 1 or row_step == 1) and (columns == 1 or column_step >= rows):
        return Matrix(False, rows if columns == 1 else column_step)
    if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
        return Matrix(True, columns if rows == 1 else row_step)
    return None


def _joined(outer: Axis, inner: Axis) -> Axis | None:
    """The two as one axis, if every tensor walks them as one."""
    if inner.extent == 1:
        return outer
    follows = outer.steps == tuple(inner.extent * step for step in inner.steps)
    return Axis(outer.extent * inner.extent, inner.steps) if follows else None


def _coalesced(axes: list[Axis]) -> list[Axis]:
    found: list[Axis] = []
    for axis in (each for each in axes if each.extent != 1):
        joined = _joined(found[-1], axis) if found else None
        found[len(found) - (joined is not None) :] = [joined or axis]
    return found


def operands_of(op: host.Gemm, size: Callable[[Index], int]) -> list[tuple[SSAValue, int]]:
    """The first operand, the second and the result, each with the byte at which it starts."""
    a, b, c = op.operands
    a_at, b_at = (size(at) * spec_of(c).dtype.numpy.itemsize for at in op.offsets)
    return [(b, b_at), (a, a_at), (c, 0)]


def gemm_of(op: host.Gemm, size: Callable[[Index], int]) -> Gemm:
    *shape, depth = map(size, op.sizes)
    a, b = ([*map(size, strides)] for strides in op.strides)
    c = [*map(size, dense_strides(tuple(shape)))]
    batch = _coalesced([Axis(n, (b[i], a[i], c[i])) for i, n in enumerate(shape[:-2])])
    rows, columns = Axis(shape[-1], (b[-1], 0, 1)), Axis(shape[-2], (0, a[-2], c[-2]))

    # Many matrices times one are one taller product.
    taller = _joined(batch[-1], columns) if batch and batch[-1].steps[0] == 0 else None
    if (
        taller is not None
        and taller.extent <= LARGEST_INT
        and _matrix(depth, a[-1], taller.extent, taller.steps[1]) is not None
    ):
        batch, columns = batch[:-1], taller

    # Lines that overlap, as sliding windows do, are multiplied one by one.
    if _matrix(rows.extent, rows.steps[0], depth, b[-2]) is None:
        batch, rows = [*batch, rows], rows._replace(extent=1)
    if _matrix(depth, a[-1], columns.extent, columns.steps[1]) is None:
        batch, columns = [*batch, columns], columns._replace(extent=1)
    first = _matrix(rows.extent, rows.steps[0], depth, b[-2])
    second = _matrix(depth, a[-1], columns.extent, columns.steps[1])
    assert first is not None and second is not None
    dtype = spec_of(op.operands[2]).dtype
    return Gemm(dtype, rows, columns, depth, tuple(batch), first, second, shape[-1])


def split_batch(gemm: Gemm) -> tuple[Gemm, list[tuple[int, ...]]]:
    """A product whose batch is one forward axis, and where each call's tensors start, in bytes."""
    forward = [axis for axis in gemm.batch if min(axis.steps) >= 0]
    kept = max(forward, default=Axis(1, (0, 0, 0)))
    starts: list[tuple[int, ...]] = [(0, 0, 0)]
    for axis in (each for each in gemm.batch if each is not kept):
        steps = [step * gemm.dtype.numpy.itemsize for step in axis.steps]
        starts = [
            tuple(at + position * step for at, step in zip(start, steps, strict=True))
            for start in starts
            for position in range(axis.extent)
        ]
    return gemm._replace(batch=(kept,)), starts
