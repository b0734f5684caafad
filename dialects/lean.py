"""An xDSL operation whose commonest steps run in C, which takes a third off a large compile.

xDSL hashes ops and values, indexes operands and answers `isinstance` in Python. The classes here
mean the same. They rely on how an operation stores its operands, so xDSL's version is pinned.
"""

from abc import ABCMeta
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import (
    Attribute,
    Block,
    Operation,
    OpOperands,
    OpResult,
    Region,
    SSAValue,
    SSAValues,
    Use,
)

_NOWHERE = UnknownLoc()


class _WithoutVirtualSubclasses(ABCMeta):
    __instancecheck__ = type.__instancecheck__


class _Result(OpResult):
    __hash__ = object.__hash__
    if not TYPE_CHECKING:
        __eq__ = object.__eq__
        type = property(attrgetter("_type"))
        owner = property(attrgetter("op"))


class _Values(SSAValues[Any]):
    if not TYPE_CHECKING:
        __getitem__ = tuple.__getitem__


class _Operands(_Values):
    """The operands when they were asked for. Setting one changes the op, and not this tuple."""

    op: Operation

    def __setitem__(self, position: int, value: SSAValue) -> None:
        OpOperands(self.op)[position] = value
        _store_operands(self.op, self.op._operands)


def _store_operands(op: Operation, values: Iterable[SSAValue]) -> None:
    op._operands = operands = _Operands(values)
    operands.op = op


def _set_operands(op: Operation, values: Iterable[SSAValue]) -> None:
    for value, use in zip(op._operands, op._operand_uses, strict=False):
        value.remove_use(use)
    _store_operands(op, values)
    uses = []
    for position, value in enumerate(op._operands):
        value.add_use(use := Use(op, position))
        uses.append(use)
    op._operand_uses = tuple(uses)


class LeanOperation(Operation, metaclass=_WithoutVirtualSubclasses):
    __hash__ = object.__hash__
    if not TYPE_CHECKING:
        __eq__ = object.__eq__
        operands = property(attrgetter("_operands"), _set_operands)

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
        op = cls.__new__(cls)
        _set_operands(op, operands)
        op.set_result_types(result_types)
        op.properties, op.attributes = dict(properties), dict(attributes)
        op.location = _NOWHERE if location is None else location
        if successors:
            op.successors = successors
        for region in regions:
            op.add_region(region)
        return op

    def set_result_types(self, types: Iterable[Attribute]) -> None:
        """Replaces the results, which must have no uses."""
        self.results = _Values([_Result(type_, self, n) for n, type_ in enumerate(types)])

    def walk(self, *, reverse: bool = False, region_first: bool = False) -> Iterator[Operation]:
        if not self.regions:
            return iter((self,))
        return super().walk(reverse=reverse, region_first=region_first)
