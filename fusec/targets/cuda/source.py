"""Writes a Python function for numba: its lines, its names, and its index arithmetic.

numba widens integer arithmetic to 64 bits, so each result is cast back, which LLVM undoes. It takes
about a millisecond over each operator, so no index is written twice. All names are generated:
nothing from the IR's own text reaches the source.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fusec.dialects.dtypes import BOOL, DType
from fusec.dialects.index import Call, Expr, Index, from_terms, terms
from fusec.dialects.ranges import Conditions
from fusec.targets.cuda.primitives import Primitive, held_as


@dataclass(eq=False)
class Source:
    """One Python function, and what it calls."""

    name: str
    parameters: list[DType]
    result: DType | None = None
    text: str = ""
    primitives: set[Primitive] = field(default_factory=set)
    functions: dict[str, "Source"] = field(default_factory=dict)
    """The math functions. Each is written once however often it is used, which compiles faster."""

    def __str__(self) -> str:
        return "\n\n".join([*map(str, self.functions.values()), self.text])


def type_name(dtype: DType) -> str:
    return "bool_" if dtype is BOOL else held_as(dtype).numpy_name


class FunctionWriter:
    def __init__(self, name: str, parameters: list[DType], index_bits: int) -> None:
        self.source = Source(name, parameters)
        self.parameters = [f"p{number}" for number in range(len(parameters))]
        self.index_type = f"int{index_bits}"
        self._sign_bit = index_bits - 1
        self._lines = [f"def {name}({', '.join(self.parameters)}):"]
        self._depth = 1
        self._known: dict[object, str] = {}
        """The variable for each name of the IR, and each index or condition, that is in scope."""
        self._counters: set[str] = set()
        """The names that are never negative."""

    def finish(self) -> Source:
        self.source.text = "\n".join(self._lines) + "\n"
        return self.source

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    def assign(self, text: str, stem: str = "v") -> str:
        name = f"{stem}{len(self._lines)}"
        self.line(f"{name} = {text}")
        return name

    @contextmanager
    def indented(self, header: str) -> Iterator[None]:
        self.line(header)
        outer, count = dict(self._known), len(self._lines)
        self._depth += 1
        yield
        if len(self._lines) == count:
            self.line("pass")
        self._depth -= 1
        self._known = outer

    def call(self, primitive: Primitive, *operands: str) -> str:
        self.source.primitives.add(primitive)
        return f"{primitive.name}({', '.join(operands)})"

    def bind(self, name: str, text: str, is_cast: bool = False, is_counter: bool = True) -> None:
        """Gives a name of the IR its value."""
        if name in self._known:
            self._known = {key: x for key, x in self._known.items() if type(key) is str}
        self._known[name] = text if is_cast else self.assign(f"{self.index_type}({text})", "i")
        if is_counter:
            self._counters.add(name)

    def index(self, index: Index) -> str:
        """A variable or a number."""
        if isinstance(index, int):
            return str(index)
        if index not in self._known:
            text = self._sum(index)
            is_ready = text.isidentifier()
            self._known[index] = (
                text if is_ready else self.assign(f"{self.index_type}({text})", "i")
            )
        return self._known[index]

    def _sum(self, index: Expr) -> str:
        if offset := index.terms.get((), 0):
            return f"{self.index(index - offset)} {'+' if offset > 0 else '-'} {abs(offset)}"
        text = ""
        for monomial, scale in sorted(index.terms.items(), key=lambda t: (t[1] < 0, t[0])):
            factors = [str(abs(scale))] * (abs(scale) != 1) + [*map(self._factor, monomial)]
            text += (" - " if scale < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip()

    def _factor(self, factor: str) -> str:
        if isinstance(factor, Call) and factor not in self._known:
            for call in factor.inner:  # From the inside out, as the nest may be deep.
                self._factor(call)
            self._known[factor] = self.assign(f"{self.index_type}({self._call(factor)})", "i")
        return self._known[factor]

    def _call(self, call: Call) -> str:
        left, right = self.index(call.left), self.index(call.right)
        if call.function != "floordiv":
            return f"{call.function}({left}, {right})"
        if isinstance(call.right, int) and call.right.bit_count() == 1:
            return f"{left} >> {call.right.bit_length() - 1}"
        unsigned, dividend = f"u{self.index_type}", terms(call.left)
        if all(k > 0 and self._counters.issuperset(monomial) for monomial, k in dividend.items()):
            return f"{unsigned}({left}) // {unsigned}({right})"
        # For a negative a, floor(a / b) is ~(~a / b).
        sign = self.assign(f"{left} >> {self._sign_bit}")
        return f"{self.index_type}({unsigned}({left} ^ {sign}) // {unsigned}({right})) ^ {sign}"

    def holds(self, when: Conditions, *flags: str) -> str:
        """Whether the flags are set and the conditions hold. It is empty if there are none."""
        if when and when not in self._known:
            *others, last = when
            above = from_terms({monomial: k for monomial, k in terms(last).items() if k > 0})
            test = f"{self.index(above)} >= {self.index(above - last)}"
            self._known[when] = self.assign(
                f"{self.holds(tuple(others))} & ({test})" if others else test
            )
        return " & ".join([*flags, *([self._known[when]] if when else [])])
