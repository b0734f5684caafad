"""Emits a plan's guards, which bind the sizes and test whether the plan suits the arguments."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from fusec._private.numpy import WRITEABLE_FLAG
from fusec.dialects.dtypes import DType
from fusec.dialects.index import Index, Indices, coefficient, names, terms
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.tensors import Spec
from fusec.runtime.arguments import solutions
from fusec.runtime.bytecode import (
    OVERFLOWED,
    Assembler,
    Evaluator,
    Number,
    Opcode,
    Register,
    floordiv,
    maximum,
    minimum,
)


class Flag(IntEnum):
    SCALAR = 1
    SWAPPED = 2
    WRITEABLE = WRITEABLE_FLAG


class Convention(NamedTuple):
    """How a library's arrays state their element type, and the unit of their strides."""

    type_of: Callable[[int, DType], int]
    """A function of an argument's position and element type, which gives the word to expect."""
    counts_bytes: bool

    def unit(self, dtype: DType) -> int:
        """Returns the stride of elements that follow each other."""
        return dtype.numpy.itemsize if self.counts_bytes else 1


NUMPY = Convention(lambda _, dtype: id(dtype.numpy.type), counts_bytes=True)


def split_constraint(constraint: Index) -> tuple[Index, int]:
    """Returns `value, least` for `value >= least`, since adding the constant might overflow."""
    constant = terms(constraint).get((), 0)
    if -constant > MAX_INTEGER:
        return 0, 1
    return constraint - constant, max(-constant, OVERFLOWED + 1)


class Matcher:
    """Emits the guards. A call that fails one, or overflows in one, goes on to the next plan."""

    def __init__(self, code: Assembler, specs: Sequence[Spec], convention: Convention) -> None:
        self.code, self.specs, self.convention = code, specs, convention
        self.size = Evaluator({})
        self.addresses = [code.variable() for _ in specs]
        types = (convention.type_of(n, x.dtype) for n, x in enumerate(specs))
        rows = zip(self.addresses, types, (spec.rank for spec in specs), strict=True)
        code.emit(Opcode.MATCH_TYPES, *(operand for row in rows for operand in row))
        self._axes = [(n, axis) for n, spec in enumerate(specs) for axis in range(spec.rank)]
        sizes = [size for spec in specs for size in spec.shape]
        self._solve(sizes, lambda n, axis: code.define(Opcode.READ_EXTENT, n, axis))
        code.emit(Opcode.MATCH_SHAPES, *map(self.size, sizes))

    def _solve(self, declared: Sequence[Index], read: Callable[[int, int], Number]) -> None:
        for name, position, slope, offset in solutions(declared, self.size.names):
            actual = read(*self._axes[position])
            self.size.names[name] = floordiv(actual - self.size(offset), self.size(slope))

    def match_layouts(self, strides: Sequence[Indices], assigned: Collection[int]) -> None:
        """Guards the strides and flags, and binds the names that only the strides have."""
        units = [self.convention.unit(spec.dtype) for spec in self.specs]
        steps = [step if self._has_own_gap(step) else 0 for each in strides for step in each]
        self._solve(
            steps, lambda n, axis: self.code.define(Opcode.READ_STRIDE, n, axis) // units[n]
        )
        operands: list[Number] = []
        for n, each in enumerate(strides):
            operands += [Flag.WRITEABLE * (n in assigned), *(self.size(x) * units[n] for x in each)]
        self.code.emit(Opcode.MATCH_LAYOUTS, *operands)

    def _has_own_gap(self, stride: Index) -> bool:
        """Returns whether the stride is the one from which some gap should be read.

        Slower axes have multiples of that gap, but one with a single element has any stride.
        """
        gaps = names(stride).difference(self.size.names)
        return any(coefficient(stride, gap) in (1, -1) for gap in gaps)

    def require(self, constraints: Iterable[Index]) -> None:
        """Guards that each constraint is at least 0."""
        bounds: dict[Index, int] = {}
        for value, least in map(split_constraint, constraints):
            bounds[value] = max(least, bounds.get(value, least))
        operands: list[Number] = []
        for index in sorted(bounds, key=str, reverse=True):
            if index not in bounds:
                continue  # It is the negation of an earlier one, and gave that its upper bound.
            least, most = bounds.pop(index), -bounds.pop(-index, -MAX_INTEGER)
            if isinstance(number := self.size(index), Register):
                number.bound = min(number.bound, max(abs(least), abs(most)))
            if isinstance(number, Register) or not least <= number <= most:
                operands += number, least, most
        if operands:
            self.code.emit(Opcode.MATCH_BOUNDS, *operands)

    def require_at_least(self, value: Number, least: int) -> None:
        if isinstance(value, Register) or value < least:
            self.code.emit(Opcode.GUARD, value, least, 0)

    def test_overlap(self, strides: Mapping[int, Indices], written: Collection[int]) -> Number:
        """Returns whether an argument that is written may overlap another that has `strides`."""
        positions = [n for n in strides if 0 not in self.specs[n].shape]
        operands: list[Number] = []
        for n in sorted(positions, key=lambda n: n not in written):
            low: Number = 0
            high: Number = 1
            for size, step in zip(self.specs[n].shape, strides[n], strict=True):
                reach = (self.size(size) - 1) * self.size(step)
                low, high = low + minimum(reach, 0), high + maximum(reach, 0)
            itemsize = self.specs[n].dtype.numpy.itemsize
            operands += n, low * itemsize, high * itemsize
        record: Any = np.full(1 + 2 * len(positions), OVERFLOWED, np.int64)
        record[0] = 0
        self.code.kept.append(record)
        spans = self.code.variable(self.code.reserve(2 * len(positions)))
        count = len(set(positions).intersection(written))
        return self.code.define(Opcode.TEST_OVERLAP, spans, record.ctypes.data, count, *operands)
