"""Runs a graph in NumPy, one op at a time. It defines what compiled code must compute."""

from collections.abc import Iterable, Sequence

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.storage import Assign


class Evaluator:
    """Unless it `widens` them, contractions are added up in their own type, as BLAS does."""

    def __init__(self, values: dict[SSAValue, Array], widens: bool = True) -> None:
        self.widens = widens
        self.values = values
        self.assignments: list[tuple[Array, Array]] = []

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            try:
                with np.errstate(all="ignore"):
                    self.values.update(zip(op.results, self._results(op), strict=True))
            except FusecError as error:
                raise error.at(error.place or op.location) from None

    def _results(self, op: Operation) -> list[Array]:
        operands = [self.values[operand] for operand in op.operands]
        if isinstance(op, FusionRegion):
            self.run(op.graph_ops)
            return [self.values[value] for value in op.yielded]
        if isinstance(op, Composite):
            block = Block()
            results = op.expand(block.add_op)
            inner = Evaluator(dict(zip(op.operands, operands, strict=True)), self.widens)
            inner.run(block.ops)
            block.drop_all_references()
            return [inner.values[value] for value in results]
        if isinstance(op, Assign):
            window = self.values[op.argument]
            for view in reversed(op.views()):
                window = view.evaluate(window)
            self.assignments.append((window, operands[1].copy()))
            return []
        if isinstance(op, Contract):
            return [op.evaluate(*operands, widens=self.widens)]
        if not isinstance(op, GraphOp):
            raise FusecError(f"{op.name} cannot be evaluated")
        return [np.asarray(op.evaluate(*operands))]


def evaluate_concrete(
    function: FuncOp, arrays: Sequence[Array], widens: bool = True
) -> list[Array]:
    """The results of a function whose sizes are all numbers. Assignments take effect at its end."""
    evaluator = Evaluator(dict(zip(function.args, arrays, strict=True)), widens)
    *ops, terminator = function.body.ops
    evaluator.run(ops)
    results = [evaluator.values[value].copy("K") for value in terminator.operands]
    for window, value in evaluator.assignments:
        window[...] = value
    return results
