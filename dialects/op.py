"""The base of every fusec op: typed parameters, and one syntax.

%result = dialect.name %a, %b[subscript] {parameter = value} : result-types do { region }
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Self, TypeVar

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Attribute, Block, Operation, OpTraits, Region, SSAValue
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from fusec._private.xdsl import LeanOperation, new_op
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Expr, Index, Indices, is_variable
from fusec.dialects.limits import MAX_INTEGER
from fusec.dialects.literals import (
    Literal,
    LiteralAttr,
    format_literal,
    map_expressions,
    parse_index,
    parse_literal,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Kind(Generic[T]):
    """The values that a parameter may take."""

    description: str
    accepts: Callable[[Any], bool]


def list_of(description: str, item: Kind[T]) -> Kind[tuple[T, ...]]:
    return Kind(description, lambda v: isinstance(v, tuple) and all(map(item.accepts, v)))


def one_of(*choices: str) -> Kind[str]:
    return Kind(" or ".join(f'"{choice}"' for choice in choices), lambda v: v in choices)


def _is_word(value: object) -> bool:
    if type(value) is int and not -MAX_INTEGER - 1 <= value <= MAX_INTEGER:
        raise FusecError(f"{value} is past the limit of 64 bits")
    return type(value) is int


FLAG = Kind[bool]("true or false", lambda v: isinstance(v, bool))
INTEGER = Kind[int]("an integer", _is_word)
REAL = Kind[float]("a number", lambda v: type(v) in (int, float))
TEXT = Kind[str]("a string", lambda v: isinstance(v, str))
INDEX = Kind[Index]("an integer or a size", lambda v: type(v) is Expr or _is_word(v))
SIZE_NAME = Kind[Expr]("the name of a size", is_variable)
NUMBER = Kind[Index | float]("a number or a size", lambda v: isinstance(v, int | float | Expr))
INTEGERS = list_of("a list of integers", INTEGER)
INDICES: Kind[Indices] = list_of("a list of integers or sizes", INDEX)
TEXTS = list_of("a list of strings", TEXT)

_REQUIRED: Any = object()


class Param(Generic[T]):
    """An op's parameter. It is stored, and printed, only where it differs from its default."""

    def __init__(self, kind: Kind[Any], default: T = _REQUIRED) -> None:
        self.kind = kind
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @property
    def is_required(self) -> bool:
        return self.default is _REQUIRED

    def __get__(self, op: Operation, owner: type) -> T:
        stored: Any = op.properties.get(self.name)
        return stored.data if type(stored) is LiteralAttr else self.default  # type: ignore[return-value]

    def __set__(self, op: Operation, value: T) -> None:
        if value == self.default and type(value) is type(self.default):
            op.properties.pop(self.name, None)
        else:
            op.properties[self.name] = LiteralAttr.of(value)


def param(kind: Kind[T], default: T = _REQUIRED) -> Param[T]:
    return Param(kind, default)


def optional(kind: Kind[T]) -> Param[T | None]:
    return Param(kind, None)


