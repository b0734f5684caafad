"""What the backward pass reads, and what it works out again."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch._functorch import config
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch_support import assert_same, compiled, saved_storages, unsaved_spoilt

from fusec.frontends.torch import saving

checkpointed = partial(checkpoint, use_reentrant=False)
LAYERS = [
    lambda x, w: (x + 1).sin(),
    lambda x, w: (x[:, :1] + w[:1]).cos(),
    lambda x, w: (x.t()[::2] - w[1]).abs(),
    lambda x, w: (x[0].expand(3, 4) + 2).square(),
    lambda x, w: (x[1].as_strided((2, 2), (1, 4), 2) * 2).sin(),
    lambda x, w: x * (w > 0),
    lambda x, w: x * (1 + w),
    lambda x, w: x.masked_fill(w.detach() < 0, 0),
    lambda x, w: x.relu() * 2,
    lambda x, w: x.tanh() + w.sigmoid(),
    lambda x, w: F.gelu(x + w[0]),
    lambda x, w: x.float().sin().double(),
    lambda x, w: torch.cat([x, w]).softmax(1) * 2,
    lambda x, w: F.layer_norm(x + w, (4,)),
    lambda x, w: F.rms_norm(x - w, (4,)),
    lambda x, w: F.hardshrink(x + w),
    lambda x, w: (y := x @ w, F.cross_entropy(y, torch.arange(4))),
    lambda x, w: ((y := x @ w).view(2, 8), y[1], (y * 2).sin()),
    lambda x, w: F.cross_entropy(x, torch.arange(4)),
    lambda x, w: (y := F.conv2d(x[None, None], w[None, None, :2, :2]), (y + 1).sin()),
    lambda x, w: checkpointed(torch.sin, x + w),
]


def run_all(xs, ws):
    return [layer(x, w) for layer, x, w in zip(LAYERS, xs, ws, strict=True)]


def slopes(operands, results):
    ends = tree_leaves(results)
    weights = [torch.arange(y.numel(), dtype=y.dtype).view(y.shape) for y in ends]
    found = torch.autograd.grad(ends, tree_leaves(operands), weights, materialize_grads=True)
    return [x.contiguous() for x in found]


@pytest.mark.parametrize(("budget", "dynamic"), [(1.0, False), (0.0, False), (0.5, True)])
def test_whatever_eager_does_not_save_may_be_changed(budget, dynamic):
    operands = [[torch.randn(4, 4).double().requires_grad_() for _ in LAYERS] for _ in "xw"]
    operands[1] = [*map(torch.nn.Parameter, operands[1])]
    with config.patch(activation_memory_budget=budget):
        ours = compiled(run_all, dynamic)(*operands)
    with saved_storages() as saved:
        theirs = run_all(*operands)
    expected = slopes(operands, theirs)
    with unsaved_spoilt([operands, ours], [operands, theirs], saved):
        assert_same(slopes(operands, ours), expected, rtol=1e-6, atol=1e-5)


def test_the_rest_of_a_saved_views_base_may_be_changed():
    def gradient(wrap):
        x = torch.linspace(0, 1, 8).view(2, 4).requires_grad_()
        y = wrap(lambda x: x[0].sin() + (x + 1).sin())(x)
        x.detach().numpy()[1] = 7
        return torch.autograd.grad(y.sum(), x)

    assert_same(gradient(compiled), gradient(lambda f: f))


def test_a_residual_may_be_added_in_place():
    def gradient(wrap):
        x = torch.linspace(0, 1, 8, requires_grad=True)
        h = x * 2
        h += wrap(lambda h: F.silu(h + 1))(h)
        return torch.autograd.grad(h.sum(), x)

    assert_same(gradient(compiled), gradient(lambda f: f))


@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_what_eager_saves_is_not_copied(budget, monkeypatch):
    def layers(x, w, image):
        a, b = w.chunk(2)
        y = F.layer_norm(F.linear(x, a), (2,), w[0, :2]) + F.linear(x[None], b)
        return y.exp(), checkpointed(lambda x: (x + 1).sin(), x), F.conv2d(image, image).relu()

    copied = []
    monkeypatch.setattr(saving, "_copier", lambda x: copied.append(x) or torch.clone)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((3, 4), (4, 4), (2, 2, 3, 3))]
    with config.patch(activation_memory_budget=budget):
        compiled(layers)(*operands)
    assert not copied


def test_a_changed_input_is_not_read_again_under_a_budget():
    x, state = torch.ones(4, requires_grad=True), torch.ones(4)
    with config.patch(activation_memory_budget=0.0):
        compiled(lambda x, state: (x * (state + 1), state.add_(5))[0])(x, state).sum().backward()
    assert x.grad.tolist() == [2] * 4


def noisy(x):
    """It is linear in x, so at ones each row equals its gradient."""
    noise = torch.rand_like(x) * torch.randn(x.shape[1]) * torch.empty_like(x).bernoulli_(0.5)
    return F.dropout(F.dropout(x * noise, 0.3) @ torch.eye(x.shape[1]), 0.3)


@pytest.mark.parametrize("budget", [1.0, 0.5, 0.1, 0.0])
@pytest.mark.parametrize("function", [noisy, lambda x: F.dropout(checkpointed(noisy, x), 0.3)])
def test_both_passes_see_the_same_random_numbers(function, budget):
    x = torch.ones(30, 20, requires_grad=True)
    with config.patch(activation_memory_budget=budget):
        y = compiled(function, dynamic=budget == 0)(x)
    state = torch.get_rng_state()
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)
    assert y.any() and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE])
def test_a_selective_checkpoint_under_a_budget(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    x = torch.ones(30, 20, requires_grad=True)
    with config.patch(activation_memory_budget=0.3):
        y = compiled(lambda x: checkpointed(noisy, x, context_fn=contexts))(x)
    assert_same(torch.autograd.grad(y.sum(), x)[0], y)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_compiled_code_repeats_its_masks(use_reentrant):
    x = torch.ones(30, 20, requires_grad=True)
    (y := checkpoint(compiled(noisy), x, use_reentrant=use_reentrant)).sum().backward()
    assert_same(x.grad, y)


def test_equal_random_ops_draw_different_numbers():
    def twice(x):
        return x * (torch.randn_like(x) - torch.randn_like(x))

    x = torch.ones(9, requires_grad=True)
    assert_same(*(torch.manual_seed(1) and f(x) for f in (compiled(twice), twice)))
