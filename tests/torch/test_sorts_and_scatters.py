"""Sorts, and scatters at many positions, run in fusec and give eager's results and gradients."""

import pytest
import torch
from torch_support import assert_same, check, compiled

import fusec


def check_with_gradients(function, capsys, *arguments, **options):
    """Checks the results, the gradients of the floats, and that no op is left to torch."""
    found = []
    for each in (compiled(function, explain=True, **options), function):
        given = [x.clone().requires_grad_(x.is_floating_point()) for x in arguments]
        results = each(*given)
        floats = [y for y in results if y.requires_grad]
        sum((y * torch.arange(y.shape[-1]).cos()).sum() for y in floats).backward()
        found.append((results, [x.grad for x in given]))
    assert_same(*found, rtol=1e-5, atol=1e-4)
    reports = [line for line in capsys.readouterr().out.splitlines() if "ops in torch" in line]
    assert len(reports) == 2 and all("ops in torch: 0" in line for line in reports), reports


def test_sorts_and_their_gradients(capsys):
    def f(x):
        return *x.sort(), *x.topk(7, 0, largest=False), x.argsort(0, descending=True)

    check_with_gradients(f, capsys, torch.randperm(300 * 21).view(300, 21) / 64)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.bool])
def test_a_sort_is_stable_and_puts_nan_last(dtype):
    def f(x):
        return x.sort(stable=True), x.T.sort(dim=0, descending=True, stable=True)

    function = compiled(f, dynamic=True)
    for length in (70, 6, 1000):
        x = torch.randint(-3, 4, (3, length)).to(dtype)
        if dtype.is_floating_point:
            x[:, 1:6] = torch.tensor([torch.nan, -0.0, torch.inf, -torch.nan, -torch.inf])
        elif dtype is torch.int64:
            x = (x << 61) + x.flip(1)
        assert_same(function(x), f(x))


def test_scatters_along_each_axis_and_their_gradients(capsys):
    def f(x, at, new):
        rows = at[:, :1].expand(-1, 9)
        return x.scatter_add(0, at, new), x.scatter_add(1, at[:8], new[:8]), x.gather(0, rows)

    at = torch.randint(11, (200, 9))
    check_with_gradients(f, capsys, torch.randn(11, 13), at, torch.randn(200, 9))


@pytest.mark.filterwarnings("ignore:index_reduce")
def test_reductions_with_and_without_the_old_elements():
    def f(x, at, new):
        kinds = [("sum", False), ("prod", True), ("mean", True), ("mean", False), ("amax", False)]
        return (
            *(x.scatter_reduce(1, at, new, kind, include_self=own) for kind, own in kinds),
            x.index_reduce(1, at[0], new, "amin"),
            x.index_add(1, at[0], new, alpha=-0.5),
            x.scatter(1, at, 2.0, reduce="multiply"),
        )

    new = torch.randn(5, 12)
    new[0, 3] = torch.nan
    check(f, torch.randn(5, 20), torch.randint(20, (5, 12)), new)


def test_rows_that_threads_share_are_updated_in_order():
    """The sums round differently in any other order. Half of the positions are the same."""

    def f(x, at, new):
        return x.index_add(0, at, new), x.index_put((at - len(x),), new)

    x, at, new = torch.randn(90, 200), torch.randint(90, (5000,)), torch.randn(5000, 200)
    at[::2] = 7
    sums, last = x.clone(), x.clone()
    for row, update in zip(at.tolist(), new, strict=True):
        sums[row] += update
        last[row] = update
    function = compiled(f)
    assert_same(function(x, at, new), (sums, last), rtol=0, atol=0)
    for bad in (-1, 90):
        at[4321] = bad
        with pytest.raises(fusec.FusecError, match="out of bounds"):
            function(x, at, new)


def test_a_histogram_has_eagers_bins_at_their_edges(capsys):
    edges = torch.linspace(-0.3, 1.1, 71)
    x = torch.stack([edges, edges.nextafter(edges + 1), edges.nextafter(edges - 1), edges * 3])
    x[3, :2] = torch.tensor([torch.nan, torch.inf])
    check(lambda x: x.histc(70, -0.3, 1.1), x, explain=True)
    assert "ops in torch: 0" in capsys.readouterr().out


def test_sums_of_16_bit_floats_keep_growing():
    x, rows = torch.zeros(1, 64, dtype=torch.bfloat16), torch.ones(5000, 64, dtype=torch.bfloat16)

    def add(x, positions, rows):
        return x.index_add(0, positions, rows), x.scatter_add(
            0, positions[:, None].expand(-1, 64), rows
        )

    check(add, x, torch.zeros(5000, dtype=torch.long), rows)
