"""torch's higher-order ops run as loops and branches, inside one part."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch_support import assert_same, compiled

import fusec
from fusec.api.torch import backend
from fusec.api.torch.assemble import Part


@pytest.fixture
def graphs(monkeypatch):
    """Grows by the kinds of the steps of each graph that is compiled."""
    kinds = []
    monkeypatch.setattr(
        backend, "compile_ahead", lambda steps, *_: kinds.append([*map(type, steps)])
    )
    return kinds


def branch_on_data(x, w):
    def then(x):
        return (x @ w).sin() * x.shape[0], x.sum(0)

    def other(x):
        return x.cos() + torch.tensor([1.0, 2, 3, 4, 5, 6]), w[0] * 2

    y, z = torch.cond(x.sum() > 0, then, other, (x * 2,))
    return y * z


def branch_on_sizes(x, w):
    is_chosen = (x.shape[0] > 4) & (x.shape[0] != 9)
    return torch.cond(is_chosen, lambda x: x.sin(), lambda x: x @ w, (x,)) + 1


def loop_on_data(x, w):
    def body(steps, x):
        return steps + 1, x * 0.5 + (x @ w).tanh() * 0.01

    return torch.while_loop(lambda _, x: x.abs().max() > 0.1, body, (torch.tensor(0), x))


def loop_on_an_integer(x, w):
    return torch.while_loop(lambda i, x: i < x.shape[0], lambda i, x: (i + 2, x / 2 + i), (0, x))[1]


def nested(x, w):
    def outer(i, x):
        def inner(j, x):
            return j + 1, torch.cond((i + j) % 2 == 0, lambda: x.sin(), lambda: x + w[1], ())

        return i + 1, torch.while_loop(lambda j, x: j <= i, inner, (torch.zeros_like(i), x))[1]

    return torch.while_loop(lambda i, x: i < 3, outer, (torch.tensor(0), x))[1]


def rows_written_in_a_loop(x, w):
    def body(i, rows):
        return i + 1, rows.index_copy(0, i[None], rows.index_select(0, i[None] - 1) @ w / 4)

    return torch.while_loop(lambda i, rows: i < rows.shape[0], body, (torch.tensor(1), x))[1]


def scanned(x, w):
    return scan(lambda state, row: ((state @ w + row).tanh(), state * 2), w[0] * 0, x)[1]


def mapped(x, w):
    return map_rows(lambda row: (row @ w).sin(), x)


def inputs(rows, sign, requires_grad=False):
    x, w = sign * torch.rand(rows, 6).double(), torch.randn(6, 6).double()
    torch._dynamo.mark_dynamic(x, 0)
    return x.requires_grad_(requires_grad), w.requires_grad_(requires_grad)


@pytest.mark.parametrize(
    "function",
    [
        *(branch_on_data, branch_on_sizes, loop_on_data, loop_on_an_integer, nested),
        *(rows_written_in_a_loop, scanned, mapped),
    ],
)
def test_control_flow_stays_in_one_part(function, graphs):
    ours, theirs = compiled(function), torch.compile(function, backend="eager")
    for rows, sign in ((5, 1), (3, -1), (9, 1)):
        arguments = inputs(rows, sign)
        assert_same(ours(*arguments), theirs(*arguments))
    assert graphs == [[Part]]


@pytest.mark.parametrize("function", [branch_on_data, branch_on_sizes, scanned, mapped])
def test_gradients_pass_through_control_flow(function, graphs):
    ours, theirs = compiled(function), torch.compile(function, backend="eager")
    for rows, sign in ((5, 1), (3, -1)):
        arguments = inputs(rows, sign, requires_grad=True)
        results = [each(*arguments) for each in (ours, theirs)]
        assert_same(*results)
        gradients = (torch.autograd.grad(y.square().sum(), arguments) for y in results)
        torch.testing.assert_close(*gradients)
    assert graphs == [[Part]] * 2


def test_parts_with_different_bodies_are_not_shared():
    x = torch.randn(4)
    for step in (1.0, 2.0):

        def f(x, step=step):
            return torch.cond(x.sum() < 99, lambda: x + torch.tensor([step]), lambda: x * 0, ())

        assert_same(compiled(f)(x), x + step)


def test_a_branch_s_result_is_copied_to_an_argument_at_any_size():
    def f(a, b):
        a.copy_(torch.cond(a.sum() > 0, lambda a, b: a + 1, lambda a, b: b * 2, (a, b)))

    function = compiled(f)
    for n, sign in ((6, 1), (9, 1), (4, -1)):
        a, b = sign * torch.rand(n, n), torch.rand(n, n)
        expected = a + 1 if sign > 0 else b * 2
        function(a, b)
        assert_same(a, expected)


def test_only_the_branch_that_is_taken_can_raise():
    def f(x, at):
        return torch.cond(at.max() < 9, lambda: x[at], lambda: x[:1] * 0, ())

    function, x = compiled(f), torch.arange(4.0)
    assert function(x, torch.tensor([9])) == 0
    with pytest.raises(IndexError) as caught:
        function(x, torch.tensor([4]))
    assert isinstance(caught.value, fusec.FusecError)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            lambda x: torch.cond(x.sum() > 0, lambda: x.cummax(0).values, lambda: x + 1, ()),
            "cond x1: its body has aten.cummax: fusec has no such op",
        ),
        (
            lambda x: torch.cond(x.sum() > 0, lambda: x[:2] * 2, lambda: x + 1, ()),
            "cond x1: a size depends on data",
        ),
        (
            lambda x: torch.while_loop(lambda i, x: i > -2, lambda i, x: (i - 1, x + i), (1, x))[1],
            "while_loop x1: a carried integer may be negative",
        ),
    ],
)
def test_what_fusec_cannot_take_stays_in_torch(function, reason, capsys):
    x = torch.rand(5)
    assert_same(compiled(function, explain=True)(x), function(x))
    assert reason in capsys.readouterr().out
