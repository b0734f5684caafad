"""Follows one element of a value back through the inlined ops to the tensors that it reads.

Fusion walks to learn the reads, and lowering to emit them, so the two cannot disagree.
"""

from collections.abc import Container, Sequence
from typing import Generic, TypeVar

from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import I32, I64, DType
from fusec.dialects.graph.accumulations import ScatterAdd
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.elementwise import Elementwise
from fusec.dialects.graph.movement import Gather, Indexing, Movement, View
from fusec.dialects.graph.scatters import AssignAt
from fusec.dialects.graph.sources import Fill, Iota
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, Indices, calls, substitute, variable
from fusec.dialects.ranges import Conditions, Extents, is_nonnegative, simplify, undecided
from fusec.dialects.tensors import broadcast_index, spec_of

T = TypeVar("T")


class ElementWalker(Generic[T]):
    """Walks one element's backward slice, and leaves what each step does to a subclass.

    `when` lists the conditions under which an element is wanted, and its index is in range.
    """

    def __init__(self, inlined: Container[Operation], extents: Extents, prefix: str) -> None:
        self.inlined = inlined
        self.extents = dict(extents)
        self.prefix = prefix
        self.known: dict[tuple[SSAValue, Indices, Conditions], T] = {}

    def load(self, tensor: SSAValue, index: Indices, when: Conditions) -> T:
        raise NotImplementedError

    def number(self, value: Index | float, dtype: DType) -> T:
        raise NotImplementedError

    def apply(self, op: Elementwise | Contract, operands: Sequence[T]) -> T:
        raise NotImplementedError

    def choose(self, conditions: Conditions, if_true: T, if_false: T) -> T:
        raise NotImplementedError

    def bind(self, op: Indexing, name: str, position: T, when: Conditions) -> None:
        """Checks a gathered position against `extents[name]`, and gives it that name."""
        raise NotImplementedError

    def element(self, value: SSAValue, index: Indices, when: Conditions = ()) -> T:
        key = value, index, when
        if key not in self.known:
            op = value.owner
            if spec_of(value).size == 0:
                self.known[key] = self.number(0, spec_of(value).dtype)
            elif isinstance(op, GraphOp) and op in self.inlined:
                self.known[key] = self.compute(op, index, when)
            else:
                self.known[key] = self.load(value, index, when)
        return self.known[key]

    def compute(self, op: GraphOp, index: Indices, when: Conditions = ()) -> T:
        if isinstance(op, (Elementwise, Contract)):
            operands = [self._broadcast_element(x, index, when) for x in op.operands]
            counters = op.counters(index) if isinstance(op, Contract) else ()
            return self.apply(op, [*operands, *(self.number(n, I32) for n in counters)])
        if isinstance(op, View):
            at = op.source(index)
            if any(map(calls, at)):
                at = tuple([simplify(each, self.extents) for each in at])
            return self.element(op.operands[0], at, when)
        if isinstance(op, Movement):
            return self._moved(op, index, when)
        if isinstance(op, Gather):
            return self._gathered(op, index, when)
        if isinstance(op, Copy):
            return self.element(op.operands[0], index, when)
        assert isinstance(op, Fill | Iota)
        return self.number(op.value if isinstance(op, Fill) else index[op.axis], op.spec.dtype)

    def _broadcast_element(self, value: SSAValue, index: Indices, when: Conditions) -> T:
        return self.element(value, broadcast_index(index, spec_of(value).shape), when)

    def _moved(self, op: Movement, index: Indices, when: Conditions) -> T:
        branches: list[tuple[Conditions, T]] = []
        for piece in op.pieces(index):
            operand = op.operands[piece.operand]
            conditions = undecided(piece.conditions, self.extents)
            if conditions is None or spec_of(operand).size == 0:
                continue
            at = tuple(simplify(each, self.extents) for each in piece.at)
            narrowed = tuple(dict.fromkeys(when + conditions))
            branches.append((conditions, self.element(operand, at, narrowed)))
            if not conditions:
                break
        result = branches.pop()[1] if branches else self.number(0, op.spec.dtype)
        for conditions, branch in reversed(branches):
            result = self.choose(conditions, branch, result)
        return result

    def _gathered(self, op: Gather, index: Indices, when: Conditions) -> T:
        table, *pickers = op.operands
        shape = spec_of(table).shape
        split = len(index) - (len(shape) - len(pickers))
        picked: list[Index] = []
        for picker, size in zip(pickers, shape, strict=False):
            counted = self._counted(picker, index[:split], size)
            picked.append(
                self.picked(op, picker, index[:split], size, when) if counted is None else counted
            )
        return self.element(table, (*picked, *index[split:]), when)

    def picked(
        self, op: Indexing, positions: SSAValue, index: Indices, size: Index, when: Conditions = ()
    ) -> Index:
        """Returns a name for the element of `positions` at this index, after its bounds check."""
        position = self._broadcast_element(positions, index, when)
        name = f"{self.prefix}.{len(self.extents)}"
        self.extents[name] = size
        self.bind(op, name, position, when)
        return variable(name)

    def scattered(self, op: ScatterAdd | AssignAt, index: Indices) -> Indices:
        """Returns the index that this element of a scatter's updates goes to."""
        if isinstance(op, ScatterAdd):
            return self.picked(op, op.operands[1], index[:1], op.length), *index[1:]
        pairs = zip(op.operands[2:], op.operand_specs[0].shape[op.batch :], strict=False)
        picked = (self.picked(op, x, index[: op.batch + 1], n) for x, n in pairs)
        return op.destination((*index[: op.batch], *picked, *index[op.batch + 1 :]))

    def _counted(self, positions: SSAValue, index: Indices, size: Index) -> Index | None:
        """Returns the position as an index, if it is an iota that cannot go out of range."""
        index = broadcast_index(index, spec_of(positions).shape)
        while isinstance(op := positions.owner, View) and op in self.inlined:
            positions, index = op.operands[0], op.source(index)
        if not isinstance(op, Iota) or op not in self.inlined or op.spec.dtype is not I64:
            return None
        fits = is_nonnegative(size - op.spec.shape[op.axis], {})
        return simplify(index[op.axis], self.extents) if fits else None


class ReadFinder(ElementWalker[None]):
    """Lists the distinct elements that are loaded."""

    def __init__(self, inlined: Container[Operation], extents: Extents, prefix: str) -> None:
        super().__init__(inlined, extents, prefix)
        self.reads: dict[tuple[SSAValue, Indices], None] = {}
        self.checks_bounds = False
        self.follows: dict[str, Index] = {}
        """For each gathered position, the sum of the loops along which it changes."""

    def picked(
        self, op: Indexing, positions: SSAValue, index: Indices, size: Index, when: Conditions = ()
    ) -> Index:
        name = super().picked(op, positions, index, size, when)
        if isinstance(op, Gather):
            at = sum(broadcast_index(index, spec_of(positions).shape))
            self.follows[str(name)] = substitute(at, self.follows)
        return name

    def load(self, tensor: SSAValue, index: Indices, when: Conditions) -> None:
        self.reads[tensor, index] = None

    def number(self, value: Index | float, dtype: DType) -> None:
        pass

    def apply(self, op: Elementwise | Contract, operands: Sequence[None]) -> None:
        pass

    def choose(self, conditions: Conditions, if_true: None, if_false: None) -> None:
        pass

    def bind(self, op: Indexing, name: str, position: None, when: Conditions) -> None:
        self.checks_bounds |= op.is_checked
