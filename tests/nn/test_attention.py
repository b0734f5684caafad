"""Attention and its gradient, against torch in float64."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_close, gradients, tensors

import fusec
from fusec import nn

SEEN = np.random.default_rng(0).random((2, 1, 9, 11)) > 0.3
SEEN[0, 0, 2] = False
LOWEST = np.where(SEEN, 0, np.finfo(np.float32).min).astype(np.float32)
CASES = {
    "one head": ((9, 8), (11, 8), None, {"scale": 0.7}),
    "causal": ((2, 3, 9, 8), (2, 3, 11, 8), None, {"is_causal": True}),
    "groups, and a row that sees nothing": ((2, 6, 9, 8), (2, 2, 11, 8), SEEN, {}),
    "keys for all, and a finite mask": ((2, 3, 9, 8), (1, 1, 11, 8), LOWEST, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_passes(normal, case):
    q, k, mask, options = CASES[case]
    q, k, v, dy = normal(*q), normal(*k), normal(*k[:-1], 5), normal(*q[:-1], 5)
    masks = [] if mask is None else [mask]

    def by_torch(*operands):
        operands = *operands, *tensors(*masks)
        return F.scaled_dot_product_attention(*operands, enable_gqa=q.ndim > 2, **options)

    def both(dy, *operands):
        return nn.attention(*operands, **options), *nn.attention_grad(dy, *operands, **options)

    expected = by_torch(*tensors(q, k, v)).numpy(), *gradients(by_torch, dy, q, k, v)
    for function in (both, fusec.jit(both)):
        assert_close(function(dy, q, k, v, *masks), expected, 4e-6)


def test_softcap_and_keys_that_are_not_in_use(normal):
    q, k, v, dy = normal(3, 4, 5, 8), normal(3, 2, 11, 8), normal(3, 2, 11, 6), normal(3, 4, 5, 6)
    lengths = np.array([11, 1, 6], np.int32)
    unused = np.arange(11) >= lengths.reshape(3, 1, 1, 1)

    def by_torch(q, k, v):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores = 0.8 * (q @ k.mT / 8**0.5 / 0.8).tanh()
        return scores.masked_fill(torch.from_numpy(unused), -np.inf).softmax(-1) @ v

    def both(dy, q, k, v, lengths):
        options = {"softcap": 0.8, "key_lengths": lengths}
        return nn.attention(q, k, v, **options), *nn.attention_grad(dy, q, k, v, **options)

    expected = by_torch(*tensors(q, k, v)).numpy(), *gradients(by_torch, dy, q, k, v)
    k, v = (np.where(unused.mT, np.nan, x) for x in (k, v))
    for function in (both, fusec.jit(both)):
        assert_close(function(dy, q, k, v, lengths), expected, 4e-6)


def test_float16_scores_do_not_overflow(normal):
    q, k, v = (normal(3, 7, 16).astype(np.float16) * 200 for _ in range(3))
    y = fusec.jit(nn.attention)(q, k, v)
    assert y.dtype == np.float16
    assert_close(y, F.scaled_dot_product_attention(*tensors(q, k, v)).numpy(), 1e-3)


def test_no_keys_give_zeros(normal):
    y = fusec.jit(nn.attention)(normal(2, 3, 4), normal(2, 0, 4), normal(2, 0, 5))
    np.testing.assert_array_equal(y, np.zeros((2, 3, 5), np.float32), strict=True)


def test_the_scores_are_not_stored(normal):
    operands = [normal(2, 4, 200, 32) for _ in range(3)]
    assert len(fusec.jit(nn.attention).explain(*operands).kernels) == 1


@pytest.mark.parametrize(
    ("k", "mask", "complaint"),
    [
        ((3, 6, 8), None, "do not divide"),
        ((4, 6, 7), None, "do not suit"),
        ((4, 6, 8), np.ones((2, 4, 5, 6), bool), "does not broadcast"),
        ((4, 6, 8), np.ones((5, 6), int), "i1 or float"),
    ],
)
def test_operands_that_do_not_fit(normal, k, mask, complaint):
    with pytest.raises(fusec.FusecError, match=complaint):
        nn.attention(normal(4, 5, 8), normal(*k), normal(*k), mask)
