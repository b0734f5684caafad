"""The named fusions, against formulas written out in float64."""

import numpy as np
import pytest
from support import EXAMPLES, assert_close, assert_same, widened

import fusec
from fusec import nn

pytestmark = pytest.mark.usefixtures("target")

SHAPES = [
    ((4, 3, 7, 7), 1),
    ((2, 5, 33, 31), 1),
    ((3, 9, 9, 70), -1),
    ((5, 23, 29, 3), -1),
    ((600, 17), 1),
]


def fusions(function, *arguments):
    return {name for kernel in function.explain(*arguments).kernels for name in kernel.fusions}


def batch_norm(x, gamma, beta, axis):
    x = np.moveaxis(x, axis, -1)
    flat = x.reshape(-1, x.shape[-1])
    y = (x - flat.mean(0)) / np.sqrt(flat.var(0) + 1e-5) * gamma + beta
    return np.moveaxis(y, -1, axis), flat


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
@pytest.mark.parametrize("residual", [False, True])
def test_forward(normal, shape, axis, residual):
    @fusec.jit
    def block(x, z, *vectors):
        y, *statistics = nn.batch_norm(x, *vectors, axis=axis, momentum=0.25)
        return nn.relu(z + y if residual else y), *statistics

    arguments = [normal(*shape) + 3, normal(*shape), *(normal(shape[axis]) for _ in range(4))]
    x, z, gamma, beta, running_mean, running_var = map(widened, arguments)
    y, flat = batch_norm(x, gamma, beta, axis)
    expected = (
        np.maximum(y + z * residual, 0),
        flat.mean(0),
        1 / np.sqrt(flat.var(0) + 1e-5),
        0.75 * running_mean + 0.25 * flat.mean(0),
        0.75 * running_var + 0.25 * flat.var(0, ddof=1),
    )
    assert_close(block(*arguments), expected)
    assert fusions(block, *arguments) == {"fused.bn_add_relu" if residual else "fused.bn_relu"}


@pytest.mark.parametrize(("shape", "axis"), SHAPES)
def test_gradient_is_the_slope_of_the_forward_pass(normal, shape, axis):
    @fusec.jit
    def backward(dy, y, x, gamma, mean, inv_std):
        dz = nn.relu_grad(dy, y)
        return *nn.batch_norm_grad(dz, x, gamma, mean, inv_std, axis=axis), dz

    def forward(x, gamma, beta, z):
        return np.maximum(batch_norm(x, gamma, beta, axis)[0] + z, 0)

    point = [
        normal(*each, dtype=np.float64) for each in (shape, [shape[axis]], [shape[axis]], shape)
    ]
    dy, flat = normal(*shape, dtype=np.float64), batch_norm(*point[:3], axis)[1]
    arguments = dy, forward(*point), *point[:2], flat.mean(0), 1 / np.sqrt(flat.var(0) + 1e-5)
    for position, gradient in enumerate(backward(*arguments)):
        nudge = 1e-8 * normal(*gradient.shape, dtype=np.float64)
        ahead, behind = (
            [p + s * nudge if n == position else p for n, p in enumerate(point)] for s in (1, -1)
        )
        slope = (dy * (forward(*ahead) - forward(*behind))).sum() / 2
        assert (gradient * nudge).sum() == pytest.approx(slope, rel=1e-5)
    assert fusions(backward, *arguments) == {"fused.bn_add_relu_grad"}


def test_gradient_example_serves_every_batch_size_with_one_program(normal, target):
    compiled = fusec.compile(EXAMPLES / "bn_add_relu_grad.mlir")
    for batch in (1, 2, 7):
        arguments = [
            *(normal(batch, 64, 56, 56) for _ in range(3)),
            *(normal(64) for _ in range(3)),
        ]
        dy, y, x, *vectors = map(widened, arguments)
        gamma, mean, inv_std = (vector[:, None, None] for vector in vectors)
        dz, normalized, axes = np.where(y > 0, dy, 0), (x - mean) * inv_std, (0, 2, 3)
        inner = (
            dz
            - dz.mean(axes)[:, None, None]
            - normalized * (dz * normalized).mean(axes)[:, None, None]
        )
        expected = gamma * inv_std * inner, (dz * normalized).sum(axes), dz.sum(axes), dz
        assert_close(compiled(*arguments), expected)
    if target == "cpu":
        assert sum(map(len, compiled.executable.programs.values())) == 1


def test_overflow_check_counts_tensors_wherever_the_bad_value_is(normal):
    compiled = fusec.compile(EXAMPLES / "float_status_addn.mlir")
    tensors = [normal(1 + 997 * n) for n in range(32)]
    assert_same(compiled(*tensors), np.float32([0]))
    for count, (n, at, bad) in enumerate([(0, 0, np.nan), (31, -1, np.inf), (9, 5000, -np.inf)], 1):
        tensors[n][at] = bad
        assert_same(compiled(*tensors), np.float32([count]))
    tensors[31][0] = np.nan
    tensors[4] = normal(0)
    assert_same(compiled(*tensors), np.float32([3]))


def test_overflow_flag(normal):
    overflowed = fusec.jit(lambda a, b: nn.float_status(a) + nn.float_status(b) > 0)
    a, b = normal(300_000), normal(7, 9, dtype=np.float16)
    assert fusions(overflowed, a, b) == {"fused.float_status_flag"}
    assert not overflowed(a, b)
    for tensor in (a, b):
        tensor.flat[-1] = np.inf
        assert overflowed(a, b)
        tensor.flat[-1] = 0
    assert not overflowed(a, b)


@pytest.mark.parametrize("length", [0, 1, 15, 64, 65, 256, 100_003])
def test_scale(normal, length):
    x = normal(length)
    x[:5] = [-0.0, np.nan, np.inf, 1e-45, 3e38][:length]
    assert_same(fusec.compile(EXAMPLES / "fill_mul_scale.mlir")(x), x * np.full_like(x, 3))
