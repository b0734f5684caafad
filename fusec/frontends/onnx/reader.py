"""Turns the onnx package's protobufs into plain data, and refuses what fusec cannot run."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fusec.dialects.errors import FusecError, printable
from fusec.dialects.limits import require_within
from fusec.dialects.tensors import Spec, check_shape
from fusec.extras import install_command
from fusec.frontends.onnx import files
from fusec.frontends.onnx.model import (
    ELEMENT_TYPES,
    NARROW_TYPES,
    TYPE_CODES,
    Graph,
    Metadata,
    Model,
    Node,
    Port,
    Reference,
    Unsupported,
    Weight,
    check_inlining,
    in_memory,
)
from fusec.frontends.onnx.ops import CONVERTERS
from fusec.frontends.onnx.ordering import in_order

try:
    import onnx
    from google.protobuf.message import DecodeError
except ImportError as missing:
    raise FusecError(f"ONNX models need onnx ({missing}); run: {install_command('onnx')}") from None

NEWEST_OPSET = 29
LARGEST_SPARSE_BYTES = 1 << 31
"""The most bytes in a sparse tensor once it is dense: protobuf's limit for a dense one."""
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")

Opsets = Mapping[str, int]


def _text(name: str | bytes) -> str:
    """Returns the name as text. Protobuf gives bytes for one that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def _texts(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(map(_text, names))


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> Opsets:
    return {("" if each.domain == "ai.onnx" else each.domain): each.version for each in imports}


def _qualified(domain: str, name: str, overload: str) -> str:
    domain, name, overload = _texts([domain, name, overload])
    prefix = "" if domain in ("", "ai.onnx") else f"{domain}."
    return f"{prefix}{name}:{overload}" if overload else f"{prefix}{name}"


@cache
def _schema(op: str, opset: int) -> Any:
    domain, _, name = op.rpartition(".")
    try:
        return onnx.defs.get_schema(name, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _is_standard_function(op: str, opset: int) -> bool:
    schema = _schema(op, opset)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


class _Reader:
    def __init__(
        self, source: files.ModelFiles | None = None, local_functions: Iterable[str] = ()
    ) -> None:
        self.source = source
        self.local_functions = set(local_functions)
        self.unsupported: dict[str, set[str]] = {"ops": set(), "types": set()}

    def refuse_unsupported(self) -> None:
        lists = [
            f"{kind}: {printable(', '.join(sorted(s)))}"
            for kind, s in self.unsupported.items()
            if s
        ]
        if lists:
            raise Unsupported("; ".join(f"unsupported {each}" for each in lists))

    def _is_supported(self, code: int) -> bool:
        if code not in ELEMENT_TYPES:
            is_named = code in onnx.TensorProto.DataType.values()
            name = onnx.TensorProto.DataType.Name(code).lower() if is_named else str(code)
            self.unsupported["types"].add(name)
        return code in ELEMENT_TYPES

    def port(self, proto: onnx.ValueInfoProto) -> Port:
        tensor, kind = proto.type.tensor_type, proto.type.WhichOneof("value") or "undefined"
        if kind != "tensor_type":
            self.unsupported["types"].add(kind.removesuffix("_type"))
        is_known = kind == "tensor_type" and self._is_supported(tensor.elem_type)
        dims = tuple(
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else _text(dim.dim_param)
            for dim in tensor.shape.dim
        )
        _check_dims(_text(proto.name), [dim if isinstance(dim, int) else 1 for dim in dims])
        return Port(
            _text(proto.name),
            ELEMENT_TYPES[tensor.elem_type if is_known else onnx.TensorProto.FLOAT],
            tuple(None if dim == "" else dim for dim in dims) if tensor.HasField("shape") else None,
        )

    def output(self, proto: onnx.ValueInfoProto) -> Port:
        if proto.type.WhichOneof("value"):
            return self.port(proto)
        return Port(_text(proto.name), ELEMENT_TYPES[onnx.TensorProto.FLOAT], None, is_typed=False)

    def weight(
        self, proto: onnx.TensorProto, name: str, home: bytes | None = None, at: range | None = None
    ) -> Weight:
        """Returns a tensor. With `at`, its raw data is there: in `home`, or the model's file."""
        packed = None
        if narrow := NARROW_TYPES.get(proto.data_type):
            _check_dims(_text(name), proto.dims)
            packed, proto = (narrow, tuple(proto.dims)), _as_bytes(proto, narrow.bits)
        read = self._attached(proto, name) if at is None else self._detached(proto, home, at)
        return replace(read, packed=packed)

    def _attached(self, proto: onnx.TensorProto, name: str) -> Weight:
        name = _text(name)
        if not self._is_supported(proto.data_type):
            return in_memory(name, np.zeros(()))
        try:
            if proto.data_location != onnx.TensorProto.EXTERNAL:
                return in_memory(name, onnx.numpy_helper.to_array(proto))
            if 0 in proto.dims:  # It needs no file, and its writer may have made none.
                return self._detached(proto, b"", range(0))
            return self._detached(proto, *self._external(proto))
        except (ValueError, TypeError) as error:
            raise FusecError(f"the tensor {name!r} is malformed: {error}") from None

    def _external(self, proto: onnx.TensorProto) -> tuple[str, range]:
        entries = {entry.key: entry.value for entry in proto.external_data}
        if self.source is None:
            raise FusecError(f"the tensor {proto.name!r} has external data, so pass a path")
        location = _text(entries.get("location", ""))
        file, start = self.source.file_at(location), int(entries.get("offset", 0))
        # To onnxruntime, a length of 0 is one that is not stated.
        stop = start + (int(entries.get("length", 0)) or _byte_count(proto))
        if not 0 <= start <= stop <= file.size:
            cause = f"has {file.size} bytes, but {proto.name!r} needs those from {start} to {stop}"
            raise FusecError(f"{cause}; is it truncated?", file.name)
        return location, range(start, stop)

    def _detached(self, proto: onnx.TensorProto, home: bytes | str | None, at: range) -> Weight:
        """Returns a tensor whose raw data is in these bytes, or in the file at this location."""
        name = _text(proto.name)
        if not self._is_supported(proto.data_type):
            return in_memory(name, np.zeros(()))
        shape, dtype = tuple(proto.dims), ELEMENT_TYPES[proto.data_type]
        _check_dims(name, shape)
        if len(at) != _byte_count(proto):
            raise FusecError(f"the tensor {name!r}, {list(shape)}, has {len(at)} bytes")
        if not isinstance(home, bytes):
            assert self.source is not None
            stored = self.source.stored(files.Span(home, at.start, shape, dtype))
            return Weight(name, stored, stored.origin)
        flat = np.frombuffer(home, dtype.numpy, math.prod(shape), at.start)
        return in_memory(name, flat.reshape(shape).copy())

    def _sparse(self, proto: onnx.SparseTensorProto, name: str) -> Weight:
        name = _text(name)
        values, at = (self._attached(each, name).read() for each in (proto.values, proto.indices))
        _check_dims(name, proto.dims)
        size = math.prod(proto.dims) * values.itemsize
        require_within(size, LARGEST_SPARSE_BYTES, f"the number of bytes in {name!r}, made dense,")
        try:
            dense = np.zeros(tuple(proto.dims), values.dtype)
            dense[tuple(at.T) if at.ndim > 1 else np.unravel_index(at, dense.shape)] = values
        except (ValueError, TypeError, IndexError, MemoryError) as error:
            raise FusecError(f"the tensor {name!r} is malformed: {error}") from None
        return in_memory(name, dense)

    def attribute(self, proto: onnx.AttributeProto, owner: str, opsets: Opsets) -> Any:
        if proto.ref_attr_name:
            return Reference(proto.ref_attr_name)
        if proto.type == proto.TENSOR:
            return self.weight(proto.t, owner)
        if proto.type == proto.SPARSE_TENSOR:
            return self._sparse(proto.sparse_tensor, owner)
        if proto.type == proto.GRAPH:
            return self.graph(proto.g, opsets)
        if proto.type == proto.STRING:
            return proto.s.decode(errors="replace")
        if proto.type == proto.STRINGS:
            return tuple(each.decode(errors="replace") for each in proto.strings)
        is_type = proto.type == proto.INT and proto.name in _TYPE_ATTRIBUTES
        if is_type and proto.i and proto.i not in NARROW_TYPES:
            self._is_supported(proto.i)
        value = onnx.helper.get_attribute_value(proto)
        return tuple(value) if isinstance(value, list) else value

    def _node(self, proto: onnx.NodeProto, opsets: Opsets) -> Node:
        op = _qualified(proto.domain, proto.op_type, proto.overload)
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = opsets.get(domain, 1 if domain else NEWEST_OPSET)
        serialized = None
        if op in self.local_functions:
            pass
        elif op not in CONVERTERS and _is_standard_function(op, opset):
            serialized = proto.SerializeToString()
        elif op not in CONVERTERS:
            self.unsupported["ops"].add(op)
        elif opset > NEWEST_OPSET and not _is_unchanged(op, opset):
            self.unsupported["ops"].add(f"{op} of opset {opset}")
        outputs = _texts(proto.output)
        label = _text(proto.name) or next(filter(None, outputs), "")
        attributes = {
            name: self.attribute(each, label, opsets)
            for each in proto.attribute
            if not _is_note(name := _text(each.name))
        }
        return Node(op, label, _texts(proto.input), outputs, attributes, opset, serialized)

    def graph(self, proto: onnx.GraphProto, opsets: Opsets, more: Iterable[Weight] = ()) -> Graph:
        weights = [
            *more,
            *(self.weight(each, each.name) for each in proto.initializer),
            *(self._sparse(each, each.values.name) for each in proto.sparse_initializer),
        ]
        graph = Graph(
            _texts(each.name for each in proto.input),
            _texts(each.name for each in proto.output),
            tuple(self._node(node, opsets) for node in proto.node),
            {weight.name: weight for weight in weights},
        )
        return in_order(graph)

    def function(
        self, proto: onnx.FunctionProto, opsets: Opsets, defaults: Iterable[onnx.AttributeProto]
    ) -> Graph:
        opsets = {**opsets, **_opsets(proto.opset_import)}
        body = Graph(
            _texts(proto.input),
            _texts(proto.output),
            tuple(self._node(node, opsets) for node in proto.node),
            defaults={each.name: self.attribute(each, each.name, opsets) for each in defaults},
        )
        return in_order(body)


