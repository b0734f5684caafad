"""The pass that leaves a function with no complex tensor.

Its complex arguments and results become pairs of floats in the same memory, and the attributes
`graph.complex_arguments` and `graph.complex_results` say which they were.
"""

from dataclasses import dataclass
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from fusec._private.xdsl import walk
from fusec.dialects.control import replace_with_block
from fusec.dialects.errors import FusecError
from fusec.dialects.function import STRIDES, functions, return_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.complex import AsComplex, AsPairs
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.movement import Concat
from fusec.dialects.graph.storage import Copy
from fusec.dialects.ports import given_strides, mark_complex_ports, set_given_strides
from fusec.dialects.tensors import spec_of
from fusec.transforms.complex.boundaries import CarryPlanes, PairParameter, PassPairs, pairs_type
from fusec.transforms.complex.elementwise import ExpandCast, ExpandSelect, ExpandUfunc, TakeApart
from fusec.transforms.complex.forms import FORMS, Expansion, is_complex
from fusec.transforms.complex.linear import ApplyToPlanes, AwaitPlanes, MovePairs
from fusec.transforms.complex.products import ExpandMatMul, ExpandProduct
from fusec.transforms.layout_analysis import LayoutAnalysis
from fusec.transforms.patterns import Pattern, apply_patterns
from fusec.transforms.simplify import DropNoOp, DropOverwritten


class DecomposeComplex(Expansion[Composite]):
    """Any other composite on complex numbers is its decomposition."""

    root = Composite
    needs_complex_operand = False

    def expanded(self, op: Composite, *operands: Tensor) -> list[Tensor] | None:
        if not _has_complex(op):
            return None
        builder = operands[0].builder
        return [Tensor(builder, x) for x in op.expand(builder.insert)]


def _has_complex(op: Operation) -> bool:
    return any(map(is_complex, (*op.operands, *op.results)))


def _open_signature(function: FuncOp) -> list[int]:
    """Gives the function pairs for its complex ports, and returns which results those are."""
    arguments, end = [x for x in function.args if is_complex(x)], return_op(function)
    results = [n for n, x in enumerate(end.operands) if is_complex(x)]
    strides, has_strides = given_strides(function), STRIDES in function.attributes
    mark_complex_ports(function, [x.index for x in arguments], results)
    for n in results:
        Rewriter.insert_op(
            op := AsPairs.build([end.operands[n]], location=end.location), InsertPoint.before(end)
        )
        end.operands[n] = op.result
    for argument in arguments:
        pairs = Rewriter.replace_value_with_new_type(argument, pairs_type(argument))
        view = AsComplex.build([pairs], location=function.location)
        pairs.replace_all_uses_with(view.result)
        view.operands = [pairs]
        Rewriter.insert_op(view, InsertPoint.at_start(function.body.block))
    function.update_function_type()
    if has_strides:
        set_given_strides(function, strides)
    return results


def _interleave_results(function: FuncOp, results: list[int]) -> None:
    """Lays each of these results out as it would lie anyway, but with its pairs innermost."""
    end, layouts = return_op(function), LayoutAnalysis()
    for n in results:
        op, last = (value := end.operands[n]).owner, spec_of(value).rank - 1
        order = (*(axis for axis in layouts.order(value) if axis != last), last)
        if isinstance(op, Copy) or (isinstance(op, Concat) and len(op.operands) > 1):
            op.order = order
        else:
            copy = Copy.build([value], location=end.location, order=order)
            Rewriter.insert_op(copy, InsertPoint.before(end))
            end.operands[n] = copy.result


def expand_complex(function: FuncOp) -> None:
    results = (x for op in walk(function) for x in op.results)
    if not any(map(is_complex, function.args)) and not any(map(is_complex, results)):
        return
    for region in [op for op in walk(function) if isinstance(op, FusionRegion)]:
        if any(map(_has_complex, region.body.ops)):
            replace_with_block(region, region.body)
    # What replaces a whole argument is then known to be planes, and is not stored to be read back.
    apply_patterns(function, [DropNoOp(), DropOverwritten()])
    paired = _open_signature(function)
    patterns: list[Pattern[Any]] = [
        *(TakeApart(), ExpandUfunc(), ExpandSelect(), ExpandCast()),
        *(MovePairs(), AwaitPlanes(), ApplyToPlanes(), ExpandMatMul(), ExpandProduct()),
        *(DecomposeComplex(), CarryPlanes(), PassPairs(), PairParameter()),
    ]
    apply_patterns(function, patterns)
    for op in walk(function):
        if _has_complex(op) and not isinstance(op, FORMS):
            raise FusecError(f"{op.name} cannot be compiled for complex numbers", op.location)
    _interleave_results(function, paired)


@dataclass(frozen=True)
class ExpandComplex(ModulePass):
    """Rewrites ops on complex numbers as ops on their real and imaginary parts."""

    name = "expand-complex"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            expand_complex(function)
