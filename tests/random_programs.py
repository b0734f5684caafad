"""Draws random NumPy programs, and checks that jitting them changes nothing.

A program is drawn a line at a time and run as it grows. Sums are drawn only over values whose sum
is exact in any order, so results are compared bit for bit. Inexact functions come last, and only
they are given a tolerance.

For a long run: python tests/random_programs.py FIRST_SEED COUNT [cpu|cuda|cuda-on-cpu]
"""

import math
import random
import warnings

import ml_dtypes
import numpy as np

import fusec

SIZES = [0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 13, 16, 17, 31, 64, 67, 131, 257, 1031, 4099, 40009]
MOST_ELEMENTS = 150_000
FLOATS = ["float32"] * 6 + ["float64"] * 2 + ["float16", "bfloat16"]
DTYPES = [*FLOATS, "bool", "int8", "uint8", "int16", "int32", "uint32", "int64", "uint64"]
SPECIALS = [np.nan, np.inf, -np.inf, -0.0, 0.0]
UNARY = [
    *("-{}", "abs({})", "~{}", "np.sign({}) + 0", "np.square({})", "np.floor({})", "np.rint({})"),
    *("np.isnan({})", "np.isfinite({})", "np.logical_not({})", "np.sqrt({})", "{}.copy()"),
    *("{} * 1", "{} + 0", "{} * 0", "{} / 4", "{} - 1.5", "2 * {}", "{} ** 2", "{} // 3", "{} % 3"),
    *("np.clip({}, -2, 3) + 0", "{} > 0", "{} * scale", "{} + count", "{} >> 1", "{} << 2"),
]
BINARY = [
    *("{} + {}", "{} - {}", "{} * {}", "{} + {}", "{} * {}", "{} / {}", "{} // {}", "{} % {}"),
    *("np.maximum({}, {}) + 0", "np.minimum({}, {}) + 0", "{} < {}", "{} >= {}", "{} == {}"),
    *("{} != {}", "{} & {}", "{} | {}", "{} ^ {}", "np.logical_or({}, {})"),
]
INEXACT = ["np.exp({})", "np.tanh({})", "np.log({})", "np.sin({})", "np.log1p({})"]


def is_float(x):
    return x.dtype.kind == "f" or x.dtype == ml_dtypes.bfloat16


def random_array(shape, dtype, rng, layout_seed):
    """Small whole numbers, some special values, and any layout."""
    layout = random.Random(layout_seed)
    steps = [layout.choice([1, 1, 1, 1, 1, 1, 2, -1, 7]) if len(shape) < 4 else 1 for _ in shape]
    slack = [layout.choice([0, 0, 0, 0, 3]) for _ in shape]
    order = layout.sample(range(len(shape)), len(shape)) if layout.random() < 0.3 else None
    full = [n * abs(step) + extra for n, step, extra in zip(shape, steps, slack, strict=True)]
    x = np.asarray(rng.integers(-4, 5, full)).astype(dtype)
    if is_float(x) and x.size and rng.random() < 0.3:
        x.flat[rng.integers(x.size, size=3)] = rng.choice(SPECIALS, 3)
    if order:
        x = x.transpose(order).copy().transpose(np.argsort(order))
    return x[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, shape), ...)]


