"""Imports a function of LLVM IR without loops as elementwise ops, which then run across lanes.

Every block is computed for every element, and a branch becomes a selection (if-conversion). That
is safe, since no op of the graph traps.
"""

import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from graphlib import CycleError, TopologicalSorter

from llvmlite.binding import ValueRef

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, F32, F64, I32, DType
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import special
from fusec.dialects.graph.builder import GraphBuilder, Tensor, select
from fusec.frontends.numpy.ufuncs import formula_of

MOST_INSTRUCTIONS = 1000
"""The size above which a function compiles sooner, and skips more, with its branches left in."""
Formula = Callable[..., Tensor]
_TYPES = {"i1": BOOL, "float": F32, "double": F64}
_TYPES |= {name: dtypes.BY_NAME[name] for name in ("i8", "i16", "i32", "i64")}


def _signed(x: Tensor) -> Tensor:
    return -x.cast(I32) if x.dtype is BOOL else x


def _unsigned(x: Tensor) -> Tensor:
    return x if x.dtype is BOOL else x.cast(dtypes.BY_NAME[f"u{x.dtype}"])


def _as_unsigned(formula: Formula) -> Formula:
    return lambda *xs: formula(*map(_unsigned, xs)).cast(xs[0].dtype)


def _quotient(a: Tensor, b: Tensor) -> Tensor:
    return (a - a.apply(ew.Fmod, b)).apply(ew.FloorDiv, b)


def _funnel_left(high: Tensor, low: Tensor, count: Tensor) -> Tensor:
    count &= high.dtype.bits - 1
    return (high << count) | (low >> (high.dtype.bits - count))


_ARITHMETIC: dict[str, Formula] = {
    **{f"{kind}{op}": getattr(operator, op) for op in ("add", "sub", "mul") for kind in ("", "f")},
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "fneg": operator.neg,
    "shl": operator.lshift,
    "ashr": operator.rshift,
    "lshr": _as_unsigned(operator.rshift),
    "fdiv": operator.truediv,
    "sdiv": _quotient,
    "udiv": _as_unsigned(_quotient),
    "frem": formula_of("fmod"),
    "srem": formula_of("fmod"),
    "urem": _as_unsigned(formula_of("fmod")),
    "select": select,
    "freeze": lambda x: x,
}
_CONVERSIONS: dict[str, Callable[[Tensor, DType], Tensor]] = {
    **dict.fromkeys(("sext", "sitofp"), lambda x, to: _signed(x).cast(to)),
    **dict.fromkeys(("zext", "uitofp"), lambda x, to: _unsigned(x).cast(to)),
    **dict.fromkeys(("fpext", "fptrunc", "fptosi"), Tensor.cast),
    "fptoui": lambda x, to: x.cast(dtypes.BY_NAME[f"u{to}"]).cast(to),
    "trunc": lambda x, to: (x & 1 if to is BOOL else x).cast(to),
    "bitcast": Tensor.bitcast,
}
_SAME_NAMES = (
    *("sqrt", "cbrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc"),
    *("floor", "ceil", "trunc", "rint", "fabs", "copysign", "fmod", "hypot"),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh"),
)
_INVERSES = ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")
_FUNCTIONS: dict[str, Formula] = {
    **{name: formula_of(name) for name in _SAME_NAMES},
    **{f"a{name}": formula_of(f"arc{name}") for name in _INVERSES},
    "pow": formula_of("power"),
    "roundeven": formula_of("rint"),
    "maxnum": formula_of("fmax"),
    "minnum": formula_of("fmin"),
    **{f"s{name}": formula_of(f"{name}imum") for name in ("max", "min")},
    **{f"u{name}": _as_unsigned(formula_of(f"{name}imum")) for name in ("max", "min")},
    "abs": lambda x, _: abs(x),
    "fshl": _as_unsigned(_funnel_left),
    "lgamma": lambda x: x.apply(special.Lgamma),
}
_OPPOSITES = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "no": "rd"}
_CONTROL = ("phi", "br", "switch", "ret", "store", "icmp", "fcmp", "unreachable")


def _compare_floats(predicate: str, a: Tensor, b: Tensor) -> Tensor:
    if predicate[0] == "u":
        return ~_compare_floats(f"o{_OPPOSITES[predicate[1:]]}", a, b)
    if predicate in ("ord", "one"):
        return a.equals(a) & b.equals(b) if predicate == "ord" else (a < b) | (a > b)
    return a.apply(ew.BY_NAME[predicate[1:]], b)


def _compare(instruction: ValueRef, a: Tensor, b: Tensor) -> Tensor:
    words = str(instruction).split()
    predicate = words[next(at for at, word in enumerate(words) if word in _TYPES) - 1]
    if a.dtype.is_float:
        return _compare_floats(predicate, a, b)
    convert = _unsigned if predicate[0] == "u" else _signed
    return convert(a).apply(ew.BY_NAME[predicate[-2:]], convert(b))