def _is_note(attribute: str) -> bool:
    """Returns whether an attribute changes no result: a tool's own, or opset 1's in-place hint."""
    return attribute.startswith("__") or attribute == "consumed_inputs"


def _check_dims(name: str, dims: Sequence[int]) -> None:
    try:
        check_shape(tuple(dims))
    except FusecError as error:
        raise FusecError(f"the tensor {name!r} is malformed: {error}") from None


def _as_bytes(proto: onnx.TensorProto, bits: int) -> onnx.TensorProto:
    """Returns a tensor of narrow integers as bytes. It keeps rows that fill whole bytes."""
    result, each = onnx.TensorProto(), 8 // bits
    result.CopyFrom(proto)
    result.data_type = onnx.TensorProto.UINT8
    if proto.dims and proto.dims[-1] % each == 0:
        result.dims[-1] //= each
    else:
        result.dims[:] = [-(-math.prod(proto.dims) // each)]
    return result


def _byte_count(proto: onnx.TensorProto) -> int:
    return math.prod(proto.dims) * ELEMENT_TYPES[proto.data_type].numpy.itemsize


def _is_unchanged(op: str, opset: int) -> bool:
    """Returns whether the op is known to mean in this opset what the converters take it to."""
    schema = _schema(op, opset) if opset <= onnx.defs.onnx_opset_version() else None
    return schema is not None and schema.since_version <= NEWEST_OPSET


def _metadata(proto: onnx.ModelProto) -> Metadata:
    return Metadata(
        producer_name=_text(proto.producer_name),
        graph_name=_text(proto.graph.name),
        graph_description=_text(proto.graph.doc_string),
        domain=_text(proto.domain),
        description=_text(proto.doc_string),
        version=proto.model_version if proto.HasField("model_version") else Metadata.version,
        custom_metadata_map={_text(each.key): _text(each.value) for each in proto.metadata_props},
    )


def _read(name: str, given: files.ModelFiles | bytes) -> Model:
    home, source = (given, None) if isinstance(given, bytes) else (None, given)
    try:
        head, body, tensors = files.take_apart(given) if isinstance(given, bytes) else given.parts
        proto = onnx.load_model_from_string(head)
        proto.graph.ParseFromString(body)
        if not proto.opset_import:
            raise ValueError("it names no opset")
        initializers = [(onnx.load_tensor_from_string(each), at) for each, at in tensors]
    except (ValueError, DecodeError) as error:
        raise FusecError(f"{files.NOT_A_MODEL}: {error}") from None

    opsets = _opsets(proto.opset_import)
    local = {_qualified(each.domain, each.name, each.overload): each for each in proto.functions}
    reader = _Reader(source, local)
    weights = [reader.weight(tensor, tensor.name, home, at) for tensor, at in initializers]
    graph = reader.graph(proto.graph, opsets, weights)
    inputs = [reader.port(each) for each in proto.graph.input]
    model = Model(
        name,
        graph,
        [port for port in inputs if port.name not in graph.weights],
        [port for port in inputs if port.name in graph.weights],
        [reader.output(each) for each in proto.graph.output],
        {op: reader.function(each, opsets, each.attribute_proto) for op, each in local.items()},
        _metadata(proto),
        tuple(source.external if source else ()),
    )
    if repeated := [n for n, count in Counter(graph.inputs).items() if count > 1]:
        raise FusecError(f"two inputs have the name {repeated[0]!r}")
    reader.refuse_unsupported()
    check_inlining(model)
    return model


def read_model(source: object) -> Model:
    """Reads a path, the files at one, bytes or a ModelProto."""
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    elif isinstance(source, str | os.PathLike):
        source = files.ModelFiles(Path(source))
    if not isinstance(source, files.ModelFiles | bytes | bytearray | memoryview):
        raise FusecError(f"expected a model's path or its bytes, got {type(source).__name__}")
    name = str(source.path) if isinstance(source, files.ModelFiles) else "<model>"
    try:
        return _read(name, source if isinstance(source, files.ModelFiles) else bytes(source))
    except FusecError as error:
        raise type(error)(error.cause, error.place or name) from None


def _type_proto(spec: Spec | None) -> bytes:
    if spec is None:
        return b""
    shape = [size if isinstance(size, int) else str(size) for size in spec.shape]
    return bytes(
        onnx.helper.make_tensor_type_proto(TYPE_CODES[spec.dtype], shape).SerializeToString()
    )


@lru_cache(maxsize=256)
def _standard_function(op: str, opset: int, node: bytes, types: tuple[bytes, ...]) -> Graph:
    schema = _schema(op, opset)
    is_fixed = schema.has_function
    known = getattr(schema, f"{'' if is_fixed else 'context_dependent_'}function_opset_versions")
    version = max((each for each in known if each <= opset), default=min(known))
    if is_fixed:
        body = schema.get_function_with_opset_version(version)
    else:
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, node, types)
        except Exception as error:  # It raises several kinds, from C++.
            raise FusecError(f"its inputs or attributes are malformed ({error})") from None
    proto = onnx.FunctionProto.FromString(body)
    if not proto.node:
        raise Unsupported(f"unsupported ops: {op} with these inputs and attributes")
    defaults = [
        each.default_value for each in schema.attributes.values() if each.default_value.name
    ]
    reader = _Reader()
    function = reader.function(proto, {schema.domain: version}, defaults)
    reader.refuse_unsupported()
    return function


def standard_function(
    node: Node, attributes: Mapping[str, Any], specs: Sequence[Spec | None]
) -> Graph:
    """Returns the body that the standard gives for this node."""
    assert node.serialized is not None
    proto = onnx.NodeProto.FromString(node.serialized)
    if any(each.ref_attr_name for each in proto.attribute):
        stated = [each for each in proto.attribute if not each.ref_attr_name]
        passed = attributes.keys() - {each.name for each in stated}
        proto.ClearField("attribute")
        proto.attribute.extend(stated)
        proto.attribute.extend(onnx.helper.make_attribute(n, attributes[n]) for n in passed)
    types = tuple(map(_type_proto, specs))
    return _standard_function(node.op, node.opset, proto.SerializeToString(), types)
