"""Runs a graph in NumPy, one op at a time. It defines what compiled code must compute."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.control import is_argument, is_boundary, sizes_in
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.function import substitute_in_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph import control
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import Reshape
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import names
from fusec.dialects.tensors import Spec, tensor_type
from fusec.transforms.interpreter import Interpreter


class Evaluator(Interpreter):
    """Evaluates ops in NumPy. Without `widens`, contractions sum in their own type, as in BLAS."""

    def __init__(self, values: dict[SSAValue, Any], widens: bool = True) -> None:
        super().__init__(values)
        self.widens = widens
        self.assignments: dict[SSAValue, Callable[[Array], None]] = {}
        """Maps each assigned tensor to the function that makes the store in its memory."""

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if is_boundary(op):
                results = self.run_control(op, [self.values[x] for x in op.operands])
                self.values.update(zip(op.results, results, strict=True))
                continue
            try:
                with np.errstate(all="ignore"):
                    self.values.update(zip(op.results, self._results(op), strict=True))
            except FusecError as error:
                raise error.at(error.place or op.location) from None

    def run_control(self, op: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        if isinstance(op, control.Fence):
            return [*map(self._assigned, op.operands)]
        return super().run_control(op, operands)

    def _assigned(self, tensor: SSAValue) -> Array:
        """Applies a tensor's pending store: in place for an argument, and else to a copy.

        Any other tensor may share its array.
        """
        array: Array = self.values[tensor]
        if (store := self.assignments.pop(tensor, None)) is not None:
            store(array := array if is_argument(tensor) else array.copy())
        return array

    def _concrete(self, op: GraphOp) -> GraphOp:
        """Returns the op with the sizes that are now bound substituted, having checked it."""
        if not self.sizes or not (sizes_in(op) or any(names(x.size) for x in op.operand_specs)):
            return op
        arrays = zip(op.operand_specs, map(self.values.__getitem__, op.operands), strict=True)
        block = Block(arg_types=[tensor_type(Spec(x.shape, spec.dtype)) for spec, x in arrays])
        copy = op.create(
            operands=block.args, result_types=op.result_types, properties=op.properties
        )
        copy.location = op.location
        substitute_in_op(copy, self.sizes)
        try:
            copy.check()
        except FusecError as error:
            raise FusecValueError(f"{op.name}: {error.cause}") from None
        return copy

    def _results(self, op: Operation) -> list[Array]:
        operands = [self.values[operand] for operand in op.operands]
        if isinstance(op, FusionRegion):
            self.run(op.graph_ops)
            return [self.values[value] for value in op.yielded]
        assert isinstance(op, GraphOp)
        if isinstance(op, Assign):
            views, assign = [*map(self._concrete, reversed(op.views()))], op
            values = [x.copy() for x in operands[1:]]

            def store(array: Array) -> None:
                # NumPy may copy for a reshape, so such a store goes by positions.
                window = whole = array
                if any(isinstance(view, Reshape) for view in views):
                    window = whole = np.arange(array.size).reshape(array.shape)
                for view in views:
                    window = view.evaluate(window)
                target = window if whole is array else np.array(array.flat[window])
                assign.store(target, *values)
                if whole is not array:
                    array.flat[window] = target

            self.assignments[op.argument] = store
            return []
        op = self._concrete(op)
        if isinstance(op, Composite):
            block = Block()
            results = op.expand(block.add_op)
            inner = Evaluator(dict(zip(op.operands, operands, strict=True)), self.widens)
            inner.run(block.ops)
            block.drop_all_references()
            return [inner.values[value] for value in results]
        if isinstance(op, Contract):
            return [op.evaluate(*operands, widens=self.widens)]
        return [np.asarray(op.evaluate(*operands))]


def evaluate_concrete(
    function: FuncOp, arrays: Sequence[Array], widens: bool = True
) -> list[Array]:
    """Returns the results of a function with concrete sizes. Assignments take effect at its end."""
    evaluator = Evaluator(dict(zip(function.args, arrays, strict=True)), widens)
    *ops, terminator = function.body.ops
    evaluator.run(ops)
    results = [evaluator.values[value].copy("K") for value in terminator.operands]
    for tensor, store in evaluator.assignments.items():
        store(evaluator.values[tensor])
    return results
