"""Norms and biases: values and gradients against torch in float64, and kernel counts."""

import numpy as np
import pytest
import torch
from support import assert_close, check_jitted_and_plain, gradients, tensors
from torch.nn import functional

import fusec
from fusec import nn

pytestmark = pytest.mark.usefixtures("target")


def test_layer_norm_gradient(normal):
    dy, x, gamma = normal(5, 61, 300), normal(5, 61, 300) + 2, normal(300)
    expected = gradients(lambda x, g, b: functional.layer_norm(x, [300], g, b), dy, x, gamma, gamma)
    check_jitted_and_plain(nn.layer_norm_grad, [dy, x, gamma], expected, kernels=1, launches=2)


def test_layer_norm_gradient_over_two_axes(normal):
    dy, x, gamma = normal(9, 7, 12), normal(9, 7, 12), normal(7, 12)
    expected = gradients(
        lambda x, g, b: functional.layer_norm(x, [7, 12], g, b), dy, x, gamma, gamma
    )
    check_jitted_and_plain(
        lambda *a: nn.layer_norm_grad(*a, axis=1), [dy, x, gamma], expected, kernels=1
    )


def test_rms_norm_and_its_gradient(normal):
    dy, x, gamma = normal(301, 260), normal(301, 260), normal(260)

    def forward(x, gamma):
        return functional.rms_norm(x, [260], gamma, 1e-5)

    check_jitted_and_plain(nn.rms_norm, [x, gamma], forward(*tensors(x, gamma)), kernels=1)
    check_jitted_and_plain(
        nn.rms_norm_grad, [dy, x, gamma], gradients(forward, dy, x, gamma), kernels=1
    )


@pytest.mark.parametrize("axis", [1, -1])
def test_group_norm_and_its_gradient(normal, axis):
    dy, x = (np.moveaxis(normal(5, 24, 9, 11), 1, axis).copy() for _ in range(2))
    gamma, beta = normal(24), normal(24)

    def forward(x, gamma, beta):
        return functional.group_norm(x.movedim(axis, 1), 4, gamma, beta).movedim(1, axis)

    expected = forward(*tensors(x, gamma, beta))
    check_jitted_and_plain(
        lambda x, *w: nn.group_norm(x, 4, *w, axis=axis), [x, gamma, beta], expected, 1
    )
    check_jitted_and_plain(
        lambda dy, x, gamma: nn.group_norm_grad(dy, x, 4, gamma, axis=axis),
        [dy, x, gamma],
        gradients(forward, dy, x, gamma, beta),
        kernels=1,
    )


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_and_its_gradient(normal, training):
    dy, x, gamma, beta = normal(6, 10, 7, 9), normal(6, 10, 7, 9) + 3, normal(10), normal(10)
    running = [normal(10), np.abs(normal(10)) + 1]

    def forward(x, gamma, beta):
        return functional.batch_norm(x, *tensors(*running), gamma, beta, training)

    def both(dy, x, gamma, beta, *running):
        y, mean, inv_std, *_ = nn.batch_norm(x, gamma, beta, *running, training=training)
        return y, *nn.batch_norm_grad(dy, x, gamma, mean, inv_std, training=training)

    expected = forward(*tensors(x, gamma, beta)), *gradients(forward, dy, x, gamma, beta)
    check_jitted_and_plain(both, [dy, x, gamma, beta, *running], expected, kernels=1)


def test_workers_that_pool_their_statistics_act_as_one(normal):
    dy, x, gamma, beta = normal(9, 6, 20), normal(9, 6, 20) + 1000, normal(6), normal(6)
    running, shares = [normal(6), np.ones(6, np.float32)], [slice(0, 2), slice(2, 9), slice(9, 9)]
    moved = tensors(*running)
    y = functional.batch_norm(*tensors(x), *moved, *tensors(gamma, beta), training=True)
    dx, *sums = gradients(
        lambda *a: functional.batch_norm(a[0], None, None, *a[1:], True), dy, x, gamma, beta
    )

    reduce, update = fusec.jit(nn.batch_norm_reduce), fusec.jit(nn.batch_norm_update)
    stacked = map(np.stack, zip(*(reduce(x[share]) for share in shares), strict=True))
    moments = fusec.jit(nn.combine_moments)(*stacked)
    results = [update(x[share], gamma, beta, *running, moments) for share in shares[:2]]
    # The mean, near 1000, is rounded to float32.
    assert_close(np.concatenate([each[0] for each in results]), y.numpy(), 2e-4)
    assert_close(results[0][3:], tuple(each.numpy() for each in moved), 2e-5)

    saved = results[0][1:3]
    parts = [fusec.jit(nn.batch_norm_grad_reduce)(dy[s], x[s], *saved) for s in shares[:2]]
    totals = [a + b for a, b in zip(*parts, strict=True)]
    finish = fusec.jit(nn.batch_norm_grad_update)
    pieces = [finish(dy[share], x[share], gamma, *saved, totals) for share in shares[:2]]
    assert_close((np.concatenate(pieces), *totals[:2]), (dx, *sums), 2e-4)


@pytest.mark.parametrize("axis", [1, -1])
def test_bias_add_and_its_gradient(normal, axis):
    dy, x, bias = normal(7, 30, 30), normal(7, 30, 30), normal(30)

    def forward(x, bias):
        return torch.relu(x + (bias[:, None] if axis == 1 else bias))

    def both(dy, x, bias):
        y = nn.relu(nn.bias_add(x, bias, axis))
        return y, (dx := nn.relu_grad(dy, y)), nn.bias_add_grad(dx, axis)

    expected = forward(*tensors(x, bias)), *gradients(forward, dy, x, bias)
    check_jitted_and_plain(both, [dy, x, bias], expected, kernels=1)


def test_a_dead_result_costs_nothing(normal):
    dy, x, gamma = normal(300, 200), normal(300, 200), normal(200)
    (kernel,) = fusec.jit(lambda *a: nn.layer_norm_grad(*a)[2]).explain(dy, x, gamma).kernels
    assert (kernel.bytes_read, kernel.bytes_written) == (dy.nbytes, gamma.nbytes)
