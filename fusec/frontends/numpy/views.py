"""NumPy's functions that give a view of an array."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fusec.dialects.errors import FusecError, FusecValueError
from fusec.dialects.graph.builder import Tensor
from fusec.dialects.graph.storage import Copy
from fusec.dialects.index import Index, product
from fusec.dialects.tensors import broadcast_shapes, regroups
from fusec.frontends.numpy.array import TracedArray
from fusec.frontends.numpy.guards import call, expression
from fusec.frontends.numpy.numbers import from_size
from fusec.frontends.numpy.operands import (
    aligned,
    as_array,
    as_axes,
    as_shape,
    broadcasted,
    divided,
)
from fusec.frontends.numpy.positions import dynamic_quotient
from fusec.frontends.numpy.registry import implements
from fusec.frontends.numpy.shapes import is_bound
from fusec.frontends.numpy.strides import after_reshape, are_row_major, is_always_row_major, nesting
from fusec.frontends.numpy.trace import current_trace
from fusec.frontends.numpy.view_steps import Broadcasted, Derived, Reshaped, Transposed

_CONTIGUITY = "{}.flags.num & 3 == {}"
"""The guard on contiguity.

The two lowest flags say whether an array is row-major, and whether it is column-major.
"""


def derived(x: TracedArray, step: Derived) -> TracedArray:
    """Returns the view. Each of its strides is a sum of x's, and NumPy shows of which."""
    strides: list[Index] = [0] * step.read(x.tensor).rank
    shape = [*map(current_trace().shapes.example, x.tensor.shape)]
    for unit, stride in zip(np.eye(x.ndim, dtype=int), x.symbolic_strides, strict=True):
        # This array has no memory, so it is kept in no variable for a debugger to read.
        counts = step.take(as_strided(np.empty(1, np.uint8), shape, unit)).strides
        strides = [total + count * stride for total, count in zip(strides, counts, strict=True)]
    return x.viewed(step, strides)


def _guard_contiguity(x: TracedArray) -> None:
    """Guards on the contiguity, or else the nesting, of the inputs that x's layout comes from."""
    trace = current_trace()
    if x.storage.source is not None:
        inputs = [x.storage]
    else:
        inputs = [each for each in trace.input_storages if min(len(each.example.shape), x.ndim) > 1]
    for storage in inputs if not trace.is_on_device else ():
        source, example = storage.source, storage.example
        assert source is not None and isinstance(example, np.ndarray)
        if all(check.template != _CONTIGUITY for check in source.checks):
            trace.guards.check(source, _CONTIGUITY, flags := example.flags.num & 3)
            if not flags:
                actual = call(nesting, source)
                trace.guards.require(expression("{} == {}", actual, nesting(example)))


def has_open_layout(x: TracedArray) -> bool:
    """Returns whether only a run can tell if x is row-major. A part of one row always is."""
    shape = x.tensor.shape
    may_vary = any(map(is_bound, shape)) and not is_always_row_major(shape, x.symbolic_strides)
    return may_vary or not x.storage.has_known_layout


def _view_or_copy(x: TracedArray, value: Tensor) -> TracedArray:
    """Returns what only a run could tell to be a view of x or a copy. Neither may be written to."""
    made = TracedArray.new(value, scalar=False)
    for storage in x.storage, *x.storage.live_aliases():
        made.storage.relate(storage, None)
    made.storage.site = x.storage.site or current_trace().scope.site
    return made


def reshaped(x: TracedArray, shape: Sequence[Index]) -> TracedArray:
    trace, value = current_trace(), x.tensor.reshape(shape)
    if regroups(x.tensor.shape, shape):
        trace.relies_on_layout = True
        if has_open_layout(x):
            return _view_or_copy(x, value)
    # Two reshapes are replayed as one, which would hide that the first has to copy.
    if x.storage.source is not None and isinstance(x.node.step, Reshaped):
        _guard_contiguity(x)
    strides = after_reshape(x.tensor.shape, x.symbolic_strides, tuple(shape), trace.shapes)
    if strides is None:
        _guard_contiguity(x)
        return TracedArray.new(value, scalar=False)
    return x.viewed(Reshaped(tuple(shape)), strides)


