"""Draws random torch functions, and checks `torch.compile`'s results and gradients against eager's.

Values stay finite, and sums exact, so results must match exactly. Gradients get a tolerance.
"""

import warnings
from itertools import compress

import numpy as np
import torch
from drawing import MOST_STEPS, UNCUT, Drawing, described
from drawing import sums_exactly as array_sums_exactly
from torch_support import assert_same, compiled, saved_storages, unsaved_spoilt

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 16, 17, 33, 67, 257]
MOST_ELEMENTS = 40_000
DTYPES = ["float32"] * 6 + ["float64", "float16", "bfloat16", "int32", "int64", "uint8", "bool"]
EXACT = [
    *("-{x}", "{x}.abs()", "{x}.relu()", "{x}.floor()", "{x}.sign()", "{x}.clamp(-2, 3)", "~{x}"),
    *("{x} * 0.5", "{x} + 3", "{x} > 0", "{x} % 3", "{x}.to(torch.{wide})"),
    "{x}.div(2, rounding_mode='floor')",
    *("{x} + {y}", "{x} - {y}", "{x} * {y}") * 3,
    *("{x} == {y}", "{x} <= {y}", "{x} & {y}", "{x} ^ {y}", "torch.maximum({x}, {y})"),
    *("torch.where({x} > 0, {x}, {y})", "{x}.masked_fill({y} > 1, 2)", "{x}.clone()"),
    *("{x}.amax({axis}, {keep})", "{x}.min({axis}, {keep})[0]", "{x}.argmax({axis}, {keep})"),
    *("{x}.any({axis}, {keep})", "{x}.transpose(0, {axis})", "{x}.flatten()", "{x}.flip({axis})"),
    *("{x}.reshape(-1, 2)", "{x}.unsqueeze({axis})", "{x}.expand(3, *{x}.shape)", "{x}[1:]"),
    *("{x}[..., ::2]", "{x}.select({axis}, -1)", "{x}.chunk(2, {axis})[-1]", "{x}.contiguous()"),
    *("torch.cat([{x}, {y}], {axis})", "torch.stack([{x}, {y}], {axis})", "{x}.roll(2, {axis})"),
    *("F.pad({x}, (1, 2))", "{x}.tril()", "{x}.repeat_interleave(2, {axis})", "{x}[[0, -1, 0]]"),
    *("{x}.gather({axis}, ({x} > 0).long())", "F.max_pool1d({x}, 2)"),
]
SUMS = [*["{x}.sum({axis}, {keep})"] * 4, "{x}.sum()", "{x}.cumsum({axis})", "{x} @ {x}.mT"]
WRITES = ["{x}.add_({y})", "{x}.mul_(2)", "{x}.relu_()", "{x}[..., 1:].sub_(1)", "{x}[0].zero_()"]
INEXACT = ["{x}.tanh()", "{x}.sigmoid()", "F.gelu({x})", "F.silu({x})", "{x}.softmax({axis})"]
INEXACT += ["{x}.mean({axis})", "F.layer_norm({x}, {x}.shape[-1:])", "{x}.logsumexp({axis})"]
LOGGED = ["({x} * 0.0).sqrt()", "({x} * 0.0).square().sum().log()", "({x} * 1.0) / 0"]
UNFIT = RuntimeError, TypeError, ValueError, IndexError


def sums_exactly(x):
    if not x.is_floating_point():
        return True
    squares = x.detach().double().square().numpy()
    return array_sums_exactly(squares) and 4 * squares.sum() * torch.finfo(x.dtype).eps < 1


