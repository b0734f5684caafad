"""Restates a `host.gemm` in the column-major terms of BLAS and cuBLAS.

A row-major matrix is its own transpose in those terms, so `c = a @ b` is asked for as
`c' = b' @ a'`. Everything is counted in elements. Sizes may be integers or a plan's registers, so
nothing here branches on one, and an axis that is not needed stays with an extent of 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from xdsl.ir import SSAValue

from fusec.dialects import host
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index
from fusec.dialects.tensors import dense_strides, spec_of
from fusec.runtime.bytecode import all_of, any_of, at_least, choose, equal

LARGEST_INT = (1 << 31) - 1
Size: TypeAlias = Any
"""An int, or a register if the sizes that were given are."""


class Axis(NamedTuple):
    """A loop, and the strides along it of the first operand, the second and the result."""

    extent: Size
    steps: tuple[Size, ...]


class Matrix(NamedTuple):
    is_transposed: Size
    leading: Size

    @property
    def steps(self) -> tuple[Size, Size]:
        """The stride from one row to the next, and that from one column to the next."""
        is_transposed, leading = self
        return choose(is_transposed, leading, 1), choose(is_transposed, 1, leading)


class Gemm(NamedTuple):
    """A batched product of a `rows` by `depth` matrix and a `depth` by `columns` one."""

    dtype: DType
    rows: Axis
    columns: Axis
    depth: Size
    batch: tuple[Axis, ...]
    first: Matrix
    second: Matrix
    result_leading: Size


def _is_column_major(rows: Size, row_step: Size, columns: Size, column_step: Size) -> Size:
    is_dense = any_of(equal(rows, 1), equal(row_step, 1))
    return all_of(is_dense, any_of(equal(columns, 1), at_least(column_step, rows)))


def _matrix(rows: Size, row_step: Size, columns: Size, column_step: Size) -> tuple[Size, Matrix]:
    """Returns whether BLAS can read the matrix, and if so how it is stored."""
    is_plain = _is_column_major(rows, row_step, columns, column_step)
    fits = any_of(is_plain, _is_column_major(columns, column_step, rows, row_step))
    plain, transposed = (
        choose(equal(columns, 1), rows, column_step),
        choose(equal(rows, 1), columns, row_step),
    )
    return fits, Matrix(1 - is_plain, choose(is_plain, plain, transposed))


def choose_axis(condition: Size, then: Axis, otherwise: Axis) -> Axis:
    pairs = zip(then.steps, otherwise.steps, strict=True)
    steps = tuple(choose(condition, *pair) for pair in pairs)
    return Axis(choose(condition, then.extent, otherwise.extent), steps)


def _joined(outer: Axis, inner: Axis) -> tuple[Size, Axis]:
    """Returns whether every tensor walks the two as one axis, and that axis."""
    pairs = zip(outer.steps, inner.steps, strict=True)
    follows = all_of(*(equal(step, inner.extent * within) for step, within in pairs))
    joined = Axis(outer.extent * inner.extent, inner.steps)
    is_single = equal(inner.extent, 1)
    return any_of(is_single, equal(outer.extent, 1), follows), choose_axis(is_single, outer, joined)


def _unless(condition: Size, axis: Axis) -> Axis:
    """Returns the axis, with an extent of 1 if the condition holds."""
    return axis._replace(extent=choose(condition, 1, axis.extent))


def operands_of(op: host.Gemm, size: Callable[[Index], Size]) -> list[tuple[SSAValue, Size]]:
    """Returns the first operand, the second and the result, each with its first byte's offset."""
    a, b, c = op.operands
    a_at, b_at = (size(at) * spec_of(c).dtype.numpy.itemsize for at in op.offsets)
    return [(b, b_at), (a, a_at), (c, 0)]


def gemm_of(op: host.Gemm, size: Callable[[Index], Size]) -> Gemm:
    *shape, depth = map(size, op.sizes)
    a, b, c = ([*map(size, each)] for each in (*op.strides, dense_strides(op.sizes[:-1])))
    batch = [Axis(n, (b[i], a[i], c[i])) for i, n in enumerate(shape[:-2])]
    rows, columns = Axis(shape[-1], (b[-1], 0, 1)), Axis(shape[-2], (0, a[-2], c[-2]))
    for n in range(1, len(batch)):
        joins, joined = _joined(batch[n - 1], batch[n])
        batch[n - 1 : n + 1] = _unless(joins, batch[n - 1]), choose_axis(joins, joined, batch[n])

    if batch:  # Many matrices times one are one taller product.
        joins, taller = _joined(batch[-1], columns)
        fits, _ = _matrix(depth, a[-1], taller.extent, taller.steps[1])
        is_shared, is_short = equal(taller.steps[0], 0), at_least(LARGEST_INT, taller.extent)
        joins = all_of(joins, fits, is_shared, is_short)
        batch[-1], columns = _unless(joins, batch[-1]), choose_axis(joins, taller, columns)

    # Lines that overlap, as sliding windows do, are multiplied one by one.
    fits, _ = _matrix(rows.extent, rows.steps[0], depth, b[-2])
    batch, rows = [*batch, _unless(fits, rows)], _unless(1 - fits, rows)
    fits, _ = _matrix(depth, a[-1], columns.extent, columns.steps[1])
    batch, columns = [*batch, _unless(fits, columns)], _unless(1 - fits, columns)
    _, first = _matrix(rows.extent, rows.steps[0], depth, b[-2])
    _, second = _matrix(depth, a[-1], columns.extent, columns.steps[1])
    needed = tuple(axis for axis in batch if axis.extent != 1)
    return Gemm(
        spec_of(op.operands[2]).dtype, rows, columns, depth, needed, first, second, shape[-1]
    )


def split_batch(gemm: Gemm) -> tuple[Axis, list[Axis]]:
    """Returns the longest batch axis that runs forwards, for a strided call, and the others."""
    kept, others = Axis(1, (0, 0, 0)), []
    for axis in gemm.batch:
        is_forward = all_of(*(at_least(step, 0) for step in axis.steps))
        is_better = all_of(is_forward, at_least(axis.extent, kept.extent))
        others.append(choose_axis(is_better, kept, axis))
        kept = choose_axis(is_better, axis, kept)
    return kept, [axis for axis in others if axis.extent != 1]
