"""The attribute that holds every op parameter: a number, string, index or list of them.

xDSL's dense attributes lose infinities, NaN and signed zeros when printed, and know no symbols.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fusec._private.xdsl import new_data
from fusec.dialects.index import FUNCTIONS, Expr, Index, variable
from fusec.dialects.lazy import cached_property
from fusec.dialects.limits import WIDEST_INTEGER, require_within

Literal: TypeAlias = "bool | int | float | str | Expr | tuple[Literal, ...]"

_WORDS: dict[str, bool | float] = {"true": True, "false": False, "inf": math.inf, "nan": math.nan}


def format_literal(value: Literal) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(format_literal, value))}]"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return str(StringAttr(value))
    text = repr(value)
    if isinstance(value, float) and "e" in text and "." not in text:
        return text.replace("e", ".0e")
    return text


def parse_literal(parser: AttrParser) -> Literal:
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_literal(parser)
    )
    if items is not None:
        return tuple(items)
    text = parser.parse_optional_str_literal()
    return _parse_sum(parser) if text is None else text


def parse_index(parser: AttrParser) -> Index:
    start = parser.pos
    value = _parse_sum(parser)
    if isinstance(value, bool | float):
        parser.raise_error("expected an integer or a size", start)
    return value


def _parse_sum(parser: AttrParser) -> Index | float:
    total = _parse_product(parser)
    while not isinstance(total, float):
        sign = parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-")
        if sign is None:
            break
        term = _whole(parser, _parse_product(parser))
        total = total + term if sign == "+" else total - term
    return total


def _parse_product(parser: AttrParser) -> Index | float:
    result = _parse_factor(parser)
    while parser.parse_optional_punctuation("*"):
        result = _bounded(_whole(parser, result) * _whole(parser, _parse_factor(parser)))
    return result


def _bounded(value: Index | float) -> Index | float:
    if isinstance(value, int):
        require_within(value.bit_length(), WIDEST_INTEGER, "the number of bits in this integer")
    return value


def _parse_factor(parser: AttrParser) -> Index | float:
    if parser.parse_optional_punctuation("-"):
        return -_parse_factor(parser)
    if parser.parse_optional_punctuation("("):
        inner = parse_index(parser)
        parser.parse_punctuation(")")
        return inner
    name = parser.parse_optional_identifier()
    if name is None:
        return _bounded(parser.expect(parser.parse_optional_number, "expected a number or a size"))
    if name in FUNCTIONS and parser.parse_optional_punctuation("("):
        left = parse_index(parser)
        parser.parse_punctuation(",")
        right = parse_index(parser)
        parser.parse_punctuation(")")
        return FUNCTIONS[name](left, right)
    return _WORDS[name] if name in _WORDS else variable(name)


def _whole(parser: AttrParser, value: Index | float) -> Index:
    if not isinstance(value, int | Expr):
        parser.raise_error("arithmetic is for integers and sizes only")
    return value


def map_expressions(value: Literal, change: Callable[[Expr], Index]) -> Literal:
    if isinstance(value, tuple):
        return tuple(map_expressions(item, change) for item in value)
    return change(value) if isinstance(value, Expr) else value


def expressions(value: Literal) -> list[Expr]:
    if isinstance(value, tuple):
        return [found for item in value for found in expressions(item)]
    return [value] if isinstance(value, Expr) else []


@irdl_attr_definition
class LiteralAttr(Data[Literal]):
    """An op parameter. It compares by text, so that 0.0 differs from -0.0 and NaN equals itself."""

    name = "graph.literal"

    @classmethod
    def of(cls, value: object) -> "LiteralAttr":
        """Creates the attribute without xDSL's checks, which have nothing to check here."""
        return new_data(cls, value)

    @cached_property
    def expressions(self) -> list[Expr]:
        return expressions(self.data)

    @cached_property
    def text(self) -> str:
        return format_literal(self.data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LiteralAttr) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Literal:
        with parser.in_angle_brackets():
            return parse_literal(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.text}>")
