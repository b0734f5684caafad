"""Reads IR text, stamping each op with its place."""

import io
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import (
    FileLineColLoc,
    IntAttr,
    ModuleOp,
    NameLoc,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import AttributeInvT, Dialect, Operation, Region, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input

from fusec._private.xdsl import CheckingParser
from fusec.dialects.errors import FusecError
from fusec.dialects.limits import MAX_LISTED, MAX_NESTING, WIDEST_INTEGER, require_within
from fusec.dialects.screening import screen

_NO_OPERATION = "Could not parse entire input!"
_ALIAS = re.compile(r"[#!][\w$.-]+")


def _loader(name: str) -> Callable[[], Dialect]:
    return lambda: getattr(import_module(f"fusec.dialects.{name}"), name.upper())


DIALECTS = {
    name: _loader(name)
    for name in ("graph", "nn", "fused", "fusion", "loop", "simt", "host", "target")
}


USER_OPS: dict[str, type[Operation]] = {}
"""The ops that `fusec.extend.register` has added."""


def new_context() -> Context:
    context = Context()
    for name, load in (get_all_dialects() | DIALECTS).items():
        context.register_dialect(name, load)
    load_user_ops(context)
    return context


def load_user_ops(context: Context) -> None:
    for op_class in USER_OPS.values():
        context.load_op(op_class)


class _LocatingParser(CheckingParser):
    def __init__(self, context: Context, text: str, name: str, first_line: int) -> None:
        super().__init__(context, text, name)
        self.file = StringAttr(name)
        self.first_line = first_line
        self.line_starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))
        self.expansions: dict[str, tuple[int, int]] = {}
        """The length and the depth of each alias, with those that it uses written out."""

    def locate(self, position: int) -> FileLineColLoc:
        line = bisect_right(self.line_starts, position) - 1
        column = position - self.line_starts[line] + 1
        return FileLineColLoc(self.file, IntAttr(line + self.first_line), IntAttr(column))

    def parse_operation(self) -> Operation:
        location = self.locate(self.pos)
        op = super().parse_operation()
        if isinstance(op.location, UnknownLoc):
            op.location = location
        return op

    def parse_optional_region(
        self, arguments: Sequence[Parser.Argument] | None = None
    ) -> Region | None:
        """Keeps each argument's name whole, which a name hint does not: it drops a final `_1`."""
        region = super().parse_optional_region(arguments)
        if region is not None and arguments:
            for argument, written in zip(region.blocks[0].args, arguments, strict=True):
                if written.location is None:
                    name = StringAttr(written.name.text[1:])
                    argument.location = NameLoc(name, self.locate(written.name.start))
        return region

    def parse_optional_str_literal(self) -> str | None:
        """Decodes the escapes that xDSL prints beyond ASCII, which it would read only as bytes."""
        if (data := self.parse_optional_bytes_literal()) is not None:
            return data.decode()
        return super().parse_optional_str_literal()

    def check_alias(self, start: int) -> None:
        """Bounds the alias, since aliases that each use the last one twice grow exponentially."""
        name, *named = _ALIAS.findall(self.lexer.input.content, start, self.pos)
        used = [self.expansions.get(each, (0, 0)) for each in named]
        length = sum(length for length, _ in used)
        depth = screen(self.lexer.input, start, self.pos) + max((n for _, n in used), default=0)
        require_within(length, MAX_LISTED, f"the length of the aliases in {name}")
        require_within(depth, MAX_NESTING, f"the nesting of {name}")
        self.expansions[name] = length + self.pos - start, depth

    def check_dense_shape(self, shape: Sequence[int]) -> None:
        """Bounds the constant, since xDSL writes a splat out in full."""
        require_within(math.prod(shape), MAX_LISTED, "the size of this constant")

    def check_integer_width(self, bits: int) -> None:
        require_within(bits, WIDEST_INTEGER, "the width of this type")

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        if operand.operand_name not in self.ssa_values:
            self.raise_error(f"{operand.span.text} is used before its definition", operand.span)
        return super().resolve_operand(operand, type)


def parse(
    text: str, name: str = "<string>", context: Context | None = None, first_line: int = 1
) -> ModuleOp:
    """Returns the module that the text holds, not yet verified."""
    parser, text = None, text.removeprefix("\N{BYTE ORDER MARK}")
    try:
        screen(Input(text, name))
        parser = _LocatingParser(context or new_context(), text, name, first_line)
        module = parser.parse_module()
        if isinstance(module.location, UnknownLoc):
            module.location = parser.locate(0)
        return module
    except ParseError as error:
        _, line, column = error.span.get_location()
        cause = "expected a func.func here" if error.msg == _NO_OPERATION else error.msg
        raise FusecError(cause, f"{name}:{line + first_line - 1}:{column}") from None
    except Exception as error:  # The parsers of xDSL's own dialects raise every kind.
        cause = "the text nests too deeply" if isinstance(error, RecursionError) else str(error)
        cause = cause or f"this cannot be parsed ({type(error).__name__})"
        raise FusecError(cause, parser.locate(parser.pos) if parser else name) from None


def decode(data: bytes, name: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FusecError("this is not UTF-8 text; save it as that", f"{name}:{line}") from None


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise FusecError(error.strerror or str(error), str(path)) from None
