"""An ONNX model as plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import Origin

ELEMENT_TYPES = {
    1: dtypes.F32,
    2: dtypes.U8,
    3: dtypes.I8,
    4: dtypes.U16,
    5: dtypes.I16,
    6: dtypes.I32,
    7: dtypes.I64,
    9: dtypes.BOOL,
    10: dtypes.F16,
    11: dtypes.F64,
    12: dtypes.U32,
    13: dtypes.U64,
    16: dtypes.BF16,
}
"""By their numbers in `TensorProto.DataType`."""


class Unsupported(FusecError):
    """The model may be valid, but uses something that fusec lacks."""


def element_type(code: int) -> DType:
    if code not in ELEMENT_TYPES:
        from onnx import TensorProto

        names = {number: name.lower() for name, number in TensorProto.DataType.items()}
        raise Unsupported(f"unsupported types: {names.get(code, code)}")
    return ELEMENT_TYPES[code]


@dataclass(frozen=True, eq=False)
class Weight:
    """An initializer, or the value of a Constant node."""

    name: str
    read: Callable[[], Array]
    origin: Origin = field(default_factory=Origin)


@dataclass(frozen=True)
class Port:
    """An input or an output. Its `name`, `type` and `shape` are as onnxruntime gives them."""

    name: str
    dtype: DType
    dims: tuple[int | str | None, ...] | None
    """None if even the rank is unknown."""

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.dims or ())

    @property
    def type(self) -> str:
        spelt = {dtypes.F32: "float", dtypes.F64: "double"}.get(self.dtype, self.dtype.numpy_name)
        return f"tensor({spelt})"


class Reference(NamedTuple):
    """In a function's body, the attribute that its caller has under this name."""

    name: str


@dataclass(frozen=True)
class Node:
    op: str
    """With its domain in front, unless that is ONNX's own."""
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    opset: int
    serialized: bytes | None
    """The NodeProto, if the standard defines the op by a function."""


@dataclass(frozen=True)
class Graph:
    """A model's graph, a node's subgraph, or a function."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    weights: Mapping[str, Weight] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """A function's attributes."""


@dataclass(frozen=True)
class Model:
    name: str
    graph: Graph
    inputs: list[Port]
    """Those that must be fed."""
    overridable: list[Port]
    outputs: list[Port]
    functions: Mapping[str, Graph]
