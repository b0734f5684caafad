"""Sums of products: what matrix products and convolutions are made of."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from xdsl.ir import Attribute, SSAValue

from fusec.dialects.dtypes import BOOL, F32, F64, I32, Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, concrete, require_kind
from fusec.dialects.graph.elementwise import NUMBERS
from fusec.dialects.index import Index, Indices, product
from fusec.dialects.lazy import cached_property
from fusec.dialects.op import FLAG, INTEGER, INTEGERS, one_of, optional, param
from fusec.dialects.scalar import Scalar
from fusec.dialects.tensors import Spec, broadcast_shapes, normalize_axes, tensor_type

BLOCKED = one_of("rows", "terms")


def _factors(operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
    """Returns the two factors, dropping the flag operand that older IR text may have."""
    has_flag = len(operands) == 3 and operands[2].type == tensor_type(Spec((), BOOL))
    return operands[:2] if has_flag else operands


class Contract(GraphOp):
    """The sum over `axes` of the product of two operands of one rank, which broadcast.

    Products are not rounded on their own, and the order of the sum is unspecified but fixed.
    The result is laid out row-major. Its last axis runs across the lanes of vectors, `lanes` of
    them at a time once the second operand has been packed for that. Not for 16-bit floats.

    If the operands are `paired`, each i32 of theirs holds two terms of 16 bits.

    One that is `blocked` belongs to a chain of products whose middle is too large to store. The
    chain works on a block of this one's `"rows"` at a time, or of its `"terms"`.
    """

    name = "graph.contract"
    arity = 2
    axes = param(INTEGERS)
    lanes = optional(INTEGER)
    paired = param(FLAG, False)
    blocked = optional(BLOCKED)

    @property
    def is_mergeable(self) -> bool:
        return self.blocked is None  # A result that two chains shared would have to be stored.

    @classmethod
    def from_syntax(
        cls, operands: Sequence[SSAValue], types: Sequence[Attribute], params: dict[str, Any]
    ) -> Self:
        return super().from_syntax(_factors(operands), types, params)

    @classmethod
    def create(cls, *, operands: Sequence[SSAValue] = (), **rest: Any) -> Self:
        return super().create(operands=_factors(operands), **rest)

    @property
    def domain(self) -> Indices:
        return broadcast_shapes(*(x.shape for x in self.operand_specs))

    @cached_property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(sorted(normalize_axes(self.axes, len(self.domain))))

    def kept(self, per_axis: Indices) -> Indices:
        """Returns the entries of a per-axis tuple for the axes that are not reduced."""
        return tuple(item for axis, item in enumerate(per_axis) if axis not in self.reduced_axes)

    @property
    def long_axes(self) -> list[int]:
        """The result's axes that are longer than 1, numbered as in the domain."""
        return [a for a, size in enumerate(self.domain) if size != 1 and a not in self.reduced_axes]

    @property
    def row_axes(self) -> list[int]:
        """The long axes before the last, along which the second operand is reused."""
        return [axis for axis in self.long_axes[:-1] if self.operand_specs[1].shape[axis] == 1]

    def size_along(self, axes: Sequence[int]) -> Index:
        domain = self.domain
        return product(domain[axis] for axis in axes)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        a, b = operands
        require_kind(NUMBERS, a, b)
        if a.rank != b.rank or a.dtype.working is not a.dtype:
            raise FusecError(f"needs one rank, and floats of 32 bits or more, got {a} and {b}")
        if self.lanes is not None and not 1 < self.lanes <= 64:
            raise FusecError(f"'lanes' must be from 2 to 64, not {self.lanes}")
        if self.paired and (a.dtype is not I32 or self.lanes is None):
            raise FusecError("only packed operands of type i32 can be paired")
        return [Spec(self.kept(self.domain), a.dtype)]

    def scalar(self, *operands: Scalar) -> Scalar:
        """Returns one term of the sum."""
        a, b = operands
        return a.apply("loop.pair_products", b) if self.paired else a * b

    def evaluate(self, *operands: Array, widens: bool = True) -> Array:
        a, b = operands
        wide = (F64 if self.spec.dtype is F32 and widens else self.spec.dtype).numpy
        parts = [(a >> 16, b >> 16), (a << 16 >> 16, b << 16 >> 16)] if self.paired else [(a, b)]
        # A sum starts from +0.0.
        total = sum(self._total(x.astype(wide), y.astype(wide)) for x, y in parts)
        return np.asarray(total).astype(self.spec.dtype.numpy).reshape(concrete(self.spec.shape))

    def _total(self, *operands: Array) -> Array:
        domain = concrete(self.domain)
        long = [axis for axis, size in enumerate(domain) if size != 1]
        arguments: list[Array | list[int]] = []
        for x in operands:
            # Unless broadcast, einsum sums the other operand first, and misses inf - inf = NaN.
            summed = [domain[a] if a in self.reduced_axes else n for a, n in enumerate(x.shape)]
            x = np.broadcast_to(x, summed)
            own = [number for number, axis in enumerate(long) if x.shape[axis] != 1]
            arguments += [x.squeeze(), own]
        kept = [long.index(axis) for axis in self.long_axes]
        return np.asarray(np.einsum(*arguments, kept, optimize=True))


OPS = (Contract,)
