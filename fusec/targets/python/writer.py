"""Translates the scalar ops of a kernel to Python statements.

numba widens integer arithmetic to 64 bits, so each result is cast back, which LLVM undoes. A
target's subclass says how memory is reached and how loops are written.
"""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import ClassVar

from xdsl.dialects import arith, memref
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fusec.dialects import dtypes, lanewise, loop
from fusec.dialects.dtypes import BOOL, I64, DType, Number
from fusec.dialects.errors import FusecError
from fusec.dialects.scalar import ScalarBuilder, describe
from fusec.lowering.math.expand import Expansion, expansion_of
from fusec.targets.python.primitives import Kind, Primitive, held_as
from fusec.targets.python.source import FunctionWriter, Source, grouped, type_name

_OPERATORS = {
    **{f"arith.{op}{kind}": sign for op, sign in (("add", "+"), ("sub", "-")) for kind in "if"},
    "arith.mulf": "*",
    "arith.muli": "*",
    "arith.divf": "/",
    "arith.andi": "&",
    "arith.ori": "|",
    "arith.xori": "^",
    "arith.shli": "<<",
    "arith.shrsi": ">>",
}
_UNSIGNED_OPERATORS = {"arith.shrui": ">>", "arith.divui": "//", "arith.remui": "%"}
_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_PRIMITIVES: dict[str, Kind] = {
    "arith.divsi": "quotient",
    "arith.remsi": "remainder",
    "loop.remf": "fmod",
    "math.sqrt": "sqrt",
    "math.fma": "fma",
    "math.absf": "fabs",
    "math.copysign": "copysign",
    "math.floor": "floor",
    "math.ceil": "ceil",
    "math.trunc": "trunc",
    "math.roundeven": "rint",
    "loop.select": "select",
}


def unsigned_type(dtype: DType) -> DType:
    return dtypes.BY_NAME[f"ui{max(dtype.bits, 8)}"]


def dtype_of(value: SSAValue) -> DType:
    return describe(value.type)[0]


def literal(number: Number, dtype: DType) -> str:
    if held_as(dtype) is not dtype:
        number = int(dtype.numpy.type(number).view("uint16"))
    elif not dtype.is_float:
        number = dtype.round(number)
    elif not math.isfinite(number):
        return f"{type_name(dtype)}({'nan' if math.isnan(number) else number})"
    return f"{type_name(dtype)}({number!r})"


