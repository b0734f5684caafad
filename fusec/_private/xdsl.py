"""What fusec needs of xDSL's internals. xDSL's version is pinned for their sake.

xDSL hashes ops and values, indexes operands and answers `isinstance` in Python. `LeanOperation`
means the same, but takes those steps in C, which takes a third off a large compile. The parser and
the pattern driver at the end give public hooks for steps that xDSL keeps private.
"""

from abc import ABCMeta
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self, TypeVar

from xdsl.dialects.builtin import IntegerType, LocationAttr, UnknownLoc
from xdsl.ir import (
    Attribute,
    Block,
    Data,
    Operation,
    OpOperands,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
    Use,
)
from xdsl.parser import Parser
from xdsl.pattern_rewriter import PatternRewriteWalker

TYPE_FIELD = "_type"
"""The field in which every value keeps its type. It is quicker to read than the property."""
_NOWHERE = UnknownLoc()
OpT = TypeVar("OpT", bound=Operation)
DataT = TypeVar("DataT", bound=Data[Any])


class _WithoutVirtualSubclasses(ABCMeta):
    __instancecheck__ = type.__instancecheck__


class _Result(OpResult):
    __hash__ = object.__hash__
    if not TYPE_CHECKING:
        __eq__ = object.__eq__
        type = property(attrgetter("_type"))
        owner = property(attrgetter("op"))

    def erase(self, safe_erase: bool = True) -> None:
        if self.first_use is not None:
            super().erase(safe_erase)


class _Values(SSAValues[Any]):
    if not TYPE_CHECKING:
        __getitem__ = tuple.__getitem__


class _Operands(_Values):
    """Holds the operands as they were when asked for. Setting one changes only the op."""

    op: Operation

    def __setitem__(self, position: int, value: SSAValue) -> None:
        OpOperands(self.op)[position] = value
        _store_operands(self.op, self.op._operands)


def _store_operands(op: Operation, values: Iterable[SSAValue]) -> None:
    op._operands = operands = _Operands(values)
    operands.op = op


def _set_operands(op: Operation, values: Iterable[SSAValue]) -> None:
    if op._operand_uses:
        for value, use in zip(op._operands, op._operand_uses, strict=False):
            value.remove_use(use)
    op._operands = operands = _Operands(values)
    operands.op = op
    uses: list[Use] = []
    for value in operands:
        value.add_use(use := Use(op, len(uses)))
        uses.append(use)
    op._operand_uses = tuple(uses)


def _results(op: Operation, types: Sequence[Attribute]) -> _Values:
    if len(types) == 1:
        return _Values((_Result(types[0], op, 0),))
    return _Values([_Result(type_, op, n) for n, type_ in enumerate(types)])


def new_op(
    kind: type[OpT],
    operands: Sequence[SSAValue],
    types: Sequence[Attribute],
    properties: Mapping[str, Attribute] = {},
) -> OpT:
    """Creates an op of any class as `create` does, but gives no property its default."""
    op = kind.__new__(kind)
    _set_operands(op, operands)
    if not isinstance(op, LeanOperation):
        op._operands = SSAValues(operands)  # xDSL asks a slice of them for its types.
    op.results = _results(op, types)
    op.properties, op.attributes, op.location = {**properties}, {}, _NOWHERE
    return op


def append(block: Block, op: Operation) -> None:
    """Adds an op as `add_op` does. It must be in no block, and must not hold this one."""
    if (last := block._last_op) is None:
        block._first_op = op
    else:
        last._next_op, op._prev_op = op, last
    op.parent, block._last_op = block, op


def walk(root: Operation) -> Iterator[Operation]:
    """Yields what `root.walk()` does, without making a generator for every op."""
    yield root
    for region in root.regions:
        block = region._first_block
        while block is not None:
            following = block._first_op
            while (op := following) is not None:
                following = op._next_op
                if op.regions:
                    yield from walk(op)
                else:
                    yield op
            block = block._next_block


def blocks_in(root: Operation) -> list[Block]:
    return [block for op in walk(root) for region in op.regions for block in region.blocks]


class LeanOperation(Operation, metaclass=_WithoutVirtualSubclasses):
    __hash__ = object.__hash__
    if not TYPE_CHECKING:
        __eq__ = object.__eq__
        operands = property(attrgetter("_operands"), _set_operands)
        next_op = property(attrgetter("_next_op"))
        prev_op = property(attrgetter("_prev_op"))

    @classmethod
    def create(
        cls,
        *,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        properties: Mapping[str, Attribute] = {},
        attributes: Mapping[str, Attribute] = {},
        location: LocationAttr | None = None,
        successors: Sequence[Block] = (),
        regions: Sequence[Region] = (),
    ) -> Self:
        op = new_op(cls, operands, result_types, properties)
        if attributes:
            op.attributes.update(attributes)
        if location is not None:
            op.location = location
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        return op

    def set_result_types(self, types: Iterable[Attribute]) -> None:
        """Replaces the results, which must have no uses."""
        self.results = _results(self, [*types])

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if not self.regions:
            return iter((self,))
        if reverse or region_first:
            return super().walk(reverse=reverse, region_first=region_first)
        return walk(self)


def new_data(kind: type[DataT], value: object) -> DataT:
    """Creates a `Data` attribute without xDSL's checks."""
    attribute = kind.__new__(kind)
    attribute.__dict__["data"] = value
    return attribute


class CheckingParser(Parser):
    """A parser whose subclasses can refuse text that would be costly to build."""

    def check_alias(self, start: int) -> None:
        """Is called once the definition of an alias, from `start` on, has been read."""

    def check_dense_shape(self, shape: Sequence[int]) -> None:
        """Is called before the elements of a dense constant are built."""

    def check_integer_width(self, bits: int) -> None:
        """Is called for each integer type."""

    def _parse_alias_def(self) -> None:
        start = self.pos
        super()._parse_alias_def()  # type: ignore[no-untyped-call]
        self.check_alias(start)

    def _parse_dense_literal_type(self) -> Any:
        type_ = super()._parse_dense_literal_type()
        self.check_dense_shape(type_.get_shape())
        return type_

    def _parse_optional_integer_or_float_type(self) -> Any:
        type_ = super()._parse_optional_integer_or_float_type()
        if isinstance(type_, IntegerType):
            self.check_integer_width(type_.bitwidth)
        return type_


class SelectiveWalker(PatternRewriteWalker):
    """xDSL's pattern driver, with each sweep starting from only the ops that a subclass picks."""

    def is_candidate(self, op: Operation) -> bool:
        """Returns whether a sweep should offer the op to the pattern."""
        raise NotImplementedError

    def _populate_worklist(self, op: Operation | Region | Block) -> None:
        assert isinstance(op, Region) and op.parent is not None
        # The list is a stack, so what is pushed last is visited first.
        ops = op.walk(region_first=True) if self.walk_reverse else [*walk(op.parent)][:0:-1]
        for each in filter(self.is_candidate, ops):
            self._worklist.push(each)