def _callee(call: ValueRef) -> Formula | None:
    """Returns the formula for an intrinsic, or for a function of C's in either precision."""
    name = re.sub(r"^(llvm\.|numba_)|\.[if]\d+$", "", [*call.operands][-1].name)
    return _FUNCTIONS.get(name) or _FUNCTIONS.get(name.removesuffix("f"))


def _is_known(instruction: ValueRef, status: str) -> bool:
    opcode, operands = instruction.opcode, [*instruction.operands]
    if opcode in ("call", "store"):
        is_usual = _callee(instruction) if opcode == "call" else operands[-1].name == status
        operands.pop()
    else:
        is_usual = opcode in _ARITHMETIC or opcode in _CONVERSIONS or opcode in _CONTROL
    types = {str(each.type) for each in (instruction, *operands)}
    return bool(is_usual) and types <= {*_TYPES, "void", "label"}


def _operands(instruction: ValueRef, are_blocks: bool) -> list[ValueRef]:
    return [x for x in instruction.operands if (str(x.type) == "label") == are_blocks]


def straight_order(function: ValueRef) -> list[ValueRef] | None:
    """Returns the blocks, each after those that lead to it, if the function can be imported."""
    blocks, status = {x.name: x for x in function.blocks}, next(function.arguments).name
    instructions = [x for block in blocks.values() for x in block.instructions]
    if len(instructions) > MOST_INSTRUCTIONS or not all(_is_known(x, status) for x in instructions):
        return None
    successors = {
        name: [x.name for x in _operands([*block.instructions][-1], are_blocks=True)]
        for name, block in blocks.items()
    }
    try:
        return [blocks[name] for name in TopologicalSorter(successors).static_order()][::-1]
    except CycleError:
        return None


class _Importer:
    def __init__(self, builder: GraphBuilder, values: dict[str, Tensor]) -> None:
        self.builder, self.values = builder, values
        self.edges: dict[str, dict[str, Tensor]] = {}
        """For each block, the elements that come to it from each other block."""
        self.outputs: dict[str, Tensor] = {}
        """The result and the status, by the instructions that give them."""

    def value(self, operand: ValueRef) -> Tensor:
        if not operand.is_constant:
            return self.values[operand.name]
        number = operand.get_constant_value(round_fp=True)  # It is text for poison.
        return self.builder.fill(0 if type(number) is str else number, _TYPES[str(operand.type)])

    def block(self, block: ValueRef) -> None:
        entries = [*self.edges.get(block.name, {}).values()] or [self.builder.fill(True, BOOL)]
        is_reached = reduce(operator.or_, entries)
        for each in block.instructions:
            if each.opcode in ("br", "switch"):
                self._branch(each, block.name, is_reached)
            elif each.opcode in ("ret", "store"):
                new, old = self.value(next(each.operands)), self.outputs.get(each.opcode)
                self.outputs[each.opcode] = new if old is None else select(is_reached, new, old)
            elif each.opcode != "unreachable":
                self.values[each.name] = self._result(each, block.name)

    def _branch(self, instruction: ValueRef, source: str, is_reached: Tensor) -> None:
        # LLVM lists the false or the default target first.
        default, *targets = (x.name for x in _operands(instruction, are_blocks=True))
        tested = [*map(self.value, _operands(instruction, are_blocks=False))]
        if instruction.opcode == "switch":
            cases = re.findall(r"i\d+ (-?\d+), label", str(instruction))
            tested = [tested[0].equals(int(case)) for case in cases]
        taken = [*zip(targets, tested, strict=True)]
        for target, condition in (*taken, (default, None)):
            tests = [~each for each in tested] if condition is None else [condition]
            edge, edges = (
                reduce(operator.and_, tests, is_reached),
                self.edges.setdefault(target, {}),
            )
            edges[source] = edges[source] | edge if source in edges else edge

    def _result(self, instruction: ValueRef, block: str) -> Tensor:
        opcode, given = instruction.opcode, [*instruction.operands]
        operands = [*map(self.value, given[:-1] if opcode == "call" else given)]
        if opcode == "phi":
            sources = [self.edges[block][each.name] for each in instruction.incoming_blocks]
            pairs = zip(sources[1:], operands[1:], strict=True)
            return reduce(lambda old, pair: select(pair[0], pair[1], old), pairs, operands[0])
        if opcode in ("icmp", "fcmp"):
            return _compare(instruction, *operands)
        if opcode in _CONVERSIONS:
            return _CONVERSIONS[opcode](operands[0], _TYPES[str(instruction.type)])
        formula = _callee(instruction) if opcode == "call" else _ARITHMETIC[opcode]
        assert formula is not None
        return formula(*operands)


def imported(
    builder: GraphBuilder,
    function: ValueRef,
    blocks: Sequence[ValueRef],
    operands: Sequence[Tensor],
) -> tuple[Tensor, Tensor]:
    """Returns the function's result and status. Integers are signed, and booleans are bytes."""
    pairs = zip([*function.arguments][1:], operands, strict=True)
    importer = _Importer(builder, {x.name: y.cast(_TYPES[str(x.type)]) for x, y in pairs})
    for block in blocks:
        importer.block(block)
    return importer.outputs["ret"], importer.outputs["store"]
