"""Saved models: a folder with IR text and safetensors. docs/commands.md gives the format.

The IR's first line names the file of weights, and that name depends on its contents. So new
weights can lie beside the old, and one rename of the IR changes the whole model.
"""

import codecs
import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from fusec.api import safetensors, writing
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, result_names, set_port_names
from fusec.dialects.graph.parameters import parameters_in, store_of
from fusec.dialects.parsing import parse, read_text
from fusec.dialects.printing import text_with_locations
from fusec.transforms.constants import digest_of

VERSION = 2
GRAPH_FILE = "model.mlir"
_MARK = "// fusec saved model "
_WEIGHTS_NAME = re.compile(r"[\w-][\w.-]*\.safetensors", re.ASCII)
_OWN_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors|\.[0-9a-f]{16}\.partial")
"""The files that fusec may delete: weights, and what the first release left when it was killed."""


def _weights_name(text: str, path: Path) -> str:
    """Returns the name of the weights file from the first line.

    The version is checked first, since nothing else of a newer model need make sense.
    """
    line, header = text.partition("\n")[0], None
    if not line.startswith(_MARK):
        raise FusecError(f"not a saved model: it does not start with '{_MARK.strip()}'", str(path))
    with suppress(ValueError, RecursionError):
        header = json.loads(line.removeprefix(_MARK))
    if not isinstance(header, dict) or type(header.get("version")) is not int:
        raise FusecError("its first line is damaged, and gives no format version", str(path))
    if not 1 <= (version := header["version"]) <= VERSION:
        advice = "upgrade fusec to open it" if version > VERSION else "there is no such version"
        cause = f"it has format version {version}, and this fusec reads up to {VERSION}; {advice}"
        raise FusecError(cause, str(path))
    name = header.get("weights")
    if not isinstance(name, str) or not _WEIGHTS_NAME.fullmatch(name):
        raise FusecError(f"{name!r} is not the name of a .safetensors file beside it", str(path))
    return name


def is_saved(path: Path) -> bool:
    """Returns whether the path is meant as a saved model: a folder, or the IR in one."""
    if not path.is_file():
        return path.is_dir()
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).removeprefix(codecs.BOM_UTF8).startswith(_MARK.encode())
    return False


class SavedFiles:
    """The text of a saved model, and its open file of weights."""

    def __init__(self, path: Path) -> None:
        self._graph = graph = path / GRAPH_FILE if path.is_dir() else path
        if not graph.exists():
            raise FusecError(f"not a saved model: it has no {GRAPH_FILE}", str(path))
        # The lock keeps a writer from deleting the weights before they are opened.
        with writing.locked(graph.parent, exclusive=False):
            self._text = read_text(graph)
            self._weights = safetensors.TensorFile(
                graph.with_name(_weights_name(self._text, graph))
            )
        self.checksums, self.stored = self._weights.checksums, self._weights.stored

    def digest(self) -> str:
        """Returns a hash of the model's path, and of all its contents but the weights' values."""
        whole = ascii((str(self._graph), self._text, self._weights.table))
        return hashlib.sha256(whole.encode()).hexdigest()

    def module(self) -> ModuleOp:
        """Returns the model with its parameters bound, not yet verified."""
        self._weights.bind(module := parse(self._text, str(self._graph)))
        return module


def load(path: Path) -> ModuleOp:
    return SavedFiles(path).module()


def _with_storable_keys(function: FuncOp) -> tuple[FuncOp, dict[str, Array]]:
    """Returns a copy of the function without its parameters' values, and those values.

    A key that safetensors or UTF-8 cannot hold is changed.
    """
    copy, store = function.clone(), store_of(function)
    keys = {key: key for key in store}
    for key in store:
        if key == safetensors.METADATA or key.encode(errors="replace").decode() != key:
            keys[key] = f"parameter#{hashlib.sha256(ascii(key).encode()).hexdigest()[:16]}"
    for op in parameters_in(copy):
        op.key = keys[op.key]
    return copy, {keys[key]: array for key, array in store.items()}


def _text_of(function: FuncOp, weights: str) -> str:
    set_port_names(function, argument_names(function), result_names(function))
    header = _MARK + json.dumps({"version": VERSION, "weights": weights})
    try:
        parse(text := f"{header}\n{text_with_locations(function)}\n", GRAPH_FILE)
    except (FusecError, UnicodeError) as error:
        raise FusecError(f"the model cannot be saved as text: {error}") from None
    return text


def _weights_in_use(folder: Path) -> str | None:
    graph = folder / GRAPH_FILE
    return _weights_name(read_text(graph), graph) if graph.exists() else None


def files_of(path: Path) -> list[Path]:
    """Returns the files that `load` reads."""
    graph = path / GRAPH_FILE if path.is_dir() else path
    if not is_saved(graph):
        return [graph]
    return [graph, graph.with_name(_weights_name(read_text(graph), graph))]


def _own_files(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if _OWN_NAME.fullmatch(each.name)]


def replaced_in(folder: Path) -> list[Path]:
    """Returns the files that saving in this folder may replace or delete."""
    return [folder / GRAPH_FILE, *_own_files(folder)] if folder.is_dir() else []


def check_destination(folder: Path) -> None:
    """Raises unless the folder is new, empty, or a saved model that this release understands."""
    if not folder.is_dir():
        if os.path.lexists(folder):
            raise FusecError("it exists, and is not a folder", str(folder))
        return
    names = os.listdir(folder)
    is_unused = all(_OWN_NAME.fullmatch(x) or writing.SCRATCH_NAME.fullmatch(x) for x in names)
    if not is_unused and not is_saved(folder / GRAPH_FILE):
        raise FusecError("it is neither empty nor a saved model, so is left alone", str(folder))
    _weights_in_use(folder)


def _write_into(folder: Path, text: str, weights: str, store: Mapping[str, Array]) -> None:
    with writing.locked(folder, exclusive=True):
        check_destination(folder)
        try:
            with writing.replacing(folder / weights) as new:
                safetensors.write(new, store)
            with writing.replacing(folder / GRAPH_FILE) as new:
                new.write_bytes(text.encode())
        finally:
            in_use = _weights_in_use(folder)
            for each in _own_files(folder):
                if each.name != in_use:
                    each.unlink()


def _create(folder: Path, text: str, weights: str, store: Mapping[str, Array]) -> bool:
    """Makes a new folder. Returns False if another writer has made it in the meantime."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with writing.scratch_in(folder.parent) as scratch:
        (new := scratch / "new").mkdir()
        _write_into(new, text, weights, store)
        try:
            new.rename(folder)
        except OSError:
            if folder.is_dir():
                return False
            raise
    writing.sync(folder.parent)
    return True


def save(function: FuncOp, folder: Path) -> None:
    """Writes a graph and the parameters that it uses. Any other files in the folder stay."""
    function, store = _with_storable_keys(function)
    contents = sorted((key, digest_of(array)) for key, array in store.items())
    weights = f"weights-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}.safetensors"
    text = _text_of(function, weights)
    try:
        check_destination(folder)
        if folder.is_dir() or not _create(folder, text, weights, store):
            writing.remove_abandoned(folder.resolve().parent)
            _write_into(folder, text, weights, store)
    except OSError as error:
        raise FusecError(f"cannot be written: {error.strerror or error}", str(folder)) from None
