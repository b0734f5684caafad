"""Draws random NumPy programs, and checks that jitting them changes nothing.

A program is drawn a line at a time and run as it grows. Sums are drawn only over values whose sum
is exact in any order, so results are compared bit for bit. Inexact functions come last, and only
they are given a tolerance.
"""

import math
import warnings
from contextlib import nullcontext
from functools import partial

import ml_dtypes
import numpy as np
from drawing import (
    MOST_STEPS,
    UNCUT,
    Drawing,
    assert_identical,
    casts_exactly,
    described,
    is_float,
    sums_exactly,
)
from guard_pages import guarded, guarded_buffers

import fusec
from fusec import nn

SIZES = [0, 1, 1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 13, 16, 17, 31, 64, 67, 131, 257, 1031, 4099, 40009]
RANKS = [0, 1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 5]
MOST_ELEMENTS = 150_000
DTYPES = ["float32"] * 6 + ["float64", "float16", "bfloat16"] * 2 + ["bool"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
UNARY = [
    *("-{}", "abs({})", "~{}", "np.sign({}) + 0", "np.square({})", "np.floor({})", "np.rint({})"),
    *("np.isnan({})", "np.isfinite({})", "np.logical_not({})", "np.sqrt({})", "{}.copy()"),
    *("{} * 1", "{} + 0", "{} * 0", "{} / 4", "{} - 1.5", "2 * {}", "{} ** 2", "{} // 3", "{} % 3"),
    *("np.clip({}, -2, 3) + 0", "{} > 0", "{} * scale", "{} + count", "{} >> 1", "{} << 2"),
    *("np.ceil({})", "np.trunc({})", "np.isinf({})", "np.signbit({0}) & ({0} == {0})", "1 / {}"),
    *("np.nan_to_num({})", "np.zeros_like({})", "np.full_like({}, 3)", "np.ascontiguousarray({})"),
    *("{0} + np.arange({0}.shape[-1], dtype='int16')", "np.tril({})", "np.diff({})"),
    *("np.sort({} + 0 + np.int8(0))", "np.argsort({} + np.float16(0), 0, stable=True)"),
    *("np.median({} + np.float16(0), -1) + 0", "np.quantile({} + np.float32(0), 0.3, 0) + 0"),
    *("np.flatnonzero({} > 0)[1::2].sum()", "({0}[{0} != 0][::-2] > 1).sum()"),
    *("(np.unique({} + np.float32(0)) < 2).sum()", "np.argwhere({} < 1).sum(0)"),
    *("nn.relu({}) + 0", "nn.barrier({})", "nn.float_status({})", "nn.dropout({}, 0.5, count)[0]"),
    *("nn.one_hot(({} > 0).astype('int32'), 3)", "nn.relu_with_mask({})[1]"),
    *("nn.relu_mask_grad({0}, nn.relu_with_mask({0} - 1)[1])", "nn.dropout_grad({}, 0.75, count)"),
]
BINARY = [
    *("{} + {}", "{} - {}", "{} * {}") * 3,
    *("{} / {}", "{} // {}", "{} % {}", "np.fmod({}, {})", "{} << ({} & 3)", "{} >> {}"),
    *("np.maximum({}, {}) + 0", "np.minimum({}, {}) + 0", "np.fmax({}, {}) + 0"),
    *("{} < {}", "{} >= {}", "{} == {}", "{} != {}", "{} <= {}", "{} > {}", "{} ** ({} & 3)"),
    *("{} & {}", "{} | {}", "{} ^ {}", "np.logical_or({}, {})", "np.logical_xor({}, {})"),
    *("np.copysign({0}, np.where({1} == {1}, {1}, {1} != {1}))", "np.heaviside({}, {})"),
    *("nn.relu_grad({}, {})", "nn.add_n([{0}, {1}, {0}])", "nn.after({}, {})"),
]
REDUCTIONS = ["sum"] * 6 + ["max", "min", "cumsum"] * 2 + ["any", "all", "argmax", "argmin"]
REDUCTIONS += ["prod", "cumprod", "maximum.accumulate", "minimum.accumulate", "nansum"]
MATH = "exp exp2 expm1 log log2 log10 log1p cbrt sin cos tan sinh cosh tanh"
MATH += " arcsin arccos arctan arcsinh arccosh arctanh"
ROUNDED = [f"np.{name}({{}})" for name in MATH.split()]
ROUNDED += ["nn.erf({})", "np.arctan2({0}, {0} - 1)", "abs({}) ** 1.5", "np.hypot({0}, {0} - 1)"]
"""The math functions, which may differ from NumPy's by their own 4 ulp and NumPy's."""
ROUNDED_STEMS = tuple(formula.partition("{")[0] for formula in ROUNDED)
COMPOSITES = [
    *(f"nn.{name}({{}})" for name in ("sigmoid", "silu", "softplus", "gelu", "logsumexp")),
    *(f"nn.{name}({{}})" for name in ("softmax", "log_softmax", "layer_norm", "rms_norm")),
    *("nn.softmax({}, 0)", "nn.bias_add_grad({})", "nn.batch_norm_reduce({})[1]"),
    "nn.cross_entropy({0}, ({0}[..., 0] > 0).astype('int64') * ({0}.shape[-1] - 1))",
    "nn.cross_entropy_grad({0}[..., 0], {0}, ({0}[..., 0] > 0).astype('int64') * 0)",
    *("nn.layer_norm_grad({0}[::-1], {0}, {1}, 1.0)[{2}]", "nn.group_norm({}, 1, eps=1.0)"),
    *("nn.rms_norm_grad({0}[::-1], {0}, {1}, 1.0)[{2}]", "nn.bias_add({0}, {1})"),
    "nn.group_norm_grad({0}[::-1], {0}, 1, {1}, 1.0, -1)[{2}]",
    "nn.batch_norm({0}, {1}, {1}, {1}, abs({1}), eps=1.0, axis=-1)[{2} * 4]",
    "nn.batch_norm_grad({0}[::-1], {0}, {1}, {1}, abs({1}) / 4, axis=-1)[{2}]",
    "nn.clip_by_global_norm([{0}, {1}], 2.0)[0][{2}]",
]
"""Formulas for composites, of an array, its first row and a choice of result.

They may cancel, so their errors are measured against 1 and their largest result.
"""
SCALARS = {"scale": 0.5, "count": 3}
UNFIT = TypeError, ValueError, IndexError, OverflowError, MemoryError, fusec.FusecError


def multiplies_exactly(x):
    """Returns whether every product of the elements is the same in any order."""
    return not is_float(x) or np.isin(np.abs(np.asarray(x, np.float64)), [0, 1]).all()


def orders_exactly(x):
    """Returns whether the reference's maximum is right. ml_dtypes' own reductions lose NaN."""
    return x.dtype != ml_dtypes.bfloat16 or not np.isnan(x).any()


def skips_bfloat16(function, x):
    """Returns whether this is a `nan` function on bfloat16, whose NaN NumPy does not know."""
    return function.removeprefix("np.").startswith("nan") and x.dtype == ml_dtypes.bfloat16


CONDITIONS = {
    each.__name__: each
    for each in (sums_exactly, casts_exactly, multiplies_exactly, orders_exactly)
}


def _unaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    copy[...] = x
    return copy


def _field(x):
    """Returns a copy whose strides are not a multiple of its elements' size."""
    records = np.zeros(x.shape, [("before", np.uint8), ("x", x.dtype)])
    records["x"] = x
    return records["x"]


ODDITIES = {
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "repeated": lambda x: np.broadcast_to(x[:1] if x.ndim else x, x.shape),
    "byte-swapped": lambda x: x if x.dtype.kind == "V" else x.astype(x.dtype.newbyteorder()),
    "unaligned": _unaligned,
    "field": _field,
    "overlapping": lambda x: x,
}


class Program(Drawing):
    dtypes = DTYPES

    def __init__(self, seed, most_elements=MOST_ELEMENTS, cuts=UNCUT):
        super().__init__(seed, cuts)
        self.most_elements = most_elements
        shape, dtype = self.shape(SIZES, RANKS, most_elements), self.pick(self.dtypes)
        self.specs = [(shape, dtype)]
        for _ in range(self.random.randrange(3)):
            self.specs.append(
                (self.broadcastable(shape), dtype if self.chance(0.8) else self.pick(self.dtypes))
            )
        oddities = [self.pick([None] * 24 + [*ODDITIES]) for _ in self.specs]
        self.oddities = [None if cuts.is_dense else each for each in oddities]
        self.inputs = [f"x{n}" for n in range(len(self.specs))]
        self.names = list(self.inputs)
        self.scope = self.scope_of(self.arguments())
        self.lines, self.checked_lines = [], []
        for is_taken in self.steps(self.random.randrange(2, MOST_STEPS)):
            count = len(self.names)
            if is_taken:
                self.grow()
            if len(self.names) == count:
                self.names.append(self.recent(self.names))
        self.results = [
            *(self.pick(self.names) for _ in range(self.pick([0, 1, 2]))),
            self.names[-1],
        ]
        self.inexact = self.draw_inexact()
        self.resized = {}
        if long := [n for n in shape if n > 128 or n == shape[0] > 1]:
            size = self.pick(long)
            self.resized[size] = self.random.randrange(2, size + 40)

    def arguments(self, resized={}, place=lambda x: x):  # noqa: B006
        arrays = []
        for n, ((shape, dtype), oddity) in enumerate(zip(self.specs, self.oddities, strict=True)):
            x = self.laid_out(self.array([resized.get(size, size) for size in shape], dtype, n), n)
            x = ODDITIES[oddity](x) if oddity else x
            if oddity == "overlapping" and n and self.specs[n] == self.specs[0] and x.ndim:
                arrays.append(arrays[0][:: (-1) ** self.seed])
            else:
                arrays.append(x if oddity == "unaligned" else place(x))
        return arrays

    def scope_of(self, arguments):
        named = dict(zip(self.inputs, arguments, strict=True))
        return {"np": np, "nn": nn, **SCALARS, **CONDITIONS, **named}

    def is_exact_for(self, arguments):
        """Returns whether the conditions under which it was drawn hold for other arguments."""
        try:
            exec("\n".join([*self.checked_lines, *self.inexact]), self.scope_of(arguments))
        except (AssertionError, *UNFIT):
            return False
        return True

    def holds(self, condition):
        if holds := eval(condition, self.scope):
            self.checked_lines.append(f"assert {condition}")
        return holds

    def operand(self):
        return (name := self.recent(self.names)), self.scope[name]

    def grow(self):
        kinds = [self.unary, self.unary, self.binary, self.binary, self.reduce, self.reduce]
        kinds += [self.view, self.move, self.mutate, self.other]
        for _ in range(20):
            kind, checked = self.pick(kinds), len(self.checked_lines)
            try:
                line = kind(*self.operand())
                if line and kind == self.mutate:
                    exec(line, self.scope)
                elif line and np.size(value := eval(line, self.scope)) <= self.most_elements:
                    self.names.append(new := f"v{len(self.names)}")
                    self.scope[new], line = value, f"{new} = {line}"
                else:
                    raise ValueError
            except UNFIT:
                del self.checked_lines[checked:]
                continue
            self.lines.append(line)
            self.checked_lines.append(line)
            return

    def fits(self, *arrays):
        return math.prod(np.broadcast_shapes(*(x.shape for x in arrays))) <= self.most_elements

    def unary(self, name, x):
        if self.chance(0.8):
            formula = self.pick(UNARY)
            is_unfit = ("tril" in formula and x.ndim < 2) or skips_bfloat16(formula, x)
            return not is_unfit and formula.format(name)
        dtype = self.pick(DTYPES)
        return self.holds(f"casts_exactly({name}, '{dtype}')") and f"{name}.astype('{dtype}')"

    def binary(self, name, x):
        (other, y), formula = self.operand(), self.pick(BINARY)
        if "**" in formula and np.result_type(x, y).kind not in "iu":
            return None
        return self.fits(x, y) and formula.format(name, other)

    def axes(self, x):
        return None if self.chance(0.15) else tuple(a for a in range(x.ndim) if self.chance(0.5))

    def reduce(self, name, x):
        kind = self.pick(REDUCTIONS)
        if "prod" in kind and is_float(x):
            name = f"np.sign({name}) + 0"
        condition = "sums" if "sum" in kind else "multiplies" if "prod" in kind else "orders"
        if not self.holds(f"{condition}_exactly({name})") or skips_bfloat16(kind, x):
            return None
        # ml_dtypes' sum of -0.0 is -0.0, where NumPy's is 0.0.
        has_either_zero = kind.startswith(("max", "min")) or x.dtype == ml_dtypes.bfloat16
        unsigned_zero = " + 0" if has_either_zero else ""
        if "cum" in kind:
            axes = [None] * kind.startswith("cum") + [*range(x.ndim)]
            return f"np.{kind}({name}, {self.pick(axes)}){unsigned_zero}"
        axis = self.pick([None, *range(x.ndim)]) if "arg" in kind else self.axes(x)
        return f"np.{kind}({name}, {axis}, keepdims={self.chance(0.7)}){unsigned_zero}"

    def key(self, x):
        last = "-1" if self.seed % 3 else "np.any(x0 > 1).astype('int8') - 1"
        choices = [":"] * 3 + ["1:", ":-1", "::-1", "::2", "1::3", "0", last, "2:5", "-2::-2"]
        return ", ".join(self.pick([*choices, "None, :"]) for _ in range(x.ndim)) or "..."

    def view(self, name, x):
        factor = self.pick([2, 3, 4, 8])
        return self.pick(
            [
                f"{name}[{self.key(x)}]",
                f"{name}[{self.key(x)}]",
                f"{name}.transpose({self.random.sample(range(x.ndim), x.ndim)})",
                f"{name}.reshape(-1)",
                f"{name}.reshape(-1, {factor})",
                f"{name}.reshape({name}.shape[::-1])",
                f"{name}.reshape({name}.shape[0], {factor}, -1)",
                f"np.broadcast_to({name}, ({factor}, *{name}.shape))",
                f"np.flip({name}, {self.axes(x)})",
                f"np.diagonal({name}, {self.pick([0, 1, -2])})",
                f"np.lib.stride_tricks.sliding_window_view({name}, {factor}, {self.axis(x)})",
            ]
        )

    def axis(self, x):
        return self.random.randrange(max(x.ndim, 1))

    def move(self, name, x):
        axis, (other, _) = self.axis(x), self.operand()
        parts = ", ".join(self.pick([name, other]) for _ in range(self.pick([2, 3, 6, 18])))
        widths = [(self.random.randrange(3), self.random.randrange(3)) for _ in range(x.ndim)]
        mode = self.pick(["constant", "constant", "edge", "wrap", "reflect", "symmetric"])
        return self.pick(
            [
                f"np.concatenate([{parts}], {axis})",
                f"np.stack([{parts}], {self.pick([0, -1])})",
                f"np.pad({name}, {widths}, '{mode}')",
                f"np.roll({name}, {self.random.randrange(-3, 4)}, {axis})",
                f"np.repeat({name}, 2, {axis})",
                f"np.tile({name}, 2)",
            ]
        )

    def mutate(self, name, x):
        other, _ = self.operand()
        if not isinstance(x, np.ndarray):
            return None
        key = self.key(x)
        value = self.pick([other, f"{other}[{key}]", "2", f"{name}[{self.key(x)}]"])
        if np.result_type(x, eval(value, self.scope)) != x.dtype:
            return None
        sign = self.pick(["", "+", "*", "-"])
        return self.pick(
            [
                *[f"{name}[{key}] {sign}= {value}"] * 3,
                f"{name}[{name} > 1] = 0",
                f"{name}[[0, -1]] = 1",
                f"np.add({name}, {value}, out={name}, where={name} > 0)",
            ]
        )

    def other(self, name, x):
        (second, y), (third, z) = self.operand(), self.operand()
        axis, kind = self.axis(x), self.random.randrange(9)
        labels = f"({second} > 0).astype('int32')"
        if kind == 0:
            return self.fits(x, y, z) and f"np.where({name} > 0, {second}, {third})"
        if kind == 1 and x.size * y.size <= self.most_elements * x.shape[axis] > 0:
            return f"np.take({name}, {labels} - 1, {axis})"
        if kind == 2 and 0 < x.ndim < 3 and x.size * x.shape[0] < 10 * self.most_elements:
            is_exact = x.dtype != ml_dtypes.bfloat16 and self.holds(
                f"sums_exactly({name} * {name})"
            )
            return is_exact and self.holds(f"sums_exactly({name} * 0.5)") and f"{name} @ {name}.T"
        if kind == 3:
            return self.fits(x, y) and f"np.take_along_axis({name}, {labels} - 1, {axis})"
        if kind == 4 and x.ndim:
            labels = f"({name}.reshape(len({name}), -1)[:, 0] > 0).astype('int32')"
            return self.holds(f"sums_exactly({name})") and f"nn.segment_sum({name}, {labels}, 3)"
        if kind == 5 and self.holds(f"orders_exactly({name})"):
            return f"nn.top_k({name}, {self.pick([1, 2, 5])}, {axis})[{self.pick([0, 1])}] + 0"
        if kind == 6 and self.holds(f"orders_exactly({name})"):
            return f"nn.max_pool({name}, 2, {self.pick([1, 2])}) + 0"
        if kind == 7 and all(self.holds(f"sums_exactly({n} * 4)") for n in (name, second, third)):
            return " + ".join(f"{n}.sum()" for n in (name, second, third, f"abs({name})"))
        return x.ndim and f"np.take({name}, [0, -1, 0], {axis})"

    def draw_inexact(self):
        name, x = self.operand()
        moments = [f"{{}}.{kind}({self.axes(x)})" for kind in ("mean", "var")]
        formula = self.pick(self.pick([ROUNDED, ROUNDED, COMPOSITES, moments]))
        row = f"{name}[{'0, ' * (x.ndim - 1)}:]"
        is_moment, line = formula in moments, formula.format(name, row, self.pick([0, 1]))
        if not is_float(x) or (is_moment and x.dtype.itemsize < 4):
            return []
        try:
            eval(line, self.scope)
        except UNFIT:
            return []
        return [line] if formula in ROUNDED or self.holds(f"sums_exactly({name})") else []

    @property
    def source(self):
        body = [*self.lines, f"return {', '.join(self.results + self.inexact)},"]
        return f"def f({', '.join(self.inputs)}, scale, count):\n    " + "\n    ".join(body)

    def function(self):
        scope = {"np": np, "nn": nn}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), scope)
        return scope["f"]

    def compare_inexact(self, actual, expected):
        (line,), info = self.inexact, ml_dtypes.finfo(expected.dtype.type)
        assert (actual.dtype.name, actual.shape) == (expected.dtype.name, expected.shape)
        actual, expected = (np.asarray(x, np.float64) for x in (actual, expected))
        rtol = float(info.eps) * (8 if info.bits > 16 else 2)
        atol = 8 * float(info.smallest_subnormal)
        if line.startswith("nn.") and "erf" not in line:
            atol = rtol * np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if ".var" in line:  # NumPy sums down columns one by one, so its own is this far off.
            rtol *= 1000
        np.testing.assert_allclose(actual, expected, rtol, atol)


