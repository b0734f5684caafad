"""Products of tensors of any rank, by the rules of NumPy's `matmul` and `einsum`.

Einstein summation becomes matrix products where it has any, and else products and sums.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from fusec.dialects.dtypes import BOOL, I64
from fusec.dialects.errors import FusecValueError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.composites import MatMul
from fusec.dialects.graph.contraction_order import Group, contraction_order
from fusec.dialects.graph.movement import Gather
from fusec.dialects.index import product
from fusec.dialects.solver import Solver


def matmul(a: Tensor, b: Tensor, sizes: Solver) -> Tensor:
    """Returns NumPy's `matmul`. A vector is a row on the left and a column on the right."""
    if min(a.rank, b.rank) == 0:
        raise FusecValueError(f"cannot multiply {a.spec} by {b.spec}: each needs an axis")
    left = a.reshape((1, *a.shape)) if a.rank == 1 else a
    right = b.reshape((*b.shape, 1)) if b.rank == 1 else b
    sizes.unify(left.shape[-1], right.shape[-2])
    sizes.align(left.shape[:-2], right.shape[:-2])
    y = left.apply(MatMul, right)
    return y.reshape((*y.shape[:-2], *a.shape[-2:-1], *right.shape[-1:][: b.rank - 1]))


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    """Returns the labels of a term's axes.

    Those of an ellipsis are -1, -2 and so on, from the right.
    """
    before, dots, after = term.partition("...")
    return [*before, *(str(n) for n in range(-ellipsis_rank, 0) if dots), *after]


def _spread(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    """Returns the operand with an axis for every label in `order`."""
    x = x.transpose([labels.index(label) for label in order if label in labels])
    sizes = iter(x.shape)
    return x.reshape([next(sizes) if label in labels else 1 for label in order])


def _diagonal(x: Tensor, labels: list[str], sizes: Solver) -> tuple[Tensor, list[str]]:
    """Returns the diagonal over any repeated labels, and its distinct labels."""
    distinct = list(dict.fromkeys(labels))
    if distinct == labels:
        return x, labels
    lines = [x.positions(axis, I64).reshape([size]) for axis, size in enumerate(x.shape)]
    for line, label in zip(lines, labels, strict=True):
        first = lines[labels.index(label)]
        sizes.align(first.shape, line.shape)
        if first.shape != line.shape:
            raise FusecValueError(
                f"the axes of {x.spec} that are labelled '{label}' differ in length"
            )
    positions = (_spread(line, [a], distinct) for line, a in zip(lines, labels, strict=True))
    return x.apply(Gather, *positions, clamp=x.spec.size != 0), distinct


def _multiplied(
    left: Tensor, right: Tensor, order: list[str], needed: Collection[str], kept: list[str]
) -> tuple[Tensor, list[str]]:
    """Returns the product of two tensors with an axis for each label in `order`, and its labels.

    If it is a matrix product, the labels that both have and nothing else needs are summed.
    """
    sizes = {a: (m, n) for a, m, n in zip(order, left.shape, right.shape, strict=True)}
    depth = [a for a in order if a not in needed and 1 not in sizes[a]]
    # In the result's order, so that it seldom has to be transposed.
    rest = [a for a in dict.fromkeys([*kept, *order]) if a in sizes and a not in depth]
    rows = [a for a in rest if sizes[a][0] != 1 and sizes[a][1] == 1]
    columns = [a for a in rest if sizes[a][0] == 1 and sizes[a][1] != 1]
    if not depth or not (rows or columns) or left.dtype is BOOL:
        return left * right, order
    if rows and columns and rest.index(rows[-1]) > rest.index(columns[-1]):
        left, right, rows, columns = right, left, columns, rows
    # Further rows join the batch, along which the right side broadcasts: they need no reshape.
    batch = [a for a in rest if a not in rows and a not in columns] + rows[:-1]

    def matrices(x: Tensor, down: list[str], across: list[str]) -> Tensor:
        wanted = [*batch, *down, *across]
        own = dict(zip(order, x.shape, strict=True))
        x = x.transpose([order.index(a) for a in dict.fromkeys([*wanted, *order])])
        sides = (product(own[a] for a in labels) for labels in (down, across))
        return x.reshape((*(own[a] for a in batch), *sides))

    y = matrices(left, rows[-1:], depth).apply(MatMul, matrices(right, depth, columns))
    free = [*rows[-1:], *columns]
    return y.reshape((*y.shape[:-2], *(product(sizes[a]) for a in free))), [*batch, *free]


def _summed(x: Tensor, labels: list[str], needed: Collection[str]) -> tuple[Tensor, list[str]]:
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return x.sum(axes) if axes else x, [label for label in labels if label in needed]


def einsum(
    subscripts: str, operands: Sequence[Tensor], sizes: Solver, is_guarded: bool = False
) -> Tensor:
    """Returns NumPy's `einsum`, in the `contraction_order` for the example sizes."""
    written, arrow, output = subscripts.replace(" ", "").partition("->")
    terms: list[tuple[Tensor, list[str]]] = []
    for term, x in zip(written.split(","), operands, strict=True):
        labels = _labels(term, x.rank - len(term.replace("...", "")))
        if len(labels) != x.rank:
            raise FusecValueError(f"the subscripts '{term}' must name each of {x.rank} axes")
        terms.append(_diagonal(x.widen(), labels, sizes))
    if not arrow:
        counts = Counter(filter(str.isalpha, written))
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    ellipsis_rank = max(sum(not label.isalpha() for label in labels) for _, labels in terms)
    kept = _labels(output, ellipsis_rank)

    for label in dict.fromkeys(label for _, labels in terms for label in labels):
        sizes.align(*((x.shape[labels.index(label)],) for x, labels in terms if label in labels))
    lengths = [dict(zip(labels, x.shape, strict=True)) for x, labels in terms]

    def needed_after(group: Group) -> set[str]:
        return {*kept}.union(*(each for n, each in enumerate(lengths) if n not in group))

    # Summing a label as soon as no other term has it keeps the products small.
    singles = [frozenset([n]) for n in range(len(terms))]
    made = {
        one: _summed(*term, needed_after(one)) for one, term in zip(singles, terms, strict=True)
    }
    for first, second in contraction_order(lengths, kept, sizes, is_guarded):
        (left, have), (right, labels) = made.pop(first), made.pop(second)
        order, needed = list(dict.fromkeys(have + labels)), needed_after(first | second)
        left, right = _spread(left, have, order), _spread(right, labels, order)
        made[first | second] = _summed(*_multiplied(left, right, order, needed, kept), needed)
    ((result, have),) = made.values()
    return result.transpose([have.index(label) for label in kept]).cast(operands[0].dtype)
