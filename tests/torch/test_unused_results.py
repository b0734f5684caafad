"""A result that gets no gradient contributes nothing to the backward pass."""

from functools import partial
from itertools import compress, product

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo import compiled_autograd
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch_support import compiled


class Penalised(torch.autograd.Function):
    """The penalty's gradient is made from no incoming gradient."""

    @staticmethod
    def forward(ctx, x, penalty):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return dy, torch.ones(dy.shape)


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        return x * 2, w * 3

    @staticmethod
    def backward(ctx, dx, dw):
        return dx * 2, dw * 3 + 1


def with_a_graph_break(x, w):
    root = w.sqrt()
    torch._dynamo.graph_break()
    return x * 2, root * x


def with_a_changed_argument(x, w):
    y = x * 1
    torch._dynamo.graph_break()
    return w * 2, y.mul_(w).sqrt()


def with_a_penalty(x, w):
    a, b = w.exp().chunk(2)
    return Penalised.apply(x[:2], a), b * 2, x + 1


FUNCTIONS = {
    "norm": lambda x, w: (x * 2, (x + w).square().sum().sqrt()),
    "logits": lambda x, w: (y := x @ w.t(), F.cross_entropy(y, torch.arange(4))),
    "chunks": lambda x, w: ((parts := (x + w).t().chunk(2))[0] * 2, parts[1].log()),
    "views": lambda x, w: ((y := x * 2)[0], y[1:], w.log()),
    "steps": lambda x, w: (x * 2, w.sqrt().floor(), w.sqrt() ** 0),
    "pair": lambda x, w: (*Pair.apply(x, w), x.sqrt()),
    "checkpoint": lambda x, w: (x * 2, checkpoint(torch.sqrt, x * w, use_reentrant=False)),
    "break": with_a_graph_break,
    "changed": with_a_changed_argument,
    "penalty": with_a_penalty,
}


def gradients(function, is_used):
    operands = [torch.zeros(4, 6, requires_grad=True) for _ in "xw"]
    sum(y.sum() for y in compress(function(*operands), is_used)).backward()
    return [x.grad for x in operands]


@pytest.mark.parametrize(
    ("name", "dynamic"), [*product(FUNCTIONS, [False]), ("chunks", True), ("logits", True)]
)
def test_any_results_may_go_unused(name, dynamic):
    function = FUNCTIONS[name]
    ours, count = compiled(function, dynamic), len(function(*torch.zeros(2, 4, 6)))
    for is_used in filter(any, product([False, True], repeat=count)):
        actual, expected = gradients(ours, is_used), gradients(function, is_used)
        torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("change", [lambda y: y.mul_(2), lambda y: y.detach().numpy().fill("nan")])
def test_an_unused_result_may_be_changed(change):
    x = torch.zeros(4, requires_grad=True)
    used, unused = compiled(lambda x: (x * 3, x.softmax(-1)))(x)
    change(unused)
    used.sum().backward()
    assert x.grad.tolist() == [3] * 4


def test_a_used_result_that_was_saved_may_not_be_changed():
    _, used = compiled(lambda x: (x * 3, x.softmax(-1)))(torch.zeros(4, requires_grad=True))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        used.mul_(2).sum().backward()


def test_a_checkpoint_around_a_function_with_an_unused_result():
    function = partial(checkpoint, compiled(lambda x, w: (x.exp(), w.sqrt())), use_reentrant=False)
    torch.testing.assert_close(gradients(function, [True, False]), [torch.ones(4, 6), None])


def test_each_set_of_used_results_is_compiled_once(capsys):
    function = compiled(FUNCTIONS["norm"], explain=True)
    for is_used in [[True, False], [True, True]] * 2:
        gradients(function, is_used)
    assert capsys.readouterr().out.count(": fused parts") == 3


def test_a_parameters_hooks_run_only_if_it_gets_a_gradient():
    x, w = (torch.zeros(2, requires_grad=True) for _ in "xw")
    seen = []
    w.register_hook(lambda gradient: gradient * 5)
    w.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad))
    function = compiled(lambda x, w: (x * 2, w.exp()))
    function(x, w)[0].sum().backward()
    assert w.grad is None and not seen
    function(x, w)[1].sum().backward()
    assert [each.tolist() for each in seen] == [[5, 5]]


def test_compiled_autograd_with_an_unused_result():
    x = torch.zeros(2, requires_grad=True)
    loss = compiled(lambda x: (x * 2, x.exp()))(x)[0].sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert x.grad.tolist() == [2, 2]


def test_tensor_subclasses():
    x, pair = torch.zeros(2, requires_grad=True), TwoTensor(torch.ones(2), torch.ones(2))
    compiled(lambda x, pair: (x * 2, x.sqrt(), pair + 1))(x, pair)[0].sum().backward()
    compiled(lambda pair: pair * 3)(pair.requires_grad_()).sum().backward()
    assert (x.grad.tolist(), pair.grad.a.tolist()) == ([2, 2], [3, 3])