def _compare(program, actual, ours, expected, theirs):
    """Compares the results, and the arguments as the calls have left them."""
    exact = len(program.results)
    for got, wanted in zip([*actual[:exact], *ours], [*expected[:exact], *theirs], strict=True):
        assert_identical(got, wanted)
    for got, wanted in zip(actual[exact:], expected[exact:], strict=True):
        program.compare_inexact(got, wanted)


def _outcome(program, jitted, ours, expected, theirs):
    """Returns the results of a call, and the error that it or their comparison raised."""
    actual = None
    try:
        _compare(program, actual := jitted(*ours, *SCALARS.values()), ours, expected, theirs)
    except Exception as error:
        return actual, error
    return actual, None


def _judge(program, target, first, second, arguments):
    """Raises the error of whichever outcome departs from the reference, and says which that is.

    The reference allows a math function some ulp, but both targets must give it the same bits.
    """
    (actual, error), (plain, plain_error) = first, second
    if error or plain_error:
        wrong, right = (target, "numba") if error else ("numba", target)
        verdict = f"The {wrong} target departs from the reference, and the {right} target"
        verdict += " does too." if error and plain_error else " agrees with it."
        (error or plain_error).add_note(verdict)
        raise error or plain_error
    # On the numba target, a call that writes may run in NumPy if an argument is unaligned.
    is_compiled = all(x.flags.aligned for x in arguments)
    if is_compiled and any(line.startswith(ROUNDED_STEMS) for line in program.inexact):
        with described(f"The {target} and numba targets differ, within the reference's tolerance."):
            assert_identical(actual[-1], plain[-1])


