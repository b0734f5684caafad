"""Reads IR text, stamping each op with its place."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from importlib import import_module
from itertools import accumulate
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, NameLoc, StringAttr, UnknownLoc
from xdsl.ir import AttributeInvT, Dialect, Operation, Region, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.utils.exceptions import DiagnosticException, ParseError

from fusec.dialects.errors import FusecError


def _loader(name: str) -> Callable[[], Dialect]:
    return lambda: getattr(import_module(f"fusec.dialects.{name}"), name.upper())


DIALECTS = {
    name: _loader(name) for name in ("graph", "nn", "fused", "fusion", "loop", "simt", "host")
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


class _LocatingParser(Parser):
    def __init__(self, context: Context, text: str, name: str, first_line: int) -> None:
        super().__init__(context, text, name)
        self.file = StringAttr(name)
        self.first_line = first_line
        self.line_starts = list(accumulate((len(line) + 1 for line in text.split("\n")), initial=0))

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
        """xDSL prints text beyond ASCII with escapes, and would read that back only as bytes."""
        if (data := self.parse_optional_bytes_literal()) is not None:
            return data.decode()
        return super().parse_optional_str_literal()

    def resolve_operand(
        self, operand: UnresolvedOperand, type: AttributeInvT
    ) -> SSAValue[AttributeInvT]:
        if operand.operand_name not in self.ssa_values:
            self.raise_error(f"{operand.span.text} is used before its definition", operand.span)
        return super().resolve_operand(operand, type)


def parse(
    text: str, name: str = "<string>", context: Context | None = None, first_line: int = 1
) -> ModuleOp:
    """The module that the text holds, not yet verified."""
    parser = None
    try:
        parser = _LocatingParser(context or new_context(), text, name, first_line)
        return parser.parse_module()
    except ParseError as error:
        _, line, column = error.span.get_location()
        raise FusecError(error.msg, f"{name}:{line + first_line - 1}:{column}") from None
    except (FusecError, DiagnosticException, ValueError, OverflowError, RecursionError) as error:
        cause = "the text nests too deeply" if isinstance(error, RecursionError) else str(error)
        raise FusecError(cause, parser.locate(parser.pos) if parser else name) from None


def decode(data: bytes, name: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FusecError(f"not UTF-8 text ({error.reason} at byte {error.start})", name) from None


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise FusecError(error.strerror or str(error), str(path)) from None
