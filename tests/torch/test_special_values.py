"""Pointwise ops and their gradients at NaN, infinities, zeros and kinks, and unfit numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan
from torch_support import assert_same, compiled

METHODS = """abs neg sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p erf sin cos tan asin
acos atan sinh cosh tanh asinh acosh atanh floor ceil round trunc frac sign sgn sigmoid relu logit
nan_to_num"""
ACTIVATIONS = """elu selu celu silu mish softplus softsign tanhshrink logsigmoid hardtanh relu6
hardswish hardsigmoid hardshrink softshrink leaky_relu"""
BINARY = "add sub mul div pow atan2 fmod remainder copysign logaddexp xlogy"
LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy_with_logits"
FORMULAS = {
    "methods": [f"x.{name}()" for name in METHODS.split()],
    "activations": [f"F.{name}(x)" for name in ACTIVATIONS.split()],
    "binary": [f"torch.{name}(x, y)" for name in BINARY.split()],
    "losses": [f"F.{name}(x, y, reduction='none')" for name in LOSSES.split()],
    "others": [
        *(f"x**{power}" for power in (0, 2, 3, 0.5, -0.5, -1, -2)),
        *("F.elu(x * 1, 0.5, inplace=True)", "F.gelu(x, approximate='tanh')", "x.clamp(0, 1)"),
        *("x.clamp(max=0)", "x.clamp(nan, 1)", "x.lerp(y, 0.25)", "x.lerp(y, 0.75)"),
        *("F.threshold(x, 1, 2)", "F.prelu(x[None], y)[0]", "F.dropout(x, 1.0)"),
        "torch.stack([x, y]).cumsum(0)[0]",
    ],
}
VALUES = torch.tensor([nan, inf, -inf, 0, -0.0, 1, -1, 0.5, -0.5, 3, -3, 6, 20, -200, 200, 0.25])
GRID = torch.cartesian_prod(VALUES, VALUES, torch.tensor([1, -2, 0, inf])).T.contiguous()


def check_on(grid, formulas):
    functions = [eval(f"lambda x, y: {formula}") for formula in formulas]

    def run_all(pairs):
        return [function(*pair) for function, pair in zip(functions, pairs, strict=True)]

    def outcomes(run):
        pairs = [[x.clone().requires_grad_() for x in grid[:2]] for _ in functions]
        results = run(pairs)
        torch.autograd.backward(results, [grid[2]] * len(results))
        return [(z, x.grad, y.grad) for z, (x, y) in zip(results, pairs, strict=True)]

    for formula, *both in zip(
        formulas, outcomes(compiled(run_all)), outcomes(run_all), strict=True
    ):
        assert_same(*both, rtol=1e-4, atol=1e-5, msg=lambda text, f=formula: f"{f}: {text}")
        ours, theirs = (each[0] for each in both)
        assert torch.equal(*(z[(ours == 0) & (theirs == 0)].signbit() for z in (ours, theirs))), (
            formula
        )


@pytest.mark.parametrize("family", FORMULAS)
def test_values_and_gradients(family):
    check_on(GRID, FORMULAS[family])


@pytest.mark.parametrize("length", [3, 70])
def test_nan_in_the_tail_of_eagers_loop(length):
    grid = torch.tensor([[nan], [0], [1]]).repeat(1, length)
    check_on(grid, [f"F.{name}(x)" for name in ("elu", "hardswish", "hardtanh", "softshrink")])


def test_zeros_from_norms_have_eagers_sign():
    def norms(x, weight):
        grouped = (F.group_norm(x[..., None], 2, each) for each in (weight, None))
        return F.layer_norm(x, (4,), weight), *grouped

    operands = torch.tensor([[0.0], [-0.0], [2], [-2]]).repeat(1, 4), torch.tensor([1.0, -1, 0, -2])
    assert_same(*([y.signbit() for y in f(*operands)] for f in (compiled(norms), norms)))


WITH_NUMBERS = [
    *("x.clamp(-n, n)", "x.clamp_max(n)", "F.hardtanh(x, 0, n)", "x.masked_fill(x > 1, n)"),
    *(
        "x.clone().fill_(n)",
        "torch.full_like(x, n)",
        "x.new_full((2,), n)",
        "F.pad(x, (1, 1), value=n)",
    ),
    *("x.where(x > 1, n)", "x.add(x, alpha=n)", "x.addcmul(x, x, value=n)", "F.threshold(x, 1, n)"),
    *("x + n", "n - x", "x * n", "x < n", "x == n", "x % n", "x // n"),
    "x.masked_fill(x > 1, torch.tensor(n))",
]


def outcome(function, *operands):
    try:
        return function(*operands)
    except RuntimeError as error:
        return "overflow" in str(error)


@pytest.mark.parametrize(
    ("dtype", "numbers", "dynamic"),
    [(torch.int8, [1000], False), (torch.float16, [1e5], False), (torch.uint8, [7, 300], True)],
)
def test_a_number_that_does_not_fit_raises_or_wraps_as_in_eager(dtype, numbers, dynamic):
    x = torch.tensor([0, 1, 2, 44, 100], dtype=dtype)
    for formula in WITH_NUMBERS:
        torch.compiler.reset()
        function = eval(f"lambda x, n: {formula}")
        run = compiled(function, dynamic)
        for n in numbers:
            ours, theirs = outcome(run, x, n), outcome(function, x, n)
            assert type(ours) is type(theirs), formula
            assert_same(ours, theirs, rtol=0, atol=0, msg=formula)
