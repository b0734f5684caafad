"""What fusec needs of CPython's implementation: its objects, frames, locks and instructions."""

import dis
import sys
from functools import lru_cache
from itertools import islice, pairwise
from types import CodeType, FrameType
from typing import Any, NamedTuple

HEADER_WORDS = object.__basicsize__ // 8
"""The length of an object's header, in words of 64 bits."""
TYPE_WORD = HEADER_WORDS - 1
"""The word of the header that holds the address of the object's type."""
METH_FASTCALL = 0x80
"""The flag of a native function that takes its arguments as an array and a count."""

get_frame = sys._getframe
"""Returns the frame that is so many calls above the caller's."""

_CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
_DOTS = ("LOAD_ATTR", "LOAD_METHOD")
_OBSTACLES = {"LOAD_BUILD_CLASS": "defines a class", "DELETE_GLOBAL": "deletes a global"}
_INTROSPECTION = ("breakpoint", "eval", "exec", "globals")


def is_held_by_caller(lock: Any) -> bool:
    """Returns whether this thread holds a `threading.RLock`."""
    return bool(lock._is_owned())


class Facts(NamedTuple):
    """What a function's instructions show, with those of the functions inside it."""

    names: frozenset[str]
    """The names of the globals that it reads."""
    attributes: frozenset[str]
    compares_identities: bool
    """True if it has an `is` whose right side is not a constant such as None."""
    compares_names: bool
    """True if both sides of such an `is` could be numbers."""
    has_handlers: bool
    obstacle: str | None
    """The reason that the function cannot be traced, or None."""


def _instructions(code: CodeType) -> list[dis.Instruction]:
    inner = (each for each in code.co_consts if type(each) is CodeType)
    return [*dis.get_instructions(code), *(x for each in inner for x in _instructions(each))]


def _compares_names(instructions: list[dis.Instruction]) -> bool:
    """Returns whether the `is` that ends the instructions compares neither constant nor class."""
    *_, left, right, _ = [*instructions[:1], *instructions]
    is_of_classes = left.opname in _CALLS or "__class__" in (left.argval, right.argval)
    return right.opname != "LOAD_CONST" and not is_of_classes


@lru_cache(maxsize=1024)
def facts_of(code: CodeType) -> Facts:
    instructions = _instructions(code)
    names = frozenset(each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    obstacles = [
        *(_OBSTACLES[each.opname] for each in instructions if each.opname in _OBSTACLES),
        *(f"uses {name}()" for name in _INTROSPECTION if name in names),
    ]
    pairs = [(first.opname, second.opname) for first, second in pairwise(instructions)]
    has_bare_except = ("PUSH_EXC_INFO", "POP_TOP") in pairs or "BaseException" in names
    if has_bare_except and any(first == "JUMP_BACKWARD" for first, _ in pairs):
        obstacles.append("has a loop and catches every exception")  # It might never stop.
    attributes = frozenset(each.argval for each in instructions if each.opname in _DOTS)
    tests = (n for n, each in enumerate(instructions) if each.opname == "IS_OP")
    return Facts(
        names,
        attributes,
        any(second == "IS_OP" and first != "LOAD_CONST" for first, second in pairs),
        any(_compares_names(instructions[max(n - 3, 0) : n + 1]) for n in tests),
        has_bare_except
        or any(first == "CHECK_EXC_MATCH" for first, _ in pairs)
        or "suppress" in names | attributes,
        next(iter(obstacles), None),
    )


class _Instruction(NamedTuple):
    code: CodeType
    offset: int


_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


@lru_cache(maxsize=4096)
def relay_code(code: CodeType, file: str, offset: int) -> CodeType:
    """Returns code that calls `function(*args, **kwargs)` as if from another's instruction."""
    line = next(islice(code.co_positions(), offset // 2, None))[0] or code.co_firstlineno
    consts = (*_RELAY.co_consts, _Instruction(code, offset))
    return _RELAY.replace(
        co_filename=file, co_name=code.co_name, co_firstlineno=line, co_consts=consts
    )


def instruction_of(code: CodeType, offset: int) -> tuple[CodeType, int]:
    """Returns the code and the offset, or those that a relay stands for."""
    last = code.co_consts[-1] if code.co_consts else None
    return last if type(last) is _Instruction else (code, offset)


class _Offsets(NamedTuple):
    callees: set[int]
    owners: set[int]
    attributes: set[int]
    updates: set[int]


@lru_cache(maxsize=1024)
def _offsets(code: CodeType) -> _Offsets:
    def start(instruction: dis.Instruction) -> object:
        at = instruction.positions
        return at and (at.lineno, at.col_offset)

    instructions = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    call_starts = {start(each) for each in instructions if each.opname in _CALLS}
    offsets = _Offsets(set(), set(), set(), set())
    for each, after in pairwise(instructions):
        # A frame that is in an inlined call points into the instruction's cache.
        span = range(each.offset, after.offset, 2)
        if after.opname in _DOTS:
            offsets.owners.update(span)
        elif start(each) in call_starts:
            offsets.callees.update(span)
        if each.opname in _DOTS:
            offsets.attributes.update(span)
        if each.opname == "BINARY_OP" and each.argrepr.endswith("="):
            offsets.updates.update(span)
    return offsets


def _is_at(frame: FrameType, kind: str) -> bool:
    code, offset = instruction_of(frame.f_code, frame.f_lasti)
    return offset in getattr(_offsets(code), kind)


def is_loading_callee(frame: FrameType) -> bool:
    """Returns whether the name or attribute that the frame is reading is about to be called."""
    return _is_at(frame, "callees")


def is_loading_owner(frame: FrameType) -> bool:
    """Returns whether the name that the frame is reading is followed by a dot."""
    return _is_at(frame, "owners")


def is_loading_attribute(frame: FrameType) -> bool:
    """Returns whether the frame is at a dot, and not in native code that reads an attribute."""
    return _is_at(frame, "attributes")


def is_updating_in_place(frame: FrameType) -> bool:
    """Returns whether the frame is at an operator such as `+=`."""
    return _is_at(frame, "updates")