class Program:
    def __init__(self, seed, most_elements=MOST_ELEMENTS):
        self.most_elements = most_elements
        self.seed = seed
        self.random = random.Random(seed)
        shape = self.shape()
        dtype = self.random.choice(DTYPES)
        self.specs = [(shape, dtype)]
        for _ in range(self.random.randrange(3)):
            other = tuple(1 if self.chance(0.2) else n for n in shape[self.random.randrange(2) :])
            self.specs.append((other, dtype if self.chance(0.8) else self.random.choice(DTYPES)))
        self.inputs = [f"x{n}" for n in range(len(self.specs))]
        self.names = list(self.inputs)
        self.scope = {"np": np, "scale": 0.5, "count": 3}
        self.scope.update(zip(self.inputs, self.arguments(), strict=True))
        self.lines = []
        for _ in range(self.random.randrange(2, 16)):
            self.grow()
        self.results = self.random.sample(
            self.names, min(len(self.names), self.random.randrange(3))
        )
        self.results.append(self.names[-1])
        self.inexact = self.draw_inexact()

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        return [random_array(*spec, rng, self.seed + n) for n, spec in enumerate(self.specs)]

    def chance(self, probability):
        return self.random.random() < probability

    def shape(self):
        while True:
            rank = self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
            shape = tuple(self.random.choice(SIZES) for _ in range(rank))
            if math.prod(max(n, 1) for n in shape) <= self.most_elements and (
                0 not in shape or self.chance(0.4)
            ):
                return shape

    def pick(self):
        name = self.random.choice(self.names[-3:] if self.chance(0.7) else self.names)
        return name, self.scope[name]

    def grow(self):
        kinds = [self.unary, self.binary, self.binary, self.reduce, self.reduce, self.view]
        kinds += [self.move, self.mutate, self.other]
        for _ in range(20):
            kind = self.random.choice(kinds)
            try:
                if (line := kind(*self.pick())) is None:
                    continue
                if kind == self.mutate:
                    exec(line, self.scope)
                else:
                    value = eval(line, self.scope)
                    if np.size(value) > self.most_elements:
                        continue
                    self.names.append(new := f"v{len(self.names)}")
                    self.scope[new], line = value, f"{new} = {line}"
            except (TypeError, ValueError, IndexError, OverflowError, MemoryError):
                continue
            self.lines.append(line)
            return

    def fits(self, *arrays):
        return math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) <= self.most_elements

    def unary(self, name, x):
        if self.chance(0.8):
            return self.random.choice(UNARY).format(name)
        dtype = self.random.choice(DTYPES)
        if is_float(x) and "int" in dtype and not np.all((x >= 0) & (x < 100)):
            return None
        return f"{name}.astype('{dtype}')"

    def binary(self, name, x):
        other, y = self.pick()
        return self.random.choice(BINARY).format(name, other) if self.fits(x, y) else None

    def sums_exactly(self, x, headroom=1):
        if not is_float(x):
            return True
        finite = x[np.isfinite(x)].astype(np.float64) if x.ndim else np.nan_to_num([float(x)])
        limit = 2.0 ** ml_dtypes.finfo(x.dtype).nmant / headroom
        return np.all(finite % 0.25 == 0) and 4 * np.abs(finite).sum() < limit

    def axes(self, x):
        return None if self.chance(0.15) else tuple(a for a in range(x.ndim) if self.chance(0.5))

    def reduce(self, name, x):
        kind = self.random.choice(
            ["sum", "sum", "sum", "max", "min", "any", "all", "argmax", "cumsum"]
        )
        if "sum" in kind and not self.sums_exactly(x):
            return None
        if x.dtype == ml_dtypes.bfloat16 and kind in ("max", "min", "argmax") and np.isnan(x).any():
            return None  # ml_dtypes' own reductions lose NaN.
        axis = (
            self.axes(x)
            if kind not in ("argmax", "cumsum")
            else self.random.choice([None, *range(x.ndim)])
        )
        if kind == "cumsum":
            return f"np.cumsum({name}, {axis})"
        unsigned_zero = " + 0" if kind in ("max", "min") else ""
        return f"np.{kind}({name}, {axis}, keepdims={self.chance(0.7)}){unsigned_zero}"

    def key(self, x):
        choices = [
            ":",
            ":",
            ":",
            "1:",
            ":-1",
            "::-1",
            "::2",
            "1::3",
            "0",
            "-1",
            "2:5",
            "None, :",
            "-2::-2",
        ]
        return ", ".join(self.random.choice(choices) for _ in range(x.ndim)) or "..."

    def view(self, name, x):
        factor = self.random.choice([2, 3, 4, 8])
        return self.random.choice(
            [
                f"{name}[{self.key(x)}]",
                f"{name}[{self.key(x)}]",
                f"{name}.transpose({self.random.sample(range(x.ndim), x.ndim)})",
                f"{name}.reshape(-1)",
                f"{name}.reshape(-1, {factor})",
                f"{name}.reshape({name}.shape[::-1])",
                f"{name}.reshape({name}.shape[0], {factor}, -1)",
                f"np.broadcast_to({name}, ({factor}, *{name}.shape))",
            ]
        )

    def move(self, name, x):
        axis, (other, _) = self.random.randrange(max(x.ndim, 1)), self.pick()
        parts = ", ".join(
            self.random.choice([name, other]) for _ in range(self.random.choice([2, 3, 6, 18]))
        )
        widths = [(self.random.randrange(3), self.random.randrange(3)) for _ in range(x.ndim)]
        mode = self.random.choice(["constant", "constant", "edge", "wrap", "reflect", "symmetric"])
        return self.random.choice(
            [
                f"np.concatenate([{parts}], {axis})",
                f"np.stack([{parts}], {self.random.choice([0, -1])})",
                f"np.pad({name}, {widths}, '{mode}')",
                f"np.roll({name}, {self.random.randrange(-3, 4)}, {axis})",
                f"np.repeat({name}, 2, {axis})",
                f"np.tile({name}, 2)",
            ]
        )

    def mutate(self, name, x):
        other, _ = self.pick()
        if not isinstance(x, np.ndarray):
            return None
        key = self.key(x)
        value = self.random.choice([other, f"{other}[{key}]", "2", f"{name}[{self.key(x)}]"])
        if np.result_type(x, eval(value, self.scope)) != x.dtype:
            return None
        sign = self.random.choice(["", "+", "*", "-"])
        return self.random.choice([f"{name}[{key}] {sign}= {value}", f"{name}[{name} > 1] = 0"])

    def other(self, name, x):
        (second, y), (third, z) = self.pick(), self.pick()
        axis = self.random.randrange(max(x.ndim, 1))
        kind = self.random.randrange(4)
        if kind == 0 and self.fits(x, y, z):
            return f"np.where({name} > 0, {second}, {third})"
        if kind == 1 and x.size * y.size <= self.most_elements * x.shape[axis] > 0:
            return f"np.take({name}, ({second} > 0).astype('int32') - 1, {axis})"
        if (
            kind == 2
            and x.ndim
            and self.sums_exactly(x * x)
            and x.size * x.shape[0] < 10 * self.most_elements
        ):
            return f"{name} @ {name}.T" if x.ndim < 3 and x.dtype != ml_dtypes.bfloat16 else None
        return f"np.take({name}, [0, -1, 0], {axis})" if x.ndim else None

    def draw_inexact(self):
        name, x = self.pick()
        if x.dtype not in ("float32", "float64"):
            return []
        means = [f"{{}}.{kind}({self.axes(x)})" for kind in ("mean", "var")]
        return [self.random.choice(INEXACT + means * 2 * bool(self.sums_exactly(x))).format(name)]

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.results + self.inexact)},"]
        return f"def f({', '.join(self.inputs)}, scale, count):\n    " + "\n    ".join(body)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if is_float(expected):
        actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
        np.testing.assert_array_equal(
            np.signbit(actual)[expected == 0], np.signbit(expected)[expected == 0]
        )
    np.testing.assert_array_equal(actual, expected)


