"""Writes IR as text that keeps each op's source location."""

import io

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.printer import Printer


class _LocatingPrinter(Printer):
    def print_operation_type(self, op: Operation) -> None:
        """Prints no location inside an `scf.while`, where xDSL would fail to parse it."""
        if isinstance(op, scf.WhileOp):
            self.print_function_type(op.operand_types, op.result_types)
        else:
            super().print_operation_type(op)


def text_with_locations(op: Operation) -> str:
    _LocatingPrinter(stream := io.StringIO(), print_debuginfo=True).print_op(op)
    return stream.getvalue()
