"""Builds the code of one thread, reusing the values and loads that it already has."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any, Self

from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects import loop, simt
from fusec.dialects.dtypes import BOOL
from fusec.dialects.index import Expr, Index, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.ranges import Conditions
from fusec.dialects.reducers import Reducer
from fusec.dialects.scalar import Scalar, ScalarBuilder, value_type, where
from fusec.lowering.lanes import lane
from fusec.targets.cuda.schedule.sizes import KernelSizes

Element = tuple[SSAValue, Index, Conditions]
"""A buffer, an address in it, and the conditions under which it is accessed."""


def open_conditions(*conditions: Index) -> Conditions:
    """Returns the distinct conditions, less those that always hold."""
    return tuple(dict.fromkeys(c for c in conditions if not isinstance(c, int) or c < 0))


class ThreadCode:
    """Appends to a block. `widest` gives the elements of a buffer that one access may move."""

    def __init__(self, block: Block, sizes: KernelSizes, widest: Callable[[SSAValue], int]) -> None:
        self.scalars = ScalarBuilder(block)
        self.sizes = sizes
        self.widest = widest
        self.numbers = count()
        self.known: dict[object, Any] = {}
        self.memory: dict[Element, SSAValue] = {}
        """The elements whose values are in registers."""

    def fresh_name(self) -> Expr:
        return variable(f"k{next(self.numbers)}")

    def enter(self, op: loop.Scope) -> Self:
        """Inserts an op with a body, and returns the builder for that."""
        inside = copy.copy(self)
        inside.scalars = ScalarBuilder(self.scalars.insert(op).body)
        inside.known, inside.memory = dict(self.known), dict(self.memory)
        return inside

    def repeat(self, start: Index, stop: Index, step: Index) -> tuple[Self, Expr]:
        """Inserts a loop, and returns the builder for its body and its induction variable."""
        op = loop.For.make(var=self.fresh_name(), start=start, stop=stop, step=step)
        return self.enter(op), op.var

    def define(self, index: Index) -> Index:
        """Returns a name for an index that is never negative. Equal indices get the same name."""
        if isinstance(index, int) or loop.NAME.accepts(index):
            return index
        if index not in self.known:
            op = self.scalars.insert(loop.Define.make(at=index, var=self.fresh_name()))
            self.known[index] = op.var
        return self.known[index]  # type: ignore[no-any-return]

    def let(self, value: SSAValue) -> Index:
        if value not in self.known:
            self.known[value] = self.scalars.insert(
                loop.Let.make([value], var=self.fresh_name())
            ).var
        return self.known[value]  # type: ignore[no-any-return]

    def compute(self, op: Operation, operands: Sequence[SSAValue], **params: Any) -> SSAValue:
        """Returns the result of a copy of a pure op, reusing an equal copy if there is one."""
        key = op, *operands, *params.values()
        if key not in self.known:
            made = op.create(
                operands=operands,
                result_types=op.result_types,
                properties=dict(op.properties),
                location=op.location,
            )
            if isinstance(made, Op):
                made.set_params(params)
            self.known[key] = self.scalars.insert(made).results[0]
        return self.known[key]  # type: ignore[no-any-return]

    def by_lane(self, when: Conditions, lanes: Sequence[Mapping[str, Index]]) -> list[Conditions]:
        """Returns each lane's conditions. One that changes only between vectors is made uniform."""
        columns = []
        for condition in when:
            values = [substitute(condition, lane) for lane in lanes]
            for least in (values[0], values[-1]):
                is_run = {each - least for each in values} == set(range(len(lanes)))
                if is_run and self.sizes.divides(len(lanes), least):
                    values = [least] * len(lanes)
            columns.append(values)
        return [open_conditions(*(each[n] for each in columns)) for n in range(len(lanes))]

    def holds(self, when: Conditions) -> Scalar:
        if when not in self.known:
            op = loop.Holds.make((), [BOOL.scalar_type], when=when)
            self.known[when] = self.scalars.insert(op).result
        return self.scalars.wrap(self.known[when])

    def neutral(self, reducer: Reducer, like: Scalar) -> Scalar:
        if (key := (reducer, like.dtype)) not in self.known:
            self.known[key] = like.like(reducer.neutral(like.dtype)).value
        return self.scalars.wrap(self.known[key], like.dtype)

    def masked(self, when: Conditions, value: Scalar, otherwise: Scalar) -> Scalar:
        return where(self.holds(when), value, otherwise) if when else value

    def _are_one_access(self, elements: Sequence[Element]) -> bool:
        buffer, first, when = elements[0]
        following = [(buffer, first + step, when) for step in range(len(elements))]
        fits = 1 < len(elements) <= self.widest(buffer) and len(elements).bit_count() == 1
        return fits and list(elements) == following and self.sizes.divides(len(elements), first)

    def load(self, elements: Sequence[Element]) -> list[SSAValue]:
        missing = [each for each in dict.fromkeys(elements) if each not in self.memory]
        width = len(missing) if missing and self._are_one_access(missing) else 1
        for start in range(0, len(missing), width):
            buffer, at, when = missing[start]
            type_ = value_type(loop.element_of(buffer), width)
            op = loop.Load.make([buffer], [type_], at=at + loop.LANE * (width > 1), when=when)
            loaded = self.scalars.wrap(self.scalars.insert(op).result)
            for step, element in enumerate(missing[start : start + width]):
                self.memory[element] = (loaded if width == 1 else lane(loaded, step)).value
        return [self.memory[element] for element in elements]

    def store(self, values: Sequence[SSAValue], elements: Sequence[Element]) -> None:
        if self._are_one_access(elements):
            buffer, at, when = elements[0]
            types = [value_type(loop.element_of(buffer), len(values))]
            joined = simt.Pack.make(values, types)
            values, elements = self.scalars.insert(joined).results, [(buffer, at + loop.LANE, when)]
        for value, (buffer, at, when) in zip(values, elements, strict=True):
            self.scalars.insert(loop.Store.make([value, buffer], at=at, when=when))

    def forget(self, buffers: set[SSAValue], but: dict[Element, SSAValue]) -> None:
        """Forgets buffers that other threads may have written, except the elements in `but`."""
        self.memory = {k: v for k, v in self.memory.items() if k[0] not in buffers} | but
