"""Expands matrix products of complex numbers, and products along axes."""

from itertools import count

from fusec.costs import costs_of
from fusec.dialects.control import bound_in, sizes_in
from fusec.dialects.function import Sizes, function_around
from fusec.dialects.graph import flow
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex import AsComplex
from fusec.dialects.graph.complex_arithmetic import Parts, multiply, multiply_scalars
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.moves import narrowed, picked, stacked, updated
from fusec.dialects.graph.reductions import CumProd, Prod, Sum
from fusec.dialects.index import Index, names, product
from fusec.dialects.placement import placement_of
from fusec.dialects.tensors import spec_of
from fusec.transforms.complex.forms import Expansion, pairs, planes
from fusec.transforms.contractions import FEWEST_COLUMNS, LONGEST_UNWIDENED_SUM


def _merged(x: Tensor, axis: int) -> Tensor:
    """Returns x with an axis, which is counted from the end, and the next one joined."""
    return x.reshape((*x.shape[:axis], product(x.shape[axis:][:2]), *x.shape[axis:][2:]))


class ExpandMatMul(Expansion[MatMul]):
    """A complex product is one real product with four times the multiply-adds, or two plain sums.

    With many rows, A's pairs are read where they lie, and the result comes as pairs:

        [re a, im a] @ [[ re b, im b],   =  [re c, im c]
                        [-im b, re b]]

    With few, and many terms, that matrix would cost too much. B's pairs are then read where they
    lie, by each plane of A, and the four products are combined afterwards.
    """

    root = MatMul

    def expanded(self, op: MatMul, *operands: Tensor) -> list[Tensor]:
        (a, b), sizes, costs = operands, Sizes(function_around(op)), costs_of(op)
        (rows, depth), columns = a.shape[-2:], b.shape[-1]
        is_thin = 1 in (rows, columns) or not sizes.at_least(depth, FEWEST_COLUMNS + 1)
        if is_thin and placement_of(op) != "library":
            return [self._summed(a, b, sizes.at_most(depth, LONGEST_UNWIDENED_SUM))]
        many = costs.rows_to_amortize(costs.shared_level)
        if sizes.at_least(rows, many) or not sizes.at_least(depth, many):
            re, im = planes(b)
            blocks = stacked([pairs(b), stacked([-im, re], b.rank)], b.rank - 1)
            y = _merged(pairs(a), -2).apply(MatMul, _merged(_merged(blocks, -2), -3), **op.stated)
            return [y.reshape((*op.spec.shape, 2)).apply(AsComplex)]
        left = _merged(stacked(planes(a), a.rank - 1), -3)
        y = left.apply(MatMul, _merged(pairs(b), -2), **op.stated)
        y = y.reshape((*op.spec.shape[:-1], 2, columns, 2))
        (rr, ri), (ir, ii) = ([picked(picked(y, -3, p), -1, q) for q in (0, 1)] for p in (0, 1))
        return [Parts(rr - ii, ri + ir).joined()]

    def _summed(self, a: Tensor, b: Tensor, is_plain: bool) -> Tensor:
        left = Parts(*(x.reshape((*x.shape, 1)) for x in planes(a)))
        right = Parts(*(x.reshape((*x.shape[:-2], 1, *x.shape[-2:])) for x in planes(b)))
        terms = multiply(left, right)
        return Parts(*(x.apply(Sum, axes=(-2,), plain=is_plain) for x in terms)).joined()


class ExpandProduct(Expansion[Prod | CumProd]):
    """A product along axes is a loop, since each step needs both parts of the one before."""

    root = (Prod, CumProd)

    def expanded(self, op: Prod | CumProd, *operands: Tensor) -> list[Tensor]:
        (z,), function = operands, function_around(op)
        if z.spec.size == 0:
            return [z.builder.fill(1, z.dtype, op.spec.shape)]
        taken = sizes_in(function) | bound_in(function)
        taken.update(name for x in function.args for name in names(spec_of(x).size))
        z.builder.size_numbers = (n for n in count() if f"_i{n}" not in taken)
        if isinstance(op, CumProd):
            return [self._running(planes(z), op.axis % z.rank).joined()]
        axes = op.reduced_axes
        order = [*axes, *(axis for axis in range(z.rank) if axis not in axes)]
        factors = Parts(
            *(x.transpose(order).reshape((op.count, *op.spec.shape)) for x in planes(z))
        )

        def step(i: Index, *total: Tensor) -> Parts:
            return multiply_scalars(Parts(*total), Parts(*(picked(x, 0, i) for x in factors)))

        one = [z.builder.fill(n, z.dtype.real, op.spec.shape) for n in (1, 0)]
        return [Parts(*flow.for_loop(z.builder, op.count, one, step)).joined()]

    def _running(self, z: Parts, axis: int) -> Parts:
        def step(i: Index, *so_far: Tensor) -> list[Tensor]:
            last, factor = (Parts(*(narrowed(x, axis, at, 1) for x in so_far)) for at in (i, i + 1))
            new = multiply_scalars(last, factor)
            return [updated(x, axis, i + 1, y) for x, y in zip(so_far, new, strict=True)]

        return Parts(*flow.for_loop(z.re.builder, z.re.shape[axis] - 1, z, step))
