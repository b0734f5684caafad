"""The tracer for an array."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError, FusecTypeError, FusecValueError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.index import Index, Indices
from fusec.dialects.tensors import Strided, dense_strides
from fusec.frontends.numpy.conversions import INT64, Converted, formatted
from fusec.frontends.numpy.guards import Source
from fusec.frontends.numpy.numbers import from_size
from fusec.frontends.numpy.scopes import Scope
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.storage import Storage, View
from fusec.frontends.numpy.strides import element_strides, generalised
from fusec.frontends.numpy.trace import current_trace
from fusec.frontends.numpy.view_steps import Component, Step

_METHODS = (
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("cumsum", "cumprod", "round", "dot", "take", "repeat", "squeeze", "swapaxes", "ravel"),
    *("trace", "diagonal", "searchsorted", "argsort", "argpartition", "nonzero"),
)


class TracedArray(NDArrayOperatorsMixin):
    """The tracer for a NumPy array or scalar.

    `is_scalar` is true for a NumPy scalar, which unlike an array of rank 0 is immutable.
    """

    def __init__(
        self, storage: Storage, node: View | None, strides: Sequence[Index], is_scalar: bool = False
    ) -> None:
        self.storage = storage
        self.node = node or storage.root
        self._strides = tuple(strides)
        self._is_input = False
        self.is_scalar = is_scalar
        self._scope = storage.trace.scope

    @property
    def home(self) -> Scope:
        """Returns the outermost scope in which the array means anything."""
        return self._scope if self.node.depth else self.storage.home

    @property
    def symbolic_strides(self) -> Indices:
        """Returns the strides in elements that NumPy's array would have."""
        if self._is_input:  # An input gets symbols for its sizes only once it is used.
            numbers, shapes = cast(Sequence[int], self._strides), current_trace().shapes
            self._strides, self._is_input = generalised(numbers, self.tensor.shape, shapes), False
        return self._strides

    @property
    def element_strides(self) -> tuple[int, ...]:
        """Returns those strides at the example sizes."""
        shapes = current_trace().shapes
        strides = tuple(map(shapes.example, self.symbolic_strides))
        if len(set(map(abs, strides))) < len(strides):
            # A size of 0 or 1 can hide the order of two axes, which other sizes would show.
            for size in (n for n in self.tensor.shape if shapes.example(n) < 2 and not is_bound(n)):
                shapes.assume(1 - size)
        return strides

    @classmethod
    def of_input(cls, example: Strided, source: Source, name: str = "") -> TracedArray:
        (storage := Storage(current_trace(), name=name)).bind(example, source)
        array = cls(storage, None, element_strides(example))
        array._is_input = True
        return array

    @classmethod
    def new(
        cls, value: Tensor, like: Sequence[TracedArray] = (), scalar: bool = True
    ) -> TracedArray:
        """Returns a new array, laid out as the first of `like` with its shape, or row-major."""
        model = next((x.element_strides for x in like if x.tensor.shape == value.shape), ())
        order = sorted(range(value.rank), key=lambda axis: -abs(model[axis]) if model else 0)
        return cls.ordered(value, order, scalar)

    @classmethod
    def ordered(cls, value: Tensor, order: Sequence[int], scalar: bool = True) -> TracedArray:
        """Returns a new array whose axes lie in memory in that order, slowest first."""
        strides = dense_strides(value.shape, order)
        storage = Storage(current_trace(), value)
        storage.is_immutable = scalar and value.rank == 0
        return cls(storage, None, strides, storage.is_immutable)

    def viewed(self, step: Step, strides: Sequence[Index]) -> TracedArray:
        storage = Storage(self.storage.trace, self.tensor) if self.is_scalar else self.storage
        node = (storage.root if self.is_scalar else self.node).then(step, self.tensor.shape)
        return TracedArray(storage, node, strides, self.is_scalar and not strides)

    @property
    def tensor(self) -> Tensor:
        """Returns the graph value that the array holds now."""
        if self.storage.trace is not current_trace():
            raise FusecError("this array belongs to an earlier call of a jitted function")
        return self.storage.read(self.node)

    def overwrite(self, value: Tensor) -> None:
        if self.is_scalar:
            raise FusecError("a NumPy scalar cannot be assigned to")
        # The last step of `x[i] += y` assigns what the view already holds.
        if self.node.refusal or value is not self.tensor:
            self.storage.write(self.node, value)
            self.storage.trace.mutates = True

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes `isinstance` answer as it would for the real thing."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_size, self.tensor.shape))

    @shape.setter
    def shape(self, shape: Any) -> None:
        if (reshaped := self.reshape(shape)).storage is not self.storage:
            raise FusecError("this array cannot be given that shape without a copy")
        if self.storage.source is not None and not self.node.depth:
            raise current_trace().give_up("the shape of the caller's array is assigned to")
        if not self.home.is_within(current_trace().scope):
            raise current_trace().unstage("it assigns to the shape of an array")
        self.node, self._strides = reshaped.node, reshaped.symbolic_strides

    @property
    def ndim(self) -> int:
        return self.tensor.rank

    @property
    def size(self) -> Any:
        return from_size(self.tensor.spec.size)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype.numpy

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def _component(self, name: str) -> TracedArray:
        if self.is_scalar:
            return TracedArray.new(Component(name).read(self.tensor))
        return self.viewed(Component(name), [2 * step for step in self.symbolic_strides])

    @property
    def real(self) -> TracedArray:
        return self._component("real") if self.dtype.kind == "c" else self

    @real.setter
    def real(self, value: Any) -> None:
        self._set_component(self.real, value)

    @property
    def imag(self) -> Any:
        if self.dtype.kind == "c":
            return self._component("imag")
        zeros = np.zeros_like(self)
        return zeros[()] if self.is_scalar else np.broadcast_to(zeros, self.shape)

    @imag.setter
    def imag(self, value: Any) -> None:
        if self.dtype.kind != "c":
            raise FusecTypeError("a real array has no imaginary part to set")
        self._set_component(self.imag, value)

    def _set_component(self, part: TracedArray, value: Any) -> None:
        if self.is_scalar:
            raise AttributeError("the parts of a NumPy scalar are not writable")
        part[...] = value

    def conjugate(self) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, np.ufunc):
            return function(self, *args, **kwargs)
        return current_trace().numpy.function(function, (self, *args), kwargs)

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return self._call(np.reshape, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return self._call(np.transpose, axes[0] if len(axes) == 1 else axes or None)

    def astype(
        self,
        dtype: Any,
        order: str = "K",
        casting: Any = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise FusecTypeError(
                f"cannot cast {self.dtype} to {np.dtype(dtype)} by the rule '{casting}'"
            )
        converted = self._call(np.array, dtype, copy=copy or None, order=order)
        return converted[()] if self.is_scalar else converted

    def copy(self, order: str = "C") -> Any:
        return self if self.is_scalar else self._call(np.array, order=order)

    def __copy__(self, *memo: object) -> Any:
        return self.copy("K")

    __deepcopy__ = __copy__

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(-1, order=order).copy()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    def __pow__(self, exponent: Any) -> Any:
        """Squares booleans as NumPy's operator does, where `np.power` would promote them."""
        squares_booleans = self.dtype == bool and not self.is_scalar and exponent.__class__ is int
        return np.square(self) if squares_booleans and exponent == 2 else np.power(self, exponent)

    def clip(self, min: Any = None, max: Any = None, **kwargs: Any) -> Any:
        return self._call(np.clip, min, max, **kwargs)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return current_trace().numpy.function(np.compress, (condition, self, *args), kwargs)

    def sort(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = self._call(np.sort, operator.index(axis), *args, **kwargs)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise FusecValueError("an array cannot be filled with a sequence")
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        return current_trace().numpy.ufunc(ufunc, method, inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return current_trace().numpy.function(function, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return current_trace().numpy.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        current_trace().numpy.set_item(self, key, value)

    def __len__(self) -> int:
        if self.ndim == 0:
            raise TypeError("len() of unsized object")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        return map(partial(operator.getitem, self), range(len(self)))

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS:
            return lambda *args, **kwargs: self._call(getattr(np, name), *args, **kwargs)
        if not hasattr(np.ndarray, name) or name.startswith("_"):
            raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")
        if not (trace := current_trace()).can_break:
            raise FusecError(f"ndarray.{name} is not supported")
        return trace.graph_break(f"ndarray.{name}", getattr, self, name)

    def __repr__(self) -> str:
        return formatted(repr, self)

    def __str__(self) -> str:
        return formatted(str, self)

    def __format__(self, spec: str) -> str:
        return formatted(format, self, spec)

    def known_value(self) -> Array | None:
        """Returns the contents if they depend on no input, as for `np.zeros(3)`, or else None."""
        return self.storage.trace.known_value(self.tensor.value)

    def _concrete(self, use: str) -> Array:
        if (value := self.known_value()) is None:
            trace = current_trace()
            if trace.breaks is None or not trace.can_break:
                cause = f"{use} needs the values of a traced array, which are not known yet"
                raise FusecError(cause)
            value = trace.breaks.real_value(self)
        value = np.array(value)
        value.flags.writeable = False
        return value

    def __bool__(self) -> bool:
        return bool(self._concrete("this branch"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._concrete("this conversion to a real array"), dtype, copy=copy)

    def __float__(self) -> float:
        return float(self._concrete("float()"))

    def __complex__(self) -> complex:
        return complex(self._concrete("complex()"))

    def __int__(self) -> int:
        return int(self._concrete("int()"))

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise TypeError("unhashable type: 'numpy.ndarray'")
        return hash(self._concrete("hash()")[()])

    def __index__(self) -> int:
        return self._concrete("a Python index or size").__index__()

    def converted(self, kind: type) -> Any:
        """Returns the array as a Python number of that type, or as a tracer for one."""
        if self.ndim or self.known_value() is not None:
            return kind(self)
        if (trace := current_trace()).can_break:
            return trace.graph_break(f"{kind.__name__}()", kind, self)
        is_int64 = kind is int and self.dtype == np.int64
        return Converted(self.tensor, kind, INT64 if is_int64 else None)

    def item(self, *index: Any) -> Any:
        key = index[0] if len(index) == 1 else index
        element = self.reshape(-1)[key] if index and not isinstance(key, tuple) else self[key]
        return element.reshape(()).converted(type(self.dtype.type(0).item()))

    def tolist(self) -> Any:
        return self._concrete("tolist()").tolist()
