"""Ops that make a tensor from no operands."""

from collections.abc import Sequence

import numpy as np

from fusec.dialects.dtypes import I64, Array, DType, Number
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.base import GraphOp, concrete
from fusec.dialects.index import Expr, Index
from fusec.dialects.op import INTEGER, NUMBER, Kind, list_of, param
from fusec.dialects.tensors import Spec, normalize_axes


def _require_fit(value: Index | float, dtype: DType) -> None:
    if dtype.is_float or isinstance(value, Expr):
        return
    low, high = dtype.limits
    if not (low <= value <= high and value == int(value)):
        raise FusecError(f"{value} is not a value of type {dtype}")


class Source(GraphOp):
    arity = 0
    declares_type = True


def _require_real(spec: Spec) -> None:
    if spec.dtype.is_complex:
        raise FusecError(f"cannot give {spec}; join two real tensors with graph.complex")


class Fill(Source):
    """Every element is `value`, rounded to the element type. The value may be a size."""

    name = "graph.fill"
    value = param(NUMBER)

    @property
    def number(self) -> Number | None:
        """The rounded value, unless it is symbolic."""
        return None if isinstance(self.value, Expr) else self.spec.dtype.round(self.value)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _require_real(self.spec)
        _require_fit(self.value, self.spec.dtype)
        return [self.spec]

    def requirements(self) -> list[tuple[Index, str]]:
        dtype = self.spec.dtype
        if not isinstance(self.value, Expr) or dtype.is_float or dtype is I64:
            return []
        low, high = map(int, dtype.limits)
        complaint = f"{self.value} is not a value of type {dtype}"
        return [(self.value - low, complaint), (high - self.value, complaint)]

    def evaluate(self, *operands: Array) -> Array:
        return np.full(concrete(self.spec.shape), self.number, self.spec.dtype.numpy)


class Iota(Source):
    """Every element is its own position along `axis`."""

    name = "graph.iota"
    axis = param(INTEGER, 0)

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _require_real(self.spec)
        normalize_axes([self.axis], self.spec.rank)
        return [self.spec]

    def evaluate(self, *operands: Array) -> Array:
        shape = concrete(self.spec.shape)
        positions = np.indices(shape, sparse=True)[self.axis]
        return np.broadcast_to(positions, shape).astype(self.spec.dtype.numpy)


class Data(Source):
    """A tensor that is in memory before the program runs, row-major."""


class Constant(Data):
    """The listed `values`, in row-major order."""

    name = "graph.constant"
    values = param(
        list_of("a list of numbers", Kind[Number]("", lambda v: isinstance(v, int | float)))
    )

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        _require_real(self.spec)
        if len(self.values) != self.spec.size:
            raise FusecError(f"{len(self.values)} values do not fill {self.spec}")
        for value in self.values:
            _require_fit(value, self.spec.dtype)
        return [self.spec]

    def evaluate(self, *operands: Array) -> Array:
        dtype = self.spec.dtype
        flat = np.array([dtype.round(value) for value in self.values], dtype.numpy)
        return flat.reshape(concrete(self.spec.shape))


OPS = (Fill, Iota, Constant)
