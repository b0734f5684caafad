"""The type rule of `func.call`. A function's sizes have names of its own, which each call binds."""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp

from fusec.dialects.errors import FusecError
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import Index, is_variable, names, substitute
from fusec.dialects.tensors import Spec, spec_of


def callee_of(call: CallOp) -> FuncOp:
    module, name = call.get_toplevel_object(), call.callee.string_value()
    for op in module.ops if isinstance(module, ModuleOp) else ():
        if isinstance(op, FuncOp) and op.sym_name.data == name:
            return op
    raise FusecError(f"there is no function @{name}")


def sizes_passed(call: CallOp, callee: FuncOp) -> dict[str, Index]:
    """Returns the caller's size for each of the callee's.

    Raises a FusecError if the types do not fit.
    """
    signature = callee.function_type
    formal = [*map(spec_of, (*signature.inputs, *signature.outputs))]
    actual = [*map(spec_of, (*call.operands, *call.results))]
    if (len(call.operands), len(actual)) != (len(signature.inputs), len(formal)):
        counts = f"{len(signature.inputs)} operands, and gives {len(signature.outputs)} results"
        raise FusecError(f"@{callee.sym_name.data} takes {counts}")
    sizes: dict[str, Index] = {}
    for wanted, given in zip(formal, actual[: len(call.operands)], strict=False):
        for name, size in zip(wanted.shape, given.shape, strict=False):
            if is_variable(name):
                sizes.setdefault(str(name), size)
    for wanted, given in zip(formal, actual, strict=True):
        if unknown := {name for size in wanted.shape for name in names(size)} - sizes.keys():
            raise FusecError(f"the callee's size {min(unknown)} is not a dimension of an operand")
        if Spec(tuple(substitute(n, sizes) for n in wanted.shape), wanted.dtype) != given:
            raise FusecError(f"{given} does not fit {wanted} in @{callee.sym_name.data}")
    return sizes


def verify_call(call: CallOp) -> None:
    sizes_passed(call, callee := callee_of(call))
    if not callee.body.blocks or any(isinstance(op, Assign) for op in callee.walk()):
        raise FusecError("a function that is called needs a body, with no graph.assign")