class KernelWriter(FunctionWriter, ABC):
    place: ClassVar[str]
    """Where the code runs, as error messages say it."""
    has_float16: ClassVar[bool] = False
    """If false, conversions of float16 are written as integer arithmetic."""
    longest_inlined: ClassVar[int] = 0
    """A value with one use gets no variable if its text has at most this many characters."""

    def __init__(self, source: Source, parameters: list[str]) -> None:
        super().__init__(source, parameters)
        self.values: dict[SSAValue, str] = {}
        self._inlined: dict[SSAValue, str] = {}
        """The expressions that wait for their one use."""

    @abstractmethod
    def _load(self, op: loop.Load) -> str:
        """Returns the expression for the element."""

    @abstractmethod
    def _store(self, op: loop.Access, value: str, condition: str) -> None:
        """Writes the statement that stores the value. The condition may be empty."""

    @abstractmethod
    def _loop(self, op: loop.For) -> None:
        """Writes the loop and its body."""

    def block(self, block: Block) -> None:
        for op in block.ops:
            operands = [self._inlined.pop(x, "") or self.values[x] for x in op.operands]
            if (alias := self._alias(op, operands)) is not None:
                self.values[op.results[0]] = alias
            elif op.results:
                self._keep(op.results[0], self._value(op, operands))
            else:
                self._flush_inlined()
                self._effect(op, operands)
        self._flush_inlined()

    def _keep(self, value: SSAValue, text: str) -> None:
        if len(text) <= self.longest_inlined and value.has_one_use():
            self._inlined[value] = text
        else:
            self.values[value] = self.assign(text)

    def _flush_inlined(self) -> None:
        """Assigns each pending expression to a variable, since a store may change what it reads."""
        self.values.update({value: self.assign(text) for value, text in self._inlined.items()})
        self._inlined.clear()

    def _refusal(self, op: Operation) -> FusecError:
        return FusecError(f"{op.name} cannot be run {self.place} as it is", op.location)

    def _alias(self, op: Operation, operands: list[str]) -> str | None:
        """Returns the text of a value that needs no statement of its own."""
        return f"cell{len(self.values)}" if isinstance(op, memref.AllocaOp) else None

    def _effect(self, op: Operation, operands: list[str]) -> None:
        match op:
            case loop.Store():
                self._store(op, operands[0], self.holds(op.when))
            case loop.Flag():
                self._store(op, "True", self.holds(op.when, operands[0]))
            case loop.Let():
                self.define(op.var.text, self.index_variable(operands[0]))
            case loop.Define():
                index = self.index(op.at)
                self.define(op.var.text, index if index.isalnum() else self.index_variable(index))
            case loop.For():
                self._loop(op)
            case loop.If():
                with self.indented(f"if {self.holds(op.when, *operands) or 'True'}:"):
                    self.block(op.body)
            case memref.StoreOp():
                self.line(f"{operands[1]} = {operands[0]}")
            case _:
                raise self._refusal(op)

    def _value(self, op: Operation, operands: list[str]) -> str:
        match op:
            case loop.Load():
                return self._load(op)
            case loop.Position():
                return f"int64({self.index(op.at)})"
            case loop.Holds():
                return self.holds(op.when) or "bool_(True)"
            case memref.LoadOp():
                return operands[0]
        if op.name.startswith(("arith.", "math.")) or isinstance(op, lanewise.Lanewise):
            return self._arithmetic(op, operands)
        raise self._refusal(op)

    def _arithmetic(self, op: Operation, operands: list[str]) -> str:
        name, dtype = op.name, dtype_of(op.results[0])
        result = type_name(dtype)
        if isinstance(op, arith.ConstantOp):
            return literal(op.value.value.data, dtype)  # type: ignore[union-attr]
        source = dtype_of(op.operands[0])
        unsigned = [f"{type_name(unsigned_type(source))}({operand})" for operand in operands]
        terms = [*map(grouped, operands)]
        # The expansion of fmod has the op itself as its slow path.
        is_slow_path = name == "loop.remf" and self.source.result is not None
        if not is_slow_path and (expansion := expansion_of(op, self.has_float16)) is not None:
            function = _math_function(type(self), expansion, tuple(op.operand_types))
            self.source.functions[function.name] = function
            return f"{function.name}({', '.join(operands)})"
        if name in _OPERATORS:
            # numba promises LLVM that signed 64-bit arithmetic does not overflow, but it may.
            wraps = dtype is I64 and _OPERATORS[name] in "+-*"
            text = f" {_OPERATORS[name]} ".join(unsigned if wraps else terms)
            return text if dtype.is_float or dtype is BOOL else f"{result}({text})"
        if name in _UNSIGNED_OPERATORS:
            return f"{result}({f' {_UNSIGNED_OPERATORS[name]} '.join(unsigned)})"
        if name in _PRIMITIVES:
            return self.call(Primitive(_PRIMITIVES[name], held_as(dtype)), *operands)
        match op:
            case arith.NegfOp():
                return f"-{terms[0]}"
            case lanewise.Compare():
                is_unsigned = op.predicate[0] == "u" and not source.is_float
                return f" {_RELATIONS[op.predicate[-2:]]} ".join(unsigned if is_unsigned else terms)
            case lanewise.Convert() if op.kind.startswith("fpto"):
                through = unsigned_type(dtype) if op.kind == "fptoui" else dtype
                return f"{result}({self.call(Primitive('truncate', through), *operands)})"
            case lanewise.Convert():
                return f"{result}({unsigned[0] if op.kind in ('zext', 'uitofp') else operands[0]})"
            case arith.ExtFOp() | arith.TruncFOp():
                return f"{result}({operands[0]})"
            case arith.BitcastOp():
                return self._bitcast(operands[0], dtype)
        raise self._refusal(op)

    def _bitcast(self, text: str, dtype: DType) -> str:
        if dtype is BOOL:
            return f"bool_({text})"
        return self.call(Primitive("bitcast", held_as(dtype)), text)


@cache
def _math_function(
    writer_class: type[KernelWriter], expansion: Expansion, types: tuple[Attribute, ...]
) -> Source:
    block = Block(arg_types=types)
    result = expansion(*map(ScalarBuilder(block).wrap, block.args)).value
    given = [dtype_of(argument) for argument in block.args]
    source = Source(f"{expansion.__name__}_of_{given[0]}", given, dtype_of(result))
    writer = writer_class(source, [f"p{number}" for number in range(len(given))])
    writer.values.update(zip(block.args, writer.parameters, strict=True))
    writer.block(block)
    writer.line(f"return {writer.values[result]}")
    return writer.finish()
