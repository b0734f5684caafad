"""Random Python loops and branches around NumPy, as source text with no file, jitted and plain.

A function is a tree of statements over a fixed cast of arrays and scalars. Each counter knows the
axis that it runs along, so most indices are in range. A *span* is an axis and some slices of it
that have equal lengths. An expression is drawn for a list of spans: with none, it is a scalar.

Both versions must give the same values, types, stores, output and errors, at two sets of sizes.
"""

import contextlib
import io
import math
import re
import textwrap
from dataclasses import dataclass, field, replace
from typing import NamedTuple
from unittest import mock

import numpy as np
from drawing import MOST_STEPS, SPECIALS, UNCUT, Drawing, assert_identical, described

import fusec
from fusec.targets.cpu import description

DATA = {"x": "n", "y": "n", "z": "m", "A": "nm", "B": "nm", "C": "nn", "T": "lnm", "U": "lnm"}
"""The axes of the arguments that are read and written."""
WHOLE = {"P": "nm", "q": "n", "r": "m"}
"""Arguments that hold small whole numbers and are never written, so that their sums are exact."""
INTEGERS = {"where": "n", "counts": "n"}
"""`where` holds positions along the axis n."""
LOCALS = {"w": "n", "W": "nm"}
ARGUMENTS = DATA | WHOLE | INTEGERS
OUTPUTS = {"x", "w", "A", "W", "T"}
PAIRS = [("x", "y"), ("A", "B"), ("T", "U"), ("x", "w"), ("A", "W")]
HELPERS = {
    "larger": "def larger(a, b):\n    if a > b:\n        return a\n    return b",
    "matches": "def matches(a, b):\n    if a < b:\n        return 1\n    else:\n        return 0",
    "first_above": "def first_above(v, limit):\n    for at, each in enumerate(v):\n"
    "        if each > limit:\n            return at\n    return -1",
    "carry": "def carry(v, a):\n    for at in range(1, len(v)):\n        v[at] = a - v[at - 1]",
    "total": "def total(v, start=0):\n    for each in v:\n        start += each\n    return start",
}
FLOAT_FORMULAS = [
    *("0.5 * ({} + {})", "({} + {})", "({} - {})", "{} * {}", "({} * 0.3 - {})"),
    *("{} / (1 + abs({}))", "({} / 3 + {})", "(-{} + {})"),
]
INTEGER_FORMULAS = [
    *("({} + {})", "({} - {})", "({} * {} % 11)", "({} ^ {})", "(({} >> 1) + {})"),
    *("({} // 3 - {})", "({} & 7 | {} & 8)"),
]
HOST_CALLS = [
    "print({scalar}, c)",
    "print(f'{{{scalar}:.3f}}')",
    "s = generator.random()",
    "x += generator.integers(3, size=n)",
    "c += int(generator.integers(3))",
    "y[:] = np.sort(x)",
    "assert {condition} or c < 3, 'too many'",
    "kept.append(str({scalar}))",
]
INEXACT_HOST_CALLS = [
    "y[:] = np.linalg.solve(np.tanh(C) + (n + 1) * np.eye(n), x)",
    "w = np.fft.fft(x).real / n",
    "s = np.linalg.det(np.tanh(C[:3, :3]))",
]
LENGTHS = [0, 1, 2, 3, 4, 5, 7, 9, 12, 17, 17, 20, 24, 33, 33, 40, 65, 130, 150, 300]
MOST_ITERATIONS = 20_000
TOLERANCE = 1e-8
"""The error that is allowed after a reordered sum or a math function, relative to the largest."""


class Counter(NamedTuple):
    """A variable that lies in `range(before, axis - after)`."""

    name: str
    axis: str
    before: int = 0
    after: int = 0


@dataclass
class Scope:
    arrays: dict
    counters: tuple = ()
    elements: tuple = ()
    loops: str = ""
    """The axis of each loop around this place."""


@dataclass
class Statement:
    """A line, or the clauses of a compound statement: each a header and its statements."""

    step: int
    clauses: list = field(default_factory=list)

    def lines(self, skipped):
        for header, body in self.clauses if self.step not in skipped else ():
            yield from header.splitlines()
            inner = [line for each in body or () for line in each.lines(skipped)]
            if not inner and header.endswith(":"):
                inner = ["pass"]
            yield from (f"    {line}" for line in inner)


