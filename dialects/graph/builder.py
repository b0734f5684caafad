"""Builds graph ops from Python expressions, for decompositions and front ends."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import Operation, SSAValue

from fusec.dialects.dtypes import I64, Array, DType
from fusec.dialects.graph import elementwise as ew
from fusec.dialects.graph import movement, reductions, sources
from fusec.dialects.graph.base import GraphOp
from fusec.dialects.graph.complex import Complex
from fusec.dialects.index import Expr, Index, Indices
from fusec.dialects.tensors import Spec, spec_of


@dataclass
class GraphBuilder:
    insert: Callable[[Operation], object]
    location: LocationAttr | None = None
    known: dict[object, GraphOp] | None = None
    """A table for common-subexpression elimination. If given, composites are expanded too."""
    size_numbers: Iterator[int] = field(default_factory=count)
    """The counter that gives each size that a function binds a distinct name."""
    on_bind: Callable[[Expr], Index] = lambda size: size
    """Sees each size once it is bound. It may return an equal one, for later ops to use."""

    def results(
        self, op_class: type[GraphOp], *operands: Tensor, spec: Spec | None = None, **params: Any
    ) -> list[Tensor]:
        values = [x.value for x in operands]
        # Parameters are compared as text, so that 0.0 and -0.0 differ.
        key = op_class, *values, spec, repr(params)
        if (op := self.known.get(key) if self.known else None) is None:
            op = op_class.build(values, spec, self.location, **params)
            if self.known is not None and not op.is_primitive:
                expanded = op.expand(self.insert, self.known)
                op.drop_all_references()
                return [Tensor(self, result) for result in expanded]
            self.insert(op)
            if self.known is not None and op.results and op.is_mergeable:
                self.known[key] = op
        return [Tensor(self, result) for result in op.results]

    def op(self, op_class: type[GraphOp], *operands: Tensor, **params: Any) -> Tensor:
        (result,) = self.results(op_class, *operands, **params)
        return result

    def fill(self, value: Index | complex, dtype: DType, shape: Indices = ()) -> Tensor:
        if dtype.is_complex:
            re, im = (value, 0) if isinstance(value, Expr) else (value.real, value.imag)
            return self.fill(re, dtype.real, shape).apply(Complex, im)
        assert not isinstance(value, complex)
        number = value if isinstance(value, Expr) else dtype.round(value)
        return self.op(sources.Fill, spec=Spec(shape, dtype), value=number)

    def iota(self, length: Index, dtype: DType = I64) -> Tensor:
        return self.op(sources.Iota, spec=Spec((length,), dtype.real)).cast(dtype)

    def constant(self, array: Array, dtype: DType) -> Tensor:
        """Returns an array's elements, which the IR lists, in that type."""
        if dtype.is_complex:
            re, im = (self.constant(x, dtype.real) for x in (array.real, array.imag))
            return re.apply(Complex, im)
        values = tuple(map(dtype.round, array.ravel().tolist()))
        return self.op(sources.Constant, spec=Spec(array.shape, dtype), values=values)


def _binary(op_class: type[GraphOp], swap: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        return self.like(other).apply(op_class, self) if swap else self.apply(op_class, other)

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value under construction. Numbers and sizes beside it take its element type."""

    builder: GraphBuilder
    value: SSAValue

    @property
    def spec(self) -> Spec:
        return spec_of(self.value)

    @property
    def shape(self) -> Indices:
        return self.spec.shape

    @property
    def rank(self) -> int:
        return self.spec.rank

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    def like(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else self.builder.fill(other, self.dtype)

    def apply(self, op_class: type[GraphOp], *others: Operand, **params: Any) -> Tensor:
        return self.builder.op(op_class, self, *map(self.like, others), **params)

    __add__ = __radd__ = _binary(ew.Add)
    __mul__ = __rmul__ = _binary(ew.Mul)
    __sub__, __rsub__ = _binary(ew.Sub), _binary(ew.Sub, swap=True)
    __truediv__, __rtruediv__ = _binary(ew.Div), _binary(ew.Div, swap=True)
    __and__, __or__ = _binary(ew.And), _binary(ew.Or)
    __xor__ = _binary(ew.Xor)
    __lshift__, __rshift__ = _binary(ew.ShiftLeft), _binary(ew.ShiftRight)
    __lt__, __gt__ = _binary(ew.Less), _binary(ew.Greater)
    equals = _binary(ew.Equal)

    def __neg__(self) -> Tensor:
        return self.apply(ew.Neg)

    def __abs__(self) -> Tensor:
        return self.apply(ew.Abs)

    def __invert__(self) -> Tensor:
        return self.apply(ew.Not)

    def cast(self, dtype: DType) -> Tensor:
        return self if dtype is self.dtype else self.apply(ew.Cast, spec=Spec(self.shape, dtype))

    def bitcast(self, dtype: DType) -> Tensor:
        return self.apply(ew.Bitcast, spec=Spec(self.shape, dtype))

    def sqrt(self) -> Tensor:
        return self.apply(ew.Sqrt)

    def widen(self) -> Tensor:
        return self.cast(self.dtype.working)

    def _to_shape(self, op_class: type[GraphOp], shape: Sequence[Index]) -> Tensor:
        spec = Spec(tuple(shape), self.dtype)
        return self if spec == self.spec else self.apply(op_class, spec=spec)

    def reshape(self, shape: Sequence[Index]) -> Tensor:
        return self._to_shape(movement.Reshape, shape)

    def broadcast_to(self, shape: Sequence[Index]) -> Tensor:
        return self._to_shape(movement.Broadcast, shape)

    def transpose(self, permutation: Sequence[int]) -> Tensor:
        if list(permutation) == list(range(self.rank)):
            return self
        return self.apply(movement.Transpose, permutation=tuple(permutation))

    def slice(
        self, start: Sequence[Index], size: Sequence[Index], step: Sequence[Index] = ()
    ) -> Tensor:
        steps = tuple(step) if any(each != 1 for each in step) else None
        return self.apply(movement.Slice, start=tuple(start), size=tuple(size), step=steps)

    def pad_last(self, count: Index, value: Operand) -> Tensor:
        """Returns this tensor with `count` copies of `value` appended along the last axis."""
        if count == 0:
            return self
        zeros = (0,) * self.rank
        return self.apply(movement.Pad, value, before=zeros, after=(*zeros[1:], count))

    def along(self, axis: int, rank: int) -> Tensor:
        """Returns this vector, shaped to broadcast along one axis of a tensor of the given rank."""
        return self.reshape((*self.shape, *(1,) * (rank - 1 - axis % rank)))

    def reduce(self, op_class: type[GraphOp], axes: Sequence[int], keepdims: bool) -> Tensor:
        return self.apply(op_class, axes=tuple(axes), keepdims=keepdims)

    def sum(self, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        return self.reduce(reductions.Sum, axes, keepdims)

    def max(self, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        return self.reduce(reductions.Max, axes, keepdims)

    def positions(self, axis: int, dtype: DType) -> Tensor:
        """Returns each element's position along an axis, shaped to broadcast with the tensor."""
        return self.builder.iota(self.shape[axis], dtype).along(axis, self.rank)


Operand: TypeAlias = Tensor | Index | float


def select(condition: Tensor, if_true: Operand, if_false: Operand) -> Tensor:
    typed = if_true if isinstance(if_true, Tensor) else if_false
    assert isinstance(typed, Tensor), "one branch must have a type"
    return condition.apply(ew.Select, typed.like(if_true), typed.like(if_false))
