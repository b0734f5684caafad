"""Writes to part of a tensor do what eager's do, and move no more than that part."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch_support import assert_same, check, compiled
from traffic import traffic

import fusec
from fusec.api.torch import assemble, backend

LENGTH = 4096


@pytest.fixture
def stored_bytes(monkeypatch):
    """Grows by the bytes that the kernels of each compiled graph store."""
    counts = []

    def compile_ahead(steps, sizes, weights):
        parts = [step for step in steps if isinstance(step, assemble.Part)]
        counts.append(sum(traffic(part.function(), sizes).stored for part in parts))

    monkeypatch.setattr(backend, "compile_ahead", compile_ahead)
    return counts


def copied_by_torch(function, *arguments):
    """The bytes that torch allocates in a call, and whether it copies into a tensor."""
    with torch.profiler.profile(profile_memory=True) as profile:
        function(*arguments)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    return allocated, any(event.name == "aten::copy_" for event in profile.events())


def index_copy(cache, new, at, n):
    cache.index_copy_(1, at, new)


def indexed(cache, new, at, n):
    cache[:, at] = new
    return cache


def accumulated(cache, new, at, n):
    cache.transpose(0, 1).index_put_((at - LENGTH,), new.transpose(0, 1), accumulate=True)
    cache[1].index_add_(0, at, new[0])


def filled(cache, new, at, n):
    cache.index_fill_(1, at, 2.0)
    cache[1, at + 1, ::2] = 3.0


def scattered(cache, new, at, n):
    cache.scatter_(1, at.view(1, -1, 1).expand_as(new), new)


def sliced(cache, new, at, n):
    cache[:, n : n + 2] = new
    return cache[:, n : n + 2] * 2


def selected(cache, new, at, n):
    cache[1].select(0, n).copy_(new[0, 0])
    cache[0][n] += 1


def returned_view(cache, new, at, n):
    cache[:, at] = new
    return cache[1]


def attended(cache, new, at, n):
    cache.index_copy_(1, at, new)
    return F.scaled_dot_product_attention(new[None, :1, :1], cache[None, :1], cache[None, 1:])


def layer_by_layer(cache, new, at, n):
    for layer in range(2):
        cache[layer, at] = new[layer]
        new = new + cache[layer, :8].median()  # It runs in torch, between two parts.
    return new


def old_value_read_by_torch(cache, new, at, n):
    doubled, old = new * 2, cache[0, :8].median()
    cache[:, at] = doubled
    return old, doubled


def read_in_a_loop(cache, new, at, n):
    def step(count, total):
        return count + 1, total + cache.index_select(1, at + count)

    cache[:, at] = new
    return torch.while_loop(lambda count, _: count < 3, step, (torch.tensor(0), new * 2))


def read_for_a_branch(cache, new, at, n):
    cache[:, n : n + 2] = new
    row = cache[:, 5] * 2
    return torch.cond(new.sum() > 0, lambda: row + 1, lambda: row - 1)


@pytest.mark.parametrize(
    "update",
    [
        *(index_copy, indexed, accumulated, filled, scattered, sliced, selected, returned_view),
        *(attended, layer_by_layer, old_value_read_by_torch, read_in_a_loop, read_for_a_branch),
    ],
)
def test_an_update_of_an_input_copies_none_of_the_rest(update, stored_bytes):
    ours, new = torch.randn(2, LENGTH, 32), torch.randn(2, 2, 32)
    theirs, function = ours.clone(), compiled(update, dynamic=True)
    for n in (5, 0, 1, 4000):
        at = torch.tensor([n + 2, n])
        assert_same(function(ours, new, at, n), update(theirs, new, at, n))
        assert_same(ours, theirs)
    assert stored_bytes and max(stored_bytes) < ours.nbytes / 8
    assert len(stored_bytes) == 1
    allocated, has_copied = copied_by_torch(function, ours, new, at, n)
    assert allocated < ours.nbytes / 8
    assert not has_copied or update in (layer_by_layer, old_value_read_by_torch)


def test_a_negative_position_that_changes_is_stored_in_place(stored_bytes):
    def f(cache, n):
        cache[n] = 1.0

    cache, function = torch.zeros(LENGTH, 4), compiled(f, dynamic=True)
    for n in (-1, -LENGTH, -9):
        function(cache, n)
    assert cache.sum(1).nonzero().flatten().tolist() == [0, LENGTH - 9, LENGTH - 1]
    assert stored_bytes == [cache[0].nbytes]


@pytest.mark.parametrize("n", [0, 1 << 46, (1 << 63) - 1])
def test_an_integer_of_any_size_may_bound_a_slice(n):
    function, x = compiled(lambda x, n: x[:n] * 2, dynamic=True), torch.randn(9)
    for each in (3, n):
        assert_same(function(x, each), x[:each] * 2)


def test_a_copy_of_an_updated_input_has_memory_of_its_own():
    def f(x, at):
        first = x.index_fill(0, at, 1.0)
        second = first.index_fill(0, at + 1, 2.0)
        x.copy_(second)
        return first, second[1:], second.cumprod(0)

    check(f, x := torch.randn(6, 3), at := torch.tensor([2]))
    results, before = compiled(f)(x, at), x.clone()
    for each in results:
        each.zero_()
    assert_same(x, before)


def test_an_input_with_gaps_is_updated():
    def f(x, at):
        x[at] = 1.0
        x[:, 1] += x[:, 0].median()
        return x.sum(0)

    ours = torch.randn(9, 8)
    theirs, at = ours.clone(), torch.tensor([2, -1])
    assert_same(compiled(f)(ours[1:, ::2], at), f(theirs[1:, ::2], at))
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool])
def test_repeated_positions_are_visited_in_order(dtype):
    def f(x, at, new):
        columns = at.view(1, -1).expand(4, -1) % 4
        return (
            x.index_put((at,), new),
            x.index_put((at,), new, accumulate=True),
            x.index_put((at[:, None], at[:4] % 4), new[:1]),
            x.scatter(1, columns, new.T),
            x.scatter_add(1, columns, new.T),
        )

    x, new = (torch.randint(-1, 3, (n, 4)).to(dtype) for n in (7, 5))
    check(f, x, torch.tensor([1, -1, 1, 6, 1]), new)


@pytest.mark.parametrize(
    ("update", "at"), [(index_copy, -1), (index_copy, 9), (indexed, -10), (scattered, -1)]
)
def test_a_bad_position_raises_and_writes_nothing(update, at):
    arguments = torch.zeros(2, 9, 4), torch.ones(2, 2, 4), torch.tensor([3, at]), 0
    with pytest.raises((IndexError, RuntimeError)) as eager:
        update(*copy.deepcopy(arguments))
    with pytest.raises(eager.type, match="out of bounds") as caught:
        compiled(update)(*arguments)
    assert isinstance(caught.value, fusec.FusecError) and not arguments[0].any()


def test_a_slice_may_be_empty_at_some_sizes():
    def f(a, n):
        before = a * 1
        a[1 : n // 2] = 2
        a[n::2] *= 2
        return before, a[n:].T + 1

    function = compiled(f, dynamic=True)
    for n in (3, 8, 6):
        theirs = (ours := torch.randn(8, 5)).clone()
        assert_same((function(ours, n), ours), (f(theirs, n), theirs))