class Program(Drawing):
    def __init__(self, seed, cuts=UNCUT):
        super().__init__(seed, cuts)
        self.is_integer = self.chance(0.15)
        self.is_exact = self.is_integer or self.chance(0.75)
        self.has_host_calls, self.strays = self.chance(0.15), self.chance(0.15)
        self.is_separated = self.chance(0.35)
        """If true, expressions seldom read what is written, so many steps are independent."""
        # Each program has its own few kinds of statement, since a pass may need a loop to be pure.
        extras = [
            self.branch,
            self.scalar_update,
            self.exit,
            self.rebinding,
            self.oddity,
            self.oddity,
        ]
        self.kinds = self.random.sample([self.element_store, self.slice_store], self.pick([1, 2]))
        self.kinds = self.kinds * 2 + self.random.sample(extras, self.pick([0, 0, 1, 2, 3, 5]))
        self.kinds += [self.host_call] * self.has_host_calls
        self.nests, self.count, self.limit = [""], 0, self.pick([3, 4, 5, 6, 8, 12, MOST_STEPS])
        scope, statements = Scope(DATA | LOCALS), []
        while self.count < self.limit - 1:
            kinds = [self.loop] * 5 + [self.time_loop] * 2 + [self.pick(self.kinds)]
            statements.append(self.statement(scope, self.pick(kinds)))
        self.random.seed(f"{seed} arguments")
        self.dtypes = self._dtypes()
        self.sizes = [self._sizes(), self._sizes()]
        self.rate = self.pick([3, np.int32(2)] if self.is_integer else [0.7, 0.7, np.float32(0.3)])
        self.is_aliased = self.chance(0.04)
        self._write([line for each in statements for line in each.lines(cuts.skipped)])

    # Expressions.

    def index(self, scope, axis):
        along = [each for each in scope.counters if each.axis == axis]
        if along and self.chance(0.85):
            name, _, before, after = along[-1] if self.chance(0.5) else self.pick(along)
            if self.chance(0.85):
                offset = self.pick([0, 0, self.random.randint(-before, after)])
                return f"{name} {'+-'[offset < 0]} {abs(offset)}" if offset else name
            others = [f"{name} - 1", f"-{name}", f"{axis} - 1 - {name}", f"{name} // 2"]
            others += [f"({name} + 1) % {axis}", *[f"where[{name}]"] * 2 * (axis == "n")]
            return self.pick(others + [f"{name} + 1", f"2 * {name}", f"-2 - {name}"] * self.strays)
        wrapped = [f"{each.name} % {axis}" for each in scope.counters] + [f"c % {axis}"]
        return self.pick(["0", "-1", "0", f"{axis} - 1", self.pick(wrapped), *["c"] * self.strays])

    def span(self, scope, axis):
        spans = [[":"], [":", ":", "::-1"], ["1:-1", ":-2", "2:", f"1:{axis} - 1"], ["1:", ":-1"]]
        for i in (each.name for each in scope.counters if each.axis == axis):
            spans += [[f":{i}"], [f":{i}", f"{axis} - {i}:"], [f":{i} + 1", f"{i}::-1"], [f"{i}:"]]
            spans += [[f"{i} + 1:", f"{i}:-1"]]
            rare = [[f"{i}:{i} + 3"], [f"{i} - 1:{i} + 2"], [f"{i} % 2::2"], [f"-{i}:"]]
            spans += [self.pick(rare + [[f"where[{i}]:"], [f"where[{i}]:{i}"]] * (axis == "n"))]
        return axis, self.pick(spans)

    def spans(self, scope):
        return [self.span(scope, axis) for axis in self.pick(["n", "n", "m", "m", "nm"])]

    def among(self, scope, are_outputs):
        if not self.is_separated or self.chance(0.05):
            return scope.arrays
        return {name: x for name, x in scope.arrays.items() if (name in OUTPUTS) == are_outputs}

    def access(self, scope, spans, arrays=None):
        """Returns a part of an array, whose other axes have single positions."""
        arrays = arrays or self.among(scope, are_outputs=False)
        wanted = ".*".join(axis for axis, _ in spans)
        names = [name for name, axes in arrays.items() if re.search(wanted, axes)]
        known = {each.axis for each in scope.counters} | {axis for axis, _ in spans}
        fitting = [name for name in names if set(arrays[name]) <= known]
        name = self.pick(fitting if fitting and self.chance(0.9) else names)
        axes, left, parts = arrays[name], [*spans], []
        for position, axis in enumerate(axes):
            may_wait = axis in axes[position + 1 :] and self.chance(0.5)
            is_sliced = left and left[0][0] == axis and not may_wait
            parts.append(self.pick(left.pop(0)[1]) if is_sliced else self.index(scope, axis))
        return f"{name}[{('][' if not spans and self.chance(0.05) else ', ').join(parts)}]"

    def reduction(self, scope):
        spans = [self.span(scope, self.pick("nm"))]
        arrays = WHOLE if self.is_exact and not self.is_integer else None
        a, b = (self.access(scope, spans, arrays) for _ in range(2))
        vector = self.access(scope, spans)
        sums = [f"np.dot({a}, {b})", f"({a} @ {b})", f"{a}.sum()", f"np.sum({a} * {b})"]
        return self.pick([*sums, f"{vector}.max(initial=0)", f"total({vector})"])

    def leaf(self, scope, spans):
        if spans and self.chance(0.8):
            if len(spans) == 2 and self.chance(0.3):
                column, row = (self.access(scope, [span]) for span in spans)
                return self.pick([f"{column}[:, None]", row, f"np.outer({column}, {row})"])
            return self.access(scope, spans)
        if self.chance(0.65):
            return self.pick([self.access(scope, [])] * 2 + [*scope.elements])
        if self.chance(0.3):
            return self.reduction(scope)
        return self.pick(["s", "t", "rate", "rate", "2", *(each.name for each in scope.counters)])

    def value(self, scope, spans=(), depth=2):
        if not depth or self.chance(0.3):
            return self.leaf(scope, spans)
        a, b = self.value(scope, spans, depth - 1), self.value(scope, spans, self.pick([0, 0, 1]))
        if self.chance(0.8):
            return self.pick(INTEGER_FORMULAS if self.is_integer else FLOAT_FORMULAS).format(a, b)
        forms = [f"np.minimum({a}, {b})", f"np.where({a} > 0, {b}, 1)"] if spans else []
        forms = forms or [f"max({a}, {b})", f"min({a}, {b})", f"larger({a}, {b})"]
        forms += [f"({a} if {self.condition(scope, 0)} else {b})"] * (self.branch in self.kinds)
        inexact = [f"np.tanh({a})", f"np.sqrt(abs({a}))", *[f"math.cos({a})"] * (not spans)]
        return self.pick(forms if self.is_exact else forms + inexact)

    def condition(self, scope, depth=1):
        if depth and self.chance(0.3):
            a, b = self.condition(scope, 0), self.condition(scope, 0)
            return self.pick([f"{a} and {b}", f"{a} or {b}", f"not ({a} and {b})"])
        i, j = (self.pick([each.name for each in scope.counters] or ["c"]) for _ in range(2))
        if self.chance(0.4):
            return self.pick([f"{i} % 2", f"{i} > 2", f"{i} < {j}", f"0 < {i} < n - 1", "c < 5"])
        a, b = self.access(scope, []), self.leaf(scope, [])
        vector = self.access(scope, [self.span(scope, "n")])
        return self.pick([f"{a} > {b}", f"{a} > 0", f"{a} <= {b}", "flag", f"({vector} > 0).all()"])

    # Statements. Each returns a line, or the clauses of a compound statement.

    def statement(self, scope, kind):
        statement = Statement(self.count)
        self.count += 1
        drawn = kind(scope)
        statement.clauses = [(drawn, None)] if isinstance(drawn, str) else drawn
        return statement

    def block(self, scope, kinds=None):
        statements = []
        for _ in range(self.pick([1, 1, 2, 2, 3, 4])):
            if self.count < (self.limit if statements else MOST_STEPS):
                nests = len(scope.loops) < 3 and self.count < self.limit - 1 and self.chance(0.35)
                kind = self.pick(kinds or ([self.loop] if nests else self.kinds))
                statements.append(self.statement(scope, kind))
        return statements

    def store(self, scope, spans):
        operator = self.pick(["=", "=", "=", "+=", "+=", "-=", "^=" if self.is_integer else "*="])
        place = self.access(scope, spans, self.among(scope, are_outputs=True))
        return f"{place} {operator} {self.value(scope, spans)}"

    def element_store(self, scope):
        return self.store(scope, [])

    def slice_store(self, scope):
        return self.store(scope, self.spans(scope))

    def scalar_update(self, scope):
        name, value = self.pick("st"), self.value(scope)
        integer = self.pick([self.access(scope, [], INTEGERS), self.index(scope, "n"), "1"])
        updates = [f"{name} += {value}", f"{name} = {value}", f"{name} = max({name}, {value})"]
        others = [f"c += {integer}", f"c = (c * 5 + {integer}) % 13", f"s, t = t, {value}"]
        return self.pick([*updates, *updates, *others, f"flag = {self.condition(scope)}"])

    def rebinding(self, scope):
        a, b = self.random.sample(self.pick(PAIRS), 2)
        value = self.value(scope, [(axis, [":"]) for axis in scope.arrays[a]], 1)
        forms = [f"{a}, {b} = {b}, {a}", f"{a} = {b}.copy()", f"{a} = {b} - {value}"]
        return self.pick([*forms, *forms, f"{a} = {b}", f"{a} = {b}[::-1]", f"{a} -= {value}"])

    def oddity(self, scope):
        a, b, value = self.access(scope, []), self.access(scope, []), self.value(scope, (), 1)
        vector = self.access(scope, [self.span(scope, self.pick("nm"))])
        forms = [
            f"{a}, {b} = {b}, {a}",
            f"{a} = {b} = {value}",
            f"counts[where[{self.index(scope, 'n')}]] += 1",
            f"c += matches({a}, {b})",
            f"c = first_above({vector}, {value})",
            f"carry({vector}, {value})",
            f"kept.append({self.pick([value, value, vector, f'{vector} * 2'])})",
            f"x[x > {value}] = {a}",
            f"view = {vector}\n{a} = {value}\nview += 1",
            f"t = {'int' if self.is_integer else 'float'}({value})",
            f"kept.append({self.pick('xwW')})",
            f"kept.append({value})\n{a} = kept[-1] + len(kept)",
            f"{a} = sum(each for each in {vector} if each > 0)",
            f"s = max([each - {b} for each in {vector}], default=t)",
            f"counts[int(min(9, abs({a})) * 3) % n] += 1",
            f"c, where[{self.index(scope, 'n')}] = divmod(c + 7, n)",
            f"if (t := {value}) > 0:\n    {a} = t",
            f"try:\n    {a} = x[c]\nexcept IndexError:\n    c = 0\nc += 5",
            f"def step_back(a):\n    {a} -= a\n    return {b}\nt = step_back({value})",
            f"np.subtract({vector}, {a}, out={vector})",
        ]
        return self.pick(forms + ["c = c * 1000 + 7", "s = s // c", "c += i"] * self.strays)

    def host_call(self, scope):
        call = self.pick(HOST_CALLS if self.is_exact else HOST_CALLS[2:-1] + INEXACT_HOST_CALLS * 2)
        return call.format(scalar=self.access(scope, []), condition=self.condition(scope, 0))

    def exit(self, scope):
        exits = ["break", "break", "continue", "continue"] * bool(scope.loops)
        exits += [f"return {self.pick(['RESULTS', 'RESULTS', self.leaf(scope, [])])}"]
        exits += ["raise ValueError('stopped')"] * self.strays
        return f"if {self.condition(scope)}:\n    {self.pick(exits)}"

    def branch(self, scope):
        headers = [f"if {self.condition(scope)}:"]
        headers += [f"elif {self.condition(scope)}:"] * self.chance(0.25)
        return [(header, self.block(scope)) for header in headers + ["else:"] * self.chance(0.5)]

    def counted(self, scope, name, axis):
        """Returns the arguments of a `range`, and its counter."""
        before, after = self.pick([(0, 0), (0, 0), (0, 0), (1, 0), (1, 1), (0, 1), (2, 0), (2, 2)])
        start, stop = str(before), f"{axis} - {after}" if after else axis
        outer = [each for each in scope.counters if each.axis == axis]
        if outer and self.chance(0.6):
            i = self.pick(outer)
            if self.chance(0.5):
                start, before = self.pick([(i.name, i.before), (f"{i.name} + 1", i.before + 1)])
            else:
                stop, after = self.pick([(i.name, i.after + 1), (f"{i.name} + 1", i.after)])
        elif axis == "n" and self.chance(0.1):
            stop, after = self.access(scope, [], {"where": "n"}), 1
        forward = f"range({stop})" if start == "0" else f"range({start}, {stop})"
        step = self.pick([2, 3, "steps + 1"])
        others = [f"range({start}, {stop}, {step})", f"reversed({forward})"]
        others += [f"range({stop} - 1, {start} - 1, {self.pick([-1, -1, -2])})"]
        return forward if self.chance(0.7) else self.pick(others), Counter(
            name, axis, before, after
        )

    def loop(self, scope):
        depth, axis = len(scope.loops), self.pick("nnm")
        i, e, f = "ijkp"[depth], f"e{depth}", f"f{depth}"
        steps, counter = self.counted(scope, i, axis)
        header, counters, items = f"for {i} in {steps}:", (counter,), {}
        if self.chance(0.2):
            names = [name for name, axes in scope.arrays.items() if axes[0] == axis]
            a, b = self.pick(names), self.pick(names)
            items, counters = {e: scope.arrays[a][1:]}, (Counter(i, axis),)
            header = f"for {i}, {e} in enumerate({a}):"
            if self.chance(0.3):
                header, counters = f"for {e} in {a}{self.pick(['', '', '[1:]', '[::-1]'])}:", ()
            elif self.chance(0.4):
                header = f"for {i}, ({e}, {f}) in enumerate(zip({a}, {b})):"
                items[f] = scope.arrays[b][1:]
        elif self.chance(0.15):
            counters = (Counter(i, axis),)
            goes_on = f"{i} < {axis} - 1"
            if self.chance(0.6):
                goes_on += f" and ({self.condition(scope, 0)})"
            header = f"{i} = -1\nwhile {goes_on}:\n    {i} += 1"
            if self.chance(0.2):
                header = (
                    f"{i} = -1\nwhile True:\n    {i} += 1\n    if {i} >= {axis}:\n        break"
                )
        inner = Scope(
            scope.arrays | {name: axes for name, axes in items.items() if axes},
            scope.counters + counters,
            scope.elements + tuple(name for name, axes in items.items() if not axes),
            scope.loops + axis,
        )
        self.nests.append(inner.loops)
        clauses = [(header, self.block(inner))]
        has_else = self.exit in self.kinds and self.chance(0.3)
        return [*clauses, ("else:", self.block(scope))] if has_else else clauses

    def time_loop(self, scope):
        """Returns a loop of stencils on a pair of grids, with statements for their boundaries."""
        pair = self.pick(PAIRS)
        axes = scope.arrays[pair[0]]
        grids = dict.fromkeys(pair, axes)
        inner = Scope(scope.arrays, (Counter("step", "steps"),), (), "s")
        self.nests.append("s")
        halos = [["1:-1", "1:-1", ":-2", "2:"]] * 4 + [["2:-2", "1:-3", ":-4", "4:"], ["1:", ":-1"]]

        def stencil(_):
            spans = [(axis, self.pick([*halos, [":"]])) for axis in axes]
            written, read = self.random.sample(pair, 2)
            sources = self.pick([{read: axes}, {read: axes}, grids])
            terms = [self.access(inner, spans, sources) for _ in range(self.pick([2, 3, 5]))]
            scale = "// 3" if self.is_integer else self.pick(["* 0.3", "* rate", "/ 5"])
            centre = ", ".join(slices[0] for _, slices in spans)
            operator = self.pick(["=", "=", "-="])
            return f"{written}[{centre}] {operator} ({' + '.join(terms)}) {scale}"

        def boundary(_):
            name, edge = self.pick(pair), self.random.randrange(len(axes))
            rest = self.pick([":", ":", "1:-1"])

            def face(at):
                return f"{name}[{', '.join(at if a == edge else rest for a in range(len(axes)))}]"

            sides = self.pick([("0", "1"), ("-1", "-2"), ("0", "-2"), ("-1", "1")])
            source = self.pick([face(sides[1]), face(sides[1]), "1", "step", "r[step % m]"])
            return f"{face(sides[0])} = {source}"

        def swap(_):
            a, b = self.random.sample(pair, 2)
            return self.pick([f"{a}, {b} = {b}, {a}", f"{a} = {b}.copy()", f"{a}[...] = {b}"])

        kinds = [stencil, stencil, boundary, boundary, swap, *[self.pick(self.kinds)]]
        body = [self.statement(inner, stencil), *self.block(inner, kinds)]
        return [(f"for step in range({self.pick(['steps', 'steps', '1, steps', '9'])}):", body)]

    # The function and its arguments.

    def _dtypes(self):
        choices = [["float64"]] * 3 + [["float32"], ["float32", "float64"]] * self.is_exact
        choices = self.pick(
            [["int64"], ["int32"], ["int32", "int64"]] if self.is_integer else choices
        )
        integers = {name: self.pick(["int64", "int32"]) for name in INTEGERS}
        return {name: self.pick(choices) for name in DATA | WHOLE} | integers

    def _sizes(self):
        while True:
            sizes = {axis: self.pick(LENGTHS) for axis in "nm"}
            sizes |= {"l": self.pick([3, 6, 18]), "s": self.pick([0, 1, 2, 5, 8, 13, 21, 40])}
            if max(math.prod(map(sizes.get, nest)) for nest in self.nests) <= MOST_ITERATIONS:
                return {axis: min(size, self.cuts.longest) for axis, size in sizes.items()}

    def _write(self, lines):
        """Completes the function with the arguments, variables and helpers that it names."""
        zero = ["0", "1", "np.int32(1)", "np.int64(0)"]
        if not self.is_integer:
            zero = ["0.0", "0.0", "0", "np.float64(1)", *["np.float32(0.5)"] * self.is_exact]
        starts = {
            "w": self.pick(["np.zeros_like(x)", "y.copy()", "y[::-1]", "x * 2"]),
            "W": self.pick(["np.zeros_like(A)", "A.copy()", "np.ones((n, m), B.dtype)"]),
            "s": self.pick(zero),
            "t": self.pick(zero),
            "c": self.pick(["0", "0", "1", "np.int64(2)"]),
            "flag": "False",
            "kept": "[]",
        }
        passes_sizes = self.chance(0.3)

        def named(names):
            words = set(re.findall(r"\w+", "\n".join(lines)))
            return [name for name in names if name in words]

        results = named(starts)
        lines = [*(f"{name} = {starts[name]}" for name in results), *lines, "return RESULTS"]
        results += [name for name in DATA if re.search(rf"\b{name}(, \w)? = ", "\n".join(lines))]
        arrays, sizes = named(ARGUMENTS), named("lnm")
        for axis in [] if passes_sizes else [*sizes]:
            if name := next((name for name in arrays if axis in ARGUMENTS[name]), None):
                lines.insert(0, f"{axis} = {name}.shape[{ARGUMENTS[name].index(axis)}]")
                sizes.remove(axis)
        self.parameters = arrays + sizes + named(["steps", "rate", "generator"])
        body = textwrap.indent("\n".join(lines), "    ")
        body = body.replace("RESULTS", f"[{', '.join(results)}]")
        function = f"def program({', '.join(self.parameters)}):\n{body}"
        self.source = "\n".join([*map(HELPERS.get, named(HELPERS)), function])

    def function(self):
        namespace = {"np": np, "math": math}
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self, sizes, nudge=0.0):
        """Returns new arguments. `nudge` is a relative change to the floats."""
        values = sizes | {"steps": sizes["s"], "rate": self.rate}
        values["generator"] = np.random.default_rng(self.seed)
        for number, (name, axes) in enumerate(ARGUMENTS.items()):
            if name in self.parameters:
                shape, rng = [*map(sizes.get, axes)], np.random.default_rng([self.seed, number])
                x = self.plain_array(shape, self.dtypes[name], number)
                if name == "where":
                    x[:] = rng.integers(max(sizes["n"], 1), size=shape)
                elif name in DATA and not self.is_integer:
                    x[...] = rng.uniform(-1, 1, shape) * (1 + nudge * rng.uniform(-1, 1, shape))
                    if x.size and self.is_exact and rng.random() < 0.05:
                        x.flat[rng.integers(x.size, size=2)] = rng.choice(SPECIALS, 2)
                values[name] = self.laid_out(x, number) if self.seed % 3 == 0 else x
        if self.is_aliased and "x" in values:
            values["y"] = values["x"]
        return [values[name] for name in self.parameters]

    def __str__(self):
        types = {name: self.dtypes[name] for name in self.parameters if name in self.dtypes}
        shapes = ", ".join(f"{name}: {dtype}[{ARGUMENTS[name]}]" for name, dtype in types.items())
        notes = f"{shapes}; rate = {self.rate!r}; policy {self.policy}"
        return f"{self.source}\n# {notes}{'; y is x' * self.is_aliased}\n# sizes {self.sizes}"


