"""Losses, dropout and masks: values and gradients against torch in float64, and kernel counts."""

import numpy as np
import pytest
import torch
from support import assert_same, check_jitted_and_plain, gradients, run_python, tensors
from torch.nn import functional

import fusec
from fusec import nn

pytestmark = pytest.mark.usefixtures("target")


def loss_and_gradient(dloss, logits, labels):
    return nn.cross_entropy(logits, labels), nn.cross_entropy_grad(dloss, logits, labels)


@pytest.mark.parametrize("kind", ["sparse", "dense", "one-hot"])
def test_cross_entropy_and_its_gradient(normal, kind):
    dloss, logits = normal(203), normal(203, 1001) * 8
    labels = targets = np.random.default_rng(0).integers(1001, size=203)
    function = loss_and_gradient
    if kind == "dense":
        labels = targets = np.abs(normal(203, 1001)) / 700
    elif kind == "one-hot":
        function = lambda d, x, labels: loss_and_gradient(d, x, nn.one_hot(labels, 1001))  # noqa: E731

    def forward(logits):
        return functional.cross_entropy(logits, *tensors(targets), reduction="none")

    expected = forward(*tensors(logits)), *gradients(forward, dloss, logits)
    check_jitted_and_plain(function, [dloss, logits, labels], expected, kernels=1, launches=1)


def test_a_confident_mistake_has_its_whole_loss():
    assert fusec.jit(nn.cross_entropy)(np.float32([[100, 0]]), np.float32([[0, 1]])) == 100


@pytest.mark.parametrize("label", [-1, 3])
def test_a_label_that_is_no_class_is_an_error(normal, label):
    with pytest.raises(fusec.FusecError, match="out of bounds"):
        fusec.jit(nn.cross_entropy_grad)(0.5, normal(2, 3), np.array([0, label]))


def test_one_hot():
    labels = np.array([[2, 0], [-1, 3]], np.int8)
    found = fusec.jit(lambda x: nn.one_hot(x, 3, 5, -1, axis=1, dtype=np.int16))(labels)
    assert_same(found, np.where(labels[:, None] == np.arange(3)[:, None], 5, -1).astype(np.int16))


def test_dropout_and_its_gradient(normal):
    dy, x = normal(301, 700), normal(301, 700)
    y, mask = fusec.jit(nn.dropout)(x, 0.25, 7)
    assert_same(mask, nn.dropout(x, 0.25, 7)[1])

    def forward(x):
        return x * torch.from_numpy(mask) / 0.75

    check_jitted_and_plain(
        lambda x, seed: nn.dropout(x, 0.25, seed)[0], [x, 7], forward(*tensors(x)), 1
    )
    for given in (mask, 7):
        function = lambda dy, given: nn.dropout_grad(dy, 0.25, given)  # noqa: E731
        check_jitted_and_plain(function, [dy, given], gradients(forward, dy, x), kernels=1)
    assert_same(fusec.jit(nn.dropout)(np.asfortranarray(x), 0.25, 7), (y, mask))


def test_dropout_masks_look_independent():
    draw, x = fusec.jit(lambda x, seed: nn.dropout(x, 0.5, seed)[1]), np.ones(1 << 18, np.float32)
    signs = np.array([draw(x, seed) for seed in (0, 1, 2, 1 << 32, -1)]) * 2.0 - 1
    shifted = [np.roll(signs[0], lag) for lag in (1, 2, 3, 32, 768, 1 << 16)]
    rows = np.array([np.ones(x.size), *signs, *shifted])
    deviations = rows @ rows.T / np.sqrt(x.size)
    assert np.abs(np.triu(deviations, 1)).max() < 4


def test_one_trace_serves_every_dropout_rate(normal):
    x, jitted = normal(1000), fusec.jit(nn.dropout)
    for rate in (0.0, 0.3, 1 - 1e-12, 1.0):
        assert_same(jitted(x, rate, 1), nn.dropout(x, rate, 1))
    assert_same(jitted(x, 0.0, 1)[0], x)
    assert_same(jitted(x, 1.0, 1), (np.zeros_like(x), np.zeros(1000, bool)))
    assert len(jitted._variants) == 1
    with pytest.raises(fusec.FusecError, match=r"from 0 to 1, not 1\.5"):
        jitted(x, 1.5, 1)


@pytest.mark.parametrize("shape", [(5, 64, 9, 9), (1003,), (3, 1)])
def test_relu_with_a_mask_of_bits(normal, shape):
    dy, x = normal(*shape), normal(*shape)
    x.flat[:3] = 0, -0.0, 1e-45
    y, words = (jitted := fusec.jit(nn.relu_with_mask))(x)
    bits = np.packbits(np.pad(x.ravel() > 0, (0, -x.size % 32)), bitorder="little")
    assert_same(words, bits.view("<u4"))
    assert (y == np.maximum(x, 0)).all() and len(jitted.explain(x).kernels) == 1
    check_jitted_and_plain(nn.relu_mask_grad, [dy, words], gradients(torch.relu, dy, x), kernels=1)


def test_dropout_does_not_depend_on_the_thread_count(target):
    script = """
        mask = fusec.jit(fusec.nn.dropout)(np.ones((999, 1001), np.float32), 0.1, 5)[1]
        print(np.flatnonzero(~mask).sum())
    """
    mask = fusec.jit(nn.dropout)(np.ones((999, 1001), np.float32), 0.1, 5)[1]
    threads = "1" if target == "cpu" else "5"
    assert int(run_python(script, FUSEC_NUM_THREADS=threads)) == np.flatnonzero(~mask).sum()