def check(seed, policy, target="cpu", most_elements=MOST_ELEMENTS):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        program = Program(seed, most_elements)
        scope = {"np": np}
        exec(compile(program.source, f"<program {seed}>", "exec"), scope)
        ours, theirs = program.arguments(), program.arguments()
        try:
            expected = scope["f"](*theirs, 0.5, 3)
            actual = fusec.jit(scope["f"], policy=policy, target=target)(*ours, 0.5, 3)
            exact = len(program.results)
            for got, wanted in zip(
                [*actual[:exact], *ours], [*expected[:exact], *theirs], strict=True
            ):
                assert_identical(got, wanted)
            for got, wanted in zip(actual[exact:], expected[exact:], strict=True):
                # NumPy sums down columns one by one, so its own variance is this far off.
                np.testing.assert_allclose(
                    got,
                    wanted,
                    rtol=1e-3 if ".var" in program.inexact[0] else 1e-6,
                    atol=1e-37,
                    strict=True,
                )
        except Exception as error:
            layouts = [(x.dtype.name, x.shape, x.strides) for x in ours]
            error.add_note(f"seed {seed}, policy {policy}, arguments {layouts}\n{program.source}")
            raise


if __name__ == "__main__":
    from fuzzing import run_seeds

    policies = "profit", "profit", "all", "none"
    run_seeds(lambda seed, target: check(seed, policies[seed % 4], target), "programs")
