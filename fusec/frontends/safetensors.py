"""Reads and writes the safetensors format: a header's length, a JSON header, and raw elements.

The safetensors package is not used, since a saved model must open with fusec's core dependencies
alone. Here each tensor is also read straight into memory of its own, aligned to a cache line, which
can be released once it has been packed.
"""

import json
import math
import os
import sys
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from xdsl.ir import Operation

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import Origin, bind, parameters_in
from fusec.dialects.limits import MAX_RANK
from fusec.transforms.constants import aligned_empty

METADATA = "__metadata__"
"""The one name that no tensor can have."""
LONGEST_HEADER = 100_000_000
_LENGTH_BYTES = 8


def _type_name(dtype: DType) -> str:
    return "BOOL" if dtype is BOOL else dtype.name.upper().replace("UI", "U")


_TYPES = {_type_name(dtype): dtype for dtype in dtypes.ALL}


class _Entry(NamedTuple):
    begin: int
    end: int
    name: str
    dtype: DType
    shape: list[int]


def _little_endian(array: Array) -> Array:
    return array if sys.byteorder == "little" else array.byteswap()


def _raw(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def write(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """The widest types come first, which keeps every tensor aligned."""
    ordered = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header, offset = {}, 0
    for name, array in ordered:
        header[name] = {
            "dtype": _type_name(dtypes.BY_NUMPY_NAME[array.dtype.name]),
            "shape": array.shape,
            "data_offsets": (offset, offset + array.nbytes),
        }
        offset += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for _, array in ordered:
        native = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        file.write(_raw(_little_endian(native)))


def _are_counts(values: Any) -> bool:
    return isinstance(values, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in values)


def _entry(name: str, fields: Any) -> _Entry:
    known = fields if isinstance(fields, dict) else {}
    type_name, shape, span = (known.get(key) for key in ("dtype", "shape", "data_offsets"))
    if not isinstance(type_name, str) or type_name not in _TYPES:
        raise FusecError(f"{name!r} has the type {type_name}, not one of {', '.join(_TYPES)}")
    if not (shape is not None and span and _are_counts(shape) and _are_counts(span)):
        raise FusecError(f"the header has no valid shape and offsets for {name!r}")
    dtype = _TYPES[type_name]
    size = math.prod(shape) * dtype.numpy.itemsize
    if len(shape) > MAX_RANK or span != [span[0], span[0] + size]:
        raise FusecError(f"the offsets {span} do not suit {name!r}, which is {dtype}{shape}")
    return _Entry(span[0], span[1], name, dtype, shape)


def _read_header(file: BinaryIO) -> list[_Entry]:
    remaining = os.fstat(file.fileno()).st_size - _LENGTH_BYTES
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    if length > min(remaining, LONGEST_HEADER):
        raise FusecError("it is truncated, or not a safetensors file: its header is not all there")
    try:
        header = json.loads(file.read(length))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise FusecError("not a safetensors file: its header is not a JSON object")
    found = (_entry(name, fields) for name, fields in header.items() if name != METADATA)
    entries = sorted(found, key=lambda entry: entry[:3])
    ends = [0, *(entry.end for entry in entries)]
    if [entry.begin for entry in entries] != ends[:-1]:
        raise FusecError("its tensors overlap, or leave gaps")
    if ends[-1] != remaining - length:
        fault = "is truncated" if ends[-1] > remaining - length else "is too long"
        raise FusecError(f"it {fault}: it has {remaining - length} bytes of data, not {ends[-1]}")
    return entries


def _read_tensor(file: BinaryIO, entry: _Entry) -> Array:
    try:
        array = aligned_empty(entry.shape, entry.dtype.numpy)
    except ValueError:
        raise FusecError(f"no array can have the shape {entry.shape} of {entry.name!r}") from None
    if file.readinto(_raw(array)) != array.nbytes:  # type: ignore[attr-defined]
        raise FusecError(f"it is truncated within {entry.name!r}")
    # Kernels take a boolean to be 0 or 1.
    return np.asarray(array.view(np.uint8) != 0) if entry.dtype is BOOL else _little_endian(array)


def read(path: Path, wanted: Collection[str]) -> dict[str, Array]:
    """The tensors that have one of these names."""
    try:
        with path.open("rb") as file:
            entries, start = _read_header(file), file.tell()
            arrays: dict[str, Array] = {}
            for entry in entries:
                if entry.name in wanted:
                    file.seek(start + entry.begin)
                    arrays[entry.name] = _read_tensor(file, entry)
            return arrays
    except OSError as error:
        raise FusecError(error.strerror or str(error), str(path)) from None
    except FusecError as error:
        raise FusecError(error.cause, str(path)) from None


def _version(path: Path) -> tuple[int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise FusecError(error.strerror or str(error), str(path)) from None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _reread(path: Path, version: object, key: str) -> Array:
    if _version(path) != version or key not in (found := read(path, [key])):
        raise FusecError("it has changed since it was read", str(path))
    return found[key]


def bind_file(root: Operation, path: Path) -> None:
    """Gives the parameters the values that the file has for them. Each must have one."""
    version, store = _version(path), read(path, {op.key for op in parameters_in(root)})
    for op in parameters_in(root):
        if op.key not in store and not op.is_bound:
            raise FusecError(f"it lacks the parameter {op.key!r}", str(path))
    origins = {key: Origin(reread=partial(_reread, path.absolute(), version, key)) for key in store}
    try:
        bind(root, store, origins)
    except FusecError as error:
        raise FusecError(error.cause, str(path)) from None
