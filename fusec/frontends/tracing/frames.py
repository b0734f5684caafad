"""Tells the user's code from libraries', and finds the user's line."""

import dis
import sys
import sysconfig
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from types import CodeType, FrameType, TracebackType

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, StringAttr, UnknownLoc

_NUMPY = f"{Path(np.__file__).parent}/"
_FUSEC = f"{Path(__file__).parents[2]}/"
_PACKAGES = tuple(f"{sysconfig.get_path(kind)}/" for kind in ("purelib", "platlib"))
_LIBRARIES = (_NUMPY, _FUSEC, *_PACKAGES, f"{sysconfig.get_path('stdlib')}/", "<frozen", "<fusec")
_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")


def is_package_file(file: str) -> bool:
    return file.startswith(_PACKAGES)


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def is_own_file(file: str) -> bool:
    """Whether the code runs on behalf of a traced call, rather than making one."""
    return file.startswith((_NUMPY, _FUSEC)) or "/xdsl/" in file


@lru_cache(maxsize=4096)
def _location(code: CodeType, file: str, offset: int) -> LocationAttr:
    line, _, column, _ = next(islice(code.co_positions(), offset // 2, None))
    place = IntAttr(line or code.co_firstlineno), IntAttr((column or 0) + 1)
    return FileLineColLoc(StringAttr(file), *place)


def _location_of(frame: FrameType, offset: int) -> LocationAttr:
    return _location(frame.f_code, frame.f_code.co_filename, max(offset, 0))


def caller_location() -> LocationAttr:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_own_file(frame.f_code.co_filename):
        frame = frame.f_back
    return UnknownLoc() if frame is None else _location_of(frame, frame.f_lasti)


def blame(traceback: TracebackType | None) -> tuple[LocationAttr | None, bool]:
    """The user's last line in a traceback, and whether the error arose below it."""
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


def is_loading_callee(frame: FrameType) -> bool:
    """Whether the name or attribute that the frame is reading is about to be called.

    `float(x)` needs a stand-in for `float`, and `dtype=float` must not get one.
    """
    return frame.f_lasti in _callee_offsets(frame.f_code)


def compares_identities(code: CodeType) -> bool:
    """Whether the code has an `is` whose right side is not a constant such as None."""
    return any(
        comparison.opname == "IS_OP" and operand.opname != "LOAD_CONST"
        for operand, comparison in pairwise(dis.get_instructions(code))
    ) or any(compares_identities(inner) for inner in code.co_consts if type(inner) is CodeType)


def is_loading_owner(frame: FrameType) -> bool:
    """Whether the name that the frame is reading is followed by a dot."""
    return frame.f_lasti in _owner_offsets(frame.f_code)


@lru_cache(maxsize=256)
def _owner_offsets(code: CodeType) -> set[int]:
    instructions = (each for each in dis.get_instructions(code) if each.opname != "COPY")
    dots = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
    return {load.offset for load, following in pairwise(instructions) if following.opname in dots}


@lru_cache(maxsize=256)
def _callee_offsets(code: CodeType) -> set[int]:
    def start(instruction: dis.Instruction) -> object:
        return instruction.positions and (
            instruction.positions.lineno,
            instruction.positions.col_offset,
        )

    instructions = list(dis.get_instructions(code))
    call_starts = {start(each) for each in instructions if each.opname in _CALLS}
    return {
        load.offset
        for load, following in pairwise(instructions)
        if start(load) in call_starts and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    }
