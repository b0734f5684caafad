"""Ops about where tensors live rather than what they hold."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from xdsl.ir import SSAValue
from xdsl.irdl import traits_def
from xdsl.traits import MemoryWriteEffect

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, require_same
from fusec.dialects.graph.movement import Reshape, Slice, Transpose, View, require_order
from fusec.dialects.index import Indices
from fusec.dialects.op import INTEGERS, optional
from fusec.dialects.tensors import Spec


class Copy(GraphOp):
    """The operand in memory of its own, with its axes laid out in `order`, slowest first.

    Without an order the layout follows the operand's.
    """

    name = "graph.copy"
    order = optional(INTEGERS)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_order(self.order, operands[0])
        return operands

    def evaluate(self, *operands: Array) -> Array:
        if self.order is None:
            return operands[0].copy("K")
        return operands[0].transpose(self.order).copy().transpose(np.argsort(self.order))


class Barrier(GraphOp):
    """The operand itself. Nothing is fused or simplified across it."""

    name = "graph.barrier"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        return operands

    def evaluate(self, *operands: Array) -> Array:
        return operands[0]


class Assign(GraphOp):
    """Stores the second operand in the first, an argument or a view of one.

    The views may be slices, transposes and reshapes. Tensors are values, so every reader of the
    argument sees what it held on entry, wherever the reader stands. Only the caller sees the store.
    An argument is assigned at most once.

    `bufferize` also assigns to tensors that control flow gives. A `graph.fence` shows that store.
    """

    name = "graph.assign"
    traits = traits_def(MemoryWriteEffect())
    arity: ClassVar[int | range] = 2

    def views(self) -> list[View]:
        """Returns the view ops from the destination back to its argument."""
        chain: list[View] = []
        value = self.operands[0]
        while isinstance(view := value.owner, Slice | Transpose | Reshape):
            chain.append(view)
            value = view.operands[0]
        return chain

    @property
    def argument(self) -> SSAValue:
        return (self, *self.views())[-1].operands[0]

    def destination(self, index: Indices) -> Indices:
        """Returns the element of the argument that receives this element of the value."""
        for view in self.views():
            index = view.source(index)
        return index

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_same(*operands)
        return self._no_results()

    def _no_results(self) -> Sequence[Spec]:
        if isinstance(self.argument.owner, GraphOp):
            raise FusecError("the destination must be an argument, or a slice or transpose of one")
        return []

    def store(self, window: Array, *values: Array) -> None:
        """Makes the store in NumPy, given the destination and the other operands."""
        window[...] = values[0]


OPS = (Copy, Barrier, Assign)