def outcome(function, arguments):
    """Returns the error of a call, or None, and all else that can be seen of it, by name."""
    seen, error = {}, None

    def note(name, value):
        if isinstance(value, list):
            seen[f"the length of {name}"] = len(value)
            for position, each in enumerate(value):
                note(f"{name}[{position}]", each)
        elif isinstance(value, np.random.Generator):
            seen[name] = value.bit_generator.state
        else:
            seen[name] = value
            if isinstance(value, np.ndarray) and name.startswith("result"):
                shared = [np.shares_memory(value, each) for each in arguments]
                seen[f"the arguments that {name} shares"] = shared

    with contextlib.redirect_stdout(io.StringIO()) as printed, np.errstate(all="ignore"):
        try:
            note("result", function(*arguments))
        except Exception as raised:
            error = raised
    note("arguments", arguments)
    return error, seen | {"the output": printed.getvalue()}


def is_close(got, wanted, tolerance):
    if not isinstance(wanted, float | np.ndarray) or np.shape(got) != np.shape(wanted):
        return np.array_equal(got, wanted)
    largest = np.abs(wanted).max(initial=1, where=np.isfinite(wanted))
    return np.allclose(got, wanted, 0, tolerance * largest, equal_nan=True)


def compare(program, function, sizes):
    wanted_error, wanted = outcome(program.function(), program.arguments(sizes))
    with mock.patch.object(function, "_run_unjitted", wraps=function._run_unjitted) as unjitted:
        error, got = outcome(function, program.arguments(sizes))
    # A call that quietly runs the plain function is right, but would hide a check that is not.
    is_excused = program.strays or program.is_aliased or "except" in program.source
    if unjitted.called and not (wanted_error or is_excused):
        assert function.explain(*program.arguments(sizes)).breaks, "it ran unjitted, for no reason"
    if not program.is_exact:
        # A recurrence or a branch may amplify a rounding, which a change of the inputs then shows.
        _, nudged = outcome(program.function(), program.arguments(sizes, nudge=1e-13))
        if not all(is_close(nudged.get(name), x, TOLERANCE / 10) for name, x in wanted.items()):
            return
    if error and not (wanted_error and isinstance(error, type(wanted_error))):
        raise error
    assert error or not wanted_error, f"no error, but the plain function raises {wanted_error!r}"
    # NumPy's extremes of zeros with both signs depend on its vector width.
    signs_of_zeros = not re.search(r"np\.minimum|\.max\(|np\.sort|@|sum\(|dot\(", program.source)
    for name, x in wanted.items():
        try:
            assert type(got[name]) is type(x), f"{got[name]!r} is not of the type of {x!r}"
            if not isinstance(x, float | np.ndarray | np.generic):
                assert got[name] == x, f"{got[name]!r} is not {x!r}"
            elif program.is_exact:
                assert_identical(np.asarray(got[name]), np.asarray(x), signs_of_zeros)
            else:
                assert np.result_type(got[name]) == np.result_type(x)
                assert is_close(got[name], x, TOLERANCE), f"{got[name]!r} is not near {x!r}"
        except AssertionError as difference:
            difference.add_note(f"in {name}, at {sizes}")
            raise


def check(seed, cuts=UNCUT):
    program = Program(seed, cuts)
    target = description.default_cpu()
    if "for step" in program.source and seed % 4:  # Only a grid that outgrows a cache is tiled.
        target = replace(target, cache_bytes=(256, 1 << 10 + seed % 4, 1 << 14))
    with described(str(program)), description.scheduling_for(target):
        function = fusec.jit(program.function(), policy=program.policy)
        for sizes in program.sizes:
            compare(program, function, sizes)
