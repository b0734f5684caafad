"""Reads CPython's bytecode as a few kinds of step, which are the same for every version.

A step works on a stack. Any instruction that only computes is an `apply` of a function to the top
of it. Exception handlers are left out.
"""

import dis
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from types import CodeType
from typing import Any, NamedTuple

NULL: Any = object()
"""The filler that CPython pushes beside a callable."""


class Step(NamedTuple):
    kind: str
    argument: Any = None
    offset: int = 0
    """The instruction that the step comes from."""


class Unknown(Exception):
    """An instruction has no steps."""


_BINARY = {
    "+": "add",
    "-": "sub",
    "*": "mul",
    "/": "truediv",
    "//": "floordiv",
    "%": "mod",
    "**": "pow",
    "@": "matmul",
    "<<": "lshift",
    ">>": "rshift",
    "&": "and",
    "|": "or",
    "^": "xor",
    "[]": "getitem",
}
_COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_CONVERSIONS: tuple[Callable[[Any], Any], ...] = (lambda value: value, str, repr, ascii)
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: None, 8: "__closure__", 16: None}
_IGNORED = (
    *("RESUME", "NOP", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "NOT_TAKEN", "TO_BOOL"),
    *("KW_NAMES", "END_FOR"),
)


def _packed(make: Callable[[Any], Any]) -> Callable[..., Any]:
    return lambda *items: make(items)


def _unpacked(before: int, after: int | None) -> Callable[[Any], list[Any]]:
    def unpack(iterable: Any) -> list[Any]:
        items = list(islice(iterable, before + 1) if after is None else iterable)
        if len(items) < before + (after or 0) or (after is None and len(items) > before):
            raise ValueError(f"{len(items)} values cannot be unpacked here")
        if after is not None:
            items[before : len(items) - after] = [items[before : len(items) - after]]
        return items[::-1]

    return unpack


def _merge_keywords(keywords: dict[str, Any], more: Any) -> None:
    merged = dict(**keywords, **more)
    keywords.update(merged)


_APPLIED: dict[str, tuple[Callable[..., Any], int]] = {
    "UNARY_POSITIVE": (operator.pos, 1),
    "INTRINSIC_UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "BINARY_SUBSCR": (operator.getitem, 2),
    "LIST_TO_TUPLE": (tuple, 1),
    "INTRINSIC_LIST_TO_TUPLE": (tuple, 1),
    "FORMAT_SIMPLE": (format, 1),
    "FORMAT_WITH_SPEC": (format, 2),
}
join_strings = _packed("".join)
_BUILT: dict[str, Callable[..., Any]] = {
    "BUILD_TUPLE": _packed(tuple),
    "BUILD_SET": _packed(set),
    "BUILD_STRING": join_strings,
    "BUILD_SLICE": slice,
}
_EXTENDED: dict[str, tuple[Callable[..., Any], int]] = {
    "LIST_APPEND": (lambda items, item: items.append(item), 1),
    "LIST_EXTEND": (lambda items, more: items.extend(more), 1),
    "SET_ADD": (set.add, 1),
    "SET_UPDATE": (set.update, 1),
    "DICT_UPDATE": (dict.update, 1),
    "DICT_MERGE": (_merge_keywords, 1),
    "MAP_ADD": (dict.__setitem__, 2),
}
_NAMED = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW", "LOAD_CLOSURE"), "load"),
    "STORE_FAST": "store",
    "DELETE_FAST": "delete",
    "LOAD_FAST_AND_CLEAR": "take",
    "MAKE_CELL": "make_cell",
    "LOAD_DEREF": "load_cell",
    "STORE_DEREF": "store_cell",
    "LOAD_CONST": "push",
    "LOAD_SMALL_INT": "push",
    "STORE_GLOBAL": "store_global",
    "COPY": "copy",
    "SWAP": "swap",
    "POP_TOP": "pop",
    "POP_ITER": "pop",
    "UNARY_NOT": "not",
    "GET_ITER": "iterate",
    "FOR_ITER": "for",
    "RETURN_VALUE": "return",
    "RAISE_VARARGS": "raise",
    "BEFORE_WITH": "enter",
    "IMPORT_NAME": "import",
    "RETURN_GENERATOR": "start",
    "YIELD_VALUE": "yield",
    "BUILD_LIST": "new_list",
    **dict.fromkeys(("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"), "jump"),
}
_SLICE = "build", (slice, 2)


def _jumps(name: str, target: int) -> Iterator[tuple[str, Any]]:
    if name.endswith("NONE"):
        yield from (("push", None), ("is", None))
    if name.endswith("OR_POP"):
        yield "copy", 1
    yield "jump_if", (target, "FALSE" not in name and "NOT_NONE" not in name)
    if name.endswith("OR_POP"):
        yield "pop", None


