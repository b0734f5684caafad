"""Compiles equal kernels once. Their names are made canonical, and their sizes arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects import host, loop
from fusec.dialects.index import (
    FUNCTIONS,
    Call,
    Expr,
    Index,
    Indices,
    map_factors,
    substitute,
    variable,
)
from fusec.dialects.literals import LiteralAttr
from fusec.dialects.op import Op
from fusec.lowering.calls import bound_names, calls_by_kernel, size_arguments


def _text(attribute: Attribute) -> str:
    """Kept on the attribute, as most are shared by many ops."""
    known: dict[str, str] = vars(attribute)
    if "fusec_text" not in known:
        known["fusec_text"] = repr(attribute.data if type(attribute) is LiteralAttr else attribute)
    return known["fusec_text"]


def fingerprint(kernel: loop.Kernel) -> str:
    """Text that is the same just for kernels that differ in nothing but symbol and locations."""
    numbers: dict[SSAValue, int] = {argument: argument.index for argument in kernel.body.args}
    lines = [str([loop.element_of(argument) for argument in kernel.body.args])]
    for op in kernel.walk():
        params = [(name, _text(value)) for name, value in op.properties.items() if name != "symbol"]
        operands = [numbers[operand] for operand in op.operands]
        lines.append(f"{op.name} {operands} {params}")
        for result in op.results:
            numbers[result] = len(numbers)
            lines.append(_text(result.type))
        lines += [str(len(block.ops)) for region in op.regions for block in region.blocks]
    return "\n".join(lines)


def _canonicalize(kernel: loop.Kernel, calls: Sequence[host.Call]) -> None:
    """Numbers the loops and sizes. What depends on sizes alone is worked out by the caller."""
    givens = [size_arguments(kernel, call) for call in calls]
    loops = {name: variable(f"i{number}") for number, name in enumerate(bound_names(kernel))}
    loops |= {name: variable(name) for name in (loop.LANE.text, *kernel.built_in_names)}
    sizes: dict[Indices, Expr] = {}
    renamed: dict[str, Expr] = {}

    def rename(factor: str) -> Index:
        whole = Expr({(factor,): 1})
        if whole.names <= givens[0].keys():
            if factor not in renamed:
                values = tuple(substitute(whole, given) for given in givens)
                renamed[factor] = sizes.setdefault(values, variable(f"n{len(sizes)}"))
            return renamed[factor]
        if isinstance(factor, Call):
            operands = (map_factors(side, rename) for side in (factor.left, factor.right))
            return FUNCTIONS[factor.function](*operands)
        return loops[factor]

    change = cache(partial(map_factors, replace=rename))

    kernel.sizes = ()
    work, kernel.work = kernel.work, None
    for op in kernel.walk():
        if isinstance(op, Op):
            op.map_expressions(change)
    kernel.work = None if work is None else map_factors(work, rename)
    kernel.sizes = tuple(sizes.values())
    for number, call in enumerate(calls):
        call.sizes = tuple(values[number] for values in sizes)


@dataclass(frozen=True)
class ShareKernels(ModulePass):
    """Makes calls of equal kernels call the same one."""

    name = "share-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        first: dict[str, str] = {}
        for kernel, calls in calls_by_kernel(op).items():
            _canonicalize(kernel, calls)
            if (symbol := first.setdefault(fingerprint(kernel), kernel.symbol)) != kernel.symbol:
                Rewriter.erase_op(kernel)
                for call in calls:
                    call.kernel = symbol
