"""Reads the ops around a value as formulas in that value, each in its normal form."""

import math
import operator
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import reductions
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Mean
from fusec.dialects.graph.movement import Broadcast, Reshape
from fusec.dialects.graph.sources import Fill, Source
from fusec.dialects.index import Expr, Index, product
from fusec.dialects.placement import is_plain
from fusec.dialects.tensors import spec_of
from fusec.transforms.constants import is_constant, value_of
from fusec.transforms.patterns import users
from fusec.transforms.raising.polynomials import Atoms, NoNormalForm, Polynomial

MOST_OPS = 32
"""The most ops in a composite's expansion, so that the search from each op takes constant time."""

REDUCTIONS = (Mean, reductions.Sum, reductions.Max)
_FUNCTIONS = (ew.Sqrt, ew.Exp, ew.Log, ew.Erf, ew.Tanh)
_ARITHMETIC: dict[type[Operation], Callable[..., Polynomial]] = {
    ew.Add: operator.add,
    ew.Sub: operator.sub,
    ew.Mul: operator.mul,
    ew.Div: operator.truediv,
    ew.Neg: lambda x: x * -1,
    **dict.fromkeys((ew.Cast, Broadcast, Reshape), lambda x: x),
}
_READABLE = frozenset([*_ARITHMETIC, *_FUNCTIONS, *REDUCTIONS, ew.Pow])


def number_in(value: SSAValue) -> float | None:
    """Returns the value of a constant that has a single element, or the same one throughout."""
    if isinstance(op := value.owner, Fill):
        return op.number
    return (
        float(value_of(value).item()) if spec_of(value).size == 1 and is_constant(value) else None
    )


def ancestors(op: Operation) -> Iterator[SSAValue]:
    """Yields the values that the op could be a formula in, nearest first."""
    found = [*op.operands]
    for value in found:
        yield value
        if type(source := value.owner) in _READABLE and len(found) < MOST_OPS:
            assert isinstance(source, Operation)
            found += [x for x in source.operands if x not in found]


def _power(base: Polynomial, exponent: float | None) -> Polynomial:
    if exponent is None or abs(exponent) not in (0.5, 1, 2, 3):
        raise NoNormalForm
    factors = [base.apply(ew.Sqrt)] if abs(exponent) == 0.5 else [base] * int(abs(exponent))
    power = math.prod(factors[1:], start=factors[0])
    return power if exponent > 0 else power.inverse()


class Formulas:
    """The values of a block that depend only on x, on numbers, and on weights along `axes`.

    They have x's shape, or one element for each row along `axes`. A cast between x's type and the
    type that it is worked in is passed over, as a composite rounds only once.
    """

    def __init__(self, x: SSAValue, axes: tuple[int, ...], block: Block | None) -> None:
        self.spec, self.axes, self._atoms = spec_of(x), axes, Atoms()
        self.x = self._atoms.atom(x)
        self.forms = {x: self.x}
        """The normal form of each value, with operands before their readers."""
        self.weights: dict[SSAValue, Polynomial] = {}
        self._source = x
        self._per_row = tuple(1 if a in axes else n for a, n in enumerate(self.spec.shape))
        pending = deque(users(x))
        while pending and len(self.forms) <= MOST_OPS:
            op = pending.popleft()
            if type(op) in _READABLE and op.parent is block and op.results[0] not in self.forms:
                assert isinstance(op, GraphOp)
                with suppress(NoNormalForm):
                    self.forms[op.result] = self._form_of(op)
                    pending += users(op.result)

    def sum(self, terms: Polynomial) -> Polynomial:
        return terms.apply(reductions.Sum)

    def mean(self, terms: Polynomial) -> Polynomial:
        return self.sum(terms) / self._size(product(self.spec.shape[a] for a in self.axes))

    def backward_slice(self, value: SSAValue) -> list[GraphOp]:
        """Returns the ops between x and one of the formulas, readers first."""
        needed, ops = {value}, []
        for each in reversed(self.forms):
            if each in needed and each is not self._source:
                assert isinstance(each.owner, GraphOp)
                ops.append(each.owner)
                needed.update(each.owner.operands)
        return ops

    def _size(self, size: Index) -> Polynomial:
        return self._atoms.atom(size) if isinstance(size, Expr) else self._atoms.constant(size)

    def _form_of(self, op: GraphOp) -> Polynomial:
        dtype = self.spec.dtype
        if not (is_plain(op) and op.spec.dtype in (dtype, dtype.working) and self._fits(op)):
            raise NoNormalForm
        if isinstance(op, ew.Pow):
            return _power(self._operand(op.operands[0]), number_in(op.operands[1]))
        operands = [*map(self._operand, op.operands)]
        if isinstance(op, Mean):
            return self.mean(*operands)
        if type(op) in _ARITHMETIC:
            return _ARITHMETIC[type(op)](*operands)
        return operands[0].apply(type(op))

    def _fits(self, op: GraphOp) -> bool:
        """Returns whether each element of the op's result stays in the row that it came from."""
        if isinstance(op, REDUCTIONS):
            is_whole = op.operand_specs[0].shape == self.spec.shape
            return is_whole and tuple(sorted(op.reduced_axes)) == self.axes
        if isinstance(op, Reshape):  # It may put back the axes that a reduction dropped.
            return isinstance(op.operands[0].owner, REDUCTIONS) and op.spec.shape == self._per_row
        ranks = {spec_of(x).rank for x in op.operands if x in self.forms}
        return ranks == {self.spec.rank} and op.spec.shape in (self.spec.shape, self._per_row)

    def _operand(self, value: SSAValue) -> Polynomial:
        if value in self.forms:
            return self.forms[value]
        if (number := number_in(value)) is not None and math.isfinite(number):
            is_exact = float(number).is_integer() or abs(math.frexp(number)[0]) == 0.5
            ulp = 2.0 ** (1 - spec_of(value).dtype.precision)
            return self._atoms.constant(number, 0 if is_exact else ulp)
        source = value
        while isinstance(op := source.owner, ew.Cast | Reshape) and source not in self.forms:
            source = op.operands[0]
        if isinstance(op, Fill) and isinstance(op.value, Expr):
            return self._size(op.value)
        if source in self.forms or not isinstance(op, Source | Block) or not self._is_row(value):
            raise NoNormalForm
        return self.weights.setdefault(value, self._atoms.atom(value))

    def _is_row(self, value: SSAValue) -> bool:
        shape, rank = spec_of(value).shape, self.spec.rank
        row = tuple(n if a in self.axes else 1 for a, n in enumerate(self.spec.shape))
        return bool(self.axes) and (*(1,) * (rank - len(shape)), *shape) == row
