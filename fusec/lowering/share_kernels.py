"""Compiles equal kernels once. Their names are made canonical, and their sizes arguments."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects import host, loop
from fusec.dialects.index import FUNCTIONS, Call, Expr, Index, map_factors, substitute, variable
from fusec.dialects.op import Op
from fusec.dialects.tensors import spec_of
from fusec.lowering.calls import bound_names, kernels, launches, size_arguments


def generalize(kernel: loop.Kernel, operands: Sequence[SSAValue]) -> dict[str, Index]:
    """Makes arguments of the numbers in which the kernels for a list of tensors differ.

    Those are the length of a flat loop, and the place of a slice or of a single element.
    Gives the values for the call.
    """
    given: dict[str, Index] = {}
    looping = [nest for nest in kernel.nests() if nest.loops]
    is_flat = len(kernel.grid) == 1 and all(nest.loops == kernel.grid for nest in looping)
    if is_flat or [len(nest.loops) for nest in looping] == [1]:
        ((name, given["flat.length"]),) = looping[0].loops
        for nest in looping:
            nest.loops = ((name, variable("flat.length")),)
        kernel.grid = looping[0].loops if is_flat else ()
    origin = dict.fromkeys(bound_names(kernel), 0)
    for op in (op for nest in kernel.nests() for op in nest.body.ops):
        if not isinstance(op, loop.Access) or not isinstance(op.buffer, BlockArgument):
            continue
        offset = substitute(op.at, origin)
        is_element = offset == op.at and spec_of(operands[op.buffer.index]).size != 1
        if is_element or (offset != 0 and op.buffer.has_one_use()):
            given[symbol := f"offset.{len(given)}"] = offset
            op.at += variable(symbol) - offset
    return given


def fingerprint(kernel: loop.Kernel) -> str:
    """Text that is the same just for kernels that differ in nothing but symbol and locations."""
    numbers: dict[SSAValue, int] = {argument: argument.index for argument in kernel.body.args}
    lines = [str([loop.element_of(argument) for argument in kernel.body.args])]
    for op in kernel.walk():
        numbers.update({result: len(numbers) + result.index for result in op.results})
        params = op.stated | {"symbol": 0} if isinstance(op, Op) else op.properties
        inside = [len(block.ops) for region in op.regions for block in region.blocks]
        operands = [numbers[operand] for operand in op.operands]
        lines.append(f"{op.name} {operands} {params!r} {op.result_types!r} {inside}")
    return "\n".join(lines)


def _canonicalize(kernel: loop.Kernel, call: host.Call) -> None:
    """Numbers the loops and sizes. What depends on sizes alone is worked out by the caller."""
    given = size_arguments(kernel, call)
    loops = {name: variable(f"i{number}") for number, name in enumerate(bound_names(kernel))}
    loops |= {name: variable(name) for name in (loop.LANE.text, *kernel.built_in_names)}
    sizes: dict[Index, Expr] = {}

    def rename(factor: str) -> Index:
        whole = Expr({(factor,): 1})
        if whole.names <= given.keys():
            return sizes.setdefault(substitute(whole, given), variable(f"n{len(sizes)}"))
        if isinstance(factor, Call):
            operands = (map_factors(side, rename) for side in (factor.left, factor.right))
            return FUNCTIONS[factor.function](*operands)
        return loops[factor]

    kernel.sizes = ()
    work, kernel.work = kernel.work, None
    for op in kernel.walk():
        if isinstance(op, Op):
            op.map_expressions(lambda expression: map_factors(expression, rename))
    kernel.work = None if work is None else map_factors(work, rename)
    kernel.sizes, call.sizes = tuple(sizes.values()), tuple(sizes)


@dataclass(frozen=True)
class ShareKernels(ModulePass):
    """Makes calls of equal kernels call the same one."""

    name = "share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        by_symbol = kernels(op)
        calls = [call for _, launch in launches(op) for call in launch.calls]
        uses = Counter(call.kernel for call in calls)
        first: dict[str, str] = {}
        for call in calls:
            if uses[call.kernel] == 1:
                kernel = by_symbol[call.kernel]
                _canonicalize(kernel, call)
                call.kernel = first.setdefault(fingerprint(kernel), kernel.symbol)
                if call.kernel != kernel.symbol:
                    Rewriter.erase_op(kernel)
