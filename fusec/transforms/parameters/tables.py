"""Holds a tied embedding once: a gather reads the copy that was packed for the layer.

    packed = f(table)   gives   gather(table, i) = gather(inverse_of_f(packed), i)

The inverse fuses into the gather, so only the rows that are read are ever decoded.
"""

from collections.abc import Callable

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter

from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.composites import Pack, Unpack
from fusec.dialects.graph.movement import Pad, Reshape, Transpose
from fusec.dialects.graph.parameters import Parameter, parameters_in
from fusec.transforms.constants import Derived
from fusec.transforms.parameters.narrow import is_as_table, uses_beyond_widening
from fusec.transforms.patterns import Pattern
from fusec.transforms.simplify import uniform_value

Step = Callable[[Tensor], Tensor]


def _inverse(op: GraphOp) -> Step | None:
    """Returns a function from the op's result to its first operand, if that loses nothing."""
    x = op.operand_specs[0]
    if isinstance(op, Transpose):
        order = np.argsort(op.permutation).tolist()
        return lambda y: y.transpose(order)
    if isinstance(op, Reshape):
        return lambda y: y.reshape(x.shape)
    if isinstance(op, Pad):
        return lambda y: y.slice(op.before, x.shape)
    if isinstance(op, Unpack):
        return lambda y: y.apply(Pack, bits=op.bits)
    if isinstance(op, Pack):  # Weights are packed only if they fit.
        return lambda y: y.apply(Unpack, bits=op.bits, signed=x.dtype.kind == "i")
    if not (x.dtype.is_integer and op.spec.dtype.is_integer and x.shape == op.spec.shape):
        return None
    if isinstance(op, ew.Cast) and x.dtype.bits <= op.spec.dtype.bits:
        return lambda y: y.cast(x.dtype)
    if isinstance(op, ew.Sub | ew.Xor) and (number := uniform_value(op.operands[1])) is not None:
        return lambda y: y + number if isinstance(op, ew.Sub) else y ^ number
    return None


def _way_back(value: SSAValue) -> list[Step] | None:
    """Returns the steps from a value to the parameter that it is made of, if there are any."""
    steps: list[Step] = []
    while not isinstance(op := value.owner, Parameter):
        if not isinstance(op, GraphOp) or not op.operands or (step := _inverse(op)) is None:
            return None
        steps.append(step)
        value = op.operands[0]
    return steps


class GatherFromPacked(Pattern[Parameter]):
    """A parameter that only gathers still read becomes a view of a deferred copy of it."""

    root = Parameter

    def __init__(self, root: Operation) -> None:
        self.copies: dict[str, list[Parameter]] = {}
        """The parameters that are made of each one alone."""
        for op in parameters_in(root):
            derive = op.origin.reread if op.is_deferred else None
            if isinstance(derive, Derived) and len(derive.inputs) == 1:
                self.copies.setdefault(min(derive.inputs), []).append(op)

    def rewrite(self, op: Parameter, rewriter: PatternRewriter) -> None:
        if op.key not in self.copies or not all(map(is_as_table, uses_beyond_widening(op.result))):
            return
        for copy in self.copies[op.key]:
            derive = copy.origin.reread
            assert isinstance(derive, Derived)
            with derive.derivation.built(derive.inputs) as (value,):
                if (steps := _way_back(value)) is not None:
                    builder = GraphBuilder(rewriter.insert, op.location)
                    table = builder.op(Parameter, spec=copy.spec, key=copy.key)
                    for step in steps:
                        table = step(table)
                    rewriter.replace(op, [], [table.value])
                    return
