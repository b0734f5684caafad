"""A step of a loop costs what it touches: one pass, and no copy of an array to change a part."""

import numpy as np
import pytest
from support import assert_same

import fusec

N = 48


def swap_elements(a, order):
    for i in range(len(a)):
        for j in range(i):
            if a[i, j] > a[j, i]:
                a[i, j], a[j, i] = a[j, i], a[i, j]


def swap_rows(a, order):
    for i in range(len(a)):
        a[i], a[order[i]] = a[order[i]].copy(), a[i].copy()


def eliminate_with_pivots(a, order):
    for k in range(len(a) - 1):
        pivot = k + np.argmax(np.abs(a[k:, k]))
        if pivot != k:
            row = a[k].copy()
            a[k] = a[pivot]
            a[pivot] = row
        a[k + 1, k:] -= a[k + 1, k] / a[k, k] * a[k, k:]


def sort_by_insertion(a, order):
    flat = a.reshape(-1)
    for i in range(1, len(flat)):
        key, j = flat[i], i - 1
        while j >= 0 and flat[j] > key:
            flat[j + 1] = flat[j]
            j -= 1
        flat[j + 1] = key


def rotate_columns(a, order):
    for i in range(len(a)):
        first = a[i, 0]
        for j in range(len(a) - 1):
            a[i, j] = a[i, j + 1] + a[i - 1, j]
        a[i, -1] = first


def follow_a_cycle(a, order):
    at = order[0]
    for i in range(len(a)):
        old, total = a[at, i], a[i].max()
        a[at, i] = 0.0
        for _ in range(order[i] % 3):
            a[i, at] += old
        if old > 0:
            a[i] = a[at]
        a[at, 0] = old + total
        at = order[at]


def arguments():
    drawn = np.random.default_rng(0)
    return drawn.standard_normal((N, N)), drawn.permutation(N)


def written_in_loops(function, *given):
    kernels = function.explain(*given).kernels
    return [kernel.bytes_written for kernel in kernels if kernel.within]


def assert_updates_alike(function, plain, *given):
    ours, theirs = ([np.copy(x) if np.ndim(x) else x for x in given] for _ in range(2))
    function(*ours)
    plain(*theirs)
    assert_same(tuple(ours), tuple(theirs))


@pytest.mark.parametrize(
    "plain",
    [
        *(swap_elements, swap_rows, eliminate_with_pivots),
        *(sort_by_insertion, rotate_columns, follow_a_cycle),
    ],
)
def test_a_step_that_changes_a_part_writes_no_more(plain):
    function, given = fusec.jit(plain, strict=True), arguments()
    assert_updates_alike(function, plain, *given)
    assert max(written_in_loops(function, *given)) < given[0].nbytes // 4


def average(u):
    return (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]) / 4


def from_a_copy(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = average(old)


def increment_then_edges(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += average(u) / 8
        u[:, 0] = u[:, 1]
        u[-1] = 0


def edges_first(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[0] = 1
        u[:, -1] = old[:, 0]
        u[1:-1, 1:-1] = average(old)


def until_it_settles(u, steps):
    change = 1.0
    while change > 1 / steps:
        old = u.copy()
        u[1:-1, 1:-1] = average(old)
        change = np.abs(u - old).max()


def until_it_breaks(u, steps):
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:-1] = average(old)
        if np.abs(u - old).max() < 0.1:
            break


def shortest_paths(u, steps):
    for k in range(len(u)):
        u[:] = np.minimum(u, np.add.outer(u[:, k], u[k]) / 2)


def from_the_row_before(u, steps):
    for _ in range(steps):
        u[1::2] = u[1::2] - u[::2] / 2


@pytest.mark.parametrize(
    "plain",
    [
        *(from_a_copy, increment_then_edges, edges_first),
        *(until_it_settles, until_it_breaks, shortest_paths, from_the_row_before),
    ],
)
def test_a_step_writes_its_grid_once(plain):
    function, u = fusec.jit(plain, strict=True), arguments()[0]
    assert_updates_alike(function, plain, u, 30)
    assert sum(written_in_loops(function, u, 30)) < 1.25 * u.nbytes


def test_a_step_may_read_two_versions_of_the_array_that_it_replaces():
    def grow(u, steps):
        for _ in range(steps):
            half = u / 2
            for j in range(len(u)):
                u[0, j] = u[0, j - 1] / 2
            u[1] = 1
            u[...] = u / 4 + half

    assert_updates_alike(fusec.jit(grow, strict=True), grow, arguments()[0], 30)


def relax(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1] = average(u)
        u[1:-1, 1:-1] = average(v)


def copies_outside_loops(function, *given):
    return [kernel for kernel in function.explain(*given).kernels if not kernel.within]


def test_a_loop_updates_its_arguments_where_they_lie():
    function, u = fusec.jit(relax, strict=True), arguments()[0]
    for steps in (20, 0, 21):
        assert_updates_alike(function, relax, u, -u, steps)
    assert not copies_outside_loops(function, u, -u, 20)


@pytest.mark.parametrize("view", [np.transpose, lambda x: x[::-1, ::2]])
def test_a_loop_updates_an_argument_in_any_layout(view):
    ours, theirs = (np.stack([arguments()[0]] * 2) for _ in range(2))
    fusec.jit(relax, strict=True)(*map(view, ours), 20)
    relax(*map(view, theirs), 20)
    assert_same(ours, theirs)


def overwrite(u, v, steps):
    for _ in range(steps):
        v[:] = np.roll(u, 1, 0) / 2
        u[:] = np.roll(v, 1, 1) + u[::-1]


def test_an_array_that_the_first_step_overwrites_is_read_only_if_there_is_none():
    function, u = fusec.jit(overwrite, strict=True), np.tile(arguments()[0], (2, 2))
    for steps in (20, 0):
        assert_updates_alike(function, overwrite, u, -u, steps)
    launches = function.explain(u, -u, 20).launches
    assert sum("branch" in each for launch in launches for each in launch.within) == 1


LOOK_UP_AFTER = """
!all = tensor<?xf64, #graph.dims<N>>
func.func @main(%x: !all, %at: tensor<1xi64>) -> tensor<1xf64> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = graph.size {value = N} : index
  %one = graph.fill {value = 1.0} : tensor<1xf64>
  %y = scf.for %i = %c0 to %count step %c1 iter_args(%a = %x) -> (!all) {
    graph.bind %i {size = _i}
    %first = graph.slice %a {start = [0], size = [1]}
    %more = graph.add %first, %one
    %b = graph.update_slice %a, %more {start = [_i]}
    scf.yield %b : !all
  }
  graph.assign %x, %y
  %picked = graph.gather %y, %at
  func.return %picked : tensor<1xf64>
}"""


def test_a_failure_after_a_loop_leaves_its_argument_as_it_was():
    function, x = fusec.compile(LOOK_UP_AFTER), np.zeros(N)
    with pytest.raises(IndexError, match="out of bounds"):
        function(x, np.array([N]))
    assert not x.any()
    assert function(x, np.array([1])) == 2 and x.sum() == 2 * N - 1
    assert "may fail, so the loop works on a copy" in str(function.explain(x, np.array([1])))