class Op(LeanOperation):
    traits = OpTraits(tuple)
    arity: ClassVar[int | range] = 0
    has_region: ClassVar[bool] = False
    params: ClassVar[dict[str, Param[Any]]] = {}
    subscript: ClassVar[str | None] = None
    """The parameter that prints in square brackets after the operands."""

    def __init_subclass__(cls) -> None:
        members = (each for base in reversed(cls.__mro__) for each in vars(base).items())
        cls.params = {name: member for name, member in members if isinstance(member, Param)}

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue] = (),
        types: Sequence[Attribute] = (),
        location: LocationAttr | None = None,
        **params: Any,
    ) -> Self:
        op = new_op(cls, operands, types)
        if location is not None:
            op.location = location
        if cls.has_region:
            op.add_region(Region(Block()))
        if params:
            op.set_params(params)
        return op

    def set_params(self, params: Mapping[str, Any]) -> None:
        self._check_names(params)
        for name, value in params.items():
            self.params[name].__set__(self, value)

    @property
    def result(self) -> SSAValue:
        return self.results[0]

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def stated(self) -> dict[str, Any]:
        """The parameters that differ from their defaults."""
        return {n: a.data for n, a in self.properties.items() if type(a) is LiteralAttr}

    def expressions(self) -> list[Expr]:
        found: list[Expr] = []
        for stored in self.properties.values():
            if type(stored) is LiteralAttr:
                found += stored.expressions
        return found

    def map_expressions(self, change: Callable[[Expr], Index]) -> None:
        for name, stored in [*self.properties.items()]:
            if type(stored) is LiteralAttr and stored.expressions:
                self.params[name].__set__(self, map_expressions(stored.data, change))

    def check_form(self) -> None:
        """Checks the operand count and the parameters."""
        count = len(self.operands)
        allowed = self.arity if isinstance(self.arity, range) else range(self.arity, self.arity + 1)
        if count not in allowed:
            wanted = allowed.start if len(allowed) == 1 else f"at least {allowed.start}"
            if len(allowed) > 1 and count >= allowed.stop:
                wanted = f"at most {allowed.stop - 1}"
            raise FusecError(f"takes {wanted} operands, got {count}")
        if len(self.regions) != self.has_region or any(len(r.blocks) != 1 for r in self.regions):
            raise FusecError(f"takes {int(self.has_region)} regions of one block")
        self._check_names(self.properties)
        stated = self.stated
        for name, declared in self.params.items():
            needed = name in self.properties or declared.is_required
            if needed and not (name in stated and declared.kind.accepts(stated[name])):
                raise FusecError(f"'{name}' must be {declared.kind.description}")

    @classmethod
    def _check_names(cls, given: Mapping[str, object]) -> None:
        if given and (unknown := given.keys() - cls.params.keys()):
            name, known = min(unknown), ", ".join(cls.params) or "none"
            raise FusecError(f"has no parameter '{name}' (it has: {known})")

    def check(self) -> None:
        """Raises a FusecError if the op's own rules are broken."""

    def verify_(self) -> None:
        try:
            self.check_form()
            self.check()
        except FusecError as error:
            raise VerifyException(error.cause) from None

    def print(self, printer: Printer) -> None:
        if self.operands:
            printer.print_string(" ")
            printer.print_list(self.operands, printer.print_ssa_value)
        if self.subscript is not None:
            at = format_literal(self.stated[self.subscript])
            printer.print_string(f"[{at}]" if self.operands else f" [{at}]")
        self.print_params(printer, omit=self.subscript)
        printer.print_op_attributes(self.attributes, print_keyword=True)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)
        if self.has_region:
            printer.print_string(" do ")
            printer.print_region(self.regions[0], print_empty_block=False)

    def print_params(self, printer: Printer, omit: str | None) -> None:
        stated = self.stated
        shown = [name for name in self.params if name in stated and name != omit]
        if shown:
            entries = (f"{name} = {format_literal(stated[name])}" for name in shown)
            printer.print_string(f" {{{', '.join(entries)}}}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        start = parser.pos
        operands = parse_operands(parser) if cls.arity != 0 else []
        params: dict[str, Literal] = {}
        if cls.subscript is not None:
            with parser.in_square_brackets():
                params[cls.subscript] = parse_index(parser)
        params.update(parse_params(parser))
        extra = parser.parse_optional_attr_dict_with_keyword()
        types: list[Attribute] = []
        if parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)
        try:
            cls._check_names(params)
            op = cls.from_syntax(operands, types, params)
        except FusecError as error:
            parser.raise_error(f"{cls.name}: {error.cause}", start)
        op.attributes.update(extra.data if extra else {})
        if cls.has_region:
            parser.parse_keyword("do")
            op.detach_region(0)
            op.add_region(parser.parse_region(()))
        return op

    @classmethod
    def from_syntax(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], params: dict[str, Any]
    ) -> Self:
        return cls.make(operands, types, **params)


def any_number(least: int = 0) -> range:
    return range(least, 1 << 31)


def parse_operands(parser: Parser) -> list[SSAValue]:
    """Parses operands without types, which therefore have to be defined already."""
    named = parser.parse_optional_undelimited_comma_separated_list(
        parser.parse_optional_unresolved_operand, parser.parse_unresolved_operand
    )
    operands: list[SSAValue] = []
    for operand in named or ():
        results = parser.ssa_values.get(operand.operand_name, ())
        if operand.index >= len(results):
            parser.raise_error(f"{operand.span.text} is used before its definition", operand.span)
        operands.append(results[operand.index])
    return operands


def parse_params(parser: Parser) -> dict[str, Literal]:
    params: dict[str, Literal] = {}

    def parse_one() -> None:
        start = parser.pos
        name = parser.parse_identifier()
        if name in params:
            parser.raise_error(f"'{name}' is given twice", start)
        parser.parse_punctuation("=")
        params[name] = parse_literal(parser)

    parser.parse_optional_comma_separated_list(parser.Delimiter.BRACES, parse_one)
    return params
