"""Tells the user's code from libraries', and finds the user's line."""

import contextlib
import sysconfig
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from traceback import walk_tb
from types import CodeType, FrameType, TracebackType
from typing import Any

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, StringAttr, UnknownLoc

from fusec._private.cpython import get_frame, instruction_of

_NUMPY = f"{Path(np.__file__).parent}/"
_FUSEC = f"{Path(__file__).parents[2]}/"
_PACKAGES = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("purelib", "platlib"))
_LIBRARIES = (_NUMPY, _FUSEC, *_PACKAGES, f"{sysconfig.get_path('stdlib')}/", "<frozen", "<fusec")


class Globals(dict[str, Any]):
    """The globals of a function that runs on tracers.

    It holds only what the function has stored.
    """

    OWN_NAMES = ("__builtins__", "__warningregistry__")
    """The names that Python itself stores in a function's globals."""

    def __init__(self, real: dict[str, Any], read: Callable[[str, FrameType], Any]) -> None:
        self.real = real
        self.read = read

    def __missing__(self, name: str) -> Any:
        return self.read(name, get_frame(1))


def is_fusec_file(file: str) -> bool:
    return file.startswith(_FUSEC)


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def is_own_file(file: str) -> bool:
    """Returns whether the code runs on behalf of a traced call, rather than making one."""
    return file.startswith((_NUMPY, _FUSEC, contextlib.__file__)) or "/xdsl/" in file


@lru_cache(maxsize=4096)
def _location(code: CodeType, file: str, offset: int) -> LocationAttr:
    line, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
    place = IntAttr(line or code.co_firstlineno), IntAttr((column or 0) + 1)
    return FileLineColLoc(StringAttr(file), *place)


def _location_of(frame: FrameType, offset: int) -> LocationAttr:
    code, offset = instruction_of(frame.f_code, max(offset, 0))
    return _location(code, frame.f_code.co_filename, offset)


def caller_location() -> LocationAttr:
    frame: FrameType | None = get_frame(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return UnknownLoc() if frame is None else _location_of(frame, frame.f_lasti)


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = get_frame(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_traced_frame(frame: FrameType) -> bool:
    return type(frame.f_globals) is Globals and not is_own_file(frame.f_code.co_filename)


def traced_frame() -> FrameType | None:
    """Returns the innermost frame that runs on tracers."""
    return next(filter(is_traced_frame, _frames()), None)


def user_location() -> LocationAttr | None:
    """Returns the traced line that is running, or the user's line if that has called a library."""
    innermost = None
    for frame in filter(is_traced_frame, _frames()):
        if not is_library_file(frame.f_code.co_filename):
            return _location_of(frame, frame.f_lasti)
        innermost = innermost or frame
    return innermost and _location_of(innermost, innermost.f_lasti)


def has_reached_traced_code(traceback: TracebackType | None) -> bool:
    return any(is_traced_frame(frame) for frame, _ in walk_tb(traceback))


def is_from_real_code(traceback: TracebackType | None) -> bool:
    """Returns whether an error came from untraced code, such as a signal handler."""
    return any(
        type(frame.f_globals) is not Globals
        and not is_own_file(file := frame.f_code.co_filename)
        and (file.startswith(_PACKAGES) or not (is_library_file(file) or file == "<string>"))
        for frame, _ in walk_tb(traceback)
    )


def blame(traceback: TracebackType | None) -> tuple[LocationAttr | None, bool]:
    """Returns the user's last line in a traceback, and whether the error arose below it."""
    location, is_below = None, False
    while traceback is not None:
        file = traceback.tb_frame.f_code.co_filename
        is_below = is_own_file(file)
        if not is_below and (location is None or not is_library_file(file)):
            location = _location_of(traceback.tb_frame, traceback.tb_lasti)
        traceback = traceback.tb_next
    return location, is_below


def function_location(code: CodeType) -> LocationAttr:
    return FileLineColLoc(StringAttr(code.co_filename), IntAttr(code.co_firstlineno), IntAttr(1))
