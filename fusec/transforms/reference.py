"""Runs a graph in NumPy, one op at a time. It defines what compiled code must compute."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
from xdsl.dialects import scf
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from fusec.dialects.control import (
    LOOPS,
    is_argument,
    is_boundary,
    last_uses,
    sizes_in,
    terminator_of,
)
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.function import substitute_in_op
from fusec.dialects.fusion import FusionRegion
from fusec.dialects.graph import control
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.composites import Composite
from fusec.dialects.graph.contraction import Contract
from fusec.dialects.graph.movement import UpdateSlice, View
from fusec.dialects.graph.scatters import Scatter
from fusec.dialects.graph.storage import Assign
from fusec.dialects.index import least_value, names
from fusec.dialects.ports import passed_in, passed_out
from fusec.dialects.tensors import Spec, tensor_type
from fusec.transforms.interpreter import Interpreter

GraphOpT = TypeVar("GraphOpT", bound=GraphOp)


def _through(views: Sequence[View], array: Array) -> Array:
    for view in views:
        array = view.evaluate(array)
    return array


def _store(op: Assign, views: Sequence[View], values: Sequence[Array], array: Array) -> None:
    if np.may_share_memory(window := _through(views, array), array):
        op.store(window, *values)
        return
    # NumPy has copied for a reshape, so the store goes by positions.
    positions = _through(views, np.arange(array.size).reshape(array.shape))
    op.store(window := np.array(window), *values)
    array.flat[positions] = window


class Evaluator(Interpreter):
    """Evaluates ops in NumPy. Without `widens`, contractions sum in their own type, as in BLAS."""

    def __init__(self, values: dict[SSAValue, Any], widens: bool = True) -> None:
        super().__init__(values)
        self.widens = widens
        self.assignments: dict[SSAValue, Callable[[Array], None]] = {}
        """Maps each assigned tensor to the function that makes the store in its memory."""
        self._last_uses: dict[Operation, list[SSAValue]] = {}
        self._own: WeakValueDictionary[int, Array] = WeakValueDictionary()
        """The arrays that updates have made, by `id`. Only `values` can refer to their memory."""
        self._lent: list[Array] = []

    def run_block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        """Runs a block, and lets go of each of its values after the last use."""
        if (end := terminator_of(block)) not in self._last_uses:
            parent = block.parent_op()
            inherited = self._last_uses.get(parent, ()) if isinstance(parent, scf.IfOp) else ()
            self._last_uses |= last_uses(block, inherited)
        passed = super().run_block(block, arguments)
        self._release(self._last_uses[end])
        return passed

    def _release(self, values: Iterable[SSAValue]) -> None:
        for value in values:
            if not is_argument(value):  # A store to an argument may still be pending.
                self.values.pop(value, None)

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if is_boundary(op):
                results = self.run_control(op, [self.values[x] for x in op.operands])
            else:
                try:
                    with np.errstate(all="ignore"):
                        results = self._results(op)
                except FusecError as error:
                    raise error.at(error.place or op.location) from None
            self.values.update(zip(op.results, results, strict=True))
            self._release(self._last_uses.get(op, ()))

    def run_control(self, op: Operation, operands: Sequence[Any]) -> Sequence[Any]:
        if isinstance(op, control.Fence):
            self._lent += operands if op.lends else ()
            return [self._assigned(tensor, op) for tensor in op.operands]
        if isinstance(op, LOOPS):  # It takes over the operands that its steps do not name.
            named = {x for region in op.regions for inner in region.walk() for x in inner.operands}
            self._release(x for x in self._last_uses.get(op, ()) if x not in named)
        return super().run_control(op, operands)

    def bind(self, op: control.ControlOp, values: Sequence[int]) -> None:
        """Binds sizes and checks them, since `guard-sizes` has not run."""
        super().bind(op, values)
        for name in op.binds():
            if self.sizes[name] < least_value(name):
                raise control.Require.of_bound_size(name, op.location).failure(self.sizes)

    def _writable(self, tensor: SSAValue, op: Operation) -> Array:
        """Returns the tensor's elements in memory that the op may overwrite.

        That is the tensor's own memory, if an earlier update made it and the op is its last use.
        Other values that lie there get copies, unless those would be larger than the tensor.
        """
        array: Array = self.values[tensor]
        is_own = id(array if array.base is None else array.base) in self._own
        if is_own and array.flags.writeable and tensor in self._last_uses.get(op, ()):
            others = {
                value: x
                for value, x in self.values.items()
                if value is not tensor
                and isinstance(x, np.ndarray)
                and np.may_share_memory(x, array)
            }
            if sum(x.size for x in others.values()) < array.size:
                self.values.update({value: x.copy("K") for value, x in others.items()})
                return array
        array = array.copy()
        self._own[id(array)] = array
        return array

    def _assigned(self, tensor: SSAValue, fence: control.Fence) -> Array:
        """Makes a tensor's pending store, if it has one, and returns the tensor."""
        array: Array = self.values[tensor]
        if (store := self.assignments.pop(tensor, None)) is not None:
            is_callers = is_argument(tensor) or any(array is x for x in self._lent)
            store(array := array if is_callers else self._writable(tensor, fence))
        return array

    def _updated(self, op: UpdateSlice | Scatter) -> Array:
        concrete = self._concrete(op)
        array = self._writable(op.operands[0], op)
        given = [self.values[x] for x in op.operands[1:]]
        if isinstance(concrete, UpdateSlice):
            concrete.window(array)[...] = given[0]
        else:
            concrete.store(array, *given)
        return array

    def _concrete(self, op: GraphOpT) -> GraphOpT:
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
            views = [*map(self._concrete, reversed(op.views()))]
            values = [x.copy() for x in operands[1:]]
            self.assignments[op.argument] = partial(_store, op, views, values)
            return []
        if isinstance(op, UpdateSlice | Scatter):
            return [self._updated(op)]
        op = self._concrete(op)
        if isinstance(op, Composite) or (isinstance(op, Contract) and op.is_mixed):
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
    evaluator, arrays = Evaluator({}, widens), passed_in(function, arrays)
    results = [x.copy("K") for x in evaluator.run_block(function.body.block, arrays)]
    for tensor, store in evaluator.assignments.items():
        store(evaluator.values[tensor])
    return passed_out(function, results)
