"""Which of a model's sizes stay symbolic, and what an import assumes of them.

A model does not say how its sizes are related, so that is learnt from its ops: where one needs two
sizes to be equal, a symbol is defined by the others, and the import starts again.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import reduce

from fusec.dialects import index
from fusec.dialects.dtypes import Array
from fusec.dialects.errors import FusecError
from fusec.dialects.index import Expr, Index, Indices, calls, names, substitute, terms, variable
from fusec.dialects.ranges import is_nonnegative
from fusec.frontends.onnx.model import Port

_RESERVED = {*index.FUNCTIONS, "true", "false", "inf", "nan"}


class Retry(BaseException):
    """A symbol has been defined, so what was built with it is out of date."""


class NeedsFeeds(FusecError):
    """The import cannot go on without the inputs of a call."""


def _identifier(text: str, taken: Container[str]) -> str:
    stem = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")[:40]
    stem = stem if stem[:1].isalpha() and stem not in _RESERVED else f"n{stem}"
    numbered = (f"{stem}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem], numbered) if name not in taken)


def is_certain(slack: Index) -> bool:
    """Whether the expression is at least 0 whatever the sizes, even if they are 0."""
    return is_nonnegative(substitute(slack, {n: variable(n) - 1 for n in names(slack)}), {})


def _without_common_factor(gap: Expr) -> Index:
    shared = reduce(Counter[str].__and__, map(Counter, gap.terms))
    factor = index.from_terms({tuple(sorted(shared.elements())): math.gcd(*gap.terms.values())})
    return index.exact_quotient(gap, factor) or gap


class Sizes:
    """With feeds, their sizes answer what cannot be proved, and the answers become assumptions."""

    def __init__(self, ports: Sequence[Port], feeds: Mapping[str, Array] | None) -> None:
        self.has_examples = feeds is not None
        self.examples: dict[str, int] = {}
        self.assumptions: set[Index] = set()
        """Expressions that must be at least 0 for the import to apply."""
        self._symbols: dict[object, Index] = {}
        self.shapes: dict[str | int, Indices] = {
            port.name: self._shape(port, None if feeds is None else feeds[port.name].shape)
            for port in ports
        }

    def _shape(self, port: Port, actual: tuple[int, ...] | None) -> Indices:
        if port.dims is None and actual is None:
            raise NeedsFeeds(f"the rank of the input {port.name!r} is not declared")
        dims = (None,) * len(actual or ()) if port.dims is None else port.dims
        shape: list[Index] = []
        for axis, dim in enumerate(dims):
            example = 1 if actual is None else actual[axis]
            if isinstance(dim, int) or example == 0:
                shape.append(dim if isinstance(dim, int) else 0)
                continue
            key = dim or (port.name, axis), example
            if key not in self._symbols:
                self._symbols[key] = self._new_symbol(dim or f"{port.name}_{axis}", example)
            shape.append(self._symbols[key])
        return tuple(shape)

    def _new_symbol(self, text: str, example: int) -> Expr:
        self.examples[name := _identifier(text, self.examples)] = example
        return variable(name)

    def computed(self, number: int, examples: Sequence[int]) -> Indices:
        """Sizes that the model works out from its inputs' values."""
        if number not in self.shapes:
            self.shapes[number] = tuple(self._new_symbol("computed", each) for each in examples)
        return self.shapes[number]

    @property
    def symbols(self) -> set[str]:
        return {name for shape in self.shapes.values() for size in shape for name in names(size)}

    def example(self, size: Index) -> int:
        if isinstance(size, Expr) and not self.has_examples:
            raise NeedsFeeds(
                f"what it does depends on the value of {', '.join(sorted(size.names))}"
            )
        return index.evaluate(size, self.examples)

    def holds(self, slack: Index, *, checked: bool = False) -> bool:
        """Whether the expression is at least 0.

        If an op will fail otherwise, it is `checked`, and without feeds it is taken to be.
        """
        if isinstance(slack, int):
            return slack >= 0
        if (is_true := is_certain(slack)) or is_certain(-1 - slack):
            return is_true
        holds = (checked and not self.has_examples) or self.example(slack) >= 0
        self.assumptions.add(slack if holds else -1 - slack)
        return holds

    def equal(self, left: Index, right: Index) -> bool:
        gap = left - right
        if is_certain(-1 - gap) or not (self.holds(-gap) and self.holds(gap)):
            return False
        self.unify(left, right)
        return True

    def minimum(self, left: Index, right: Index) -> Index:
        if is_certain(left - right):
            return right
        if self.has_examples or is_certain(right - left):
            return left if self.holds(right - left) else right
        return index.minimum(left, right)

    def maximum(self, left: Index, right: Index) -> Index:
        least = self.minimum(left, right)
        return right if least == left else left if least == right else index.maximum(left, right)

    def _define(self, definitions: Mapping[str, Index]) -> Retry:
        for name, shape in self.shapes.items():
            self.shapes[name] = tuple(substitute(size, definitions) for size in shape)
        self.assumptions.clear()
        return Retry()

    def fix(self, size: Index) -> int:
        """The size as a number. The import then applies to no other value of its symbols."""
        if isinstance(size, Expr):
            self.example(size)
            raise self._define({name: self.examples[name] for name in size.names})
        return size

    def _make_multiple(self, size: Index, factor: int) -> None:
        for name in sorted(names(size), key=list(self.examples).index, reverse=True):
            example = self.examples[name]
            if factor > 1 and (not self.has_examples or example % factor == 0):
                part = self._new_symbol(f"{name}_by_{factor}", example // factor)
                raise self._define({name: factor * part})

    def unify(self, left: Index, right: Index) -> None:
        """Makes two sizes the same expression. If they cannot be, the op that needs it says so."""
        gap = left - right
        if isinstance(gap, int):
            return
        if self.has_examples and self.example(gap) != 0:
            self.fix(gap)
        gap = _without_common_factor(gap)
        latest_first = sorted(names(gap), key=list(self.examples).index, reverse=True)
        solutions = [
            (name, value)
            for name in latest_first
            for value in (variable(name) - gap, variable(name) + gap)
            if name not in names(value)
        ]
        # `total = past + new` keeps every size provably positive, unlike `new = total - past`.
        for name, value in sorted(solutions, key=lambda s: not is_nonnegative(s[1] - 1, {})):
            if max(terms(value).values(), default=0) > 0:
                raise self._define({name: value})
        for call in calls(gap):
            if call.function == "floordiv" and isinstance(call.right, int):
                self._make_multiple(call.left, call.right)
        for later, earlier in itertools.combinations(latest_first, 2):
            if self.example(variable(later) - variable(earlier)) == 0:
                raise self._define({later: variable(earlier)})
        self.fix(variable(latest_first[0]) if latest_first else left - right)

    def divide(self, total: Index, divisor: Index) -> Index:
        """The exact quotient, as for the -1 of a reshape."""
        if (quotient := index.exact_quotient(total, divisor)) is not None:
            return quotient
        if isinstance(divisor, int) and isinstance(total, Expr) and divisor:
            self._make_multiple(total, divisor // math.gcd(divisor, *total.terms.values()))
        self.fix(divisor)
        raise FusecError(f"{self.fix(total)} elements do not divide by {divisor}")

    def match(self, left: Indices, right: Indices) -> None:
        for pair in zip(left, right, strict=False):
            self.unify(*pair)

    def align(self, *shapes: Indices) -> None:
        """Prepares shapes to broadcast."""
        for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
            distinct = list(dict.fromkeys(size for size in sizes if size != 1))
            if len(distinct) > 1 and self.has_examples:
                ones = [size for size in distinct if self.example(size) == 1]
                if 0 < len(ones) < len(distinct):
                    self.unify(ones[0], 1)
            for size in distinct[1:]:
                self.unify(distinct[0], size)
