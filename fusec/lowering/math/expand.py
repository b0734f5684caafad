"""Replaces `math` ops that processors lack with arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from fusec.dialects.dtypes import BF16, F16, F64
from fusec.dialects.lanewise import Special
from fusec.dialects.scalar import Scalar, ScalarBuilder, describe
from fusec.dialects.target import target_of
from fusec.lowering.math import (
    exponentials,
    inverse_trigonometry,
    logarithms,
    multiply_adds,
    narrow_floats,
    powers,
    remainders,
    special,
    trigonometry,
)

Expansion = Callable[..., Scalar]

EXPANSIONS: dict[str, Expansion] = {
    "loop.remf": remainders.fmod,
    "math.exp": exponentials.exp,
    "math.exp2": exponentials.exp2,
    "math.expm1": exponentials.expm1,
    "math.sinh": exponentials.sinh,
    "math.cosh": exponentials.cosh,
    "math.tanh": exponentials.tanh,
    "math.erf": exponentials.erf,
    "math.log": logarithms.log,
    "math.log2": logarithms.log2,
    "math.log10": logarithms.log10,
    "math.log1p": logarithms.log1p,
    "math.asinh": logarithms.asinh,
    "math.acosh": logarithms.acosh,
    "math.atanh": logarithms.atanh,
    "math.powf": powers.powf,
    "math.ipowi": powers.ipowi,
    "math.cbrt": powers.cbrt,
    "math.sin": trigonometry.sin,
    "math.cos": trigonometry.cos,
    "math.tan": trigonometry.tan,
    "math.asin": inverse_trigonometry.asin,
    "math.acos": inverse_trigonometry.acos,
    "math.atan": inverse_trigonometry.atan,
    "math.atan2": inverse_trigonometry.atan2,
}


def expansion_of(op: Operation, has_float16: bool, has_fma: bool = True) -> Expansion | None:
    if op.name == "loop.remf" and not has_fma and describe(op.results[0].type)[0] is F64:
        return None  # An emulated multiply-add could overflow, and a remainder must be exact.
    if op.name == "arith.extf" and describe(op.operands[0].type)[0] is BF16:
        return narrow_floats.from_bfloat16
    if op.name == "arith.truncf" and describe(op.results[0].type)[0] is BF16:
        return narrow_floats.to_bfloat16
    if op.name == "arith.extf" and describe(op.operands[0].type)[0] is F16:
        return None if has_float16 else narrow_floats.from_float16
    if op.name == "arith.truncf" and describe(op.results[0].type)[0] is F16:
        return None if has_float16 else narrow_floats.to_float16
    return special.FUNCTIONS[op.function] if isinstance(op, Special) else EXPANSIONS.get(op.name)


def expand_math(root: Operation) -> None:
    target = target_of(root)
    has_fma = target.has("fma")
    usual = partial(expansion_of, has_float16=target.has("float16"), has_fma=has_fma)
    shorter = {} if target.is_gpu else narrow_floats.shorter_roundings(root)
    _expand(root, lambda op: shorter.get(op) or usual(op))
    if not has_fma:
        _expand(root, lambda op: multiply_adds.fma if op.name == "math.fma" else None)


def _expand(root: Operation, choose: Callable[[Operation], Expansion | None]) -> None:
    for op in list(root.walk()):
        if (expansion := choose(op)) is not None:
            assert op.parent is not None
            scalars = ScalarBuilder(op.parent, before=op)
            result = expansion(*map(scalars.wrap, op.operands))
            Rewriter.replace_op(op, [], [result.value])


@dataclass(frozen=True)
class ExpandMath(ModulePass):
    """Expands exp, log and the other math functions into arithmetic."""

    name = "expand-math"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        expand_math(op)
