"""Verifies a module, and reports the first fault with its place.

xDSL's own `verify` ignores the order of definitions, and reports no line.
"""

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator
from xdsl.utils.exceptions import VerifyException

from fusec.dialects import loop
from fusec.dialects.calls import verify_call
from fusec.dialects.control import STRUCTURED, own_sizes
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_strides
from fusec.dialects.fusion import FusionRegion, verify_plan
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.control import ControlOp
from fusec.dialects.index import names
from fusec.dialects.op import Op
from fusec.dialects.placement import is_apart, placement_of
from fusec.dialects.tensors import spec_of
from fusec.dialects.verify_control import fault_in, verify_ownership, verify_structured
from fusec.dialects.verify_launches import verify_launches


def verify(module: ModuleOp) -> None:
    _verify_op(module, set())
    verify_launches(module)


def _verify_op(op: Operation, defined: set[SSAValue]) -> None:
    for operand in op.operands:
        if operand not in defined:
            raise fault_in(op, f"%{operand.name_hint or 'value'} is used before its definition")
    inside = set() if op.has_trait(IsolatedFromAbove) else defined
    for region in op.regions:
        for block in region.blocks:
            _verify_block(op, block, inside)
    try:
        if isinstance(op, CallOp):
            return verify_call(op)
        if isinstance(op, STRUCTURED):
            verify_structured(op)
        op.verify_()
        for trait in op.traits:
            trait.verify(op)
        if op.attributes and is_apart(op):
            _verify_placement(op)
        if op.attributes:
            verify_plan(op)
        if isinstance(op, FuncOp):
            _verify_function(op)
        if isinstance(op, loop.Kernel):
            _verify_names(op, {loop.LANE.text})
    except VerifyException as error:
        raise fault_in(op, str(error)) from None
    except FusecError as error:
        raise (error if error.place else fault_in(op, error.cause)) from None
    except Exception as error:
        if isinstance(op, Op):
            raise
        raise fault_in(op, f"it is malformed ({error!r})") from None  # As xDSL's own ops say so.


def _verify_block(parent: Operation, block: Block, defined: set[SSAValue]) -> None:
    local: list[SSAValue] = list(block.args)
    defined.update(local)
    for op in block.ops:
        _verify_op(op, defined)
        defined.update(op.results)
        local += op.results
    defined.difference_update(local)
    terminated = block.last_op is not None and block.last_op.has_trait(IsTerminator)
    if not terminated and not parent.has_trait(NoTerminator):
        raise fault_in(parent, "its body must end in a return or a yield")


def _verify_placement(op: Operation) -> None:
    if not isinstance(op, GraphOp | FusionRegion):
        raise FusecError("only an op on tensors can be placed")
    if placement_of(op) == "library" and isinstance(op, GraphOp) and not op.has_library_routine:
        raise FusecError("cannot be placed on a library: none has a routine for it")
    region = op.parent_op()
    if isinstance(region, FusionRegion) and placement_of(region) != placement_of(op):
        raise FusecError(f"it is placed {placement_of(op)}, but its region is not")


def _verify_function(function: FuncOp) -> None:
    """Checks that each size comes from the function's arguments or is bound before its use."""
    if len(function.body.blocks) != 1:
        raise FusecError("needs a body of exactly one block")
    known = {name for arg in function.args for size in spec_of(arg).shape for name in names(size)}
    known.update(n for s in argument_strides(function).values() for step in s for n in names(step))
    for result_type in function.function_type.outputs:
        spec_of(result_type)
    _verify_sizes(function.body.block, known, set(known))
    verify_ownership(function)


def _verify_sizes(block: Block, known: set[str], taken: set[str]) -> None:
    """Checks that ops use only the `known` sizes, and bind none that is already `taken`."""
    known = set(known)
    for op in block.ops:
        for name in op.binds() if isinstance(op, ControlOp) else ():
            if name in taken or "." in name:
                raise fault_in(op, f"the size {name} is defined already, or has a '.'")
            known.add(name)
            taken.add(name)
        if isinstance(op, (Op, *STRUCTURED)):
            for name in sorted(own_sizes(op) - known):
                raise fault_in(op, f"the size {name} is not a dimension of any argument, nor bound")
        for inner in (x for region in op.regions for x in region.blocks):
            _verify_sizes(inner, known, taken)


def _verify_names(op: Operation, bound: set[str]) -> None:
    if isinstance(op, loop.Let | loop.Define):
        bound.add(op.var.text)
    if isinstance(op, loop.Scope):
        bound = bound | set(op.binds())
        for inner in op.body.ops:
            _verify_names(inner, bound)
    if isinstance(op, Op):
        for name in sorted({name for e in op.expressions() for name in e.names} - bound):
            raise fault_in(op, f"'{name}' is neither a loop variable nor a size")
