"""Writes IR as text that keeps each op's source location."""

import io

from xdsl.dialects import scf
from xdsl.ir import Operation
from xdsl.printer import Printer


class _LocatingPrinter(Printer):
    def print_operation_type(self, op: Operation) -> None:
        """xDSL would put a location in the middle of an `scf.while`, and fail to parse that."""
        if isinstance(op, scf.WhileOp):
            self.print_function_type(op.operand_types, op.result_types)
        else:
            super().print_operation_type(op)


def text_with_locations(op: Operation) -> str:
    _LocatingPrinter(stream := io.StringIO(), print_debuginfo=True).print_op(op)
    return stream.getvalue()
