"""Kernel counts of real blocks beside their values, so that a lost fusion fails without timing."""

import numpy as np
import pytest
import random_programs
from support import assert_same, check_close, check_exact

import fusec
from fusec.targets.cpu import engine


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def layer_norm(x, gamma):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * (1 + gamma)


def layer_norm_grad(dy, x, gamma):
    inv_std = 1 / x.std(-1, keepdims=True)
    normalized, h = (x - x.mean(-1, keepdims=True)) * inv_std, dy * gamma
    inner = h - h.mean(-1, keepdims=True) - normalized * (h * normalized).mean(-1, keepdims=True)
    return inner * inv_std, (dy * normalized).sum(0), dy.sum(0)


def group_norm(x):
    groups = x.reshape(x.shape[0], 4, -1)
    return ((groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)).reshape(
        x.shape
    ) * 2


def group_norm_silu(x, gamma):
    groups = x.reshape(x.shape[0], 32, -1)
    scaled = (groups - groups.mean(-1, keepdims=True)) / groups.std(-1, keepdims=True)
    y = scaled.reshape(x.shape) * gamma + 1
    return y / (1 + np.exp(-y))


def channel_norm(x, axes):
    return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)


def rotate(q, cos):
    first, second = np.split(q, 2, -1)
    return q * cos + np.concatenate([-second, first], -1)


def smoothed_slope(u):
    padded = np.pad(u, 1)
    slope = padded[:, 2:] - padded[:, :-2]
    return slope[:-2] + 2 * slope[1:-1] + slope[2:]


def laplacian(u):
    padded = np.pad(u, 1, "edge")
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def swish_and_gate(x):
    gate = 1 / (1 + np.exp(-x))
    return x * gate, gate


BLOCKS = {
    "softmax": (softmax, [(300, 1000)], 1),
    "softmax of short rows": (softmax, [(5003, 5)], 1),
    "softmax of rows longer than the cache": (softmax, [(5, 300_007)], 1),
    "softmax of a middle axis": (lambda x: softmax(x, 1), [(3, 21, 1001)], 1),
    "softmax of one long vector": (softmax, [(300_007,)], 3),
    "layer norm": (layer_norm, [(7, 43, 771), (771,)], 1),
    "layer norm gradient": (layer_norm_grad, [(1003, 300), (1003, 300), (300,)], 1),
    "group norm": (group_norm, [(3, 20, 19, 21)], 1),
    "group norm with a value read twice": (group_norm_silu, [(3, 128, 31, 31), (128, 1, 1)], 1),
    "batch norm, channels first": (lambda x: channel_norm(x, (0, 2)), [(9, 20, 500)], 1),
    "batch norm, channels last": (lambda x: channel_norm(x, (0, 1)), [(9, 500, 20)], 2),
    "rotary embedding": (rotate, [(3, 50, 64), (50, 64)], 1),
    "stencil": (laplacian, [(131, 257)], 1),
    "stencil of a stencil": (smoothed_slope, [(131, 257)], 1),
    "shared intermediate": (swish_and_gate, [(1000,)], 1),
    "siblings": (lambda x: (x.sum(), x.min(), x.max(), (x * x).mean()), [(100_003,)], 1),
    "row and column": (lambda x: (x.sum(0), x.sum(1)), [(1003, 2051)], 1),
    "transposed operand": (lambda a, b: a.T * 2 + b, [(211, 307), (307, 211)], 1),
    "independent": (lambda a, b: (a + 1, np.exp(b)), [(1000,), (30, 50)], 1),
    "views alone": (lambda a: (a.T, a[1:].reshape(-1)), [(30, 50)], 0),
    "barrier": (lambda a: fusec.barrier(a + 1) * 2, [(1000,)], 2),
    "matmul with an epilogue": (lambda a, b: np.maximum(a @ b, 0), [(37, 129), (129, 67)], 1),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_block(normal, name, target):
    function, shapes, kernels = BLOCKS[name]
    kernels += target == "cuda" and "matmul" in name  # cuBLAS has a kernel of its own.
    kernels += 2 * (target == "cuda" and "longer than" in name)  # Five rows cannot fill a GPU.
    check_close(function, *(normal(*shape) for shape in shapes), kernels=kernels)


@pytest.mark.parametrize("seed", range(150))
def test_random_program(seed, schedule_for):
    schedule_for(512 >> seed % 3)
    random_programs.check(seed, ("profit", "all", "profit", "all", "none")[seed % 5])


def test_equal_bodies_are_compiled_once(normal):
    @fusec.jit
    def step(weights, gradients, rate):
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= rate * np.abs(gradient)

    shapes = [(n, 3 + n % 5) for n in range(10, 50)]
    weights, gradients = ([normal(*shape) for shape in shapes] for _ in range(2))
    expected = [w - 0.5 * np.abs(g) for w, g in zip(weights, gradients, strict=True)]
    fusec.jit(np.negative)(normal(1_000_000))
    before = engine.compiled_count
    step(weights, gradients, 0.5)
    assert engine.compiled_count == before + 1
    assert len(step.explain(weights, gradients, 0.5).kernels) == 1
    assert_same(tuple(weights), tuple(expected))


def test_a_chain_of_shuffles_keeps_its_indices_short(normal):
    def shuffled(x):
        for _ in range(20):
            x = x.T.reshape(6, 35)
        return x + 1

    check_exact(shuffled, normal(6, 35))


def test_a_chain_of_gathers_from_itself_is_not_inlined_twice_at_each_step():
    def jump(pointers):
        for _ in range(30):
            pointers = pointers[pointers]
        return pointers

    check_exact(jump, np.random.default_rng(0).permutation(500))


def test_long_chain(normal):
    def chain(x):
        for step in range(400):
            x = np.abs(x) * 0.75 - x / (2 + step % 3)
        return x

    check_exact(chain, normal(67))


@pytest.mark.parametrize("policy", ["profit", "all", "none"])
def test_swapping_two_arguments(normal, policy):
    def swap(a, b):
        a[...], b[...] = b.copy(), a.copy()

    a, b = normal(50_000), normal(50_000)
    expected = b.copy(), a.copy()
    fusec.jit(swap, policy=policy)(a, b)
    assert_same((a, b), expected)


@pytest.mark.parametrize("length", [3, 21, 150])
@pytest.mark.usefixtures("vector_bits")
def test_a_skewed_read_of_a_row_that_is_kept_in_a_local(length, normal):
    """Relative positions: row i of the result starts i elements earlier in row i of the scores."""

    def skewed(scores):
        n = len(scores)
        return scores.reshape(-1)[n - 1 : -1].reshape(n, 2 * n - 2)[:, :n]

    a, b = normal(length, 4), normal(4, 2 * length - 1)
    check_close(lambda a, b: skewed(a @ b), a, b)
    check_close(lambda x: skewed(np.cumsum(x, 1)), normal(length, 2 * length - 1))
