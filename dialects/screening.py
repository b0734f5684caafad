"""Refuses, in one quick pass, the text that would make xDSL's parser hang or overflow its stack."""

import re

from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span

from fusec.dialects.limits import MAX_LISTED, MAX_NESTING

_MARKS = re.compile(
    r"""//.*|->|[<>]=|"(?:[^"\\\n\v\f]++|\\["nt\\]|\\[0-9A-Fa-f]{2})*+(?P<end>")?"""
    r"|(?P<opening>[(\[{<])|(?P<closing>[)\]}>])"
)


def screen(text: Input[str], start: int = 0, stop: int | None = None) -> int:
    """Returns how deeply the brackets nest, or raises a ParseError for text past a limit."""
    depth = deepest = 0
    previous, content = start, text.content
    for mark in _MARKS.finditer(content, start, len(content) if stop is None else stop):
        at, fault = mark.start(), None
        if at - previous > MAX_LISTED and content.count(",", previous, at) >= MAX_LISTED:
            at = previous
            fault = f"this list is past the limit of {MAX_LISTED:,} items; use a graph.parameter"
        elif mark.lastgroup == "opening":
            if (depth := depth + 1) > deepest and (deepest := depth) > MAX_NESTING:
                fault = f"the nesting is past the limit of {MAX_NESTING}"
        elif mark.lastgroup == "closing":
            depth -= 1
        elif mark.lastgroup is None and content[at] == '"':
            # xDSL's own pattern takes exponential time to find this.
            is_escape = content.startswith("\\", mark.end())
            fault = "a backslash is written \\\\" if is_escape else "this string is not closed"
            at = mark.end() if is_escape else at
        if fault is not None:
            raise ParseError(Span(at, at + 1, text), fault)
        previous = mark.end()
    return deepest
