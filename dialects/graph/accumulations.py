"""Ops whose result starts as zeros in memory, and is then added to."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from xdsl.irdl import traits_def
from xdsl.traits import MemoryWriteEffect

from fusec.dialects import reducers
from fusec.dialects.dtypes import BOOL, Array
from fusec.dialects.errors import ERRORS_BY_NAME, FusecError
from fusec.dialects.graph.base import GraphOp, concrete, require_kind
from fusec.dialects.graph.elementwise import INTEGERS, NUMBERS
from fusec.dialects.graph.movement import Indexing
from fusec.dialects.graph.reductions import exact_type
from fusec.dialects.index import Index, Indices
from fusec.dialects.op import FLAG, INDEX, INTEGER, TEXT, any_number, one_of, optional, param
from fusec.dialects.tensors import Spec


class Accumulation(GraphOp):
    pass


class MultiTensorReduction(Accumulation):
    """A reduction of any number of whole tensors, which are all read in one launch."""

    arity: ClassVar[int | range] = any_number(1)

    def place(self, operand: int) -> Indices:
        """Returns the index in the result of this operand's accumulator."""
        raise NotImplementedError


class AnyOf(MultiTensorReduction):
    """Whether any element of any operand is true. The operands share one flag, and stop at it."""

    name = "graph.any_of"

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind("b", *operands)
        return [Spec((), BOOL)]

    def place(self, operand: int) -> Indices:
        return ()

    def evaluate(self, *operands: Array) -> Array:
        return np.asarray(any(operand.any() for operand in operands))


class Check(AnyOf):
    """Raises an error with the `message` if any element is true, before any argument is assigned.

    It runs whether or not its result, which is false, is used. The error is a FusecError and also
    the standard `error`. Of several checks that fail, the first is reported. `simplify` notes
    their `order` for that, since fusion moves them.
    """

    name = "graph.check"
    traits = traits_def(MemoryWriteEffect())
    arity = range(1, 2)
    message = param(TEXT)
    error = param(one_of(*ERRORS_BY_NAME), "ValueError")
    order = optional(INTEGER)

    def evaluate(self, *operands: Array) -> Array:
        if operands[0].any():
            raise ERRORS_BY_NAME[self.error](self.message)
        return np.asarray(False)


class PartialSums(MultiTensorReduction):
    """For each operand, a row of `slots` numbers that add up to its sum.

    How the sum is divided among them is unspecified but fixed. Each thread or block fills a slot of
    its own, so whatever adds the rows up is the only other launch. Not for 16-bit floats.
    """

    name = "graph.partial_sums"
    slots = param(INTEGER)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        require_kind(NUMBERS, *operands)
        dtype = operands[0].dtype
        if self.slots < 1 or dtype.working is not dtype:
            raise FusecError("needs at least one slot, and floats of 32 bits or more")
        return [Spec((len(operands), self.slots), dtype)]

    def place(self, operand: int) -> Indices:
        return operand, 0

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.spec.dtype
        rows = np.zeros(concrete(self.spec.shape), dtype.numpy)
        rows[:, 0] = [operand.sum(dtype=exact_type(dtype)) for operand in operands]
        return rows


class ScatterAdd(Accumulation, Indexing):
    """`(rows, positions)`: `length` rows of zeros, to which each row is added at its position.

    Rows are added in order, in their own type. Positions are checked as a gather's are. With
    `greatest`, integers are not added: each element keeps the greatest that it meets.
    """

    name = "graph.scatter_add"
    arity = 2
    length = param(INDEX)
    greatest = param(FLAG, False)

    @property
    def reducer(self) -> reducers.Reducer:
        return reducers.MAX if self.greatest else reducers.ADD

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        rows, positions = operands
        require_kind(INTEGERS if self.greatest else NUMBERS, rows)
        require_kind(INTEGERS, positions)
        if positions.rank != 1 or rows.shape[:1] != positions.shape:
            raise FusecError(f"{rows} needs one position for each row, got {positions}")
        return [Spec((self.length, *rows.shape[1:]), rows.dtype)]

    def requirements(self) -> list[tuple[Index, str]]:
        return [(self.length - 1, "needs a length of at least 1")]

    def evaluate(self, *operands: Array) -> Array:
        rows, positions = operands
        totals = np.zeros(concrete(self.spec.shape), rows.dtype)
        if rows.size:
            self.reducer.ufunc.at(totals, self.checked(positions, len(totals)), rows)
        return totals


OPS = (AnyOf, Check, PartialSums, ScatterAdd)
