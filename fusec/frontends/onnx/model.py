"""An ONNX model as plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any, NamedTuple

from fusec.dialects import dtypes
from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import Origin
from fusec.dialects.limits import MAX_OPS, require_within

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
"""The supported types, by their numbers in `TensorProto.DataType`."""
TYPE_CODES = {dtype: code for code, dtype in ELEMENT_TYPES.items()}


class NarrowType(NamedTuple):
    """A type of integers with fewer than 8 bits, and the type that holds each one in the IR."""

    bits: int
    dtype: DType

    @property
    def name(self) -> str:
        return f"{self.dtype.numpy_name[:-1]}{self.bits}"


Packed = tuple[NarrowType, tuple[int, ...]]
NARROW_TYPES = {
    21: NarrowType(4, dtypes.U8),
    22: NarrowType(4, dtypes.I8),
    25: NarrowType(2, dtypes.U8),
    26: NarrowType(2, dtypes.I8),
}
"""The types that work inside a model, but not as its inputs or outputs."""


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
    packed: Packed | None = None
    """If `read` gives the bytes of narrow integers, their type and shape."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the value too, since the file may not be where it is unpickled."""
        return in_memory, (self.name, self.read(), self.packed)


def in_memory(name: str, array: Array, packed: Packed | None = None) -> Weight:
    return Weight(name, lambda: array, packed=packed)


@dataclass(frozen=True)
class Port:
    """An input or an output. Its `name`, `type` and `shape` are as onnxruntime gives them."""

    name: str
    dtype: DType
    dims: tuple[int | str | None, ...] | None
    """The declared dimensions, or None if even the rank is unknown."""
    is_typed: bool = True
    """False for an output that has only a name, such as one added to show an inner value."""

    @property
    def shape(self) -> list[int | str | None]:
        return list(self.dims or ())

    @property
    def type(self) -> str | None:
        spelt = {dtypes.F32: "float", dtypes.F64: "double"}.get(self.dtype, self.dtype.numpy_name)
        return f"tensor({spelt})" if self.is_typed else None


class Reference(NamedTuple):
    """In a function's body, the attribute that its caller has under this name."""

    name: str


@dataclass(frozen=True)
class Node:
    op: str
    """The op's name, with its domain in front unless that is ONNX's own."""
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
    """The default values of a function's attributes."""


@dataclass(frozen=True)
class Metadata:
    """A model's metadata, with onnxruntime's names and defaults."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = (1 << 63) - 1
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


class Interface(NamedTuple):
    """What a session tells its caller about a model."""

    inputs: list[Port]
    overridable: list[Port]
    outputs: list[Port]
    metadata: Metadata


@dataclass(frozen=True)
class Model:
    name: str
    graph: Graph
    inputs: list[Port]
    """The inputs that must be fed."""
    overridable: list[Port]
    outputs: list[Port]
    functions: Mapping[str, Graph]
    metadata: Metadata
    external_files: tuple[Path, ...]

    @property
    def interface(self) -> Interface:
        return Interface(self.inputs, self.overridable, self.outputs, self.metadata)


def _nodes_within(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for value in node.attributes.values():
            if isinstance(value, Graph):
                yield from _nodes_within(value)


def check_inlining(model: Model) -> None:
    """Raises an error if the model's functions recurse, or inline to too many nodes.

    Functions that each call the last one twice make a small file into any number of nodes.
    """
    calls = {op: [x.op for x in _nodes_within(body)] for op, body in model.functions.items()}
    counts: dict[str, int] = {}
    try:
        for op in TopologicalSorter(calls).static_order():
            counts[op] = 1 + sum(counts[callee] for callee in calls.get(op, ()))
    except CycleError as error:
        raise FusecError(f"the function {error.args[1][0]!r} calls itself") from None
    total = sum(counts.get(node.op, 1) for node in _nodes_within(model.graph))
    require_within(total, MAX_OPS, "the number of nodes, with functions inlined,")