class Function(Drawing):
    def __init__(self, seed, cuts=UNCUT):
        super().__init__(seed, cuts)
        shape, self.dtype = self.shape(SIZES, [1, 2, 2, 3, 3, 4], MOST_ELEMENTS), self.pick(DTYPES)
        self.shapes = shape, self.broadcastable(shape)
        self.has_gradients = self.dtype in ("float32", "float64") and self.chance(0.5)
        self.is_dynamic = self.chance(0.25)
        self.names, self.lines = ["x0", "x1"], []
        for is_taken in self.steps(self.random.randrange(2, MOST_STEPS)):
            if not (is_taken and self.grow([*EXACT, *SUMS, *SUMS, *WRITES])):
                self.names.append(self.recent(self.names))
        self.exact = [self.pick(self.names), self.names[-1]]
        self.inexact = self.names[-1:] if self.grow(INEXACT) else []
        self.is_used = [self.chance(0.7) for _ in self.exact + self.inexact]
        # These results are never used, and their slopes are infinite or NaN.
        self.logged = [self.pick(LOGGED).format(x=self.pick(self.names))] * self.chance(0.5)

    def arguments(self):
        def tensor(shape, number):
            x = self.laid_out(self.plain_array(shape, "int8", number), number)
            steps = [abs(step) for step in x.strides]
            made = torch.empty_strided(shape, steps, dtype=getattr(torch, self.dtype))
            return made.copy_(torch.tensor(np.array(x))).requires_grad_(self.has_gradients)

        return [*map(tensor, self.shapes, range(2))]

    def source(self, lines, results):
        return "def f(x0, x1):\n    " + "\n    ".join([*lines, f"return {', '.join(results)},"])

    def function(self, lines, results):
        scope = {"torch": torch, "F": torch.nn.functional, "__name__": __name__}
        exec(compile(self.source(lines, results), f"<function {self.seed}>", "exec"), scope)
        return scope["f"]

    def grow(self, formulas):
        for _ in range(10):
            formula, x, y = self.pick(formulas), self.recent(self.names), self.recent(self.names)
            a, b = self.function(self.lines, [x, y])(*self.arguments())
            options = {"axis": self.random.randrange(max(a.ndim, 1)), "keep": self.chance(0.6)}
            wide = self.pick(["float32", "float64", "float16", "bfloat16", "int64", "bool"])
            line = f"v{len(self.names)} = {formula.format(x=x, y=y, wide=wide, **options)}"
            if formula in SUMS + INEXACT and not sums_exactly(a):
                continue
            try:
                if "{y}" in formula and torch.broadcast_shapes(a.shape, b.shape).numel() > 1e6:
                    continue
                (value,) = self.function([*self.lines, line], line.split()[:1])(*self.arguments())
            except UNFIT:
                continue
            if value.numel() <= MOST_ELEMENTS and (value.double().abs() < 1e4).all():
                self.lines.append(line)
                self.names.append(line.split()[0])
                return True
        return False


def _gradients(results, arguments, is_used):
    ends = [y for y in compress(results, is_used) if y.requires_grad]
    slopes = [torch.arange(y.numel()).reshape(y.shape).to(y.dtype) % 3 for y in ends]
    return torch.autograd.grad(ends, arguments, slopes, allow_unused=True) if ends else []


def _assert_near(actual, expected, eps):
    for got, wanted in zip(actual, expected, strict=True):
        if got is None or wanted is None:
            assert got is wanted
            continue
        error = eps * max(wanted.abs().max().item() if wanted.numel() else 0, 1)
        torch.testing.assert_close(got, wanted, rtol=0, atol=error)


def _fails_without_fusec(drawn, function, error):
    """Returns whether torch raises the same error with no compiler.

    AOTAutograd takes a reshape of a changed argument for a view, even where that has gaps.
    """
    torch.compiler.reset()
    try:
        torch.compile(function, backend="aot_eager", dynamic=drawn.is_dynamic)(*drawn.arguments())
    except RuntimeError as theirs:
        return str(theirs) == str(error)
    return False


def check(seed, cuts=UNCUT):
    with warnings.catch_warnings(action="ignore"):
        drawn = Function(seed, cuts)
        parts = drawn.lines, drawn.exact + drawn.inexact + drawn.logged
        function, ours, theirs = drawn.function(*parts), drawn.arguments(), drawn.arguments()
        layouts = [(x.dtype, x.shape, x.stride(), x.requires_grad) for x in ours]
        facts = f"seed {seed}, dynamic {drawn.is_dynamic}, used {drawn.is_used}, {layouts}"
        with described(f"{facts}\n{drawn.source(*parts)}"):
            torch.compiler.reset()
            try:
                actual = compiled(function, drawn.is_dynamic)(*ours)
            except RuntimeError as error:
                if _fails_without_fusec(drawn, function, error):
                    return
                raise
            with saved_storages() as saved:
                expected = function(*theirs)
            assert_same([actual[:2], ours], [expected[:2], theirs], rtol=0, atol=0)
            inexact = slice(2, len(drawn.is_used))
            for got, wanted in zip(actual[inexact], expected[inexact], strict=True):
                _assert_near([got], [wanted], 1e-4 if wanted.itemsize > 2 else 1e-2)
            try:
                slopes = _gradients(expected, theirs, drawn.is_used)
            except RuntimeError:  # A write has spoilt what eager saved.
                return
            if "float16" not in drawn.source(*parts):
                with unsaved_spoilt([actual, ours], [expected, theirs], saved):
                    found = _gradients(actual, ours, drawn.is_used)
                _assert_near(found, slopes, 1e-4)
