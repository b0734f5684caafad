"""Saved models: a folder with IR text and safetensors. docs/commands.md gives the format.

The IR's first line names the file of weights, and that name depends on its contents. So new
weights can lie beside the old, and one rename of the IR changes the whole model.
"""

import codecs
import hashlib
import io
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.printer import Printer

from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.function import argument_names, result_names, set_port_names
from fusec.dialects.graph.parameters import parameters_in, store_of
from fusec.dialects.parsing import parse, read_text
from fusec.frontends import safetensors
from fusec.transforms.constants import digest_of

VERSION = 1
GRAPH_FILE = "model.mlir"
_MARK = "// fusec saved model "
_WEIGHTS_NAME = re.compile(r"[\w-][\w.-]*\.safetensors", re.ASCII)
_OWN_NAME = re.compile(r"weights-[0-9a-f]{16}\.safetensors|\.[0-9a-f]{16}\.partial")


@contextmanager
def _locked(folder: Path, exclusive: bool) -> Iterator[None]:
    """Keeps a writer from deleting weights that a reader, or another writer, is about to use."""
    import fcntl

    descriptor = None
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            descriptor = os.open(folder, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _weights_name(text: str, path: Path) -> str:
    """The version is checked first, since nothing else of a newer model need make sense."""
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
    """Whether this is meant as a saved model: a folder, or the IR in one."""
    if not path.is_file():
        return path.is_dir()
    with suppress(OSError), path.open("rb") as file:
        return file.read(64).removeprefix(codecs.BOM_UTF8).startswith(_MARK.encode())
    return False


def load(path: Path) -> ModuleOp:
    """The model with its parameters bound, not yet verified."""
    graph = path / GRAPH_FILE if path.is_dir() else path
    if not graph.exists():
        raise FusecError(f"not a saved model: it has no {GRAPH_FILE}", str(path))
    with _locked(graph.parent, exclusive=False):
        text = read_text(graph)
        weights = graph.with_name(_weights_name(text, graph))
        module = parse(text, str(graph))
        safetensors.bind_file(module, weights)
    return module


def _with_storable_keys(function: FuncOp) -> tuple[FuncOp, dict[str, Array]]:
    """A copy without values, and those. A key that safetensors or UTF-8 cannot hold is changed."""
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
    stream = io.StringIO()
    print(_MARK + json.dumps({"version": VERSION, "weights": weights}), file=stream)
    try:
        Printer(stream, print_debuginfo=True).print_op(function)
        parse(text := stream.getvalue() + "\n", GRAPH_FILE)
    except (FusecError, UnicodeError) as error:
        raise FusecError(f"the model cannot be saved as text: {error}") from None
    return text


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Not every file system can sync a folder.
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{secrets.token_hex(8)}.partial")


def _write_whole(path: Path, write: Callable[[BinaryIO], object]) -> None:
    scratch = _scratch_beside(path)
    try:
        with scratch.open("xb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)
    _sync(path.parent)


def _weights_in_use(folder: Path) -> str | None:
    graph = folder / GRAPH_FILE
    return _weights_name(read_text(graph), graph) if graph.exists() else None


def check_destination(folder: Path) -> None:
    """It must be new, empty, or a saved model that this release understands."""
    if not folder.is_dir():
        if os.path.lexists(folder):
            raise FusecError("it exists, and is not a folder", str(folder))
        return
    is_unused = all(_OWN_NAME.fullmatch(each.name) for each in folder.iterdir())
    if not is_unused and not is_saved(folder / GRAPH_FILE):
        raise FusecError("it is neither empty nor a saved model, so is left alone", str(folder))
    _weights_in_use(folder)


def _write_into(folder: Path, text: str, weights: str, store: Mapping[str, Array]) -> None:
    with _locked(folder, exclusive=True):
        check_destination(folder)
        try:
            _write_whole(folder / weights, partial(safetensors.write, arrays=store))
            _write_whole(folder / GRAPH_FILE, lambda file: file.write(text.encode()))
        finally:
            in_use = _weights_in_use(folder)
            for each in list(folder.iterdir()):
                if _OWN_NAME.fullmatch(each.name) and each.name != in_use:
                    each.unlink()


def save(function: FuncOp, folder: Path) -> None:
    """Writes a graph and the parameters that it uses. Any other files in the folder stay."""
    function, store = _with_storable_keys(function)
    contents = sorted((key, digest_of(array)) for key, array in store.items())
    weights = f"weights-{hashlib.sha256(repr(contents).encode()).hexdigest()[:16]}.safetensors"
    text = _text_of(function, weights)
    try:
        check_destination(folder)
        if folder.is_dir():
            _write_into(folder, text, weights, store)
            return
        (scratch := _scratch_beside(folder)).mkdir(parents=True)
        try:
            _write_into(scratch, text, weights, store)
            scratch.rename(folder)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _sync(folder.parent)
    except OSError as error:
        raise FusecError(f"cannot be written: {error.strerror or error}", str(folder)) from None
