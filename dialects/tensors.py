"""Tensor types. They are MLIR's, with an encoding that names each `?`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
from xdsl.dialects.builtin import DYNAMIC_INDEX, NoneAttr, TensorType
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from fusec._private.xdsl import TYPE_FIELD
from fusec.dialects import dtypes
from fusec.dialects.dtypes import DType
from fusec.dialects.errors import FusecAxisError, FusecError, FusecLimitError, FusecValueError
from fusec.dialects.index import Expr, Index, Indices, depth, memoized, names, product
from fusec.dialects.lazy import cached_property
from fusec.dialects.limits import MAX_ELEMENTS, MAX_NESTING, MAX_RANK, require_within
from fusec.dialects.literals import parse_index


@irdl_attr_definition
class DimsAttr(Data[Indices]):
    """The sizes of a tensor's dynamic dimensions: `tensor<?x3x?xf32, #graph.dims<N, 2*M>>`."""

    name = "graph.dims"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Indices:
        start = parser.pos
        sizes = parser.parse_comma_separated_list(
            parser.Delimiter.ANGLE, lambda: parse_index(parser)
        )
        if any("." in name for size in sizes for name in names(size)):
            parser.raise_error("a size's name cannot hold a '.'; those are fusec's own", start)
        return tuple(sizes)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{', '.join(map(str, self.data))}>")


@dataclass(frozen=True)
class Spec:
    """A tensor type in the form that is convenient to compute with."""

    shape: Indices
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> Index:
        return product(self.shape)

    @property
    def nbytes(self) -> Index:
        return self.size * self.dtype.numpy.itemsize


def pairs_spec(spec: Spec) -> Spec:
    """Returns the type of a complex tensor's floats, with the parts along a new last axis."""
    return Spec((*spec.shape, 2), spec.dtype.real)


def complex_spec(pairs: Spec) -> Spec:
    if pairs.shape[-1:] != (2,) or pairs.dtype not in dtypes.COMPLEX_OF:
        raise FusecError(f"complex numbers are f32 or f64 along a last axis of 2, not {pairs}")
    return Spec(pairs.shape[:-1], dtypes.COMPLEX_OF[pairs.dtype])


class Strided(Protocol):
    """The description that an array in any memory gives of itself, in NumPy's words."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def flags(self) -> Any: ...


def check_shape(shape: Indices) -> None:
    if len(shape) > MAX_RANK:
        raise FusecLimitError(f"rank {len(shape)} is past the limit of {MAX_RANK}")
    for size in shape:
        require_within(depth(size), MAX_NESTING, "the nesting of a size's formula")
    known = [size for size in shape if isinstance(size, int) and size]
    if min(known, default=0) < 0:
        raise FusecValueError(f"the shape {list(shape)} has a negative size")
    if math.prod(known) > MAX_ELEMENTS:
        raise FusecLimitError(f"the shape {list(shape)} is past the limit of 2^47 elements")


@lru_cache(maxsize=4096)
def tensor_type(spec: Spec) -> Attribute:
    check_shape(spec.shape)
    dynamic = tuple(size for size in spec.shape if isinstance(size, Expr))
    shape = [size if isinstance(size, int) else DYNAMIC_INDEX for size in spec.shape]
    return TensorType(spec.dtype.element_type, shape, DimsAttr(dynamic) if dynamic else NoneAttr())


def spec_of(holder: SSAValue | Attribute) -> Spec:
    type_: Any = getattr(holder, TYPE_FIELD, holder)
    # Kept on the attribute: hashing one for a cache costs more than decoding it.
    try:
        spec: Spec = type_.fusec_spec
    except AttributeError:
        spec = vars(type_)["fusec_spec"] = _decode(type_)
    return spec


def _decode(type_: Attribute) -> Spec:
    if not isinstance(type_, TensorType):
        raise FusecError(f"expected a tensor, got {type_}")
    if type_.element_type not in dtypes.BY_TYPE:
        known = ", ".join(dtypes.BY_NAME)
        raise FusecError(f"the element type {type_.element_type} is not one of {known}")
    shape = type_.get_shape()
    sizes = list(type_.encoding.data) if isinstance(type_.encoding, DimsAttr) else []
    if len(sizes) != shape.count(DYNAMIC_INDEX):
        raise FusecError(
            f"{type_} needs one name for each '?', as in tensor<?x8xf32, #graph.dims<N>>"
        )
    named = tuple(sizes.pop(0) if size == DYNAMIC_INDEX else size for size in shape)
    check_shape(named)
    return Spec(named, dtypes.BY_TYPE[type_.element_type])


@lru_cache(maxsize=4096)
def broadcast_shapes(*shapes: Indices) -> Indices:
    """Broadcasts by NumPy's rule. A symbolic size matches itself and 1, and never stretches."""
    rank = max(map(len, shapes))
    result: list[Index] = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = {size for size in sizes if size != 1}
        if len(distinct) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes)
            raise FusecValueError(f"the shapes {listed} do not broadcast")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


@lru_cache(maxsize=4096)
def broadcast_index(index: Indices, shape: Indices) -> Indices:
    """Returns the index into an operand of this shape for one element of a broadcast result."""
    trailing = index[len(index) - len(shape) :]
    return tuple(0 if size == 1 else at for at, size in zip(trailing, shape, strict=True))


def regroups(old: Sequence[Index], new: Sequence[Index]) -> bool:
    """Returns whether a reshape merges or splits axes, and does not only add or drop ones of 1."""
    return [n for n in old if n != 1] != [n for n in new if n != 1]


def dense_strides(shape: Indices, order: Sequence[int] | None = None) -> Indices:
    """Returns the strides in elements for axes in `order`, slowest first, or else row-major."""
    return _dense_strides(tuple(shape), None if order is None else tuple(order))


@memoized
def _dense_strides(shape: Indices, order: Sequence[int] | None) -> Indices:
    strides: list[Index] = [0] * len(shape)
    step: Index = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def normalize_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Returns the axes counted from the front, in the given order."""
    for axis in axes:
        if not -rank <= axis < rank:
            raise FusecAxisError(f"axis {axis} is out of range for rank {rank}")
    normalized = tuple(axis % rank for axis in axes)
    if len(set(normalized)) != len(normalized):
        raise FusecValueError(f"the axes {list(axes)} repeat")
    return normalized
