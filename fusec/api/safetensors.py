"""Binds parameters to the tensors of a safetensors file, and writes such files."""

import os
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from xdsl.ir import Operation

from fusec.dialects import dtypes
from fusec.dialects.dtypes import BOOL, Array
from fusec.dialects.errors import FusecError, printable
from fusec.dialects.graph.parameters import Origin, bind, parameters_in
from fusec.transforms.constants import aligned_empty

METADATA = "__metadata__"
"""The one name that no tensor can have."""
LARGEST_COPIED = 32 << 20
"""The most bytes of a tensor that is copied to aligned memory.

The allocator reuses a buffer up to this size, so a copy from it costs little.
"""

_TYPES = ["BOOL" if x is BOOL else x.name.upper().replace("UI", "U") for x in dtypes.ALL]

Version = tuple[int, ...]


def write(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes arrays to a file.

    The safetensors package takes memory as it lies, so each is made row-major.
    """
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path)
    except SafetensorError as error:
        raise OSError(str(error)) from None


def _version(path: Path) -> Version:
    """Returns a stamp that changes whenever the file does.

    It includes the time of the last status change, which cannot be set back.
    """
    if not path.is_file():
        path.stat()
        raise FusecError("it is not a regular file")
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _tensor(file: safe_open, name: str) -> Array:
    if (type_name := file.get_slice(name).get_dtype()) not in _TYPES:
        raise FusecError(f"{name!r} has the type {type_name}, not one of {', '.join(_TYPES)}")
    array: Array = file.get_tensor(name)
    if array.dtype == bool:  # Kernels take a boolean to be 0 or 1.
        return np.not_equal(array.view(np.uint8), 0, out=array)
    if array.nbytes > LARGEST_COPIED:
        return array
    (aligned := aligned_empty(array.shape, array.dtype))[...] = array
    return aligned


def _read(
    path: Path, wanted: Collection[str], version: Version | None = None
) -> tuple[dict[str, Array], Version]:
    """Returns the wanted tensors, and the version of the file that they are all from.

    Each has memory of its own. A mapped file would change under them, or crash once cut short.
    """
    try:
        if (before := _version(path)) == (version or before):
            with safe_open(path, "numpy", backend="pread") as file:
                found = {name: _tensor(file, name) for name in file.offset_keys() if name in wanted}
            if _version(path) == before:
                return found, before
        raise FusecError("it has changed since it was opened")
    except OSError as error:
        cause = error.strerror or str(error)
    except (SafetensorError, ValueError, OverflowError) as error:
        cause = f"it is truncated, or is not a safetensors file: {printable(str(error))}"
    except FusecError as error:
        cause = error.cause
    raise FusecError(cause, str(path))


def _reread(path: Path, version: Version, key: str) -> Array:
    return _read(path, [key], version)[0][key]


def bind_file(root: Operation, path: Path) -> None:
    """Gives the parameters the values that the file has for them. Each must have one."""
    store, version = _read(path, {op.key for op in parameters_in(root)})
    for op in parameters_in(root):
        if op.key not in store and not op.is_bound:
            raise FusecError(f"it lacks the parameter {op.key!r}", str(path))
    origins = {key: Origin(reread=partial(_reread, path.absolute(), version, key)) for key in store}
    try:
        bind(root, store, origins)
    except FusecError as error:
        raise FusecError(error.cause, str(path)) from None
