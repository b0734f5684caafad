"""The bytecode of plans, and its assembler.

Instructions work on a frame of 64-bit registers, in which constants have the negative numbers.
Arithmetic is written with Python's operators on `Number`s. Each value is computed once, directly
after its last operand is defined, so whatever does not change in a loop stays outside it. That is
safe because arithmetic never traps: an overflow gives OVERFLOWED, which spreads until it is used.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum, auto
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from fusec.dialects.dtypes import Array
from fusec.dialects.index import ON_INTEGERS, Index, calls, terms
from fusec.dialects.limits import MAX_INTEGER

OVERFLOWED = -MAX_INTEGER - 1
WORD_BYTES = 8


class Opcode(IntEnum):
    """The operation of an instruction.

    An arithmetic instruction is the opcode and `result, left, right`. Any other is the opcode, its
    length in words, and the operands that `cpu/interpreter.py` names.
    """

    ADD = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    SHIFT = auto()
    MINIMUM = auto()
    MAXIMUM = auto()
    EQUAL = auto()

    MOVE = auto()
    LOCATE = auto()
    LOAD_BYTE = auto()
    LOAD_WORD = auto()
    GUARD = auto()
    JUMP_UNLESS_LESS = auto()
    STEP = auto()
    REPEAT = auto()
    RETURN = auto()

    MATCH_TYPES = auto()
    READ_EXTENT = auto()
    READ_STRIDE = auto()
    MATCH_SHAPES = auto()
    MATCH_LAYOUTS = auto()
    MATCH_BOUNDS = auto()
    TEST_OVERLAP = auto()

    ALLOCATE = auto()
    ADOPT = auto()
    MARK = auto()
    COLLECT = auto()
    RESERVE_SCRATCH = auto()
    NEW_RESULT = auto()
    CLEAR = auto()
    COPY = auto()

    COUNT_THREADS = auto()
    LAUNCH = auto()
    LAUNCH_ON_GPU = auto()
    OBSERVE = auto()
    BEGIN_WRITES = auto()
    CALL_PYTHON = auto()
    CALL_METHOD = auto()
    CALL_ON_WORDS = auto()
    CALL_DRIVER = auto()
    CALL_NATIVE = auto()


_FOLDS: dict[Opcode, Callable[[int, int], int]] = {
    Opcode.ADD: operator.add,
    Opcode.MULTIPLY: operator.mul,
    Opcode.DIVIDE: ON_INTEGERS["floordiv"],
    Opcode.MINIMUM: min,
    Opcode.MAXIMUM: max,
    Opcode.EQUAL: lambda a, b: int(a == b),
}


class Register:
    """A word of the frame. `chunk` is the place in the code from which it has its value."""

    __slots__ = ("assembler", "bound", "chunk", "number")

    def __init__(self, assembler: Assembler, number: int, chunk: int) -> None:
        self.assembler, self.number, self.chunk = assembler, number, chunk
        self.bound: float = math.inf
        """The most that its magnitude can be, once the plan's guards have passed."""

    def __add__(self, other: Number) -> Number:
        if other == OVERFLOWED:  # As in the end of a slice that runs backwards.
            return self + -MAX_INTEGER + -1
        return self if other == 0 else self.assembler.compute(Opcode.ADD, self, other)

    def __mul__(self, other: Number) -> Number:
        if other == 0 or other == 1:
            return self if other == 1 else 0
        return self.assembler.compute(Opcode.MULTIPLY, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Number:
        return self * -1

    def __sub__(self, other: Number) -> Number:
        return 0 if other is self else self + -other

    def __rsub__(self, other: Number) -> Number:
        return -self + other

    def __floordiv__(self, other: Number) -> Number:
        if isinstance(other, int) and 0 < other <= MAX_INTEGER and other.bit_count() == 1:
            bits = other.bit_length() - 1
            return self.assembler.compute(Opcode.SHIFT, self, bits) if bits else self
        return _apply(Opcode.DIVIDE, self, other)

    def __bool__(self) -> bool:
        raise TypeError("a Register has no value yet; use choose()")


Number: TypeAlias = int | Register
"""A constant or a register. Code on these can compute an int now, or emit a plan's code."""


def _bound(value: Number) -> float:
    bound = value.bound if isinstance(value, Register) else abs(value)
    return bound if bound <= MAX_INTEGER else math.inf


def may_overflow(value: Number) -> bool:
    """Returns whether the value may be OVERFLOWED, even after the plan's guards have passed."""
    return _bound(value) == math.inf


def _bound_of_result(opcode: Opcode, left: Number, right: Number) -> float:
    if may_overflow(left) or may_overflow(right):
        return math.inf
    if opcode in (Opcode.ADD, Opcode.MULTIPLY):
        return _FOLDS[opcode](int(_bound(left)), int(_bound(right)))
    return max(_bound(left), _bound(right), 1)


def _apply(opcode: Opcode, left: Number, right: Number) -> Number:
    if isinstance(left, Register):
        return left.assembler.compute(opcode, left, right)
    if isinstance(right, Register):
        return right.assembler.compute(opcode, left, right)
    return _FOLDS[opcode](left, right)


def floordiv(left: Number, right: Number) -> Number:
    """Returns the quotient, rounded down, or 0 if the divisor is 0."""
    return left // right if isinstance(left, Register) else _apply(Opcode.DIVIDE, left, right)


def minimum(left: Number, right: Number) -> Number:
    return left if left is right else _apply(Opcode.MINIMUM, left, right)


def maximum(left: Number, right: Number) -> Number:
    return left if left is right else _apply(Opcode.MAXIMUM, left, right)


def equal(left: Number, right: Number) -> Number:
    """Returns 1 if the two are equal, and else 0."""
    return 1 if left is right else _apply(Opcode.EQUAL, left, right)


def all_of(*conditions: Number) -> Number:
    return product(conditions)


def any_of(*conditions: Number) -> Number:
    return 1 if 1 in conditions else reduce(maximum, [x for x in conditions if x != 0] or [0])


def at_least(left: Number, right: Number) -> Number:
    return equal(minimum(left, right), right)


def choose(condition: Number, then: Number, otherwise: Number) -> Number:
    if isinstance(condition, int):
        return then if condition else otherwise
    return otherwise + condition * (then - otherwise)


def product(factors: Iterable[Number]) -> Number:
    result: Number = 1
    return reduce(operator.mul, factors, result)


_FUNCTIONS = {"floordiv": floordiv, "min": minimum, "max": maximum}


class Evaluator:
    """Evaluates sizes, given the `Number` that each name stands for."""

    def __init__(self, names: dict[str, Number]) -> None:
        self.names = names
        self.known: dict[object, Any] = {}
        """The values that have been computed from these names, each under its expression."""

    def __call__(self, index: Index) -> Number:
        if isinstance(index, int):
            return index
        if index not in self.known:
            for call in calls(index):
                if call not in self.names:
                    operands = self._polynomial(call.left), self._polynomial(call.right)
                    self.names[call] = _FUNCTIONS[call.function](*operands)
            self.known[index] = self._polynomial(index)
        return self.known[index]  # type: ignore[no-any-return]

    def _polynomial(self, index: Index) -> Number:
        """Returns the sum of the terms. Those with one coefficient share its multiplication."""
        sums: dict[int, Number] = defaultdict(int)
        for monomial, scale in reversed(terms(index).items()):
            sums[scale] += product(map(self.names.__getitem__, monomial))
        return sum(total * scale for scale, total in sums.items())


class Label:
    chunk: int


Operand: TypeAlias = Number | Label


class Assembler:
    """Builds bytecode as a list of chunks: an instruction, then the arithmetic that it enables."""

    def __init__(self) -> None:
        self.kept: list[object] = []
        """The objects whose addresses the code holds."""
        self.variable_count = 0
        self._chunks: list[list[int]] = [[]]
        self._constants: dict[int, int] = {}
        self._values: dict[tuple[Opcode, Number, Number], Register] = {}
        self._jumps: list[tuple[int, int, Label]] = []
        self._floor = 0

    def address_of(self, value: object) -> int:
        self.kept.append(value)
        return id(value)

    def reserve(self, count: int) -> int:
        """Returns the number of the first of some consecutive new registers."""
        self.variable_count += count
        return self.variable_count - count

    def variable(self, number: int | None = None) -> Register:
        """Returns a register, by default a new one, that the next instruction or label defines."""
        return Register(self, self.reserve(1) if number is None else number, len(self._chunks))

    def number_of(self, value: Number) -> int:
        if isinstance(value, Register):
            return value.number
        value = value if OVERFLOWED < value <= MAX_INTEGER else OVERFLOWED
        return self._constants.setdefault(value, -1 - len(self._constants))

    def compute(self, opcode: Opcode, left: Number, right: Number) -> Register:
        if (result := self._values.get(key := (opcode, left, right))) is None:
            chunk = max(self._floor, getattr(left, "chunk", 0), getattr(right, "chunk", 0))
            result = self._values[key] = Register(self, self.reserve(1), chunk)
            result.bound = _bound_of_result(opcode, left, right)
            self._chunks[chunk] += (
                opcode,
                result.number,
                self.number_of(left),
                self.number_of(right),
            )
        return result

    def emit(self, opcode: Opcode, *operands: Operand) -> None:
        words = [opcode, 2 + len(operands)]
        for operand in operands:
            if isinstance(operand, Label):
                self._jumps.append((len(self._chunks), len(words), operand))
            words.append(0 if isinstance(operand, Label) else self.number_of(operand))
        self._chunks.append(words)

    def define(self, opcode: Opcode, *operands: Operand) -> Register:
        """Emits an instruction whose first operand is its result, and returns that."""
        self.emit(opcode, result := self.variable(), *operands)
        return result

    def extend(self, result: Register, operands: Sequence[Number]) -> bool:
        """Appends operands to the instruction that defines `result`, unless one is not yet known.

        It returns whether it did.
        """
        if any(isinstance(x, Register) and x.chunk >= result.chunk for x in operands):
            return False
        words = self._chunks[result.chunk]
        words[words[1] : words[1]] = map(self.number_of, operands)
        words[1] += len(operands)
        return True

    def place(self, label: Label) -> None:
        label.chunk = len(self._chunks)
        self._chunks.append([])

    def stop_hoisting(self) -> None:
        """Keeps later arithmetic from moving above this point, which must be in no branch."""
        self.place(Label())
        self._floor = len(self._chunks) - 1

    def finish(self) -> tuple[Array, Array]:
        """Returns the code, and the constants as they lie below the frame. Jumps are relative."""
        starts = np.cumsum([0, *map(len, self._chunks)])
        code = np.array([word for chunk in self._chunks for word in chunk], np.int64)
        for chunk, position, label in self._jumps:
            code[starts[chunk] + position] = starts[label.chunk] - starts[chunk]
        self._chunks.clear()  # The plan's registers keep their assembler alive.
        self._values.clear()
        return code, np.array([*reversed(self._constants)], np.int64)
