"""Attention through `torch.compile`, at lengths that take several blocks, and with dropout."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from torch_support import assert_same, compiled

RATE = 0.25


def test_long_attention_and_its_gradient_stay_in_fusec(capsys):
    shapes = (1, 4, 600, 8), (1, 2, 700, 8), (1, 2, 700, 8)
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    results = compiled(attend, explain=True)(*operands), attend(*operands)
    assert_same(*([y, torch.autograd.grad(y, operands, y)] for y in results))
    assert capsys.readouterr().out.count("ops in torch: 0") == 2


def dropping(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=RATE)


def checkpointed(*operands):
    return checkpoint(dropping, *operands, use_reentrant=False) * 1


@pytest.mark.parametrize("function", [dropping, checkpointed])
def test_dropout_saves_no_scores_and_repeats_its_mask(function, capsys):
    """Values that are an identity matrix make the result show which weights were kept."""
    q, k = (torch.randn(2, 3, n, 8, requires_grad=True) for n in (50, 40))
    v, mask = torch.eye(40).repeat(2, 3, 1, 1).requires_grad_(), torch.rand(50, 40) > 0.1
    run, saved = compiled(function, explain=True), []
    torch.manual_seed(1)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = run(q, k, v, mask)
    assert sum(x.shape == y.shape for x in saved) <= 1

    kept = y != 0
    assert kept[..., mask].float().mean().item() == pytest.approx(1 - RATE, abs=0.02)
    shares = (q @ k.mT / 8**0.5).masked_fill(~mask, -torch.inf).softmax(-1)
    results, dy = (y, shares * kept / (1 - RATE) @ v), torch.randn(y.shape)
    torch.testing.assert_close(*([x, torch.autograd.grad(x, (q, k, v), dy)] for x in results))
    assert "fusec.attention" not in capsys.readouterr().out
    assert not torch.equal(run(q, k, v, mask), y)
    torch.manual_seed(1)
    assert torch.equal(run(q, k, v, mask), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_torch_runs_has_the_same_mask(dtype):
    q = torch.randn(1, 2, 9, 8, dtype=dtype, requires_grad=True)
    y, dys = compiled(dropping)(q, q, q, None), torch.randn(2, 1, 2, 9, 8, dtype=dtype)
    (together,) = torch.autograd.grad(y, q, dys, retain_graph=True, is_grads_batched=True)
    apart = [torch.autograd.grad(y, q, dy, retain_graph=True)[0] for dy in dys]
    torch.testing.assert_close(together, torch.stack(apart))


def test_dropout_under_autocast_saves_no_scores():
    q, k = (torch.randn(2, 3, n, 8).bfloat16().float().requires_grad_() for n in (50, 40))
    v, saved = torch.eye(40).repeat(2, 3, 1, 1).requires_grad_(), []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x)
    with hooks, torch.autocast("cpu"):
        y = compiled(dropping)(q, k, v, None)
    assert y.dtype is torch.bfloat16 and sum(x.shape == y.shape for x in saved) <= 1
    exact, dy = (q @ k.mT / 8**0.5).softmax(-1) * (y != 0) / (1 - RATE) @ v, torch.randn(y.shape)
    results = ([x, *torch.autograd.grad(x, (q, k, v), dy)] for x in (y, exact))
    for ours, wanted in zip(*results, strict=True):
        assert (ours - wanted).norm() <= 2**-7 * wanted.norm()


def test_other_shapes_save_no_scores_and_survive_a_wholly_masked_row():
    q, k, v = (torch.randn(2, *shape, requires_grad=True) for shape in ((9, 8), (64, 8), (64, 5)))
    mask, saved = torch.zeros(9, 64).index_fill(0, torch.tensor(3), torch.finfo().min), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(lambda *x: F.scaled_dot_product_attention(*x))(q, k, v, mask)
    assert (2, 9, 64) not in [x.shape for x in saved]
    results = y, F.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close(*([x, torch.autograd.grad(x, (q, k, v), y)] for x in results))


@pytest.mark.parametrize("shape", [(3, 49, 49), (2, 1, 1, 49)])
def test_a_learned_bias_saves_no_scores(shape):
    shapes = (2, 3, 49, 8), (2, 3, 49, 8), (2, 3, 49, 8), shape
    operands, saved = [torch.randn(each, requires_grad=True) for each in shapes], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(lambda *x: F.scaled_dot_product_attention(*x))(*operands)
    assert (2, 3, 49, 49) not in [x.shape for x in saved]
    results = y, F.scaled_dot_product_attention(*operands)
    torch.testing.assert_close(*([x, torch.autograd.grad(x, operands, y)] for x in results))


def test_causal_attention_reads_no_key_after_its_last_query():
    q, k, v = (torch.randn(1, 2, length, 8) for length in (16, 40, 40))
    k[:, :, 16:] = v[:, :, 16:] = torch.nan
    operands = [x.requires_grad_() for x in (q, k, v)]

    def attend(*operands):
        return F.scaled_dot_product_attention(*operands, is_causal=True)

    results = compiled(attend, dynamic=True)(*operands), attend(q, k[:, :, :16], v[:, :, :16])
    torch.testing.assert_close(*([y, torch.autograd.grad(y, operands, y)] for y in results))