def check(
    seed,
    policy=None,
    target="cpu",
    most_elements=MOST_ELEMENTS,
    cuts=UNCUT,
    second_opinion=False,
    kind=Program,
):
    """Calls it as a user would, then against guard pages at each end, then at another size.

    The numba target makes the same call if this one fails, or always for a `second_opinion`.
    """
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        program = kind(seed, most_elements, cuts)
        function, policy = program.function(), policy or program.policy
        jitted, plain = (fusec.jit(function, policy=policy, target=x) for x in (target, "numba"))
        calls = [({}, None)] + [({}, True), ({}, False)] * (target == "cpu")
        if program.resized and program.is_exact_for(program.arguments(program.resized)):
            calls += [(program.resized, seed % 2)] * (target == "cpu")
        for resized, at_end in calls:
            place = (lambda x: x) if at_end is None else partial(guarded, at_end=at_end)
            ours, theirs = program.arguments(resized, place), program.arguments(resized)
            layouts = [(x.dtype.str, x.dtype.name, x.shape, x.strides) for x in ours]
            with described(f"seed {seed}, policy {policy}, arguments {layouts}\n{program.source}"):
                reference = function(*theirs, *SCALARS.values()), theirs
                with nullcontext() if at_end is None else guarded_buffers(jitted, at_end):
                    first = _outcome(program, jitted, ours, *reference)
                if second_opinion or first[1]:
                    again = program.arguments(resized, place)
                    second = _outcome(program, plain, again, *reference)
                    _judge(program, target, first, second, again)