def _steps(op: dis.Instruction, keywords: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    name = op.argrepr if op.opname == "CALL_INTRINSIC_1" else op.opname
    count, value = op.arg or 0, op.argval
    if name in _NAMED:
        yield _NAMED[name], value
    elif name in _APPLIED:
        yield "apply", _APPLIED[name]
    elif name in _BUILT:
        yield "build", (_BUILT[name], count)
    elif name in _EXTENDED:
        yield "extend", (*_EXTENDED[name], count)
    elif name.startswith(("POP_JUMP", "JUMP_IF")):
        yield from _jumps(name, value)
    elif name.startswith(("LOAD_FAST_", "STORE_FAST_")) and type(value) is tuple:
        yield name.partition("_")[0].lower(), value[0]
        yield "store" if name.endswith("STORE_FAST") else "load", value[1]
    elif name == "BINARY_OP":
        symbol = op.argrepr.removesuffix("=")
        prefix = "i" * (symbol != op.argrepr)
        yield "apply", (getattr(operator, f"__{prefix}{_BINARY[symbol]}__"), 2)
    elif name == "COMPARE_OP":
        yield "apply", (getattr(operator, _COMPARISONS[value]), 2)
    elif name in ("IS_OP", "CONTAINS_OP"):
        yield "is" if name == "IS_OP" else "in", None
        yield from [("not", None)] * count
    elif name in ("BINARY_SLICE", "STORE_SLICE"):
        yield _SLICE
        yield ("apply", (operator.getitem, 2)) if name == "BINARY_SLICE" else ("set_item", None)
    elif name == "STORE_SUBSCR":
        yield "set_item", None
    elif name == "DELETE_SUBSCR":
        yield from (("apply", (operator.delitem, 2)), ("pop", None))
    elif name == "STORE_ATTR":
        yield "set_attribute", value
    elif name in ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM"):
        yield from [("copy", 1)] * (name == "IMPORT_FROM")
        yield from (("push", value), ("apply", (getattr, 2)))
        if dis.stack_effect(op.opcode, op.arg) and name != "IMPORT_FROM":
            yield "push", NULL
    elif name == "LOAD_GLOBAL":
        loads = [*[("push", NULL)] * (count & 1), ("load_global", value)]
        yield from loads if sys.version_info < (3, 13) else reversed(loads)
    elif name == "LOAD_SPECIAL":
        yield from (("pop", None), ("enter", None), ("push", NULL), ("swap", 2))
    elif name == "PUSH_NULL":
        yield "push", NULL
    elif name == "LOAD_ASSERTION_ERROR" or (name == "LOAD_COMMON_CONSTANT" and count == 0):
        yield "push", AssertionError
    elif name == "RETURN_CONST":
        yield from (("push", value), ("return", None))
    elif name == "CALL_KW":
        yield from (("pop", None), ("call", (count, keywords)))
    elif name == "CALL":
        yield "call", (count, keywords)
    elif name == "CALL_FUNCTION_EX":
        yield from [("push", NULL)] * (sys.version_info < (3, 14) and not count & 1)
        yield "call_packed", None
    elif name == "BUILD_MAP":
        yield "build", (_packed(lambda x: dict(zip(x[::2], x[1::2], strict=True))), 2 * count)
    elif name == "BUILD_CONST_KEY_MAP":
        yield "build", (_packed(lambda x: dict(zip(x[-1], x[:-1], strict=True))), count + 1)
    elif name in ("UNPACK_SEQUENCE", "UNPACK_EX"):
        parts = (count, None) if name == "UNPACK_SEQUENCE" else (count & 255, count >> 8)
        yield "unpack", _unpacked(*parts)
    elif name == "CONVERT_VALUE":
        yield "apply", (_CONVERSIONS[count], 1)
    elif name == "FORMAT_VALUE":
        yield from [("push", "")] * (not count & 4)
        yield from (("swap", 2), ("apply", (_CONVERSIONS[count & 3], 1)), ("swap", 2))
        yield "apply", (format, 2)
    elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
        yield "make_function", [part for bit, part in _FUNCTION_PARTS.items() if count & bit]
    elif name not in _IGNORED:
        raise Unknown(name)


def _reachable(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    numbers = {op.offset: number for number, op in enumerate(instructions)}
    found, pending = set[int](), [0]
    while pending:
        if (number := pending.pop()) not in found:
            found.add(number)
            op = instructions[number]
            pending += [numbers[op.argval]] if op.opcode in dis.hasjrel else []
            ends = op.opname in ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
            pending += [] if ends or _NAMED.get(op.opname) == "jump" else [number + 1]
    return [instructions[number] for number in sorted(found)]


def decode(code: CodeType, replacements: Mapping[str, Sequence[tuple[str, Any]]]) -> list[Step]:
    """Returns the steps that run if nothing is raised. A jump's target is a step's number.

    Each kind of step in `replacements` gives way to those steps.
    """
    steps: list[Step] = []
    starts: dict[int, int] = {}
    keywords: tuple[str, ...] = ()
    previous: Any = None
    instructions = iter(_reachable(list(dis.get_instructions(code))))
    for op in instructions:
        if op.opname == "LOAD_SPECIAL":  # From 3.14 on, this and four more enter a `with`.
            list(islice(instructions, 4))
        starts[op.offset] = len(steps)
        if op.opname in ("KW_NAMES", "CALL_KW"):
            keywords = code.co_consts[op.arg or 0] if op.opname == "KW_NAMES" else previous.argval
        for step in _steps(op, keywords):
            steps += (Step(*each, op.offset) for each in replacements.get(step[0], [step]))
        keywords = () if op.opname.startswith("CALL") else keywords
        # From 3.13 on, a pop follows the end of a loop, and `for` has done that already.
        if previous is not None and previous.opname == "END_FOR" and sys.version_info >= (3, 13):
            steps.pop()
        previous = previous if op.opname == "EXTENDED_ARG" else op
    for number, (kind, argument, offset) in enumerate(steps):
        if kind in ("jump", "for"):
            steps[number] = Step(kind, starts[argument], offset)
        elif kind == "jump_if":
            steps[number] = Step(kind, (starts[argument[0]], argument[1]), offset)
    return steps


def has_handlers(code: CodeType) -> bool:
    return bool(code.co_exceptiontable)
