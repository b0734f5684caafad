"""Gets weights from a model's files with one copy, where protobuf would make three."""

import hashlib
import mmap
import os
import pickle
import stat
import weakref
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from fusec.dialects.dtypes import Array, DType
from fusec.dialects.errors import FusecError
from fusec.dialects.graph.parameters import Origin

Buffer = bytes | mmap.mmap
SMALLEST_DETACHED = 1024
"""The size in bytes above which a tensor is read directly, and not by protobuf."""
NOT_A_MODEL = "is truncated, or is not an ONNX model"
_CHANGED = "has changed since the model was opened; open it again"
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}


class OpenFile:
    """A file that stays open, so that it can still be read after it is renamed or deleted."""

    def __init__(self, path: Path) -> None:
        self.name, self.identity = str(path), object()
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise FusecError("is not a regular file", self.name)
            self._file = path.open("rb")
        except OSError as error:
            raise FusecError(error.strerror or str(error), self.name) from None
        weakref.finalize(self, self._file.close)
        self._version = self._current_version()
        self.size = self._version[0]

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def contents(self) -> Buffer:
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self.size else b""

    def read_into(self, array: Array, offset: int) -> None:
        """Fills the array. It leaves alone the file's position, which threads and forks share."""
        rest = array.reshape(-1).view(np.uint8).data
        while rest and (count := os.preadv(self._file.fileno(), [rest], offset)):
            rest, offset = rest[count:], offset + count
        if rest:
            raise FusecError(_CHANGED, self.name)

    @property
    def is_touched(self) -> bool:
        return self._current_version() != self._version


class Span(NamedTuple):
    """The place of a weight: in an external file, or in the model's own if `location` is None."""

    location: str | None
    offset: int
    shape: tuple[int, ...]
    dtype: DType


class Stored:
    """Reads an array from a file, and again if it has been released since, as once it is packed."""

    def __init__(self, file: OpenFile, span: Span, checksums: dict[Span, int]) -> None:
        self.file, self.span = file, span
        self._last: weakref.ref[Array] | None = None
        self._checksums = checksums
        """The known checksums. Once a weight has one, the file's size and time are ignored."""

    @property
    def origin(self) -> Origin:
        return Origin((self.file.identity, self.span), reread=self)

    def __call__(self) -> Array:
        if self._last is None or (array := self._last()) is None:
            array = np.empty(self.span.shape, self.span.dtype.numpy)
            self.file.read_into(array, self.span.offset)
            checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data)
            known = self._checksums.get(self.span)
            if self.file.is_touched if known is None else checksum != known:
                raise FusecError(_CHANGED, self.file.name)
            self._last, self._checksums[self.span] = weakref.ref(array), checksum
        return array

    def check(self) -> None:
        """Compares the array with its checksum, unless it has been read already."""
        if self._last is None:
            self()


class ModelFiles:
    """A model's file, taken apart, and the files of its external data."""

    def __init__(self, path: Path) -> None:
        self.path, self._own = path, OpenFile(path)
        try:
            self.parts = take_apart(self._own.contents())
        except ValueError as error:
            raise FusecError(f"{NOT_A_MODEL}: {error}", str(path)) from None
        self.external: dict[Path, OpenFile] = {}
        self._located: dict[str | None, OpenFile] = {None: self._own}
        self.checksums: dict[Span, int] = {}
        """The checksums of the weights that have been read."""

    def digest(self) -> str:
        """Returns a hash of the model's path, and of all its contents but the `Span`s."""
        head, body, tensors = self.parts
        whole = pickle.dumps(
            (str(self.path.resolve()), head, body, [(x, repr(at)) for x, at in tensors])
        )
        return hashlib.sha256(whole).hexdigest()

    def file_at(self, location: str | None) -> OpenFile:
        if location is not None and location not in self._located:
            if (path := external_path(self.path, location)) not in self.external:
                self.external[path] = OpenFile(path)
            self._located[location] = self.external[path]
        return self._located[location]

    def stored(self, span: Span) -> Stored:
        return Stored(self.file_at(span.location), span, self.checksums)


def external_path(model: Path, location: str) -> Path:
    """Returns the path of external data. It may not leave the model's folder, even by a link."""
    try:
        path = (model.parent / location).resolve()
    except (OSError, RuntimeError, ValueError) as error:
        raise FusecError(f"the external data {location!r} cannot be found: {error}") from None
    # Download caches link both the model and its data to one other folder.
    is_inside = any(map(path.is_relative_to, (model.parent.resolve(), model.resolve().parent)))
    written = PurePosixPath(location)
    if written.is_absolute() or ".." in written.parts or not is_inside:
        raise FusecError(f"the external data {location!r} lies outside the model's folder")
    return path


def _varint(data: Buffer, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= len(data):
            break
        value |= (data[at] & 127) << shift
        at += 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is cut short")


def _fields(data: Buffer, span: range) -> Iterator[tuple[int, range, range | None]]:
    """Yields each field of a protobuf message: its number, its bytes, and those of any payload."""
    at = span.start
    while at < span.stop:
        start, payload = at, None
        tag, at = _varint(data, at)
        if tag & 7 == _DELIMITED:
            length, at = _varint(data, at)
            payload = range(at, at := at + length)
        elif tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 in _FIXED_WIDTHS:
            at += _FIXED_WIDTHS[tag & 7]
        else:
            raise ValueError(f"byte {start} starts no field")
        if at > span.stop:
            raise ValueError(f"the field at byte {start} lacks its last {at - span.stop} bytes")
        yield tag >> 3, range(start, at), payload


def _without(data: Buffer, span: range, number: int) -> tuple[bytes, list[range]]:
    """Returns a message with one field taken out, and where that field's payloads are."""
    kept: list[bytes] = []
    taken: list[range] = []
    for found, whole, payload in _fields(data, span):
        if found == number and payload is not None:
            taken.append(payload)
        else:
            kept.append(data[whole.start : whole.stop])
    return b"".join(kept), taken


def take_apart(data: Buffer) -> tuple[bytes, bytes, list[tuple[bytes, range | None]]]:
    """Returns a model without its graph, the graph without its initializers, and those.

    A large initializer comes with the place of its raw data, and not the data. A malformed model
    raises a ValueError.
    """
    model, graphs = _without(data, range(len(data)), _GRAPH)
    if len(graphs) != 1:
        raise ValueError(f"it has {len(graphs)} graphs")
    graph, spans = _without(data, graphs[0], _INITIALIZER)
    tensors: list[tuple[bytes, range | None]] = []
    for span in spans:
        head, raw = _without(data, span, _RAW_DATA) if len(span) > SMALLEST_DETACHED else (b"", [])
        tensors.append((head, raw[-1]) if raw else (data[span.start : span.stop], None))
    return model, graph, tensors
