"""`fusec-opt --verify-diagnostics`: compares diagnostics with the comments that expect them.

%y = graph.neg %late  // expected-error {{is used before its definition}}
// expected-remark-re @below {{did not apply: {{.*}} readers}}
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from fusec.dialects.errors import FusecError, printable

_DESIGNATOR = re.compile(
    r"expected-(?P<kind>error|warning|remark|note)(?P<is_regex>-re)? *"
    r"(?:@(?P<where>[+-]\d{1,9}|above|below|unknown))? *\{\{(?P<text>.*)\}\}\s*$"
)
_ATTEMPT = re.compile(r"(?<=//)\s*expected-(?:error|warning|remark|note)|expected-[\w-]+ *[@{]")
"""Text that is meant as an expectation. Ignoring a malformed one would let its test pass."""
_BLOCK = re.compile(r"\{\{(.*?)\}\}")


class Diagnostic(NamedTuple):
    kind: str
    message: str
    place: str | None


@dataclass(frozen=True)
class Expectation:
    kind: str
    text: str
    pattern: re.Pattern[str]
    line: int | None
    """The line of the diagnostic, or None for one that names no line of this file."""
    place: str
    """The place of the comment."""


def _pattern(text: str, is_regex: bool, place: str) -> re.Pattern[str]:
    """Compiles an expectation's text.

    With `is_regex`, each `{{...}}` in it is a regular expression, and the rest is literal.
    """
    parts = _BLOCK.split(text) if is_regex else [text]
    if is_regex and "{{" in parts[-1]:
        raise FusecError("this '{{' has no '}}' to end its regular expression", place)
    try:
        pieces = (f"(?:{part})" if n % 2 else re.escape(part) for n, part in enumerate(parts))
        return re.compile("".join(pieces))
    except (re.error, OverflowError, RecursionError) as error:
        raise FusecError(f"this regular expression is invalid: {error}", place) from None


class Expectations:
    """The comments of one piece of a file, whose text starts at `first_line`."""

    def __init__(self, text: str, name: str, first_line: int) -> None:
        self._place = re.compile(rf"{re.escape(printable(name))}:(\d+)(?::\d+)?")
        found: dict[int, re.Match[str]] = {}
        for line, each in enumerate(text.split("\n"), first_line):
            if match := _DESIGNATOR.search(each):
                found[line] = match
            elif match := _ATTEMPT.search(each):
                column = each.index("expected-", match.start()) + 1
                cause = "this comment must have the form 'expected-error [@line] {{text}}'"
                raise FusecError(cause, f"{printable(name)}:{line}:{column}")
        self.all: list[Expectation] = []
        for line, match in found.items():
            place, where = f"{printable(name)}:{line}:{match.start() + 1}", match["where"] or "0"
            if where in ("above", "below"):
                nearby = count(line, 1 if where == "below" else -1)
                target: int | None = next(each for each in nearby if each not in found)
            else:
                target = None if where == "unknown" else line + int(where)
            pattern = _pattern(match["text"], bool(match["is_regex"]), place)
            self.all.append(Expectation(match["kind"], match["text"], pattern, target, place))

    def mismatches(self, diagnostics: Sequence[Diagnostic]) -> Iterator[FusecError]:
        """Yields an error for each unexpected diagnostic, and for each missing one."""
        unmet = list(self.all)
        for kind, message, place in diagnostics:
            line = int(at[1]) if (at := self._place.fullmatch(place or "")) else None
            near = [x for x in self.all if x.line == line and x.pattern.search(message)]
            if met := next((x for x in near if x.kind == kind), None):
                unmet = [x for x in unmet if x is not met]
            else:
                instead = f" (the comment expects: {near[0].kind})" if near else ""
                yield FusecError(f"unexpected {kind}: {message}{instead}", place)
        for each in unmet:
            yield FusecError(f'expected {each.kind} "{each.text}" was not produced', each.place)
