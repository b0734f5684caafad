"""Weights. The IR holds their names, and a store holds their values."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
from xdsl.ir import Operation

from fusec._private.xdsl import walk
from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.builder import GraphBuilder, Tensor
from fusec.dialects.graph.sources import Data
from fusec.dialects.op import TEXT, param
from fusec.dialects.tensors import Spec


@dataclass(frozen=True)
class Origin:
    """Where a parameter's value came from. Equal origins have equal values, in any model."""

    identity: Hashable = field(default_factory=object)
    reread: Callable[[], Array] | None = field(default=None, compare=False)
    """A function that reads the value again once it is released, or raises a FusecError."""
    is_borrowed: bool = False
    """If true, the array belongs to a caller, who may change it at any time."""


class BoundName(str):
    """A name that holds on to its array, which thus lives as long as some op has that name.

    A *deferred* one has no array yet, and asks its origin for the value whenever that is needed.
    """

    held: Array | None
    origin: Origin

    def __new__(cls, name: str, array: Array | None, origin: Origin | None) -> Self:
        bound = super().__new__(cls, name)
        bound.held, bound.origin = array, origin or Origin(is_borrowed=True)
        return bound

    @property
    def array(self) -> Array:
        if self.held is not None:
            return self.held
        assert self.origin.reread is not None
        return self.origin.reread()


def _spec_of(array: Array) -> Spec:
    if array.dtype.name not in dtypes.BY_NUMPY_NAME:
        raise FusecError(f"a parameter cannot have elements of type {array.dtype}")
    return Spec(array.shape, dtypes.BY_NUMPY_NAME[array.dtype.name])


class Parameter(Data):
    """The array that the store has under `key`. Nothing ever changes it."""

    name = "graph.parameter"
    key = param(TEXT)
    reads: ClassVar[int] = 0
    """The number of reads of any parameter's value. It shows whether a pass depended on one."""

    @property
    def is_bound(self) -> bool:
        return isinstance(self.key, BoundName)

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.key, BoundName) and self.key.held is None

    @property
    def bound(self) -> BoundName:
        if not isinstance(self.key, BoundName):
            raise FusecError(f"no value was given for the parameter {self.key!r}", self.location)
        return self.key

    @property
    def array(self) -> Array:
        """The array that the store was given, and not a copy."""
        Parameter.reads += 1
        return self.bound.array

    @property
    def origin(self) -> Origin:
        return self.bound.origin

    def check_value(self, given: Spec) -> None:
        if given != self.spec:
            cause = f"the parameter {str(self.key)!r} is {given}, not {self.spec}"
            raise FusecError(cause, self.location)

    def rebind(self, array: Array | None, origin: Origin) -> None:
        self.key = BoundName(str(self.key), array, origin)

    def unbind(self) -> None:
        self.key = str(self.key)

    def drop_all_references(self) -> None:
        """Releases the array too, since an erased op lives on until the cycle collector runs."""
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


def parameter(
    builder: GraphBuilder, key: str, array: Array, origin: Origin | None = None
) -> Tensor:
    """Adds an array to the store, without copying it. A key must always stand for the same one.

    An array with no origin is borrowed.
    """
    return builder.op(Parameter, spec=_spec_of(array), key=BoundName(key, array, origin))


def deferred_parameter(builder: GraphBuilder, key: str, spec: Spec, origin: Origin) -> Tensor:
    """Adds a parameter whose value is not read or computed until it is needed."""
    return builder.op(Parameter, spec=spec, key=BoundName(key, None, origin))


def derived_key(sources: Iterable[str], recipe: object) -> str:
    """Returns the key of a parameter derived by a recipe. Its prefix is the first source's."""
    keys = list(sources)
    digest = hashlib.sha256(repr((keys, recipe)).encode()).hexdigest()
    return f"{''.join(keys[:1]).partition('#')[0]}#{digest[:16]}"


def parameters_in(root: Operation) -> list[Parameter]:
    return [op for op in walk(root) if isinstance(op, Parameter)]


def bind(root: Operation, store: Mapping[str, Array], origins: Mapping[str, Origin] = {}) -> None:
    """Binds each parameter whose key is in the store to its value."""
    names: dict[str, BoundName] = {}
    for op in (op for op in parameters_in(root) if op.key in store):
        key = str(op.key)
        try:
            array = names[key].array if key in names else np.asarray(store[key])
            given = _spec_of(array)
        except (FusecError, ValueError, TypeError, RuntimeError) as error:
            raise FusecError(
                f"the parameter {key!r} cannot be used: {error}", op.location
            ) from None
        op.check_value(given)
        native = array.astype(given.dtype.numpy, copy=False)
        op.key = names.setdefault(key, BoundName(key, native, origins.get(key)))


def store_of(root: Operation) -> dict[str, Array]:
    """Returns the value of each parameter that is in use, by key."""
    return {str(op.key): op.evaluate() for op in parameters_in(root)}


OPS = (Parameter,)
