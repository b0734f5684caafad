"""Binds parameters to the tensors of a safetensors file, and writes such files."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xdsl.ir import Operation

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, Array
from fusec.dialects.errors import FusecError, printable
from fusec.dialects.graph.parameters import Origin, Parameter, parameters_in
from fusec.dialects.tensors import Spec, pairs_spec
from fusec.frontends.onnx.files import OpenFile, Span, Stored

METADATA = "__metadata__"
"""The one name that no tensor can have."""

_TYPES = {"BOOL" if x is BOOL else x.name.upper().replace("UI", "U"): x for x in dtypes.ALL}
_TYPES["C64"] = dtypes.C64


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes arrays to a file.

    The safetensors package takes memory as it lies, so each is made row-major. It has no type for
    complex128, so complex numbers are written as pairs of floats.
    """
    arrays = {name: dtypes.as_pairs(x) if x.dtype.kind == "c" else x for name, x in arrays.items()}
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None


class TensorFile:
    """An open file, whose tensors are read when they are needed.

    Each is read into memory of its own. A mapped file would change under it, or crash once cut
    short.
    """

    def __init__(self, path: Path) -> None:
        self._file = file = OpenFile(path)
        self.checksums: dict[Span, int] = {}
        try:
            with safe_open(path, "numpy", backend="pread"):  # Opening it checks its table.
                file.read_into(length := np.empty(1, "<u8"), 0)
                file.read_into(text := np.empty(min(int(length[0]), file.size), np.uint8), 8)
            self.table: dict[str, Any] = json.loads(text.tobytes())
        except OSError as error:
            raise FusecError(error.strerror or str(error), file.name) from None
        except (SafetensorError, ValueError, OverflowError) as error:
            cause = f"it is truncated, or is not a safetensors file: {printable(str(error))}"
            raise FusecError(cause, file.name) from None
        self.table.pop(METADATA, None)
        self._start = 8 + len(text)

    def stored(self, span: Span) -> Stored:
        return Stored(self._file, span, self.checksums)

    def _span(self, name: str) -> Span:
        entry = self.table[name]
        if (type_name := entry["dtype"]) not in _TYPES:
            raise FusecError(f"{name!r} has the type {type_name}, not one of {', '.join(_TYPES)}")
        offset = self._start + entry["data_offsets"][0]
        return Span(None, offset, tuple(entry["shape"]), _TYPES[type_name])

    def bind(self, root: Operation) -> None:
        """Gives the parameters the values that the file has for them. Each must have one."""
        readers: dict[str, Stored] = {}
        try:
            for op in parameters_in(root):
                if (key := str(op.key)) in self.table:
                    _bind(op, readers.setdefault(key, self.stored(self._span(key))))
                elif not op.is_bound:
                    raise FusecError(f"it lacks the parameter {key!r}")
        except FusecError as error:
            raise FusecError(error.cause, self._file.name) from None


def _bind(op: Parameter, stored: Stored) -> None:
    given = Spec(stored.span.shape, stored.span.dtype)
    if op.spec.dtype.is_complex and given == pairs_spec(op.spec):
        return op.rebind(dtypes.as_complex(stored()), Origin(stored.origin.identity))
    op.check_value(given)
    if op.spec.dtype is BOOL:  # Kernels take a boolean to be 0 or 1.
        op.rebind(stored().view(np.uint8).astype(bool), Origin(stored.origin.identity))
    else:
        op.rebind(None, stored.origin)


def bind_file(root: Operation, path: Path) -> None:
    TensorFile(path).bind(root)