@implements(np.reshape)
def reshape(a: Any, shape: Any, order: str = "C") -> Any:
    x, sizes, shapes = as_array(a), list(as_shape(shape)), current_trace().shapes
    if order == "F":
        return reshape(x.T, [*map(from_size, sizes[::-1])]).T
    if order != "C":
        raise FusecError(f"reshaping in order '{order}' is not supported")
    if sizes.count(-1) == 1:
        axis, total, divisor = sizes.index(-1), x.tensor.spec.size, -product(sizes)
        quotient = dynamic_quotient(total, divisor, axis, len(sizes))
        sizes[axis] = divided(total, divisor) if quotient is None else quotient
    shapes.unify(x.tensor.spec.size, product(sizes))
    return reshaped(x, sizes)


@implements(np.ravel)
def ravel(a: Any, order: str = "C") -> Any:
    x = as_array(a)
    return reshape(contiguous(x.T), -1) if order == "F" else reshape(contiguous(x), -1, order)


def is_row_major(x: TracedArray) -> bool:
    trace = current_trace()
    trace.relies_on_layout = True
    _guard_contiguity(x)
    return are_row_major(x.tensor.shape, x.symbolic_strides, trace.shapes)


def contiguous(x: TracedArray) -> TracedArray:
    if has_open_layout(x):
        return _view_or_copy(x, x.tensor)
    return x if is_row_major(x) else TracedArray.new(x.tensor, scalar=False)


def in_order(value: Tensor, order: str | None, like: Sequence[Any], scalar: bool = True) -> Any:
    """Returns a new array in order "C" or "F", or in order "A" or "K" of those in `like`."""
    models = [x for x in like if type(x) is TracedArray]
    if order not in (None, "K", "A", "C", "F"):
        raise FusecValueError(f"the order must be 'C', 'F', 'A' or 'K', not {order!r}")
    if order in (None, "K") or value.rank < 2:
        return TracedArray.new(value, models, scalar)
    if order == "A":
        order = "F" if all(is_row_major(x.T) for x in models) else "C"
    axes = tuple(range(value.rank))[:: -1 if order == "F" else 1]
    return TracedArray.ordered(value.apply(Copy, order=axes), axes)


@implements(np.transpose)
def transpose(a: Any, axes: Any = None) -> Any:
    x = as_array(a)
    permutation = as_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(permutation) != x.ndim:
        raise FusecValueError(f"{len(permutation)} axes do not permute an array of rank {x.ndim}")
    return x.viewed(Transposed(permutation), [x.symbolic_strides[axis] for axis in permutation])


@implements(np.swapaxes)
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(np.ndim(a)))
    (i,), (j,) = as_axes(axis1, len(order)), as_axes(axis2, len(order))
    order[i], order[j] = j, i
    return transpose(a, order)


@implements(np.squeeze)
def squeeze(a: Any, axis: Any = None) -> Any:
    x, shapes = as_array(a), current_trace().shapes
    shape = x.tensor.shape
    axes = [each for each in as_axes(axis, x.ndim) if shapes.equal(shape[each], 1)]
    if axis is not None and len(axes) < len(as_axes(axis, x.ndim)):
        raise FusecValueError("cannot squeeze an axis whose size is not 1")
    for each in axes:
        shapes.unify(shape[each], 1)
    return reshaped(x, [size for each, size in enumerate(shape) if each not in axes])


@implements(np.broadcast_to)
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    x, sizes = as_array(array), as_shape(shape)
    x = x[...] if x.is_scalar else x
    broadcasted(x.tensor, sizes)
    strides = [
        0 if size == 1 else step
        for size, step in zip(x.tensor.shape, x.symbolic_strides, strict=True)
    ]
    return x.viewed(Broadcasted(sizes), [0] * (len(sizes) - x.ndim) + strides)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> Any:
    arrays = [as_array(each) for each in args]
    shape = broadcast_shapes(*(x.shape for x in aligned(*(x.tensor for x in arrays))))
    return tuple(
        x if x.tensor.shape == shape else broadcast_to(x, [*map(from_size, shape)]) for x in arrays
    )


@implements(np.shape)
def shape_of(a: Any) -> Any:
    return as_array(a).shape


@implements(np.ndim)
def ndim(a: Any) -> Any:
    return as_array(a).ndim


@implements(np.size)
def size(a: Any, axis: Any = None) -> Any:
    return (
        as_array(a).size
        if axis is None
        else from_size(product(as_array(a).tensor.shape[n] for n in as_axes(axis, ndim(a))))
    )
