"""Shared and changed memory, as autograd and the caller see it."""

import pytest
import torch
import torch.nn.functional as F
from torch_support import assert_same, compiled


def check_scenario(scenario):
    """It is given a way to compile, and runs once with fusec's and once with none."""
    assert_same(*(torch.manual_seed(0) and scenario(wrap) for wrap in (compiled, lambda f: f)))


def reads_then_changes(x, state):
    y = x * (state[1:] + 1)
    state.add_(1)
    return y


def changes_then_reads(x, state):
    return x * state.mul_(0.5)[1:].clone()


def clips_its_weight(x, state):
    y = (x + 1).sin()
    with torch.no_grad():
        x.clamp_(-0.1, 0.1)
    return y


@pytest.mark.parametrize("layer", [reads_then_changes, changes_then_reads, clips_its_weight])
def test_gradients_use_what_an_input_held_when_it_was_read(layer):
    def scenario(wrap):
        x, state, run = torch.randn(4, requires_grad=True), torch.randn(5), wrap(layer)
        return torch.autograd.grad((run(x, state) * run(x, state)).sum(), x), x, state

    check_scenario(scenario)


def test_an_input_with_a_gradient_may_be_changed_after_it_is_read():
    def scenario(wrap):
        x = torch.randn(4, requires_grad=True)
        y, z = wrap(lambda x: ((x + 1).sin(), x.mul_(2)))(x.clone())
        return torch.autograd.grad((y * z).sum(), x)

    check_scenario(scenario)


@pytest.mark.parametrize("trains", [False, True])
def test_fresh_results_can_be_changed_in_place(trains):
    def layers(x, weight):
        return torch.stack([weight + 1, weight + 2]), F.conv2d(x, weight), (weight * 2).mT

    def scenario(wrap):
        weight = torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last)
        results = wrap(layers)(torch.randn(2, 3, 4, 4), weight.requires_grad_(trains))
        scale = torch.tensor(3.0, requires_grad=True)
        total = sum(y.mul_(scale).sum() for y in results)
        return torch.autograd.grad(total, weight if trains else scale)[0].contiguous()

    check_scenario(scenario)


def test_a_view_of_a_convolution_shares_its_memory():
    run = compiled(lambda x, weight: (y := F.conv2d(x, weight), y[1]))
    whole, last = run(torch.randn(2, 3, 4, 4), torch.randn(4, 3, 1, 1))
    assert last.data_ptr() == whole[1].data_ptr()


def test_a_change_to_saved_memory_through_a_returned_view_is_noticed():
    y = compiled(lambda x: (x @ x).exp().view(-1))(torch.randn(3, 3, requires_grad=True))
    total = y.sum()
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_graph_may_be_retained_after_one_was_not():
    def scenario(wrap):
        x, run = torch.randn(4, 4, requires_grad=True), wrap(lambda x: (x @ x).sin().sum())
        run(x).backward()
        loss = run(x)
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad

    check_scenario(scenario)
