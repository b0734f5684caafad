"""LU with partial pivoting, Cholesky's factorization, and what they solve, as loops on tensors.

    +--+--+-----+    A large matrix is taken a block of columns at a time. A loop factors the
    |  |  |  S  |    *panel* P, transposed so that its columns are contiguous. S is found by
    |  |P +-----+    substitution, a *strip* of columns at a time: a strip's row fills the
    |  |  |  M  |    registers, and the threads share the strips. M takes one matrix product.
    +--+--+-----+

No block is inverted. Only the order of each element's sum differs from the textbook's, so the
backward error has the same bound. Each solver takes one matrix, and `for_each` maps it over a
stack. A check fails, with the message `BREAKDOWN`, wherever LAPACK might raise or give no number.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fusec.dialects.dtypes import I64
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import flow
from fusec.dialects.graph.accumulations import Check
from fusec.dialects.graph.builder import Tensor, select
from fusec.dialects.graph.complex_arithmetic import Parts, reciprocal
from fusec.dialects.graph.composites import ArgMax, MatMul
from fusec.dialects.graph.loops import scan
from fusec.dialects.graph.movement import Gather, Pad, UpdateSlice
from fusec.dialects.graph.moves import (
    above_diagonal,
    narrowed,
    picked,
    replaced,
    swapped,
    triangle,
    updated,
)
from fusec.dialects.graph.reductions import Prod
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, ceildiv, minimum, product

BREAKDOWN = "a matrix is nearly singular, not positive definite or not finite"
SMALLEST_PIVOT = 2.0**-40
"""The share of its terms below which a pivot might be 0 if they were added in another order."""
Span = tuple[Index, Index]


def _part(x: Tensor, rows: Span, columns: Span) -> Tensor:
    return x.slice((rows[0], columns[0]), (rows[1] - rows[0], columns[1] - columns[0]))


def _element(x: Tensor, row: Index, column: Index) -> Tensor:
    return x.slice((row, column), (1, 1))


def _put(x: Tensor, row: Index, column: Index, part: Tensor) -> Tensor:
    return x.apply(UpdateSlice, part, start=(row, column))


def _diagonal(x: Tensor) -> Tensor:
    at = x.builder.iota(x.shape[0])
    return x.apply(Gather, at, at, clamp=True)


def _conjugate(x: Tensor) -> Tensor:
    return Parts.of(x).conjugate.joined() if x.dtype.is_complex else x


def _magnitude(x: Tensor) -> Tensor:
    """Returns the size by which LAPACK compares pivots, which needs no square root."""
    if not x.dtype.is_complex:
        return abs(x)
    re, im = Parts.of(x)
    return abs(re) + abs(im)


def _over(x: Tensor, pivot: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return x / pivot
    if pivot.dtype.is_complex:
        return x * reciprocal(Parts.of(pivot)).joined()
    return Parts.of(x).scaled(1 / pivot).joined()


def _less_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Returns `total - a * b`, by nothing but multiply-adds."""
    if not total.dtype.is_complex:
        return (-a).apply(ew.Fma, b, total)
    (p, q), (r, s), (re, im) = map(Parts.of, (a, b, total))
    re, im = _less_product(re, p, r), _less_product(im, p, s)
    return Parts(q.apply(ew.Fma, s, re), _less_product(im, q, r)).joined()


def _require(is_sound: Tensor) -> None:
    (~is_sound).apply(Check, message=BREAKDOWN)


def _in_blocks(n: Index, block: int, states: Sequence[Tensor], body: flow.Body) -> list[Tensor]:
    """Replaces the states with `body(first, end, *states)`, for each block of a range."""

    def step(i: Index, *carried: Tensor) -> Sequence[Tensor]:
        return body(i * block, minimum(i * block + block, n), *carried)

    return flow.for_loop(states[0].builder, ceildiv(n, block), states, step)


def _in_strips(
    x: Tensor, axis: int, width: int | None, function: Callable[[Tensor], Tensor]
) -> Tensor:
    """Applies a function that treats each position along the axis by itself."""
    if width is None:
        return function(x)

    def step(i: Index, y: Tensor) -> list[Tensor]:
        return [updated(y, axis, i * width, function(narrowed(y, axis, i * width, width)))]

    count = ceildiv(length := x.shape[axis], width)
    padded = x.apply(Pad, 0, before=(0, 0), after=replaced((0, 0), axis, count * width - length))
    return narrowed(flow.for_loop(x.builder, count, [padded], step)[0], axis, 0, length)


