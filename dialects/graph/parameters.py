"""Weights. The IR holds their names, and a store holds their values."""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import numpy as np
from xdsl.ir import Operation

from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.sources import Data
from fusec.dialects.op import TEXT, param
from fusec.dialects.tensors import Spec

_bindings = itertools.count()


class _BoundName(str):
    """A name that holds on to its array, which thus lives as long as some op has that name."""

    array: Array
    binding: int

    def __new__(cls, name: str, array: Array) -> Self:
        bound = super().__new__(cls, name)
        bound.array, bound.binding = array, next(_bindings)
        return bound


def _spec_of(array: Array) -> Spec:
    if array.dtype.name not in dtypes.BY_NUMPY_NAME:
        raise FusecError(f"a parameter cannot have elements of type {array.dtype}")
    return Spec(array.shape, dtypes.BY_NUMPY_NAME[array.dtype.name])


class Parameter(Data):
    """The array that the store has under `key`. Nothing ever changes it."""

    name = "graph.parameter"
    key = param(TEXT)

    @property
    def is_bound(self) -> bool:
        return isinstance(self.key, _BoundName)

    @property
    def _bound(self) -> _BoundName:
        if not isinstance(self.key, _BoundName):
            raise FusecError(f"no value was given for the parameter {self.key!r}", self.location)
        return self.key

    @property
    def array(self) -> Array:
        """The very object that the store was given."""
        return self._bound.array

    @property
    def binding(self) -> int:
        """Tells its value from one that has the same key in another model."""
        return self._bound.binding

    def unbind(self) -> None:
        self.key = str(self.key)

    def drop_all_references(self) -> None:
        """An erased op waits for the cycle collector, which its array must not do."""
        super().drop_all_references()
        self.unbind()

    def infer(self, *operands: Spec) -> Sequence[Spec]:
        if not all(isinstance(size, int) for size in self.spec.shape):
            raise FusecError(f"the sizes of {self.spec} must be numbers")
        return [self.spec]

    def evaluate(self, *operands: Array) -> Array:
        view = self.array.view()
        view.flags.writeable = False
        return view


def parameter(builder: GraphBuilder, key: str, array: Array) -> Tensor:
    """Adds an array to the store, without copying it. A key must always stand for the same one."""
    return builder.op(Parameter, spec=_spec_of(array), key=_BoundName(key, array))


def derived_key(sources: Iterable[str], recipe: object) -> str:
    """A key for what the recipe makes of these parameters. It starts as the first one's does."""
    keys = list(sources)
    digest = hashlib.sha256(repr((keys, recipe)).encode()).hexdigest()
    return f"{''.join(keys[:1]).partition('#')[0]}#{digest[:16]}"


def parameters_in(root: Operation) -> list[Parameter]:
    return [op for op in root.walk() if isinstance(op, Parameter)]


def bind(root: Operation, store: Mapping[str, Array]) -> None:
    """Gives the parameters that the store has their values."""
    for op in parameters_in(root):
        if op.key in store:
            array = np.asarray(store[op.key])
            if (given := _spec_of(array)) != op.spec:
                raise FusecError(f"the parameter {op.key!r} is {given}, not {op.spec}", op.location)
            op.key = _BoundName(op.key, array.astype(given.dtype.numpy, copy=False))


def store_of(root: Operation) -> dict[str, Array]:
    """The parameters in use."""
    return {str(op.key): op.evaluate() for op in parameters_in(root)}


OPS = (Parameter,)
