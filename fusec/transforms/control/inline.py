"""Replaces each `func.call` with the body of the function that it calls."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects.calls import callee_of, sizes_passed
from fusec.dialects.control import host_ops, new_size_names, replace_with_block, sizes_in
from fusec.dialects.errors import FusecError
from fusec.dialects.function import functions, substitute_sizes
from fusec.dialects.limits import MAX_NESTING, MAX_OPS
from fusec.dialects.tensors import spec_of
from fusec.transforms import remarks


def _calls_in(function: FuncOp) -> list[CallOp]:
    return [op for op in host_ops(function.body.block) if isinstance(op, CallOp)]


def _inline(call: CallOp, callee: FuncOp, taken: set[str]) -> None:
    copy = callee.clone()
    substitute_sizes(copy, sizes_passed(call, callee) | new_size_names(callee, taken))
    replace_with_block(call, copy.body.block, call.arguments)
    remarks.record_fired("InlineCall")


def inline_calls(module: ModuleOp) -> None:
    """Inlines every call, and erases the functions that were called, except `@main`."""
    lengths: dict[FuncOp, int] = {}
    called: set[FuncOp] = set()

    def flatten(function: FuncOp, callers: tuple[FuncOp, ...]) -> None:
        length = sum(1 for _ in function.walk())
        taken = sizes_in(function) | {str(n) for x in function.args for n in spec_of(x).shape}
        for call in _calls_in(function):
            called.add(callee := callee_of(call))
            if callee in (*callers, function):
                raise FusecError("func.call: a function cannot call itself", call.location)
            if len(callers) >= MAX_NESTING:
                raise FusecError(f"calls nest past the limit of {MAX_NESTING}", call.location)
            if callee not in lengths:
                flatten(callee, (*callers, function))
            if (length := length + lengths[callee]) > MAX_OPS:
                cause = f"with its calls inlined, the function is past the limit of {MAX_OPS:,} ops"
                raise FusecError(cause, call.location)
            _inline(call, callee, taken)
        lengths[function] = length

    for function in functions(module):
        if function not in lengths and _calls_in(function):
            flatten(function, ())
    for function in called:
        if function.sym_name.data != "main":
            Rewriter.erase_op(function)


@dataclass(frozen=True)
class InlineCalls(ModulePass):
    """Inlines every `func.call`, with the caller's sizes in place of the callee's."""

    name = "inline-calls"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inline_calls(op)