@dataclass(frozen=True)
class Solvers:
    """The algorithms, with the choices that affect only their speed and the order of their sums."""

    block: int | None = None
    """The columns of a panel, or None if the whole matrix is one."""
    strip: int | None = None
    """The columns of a strip of a blocked matrix."""
    side_strip: int | None = None
    """The columns of a strip of a right side, or None if all of it is one."""
    is_unrolled: bool = False
    """True for no loops and no positions from data, so that a stack can go across the lanes."""

    def _loop(self, count: Index, states: Sequence[Tensor], body: flow.Body) -> Sequence[Tensor]:
        if not self.is_unrolled:
            return flow.for_loop(states[0].builder, count, states, body)
        assert isinstance(count, int)
        for i in range(count):
            states = body(i, *states)
        return states

    def _exchanged(self, x: Tensor, axis: int, i: Index, other: Tensor) -> Tensor:
        """Returns x with row or column `i` exchanged for the `other`, which does not precede it."""
        ours, length = narrowed(x, axis, i, 1), x.shape[axis]
        if not self.is_unrolled:
            j = minimum(flow.size_from(other), length - 1)
            return updated(updated(x, axis, j, ours), axis, i, narrowed(x, axis, j, 1))

        def candidate(k: Index, so_far: Tensor) -> list[Tensor]:
            return [select(other.equals(i + 1 + k), narrowed(x, axis, i + 1 + k, 1), so_far)]

        (theirs,), at = self._loop(length - i - 1, [ours], candidate), x.positions(axis, I64)
        return select(at.equals(i), theirs, select(at.equals(other), ours, x))

    def _pivoted(self, x: Tensor, pivots: Tensor, first: Index = 0) -> Tensor:
        def step(i: Index, x: Tensor) -> list[Tensor]:
            return [self._exchanged(x, 0, first + i, narrowed(pivots, 0, i, 1))]

        return self._loop(pivots.shape[0], [x], step)[0]

    def _substituted(
        self, t: Tensor, x: Tensor, is_upper: bool = False, is_unit: bool = False
    ) -> Tensor:
        """Returns the solution of a triangular system. It reads only that triangle of `t`."""
        n = x.shape[0]

        def row(i: Index, x: Tensor) -> list[Tensor]:
            j, first = (n - 1 - i, n - i) if is_upper else (i, 0)

            def term(k: Index, total: Tensor) -> list[Tensor]:
                known = narrowed(x, 0, first + k, 1)
                return [_less_product(total, _element(t, j, first + k), known)]

            (total,) = self._loop(i, [narrowed(x, 0, j, 1)], term)
            return [updated(x, 0, j, total if is_unit else _over(total, _element(t, j, j)))]

        return self._loop(n, [x], row)[0]

    def _cholesky_corner(self, a: Tensor) -> Tensor:
        n = a.shape[0]

        def column(j: Index, p: Tensor) -> list[Tensor]:
            weights = swapped(_conjugate(_part(p, (0, j), (j, j + 1))))
            rest = _part(p, (j, j + 1), (j, n)) - weights.apply(MatMul, _part(p, (0, j), (j, n)))
            root = Parts.of(_element(rest, 0, 0)).re.sqrt()
            is_first = rest.positions(1, I64).equals(0)
            return [_put(p, j, j, select(is_first, root.cast(a.dtype), _over(rest, root)))]

        (p,) = self._loop(n, [swapped(a)], column)
        return triangle(swapped(p), 0, is_upper=False)

    def cholesky(self, a: Tensor) -> list[Tensor]:
        """Returns the lower factor. It reads the lower triangle, and the diagonal's real part."""
        n = a.shape[0]

        def columns(first: Index, end: Index, lower: Tensor) -> list[Tensor]:
            left, width = _part(lower, (first, n), (0, first)), end - first
            known = left.apply(MatMul, swapped(_conjugate(_part(lower, (first, end), (0, first)))))
            panel = _part(a, (first, n), (first, end)) - known
            corner = self._cholesky_corner(narrowed(panel, 0, 0, width))
            below, solved = (
                narrowed(panel, 0, width, n - end),
                partial(self._substituted, _conjugate(corner)),
            )
            below = _in_strips(below, 0, self.strip, lambda x: swapped(solved(swapped(x))))
            return [_put(_put(lower, first, first, corner), end, first, below)]

        if self.block is None:
            lower = self._cholesky_corner(a)
        else:
            (lower,) = _in_blocks(n, self.block, [a.builder.fill(0, a.dtype, a.shape)], columns)
        # Whatever is not finite reaches the diagonal of its row.
        root, given = (Parts.of(_diagonal(x)).re for x in (lower, a))
        _require(root * root > given * SMALLEST_PIVOT)
        return [lower]

    def _lu_panel(self, a: Tensor) -> list[Tensor]:
        height, width = a.shape

        def column(j: Index, p: Tensor, pivots: Tensor) -> list[Tensor]:
            own, below, later = (j, j + 1), (j + 1, height), (j + 1, width)
            sizes = _magnitude(_part(p, own, (j, height)))
            best = sizes.apply(ArgMax, axes=(1,), keepdims=False) + j
            p = self._exchanged(p, 1, j, best)
            p = _put(p, j, j + 1, _over(_part(p, own, below), _element(p, j, j)))
            # Without a copy, one part of a complex update would have to wait in a temporary.
            weights = _part(p, later, own).apply(Copy, order=(0, 1))
            rest = _less_product(_part(p, later, below), weights, _part(p, own, below))
            return [_put(p, j + 1, j + 1, rest), updated(pivots, 0, j, best)]

        p, pivots = self._loop(width, [swapped(a), a.builder.fill(0, I64, (width,))], column)
        return [swapped(p), pivots]

    def lu(self, a: Tensor) -> list[Tensor]:
        """Returns both factors in one matrix, and the row that each was exchanged for."""
        n = a.shape[0]

        def columns(first: Index, end: Index, x: Tensor, pivots: Tensor) -> list[Tensor]:
            own, later = (first, end), (end, n)
            panel, rows = self._lu_panel(_part(x, (first, n), own))
            x = _put(self._pivoted(x, rows := rows + first, first), first, first, panel)
            solved = partial(self._substituted, narrowed(panel, 0, 0, end - first), is_unit=True)
            x = _put(x, first, end, _in_strips(_part(x, own, later), 1, self.strip, solved))
            rest = _part(x, later, later) - _part(x, later, own).apply(MatMul, _part(x, own, later))
            return [_put(x, end, end, rest), updated(pivots, 0, first, rows)]

        if self.block is None:
            factors, pivots = self._lu_panel(a)
        else:
            factors, pivots = _in_blocks(n, self.block, [a, a.builder.fill(0, I64, (n,))], columns)
        # Each element of the factors is in the terms of some pivot, so this finds NaN and inf too.
        sizes, own = _magnitude(factors), _magnitude(_diagonal(factors))
        terms = select(above_diagonal(sizes) < 0, sizes * swapped(sizes), 0).sum([1])
        _require(own > (terms + own) * SMALLEST_PIVOT)
        return [factors, pivots]

    def solve(self, a: Tensor, b: Tensor) -> list[Tensor]:
        """Returns the x for which `a @ x` is the matrix b."""
        factors, pivots = self.lu(a)

        def solved(x: Tensor) -> Tensor:
            x = self._substituted(factors, self._pivoted(x, pivots), is_unit=True)
            x = self._substituted(factors, x, is_upper=True)
            # Whatever is not finite reaches the row that is found last.
            _require(_magnitude(narrowed(x, 0, 0, 1)) < math.inf)
            return x

        return [_in_strips(b, 1, self.side_strip, solved)]

    def signed_log_determinant(self, a: Tensor) -> list[Tensor]:
        """Returns the determinant's sign, and the logarithm of its absolute value."""
        factors, pivots = self.lu(a)
        diagonal = _diagonal(factors)
        signs = _over(diagonal, sizes := abs(diagonal))
        signs = select(pivots.equals(pivots.positions(0, I64)), signs, -signs)
        return [signs.reduce(Prod, [0], keepdims=False), sizes.apply(ew.Log).sum([0])]


def for_each(function: flow.Body, *stacks: Tensor) -> list[Tensor]:
    """Maps a function of matrices over the leading axes, which all the stacks have alike."""
    if not (leading := stacks[0].shape[:-2]):
        return list(function(*stacks))
    flat = [x.reshape((product(leading), *x.shape[-2:])) for x in stacks]
    results = scan(
        flat[0].builder, product(leading), [], lambda i: function(*(picked(x, 0, i) for x in flat))
    )
    return [x.reshape((*leading, *x.shape[1:])) for x in results]
