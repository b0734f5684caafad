"""Programs that look like a fusion's, where treating them as one would give a wrong answer."""

import itertools

import numpy as np
import pytest
from support import assert_close, assert_same, lowered

import fusec
from fusec import nn


def check_in_place(function, *arguments):
    """Against the unjitted function, whose every op rounds as the jitted one's must."""
    ours, theirs = ([x.copy() for x in arguments] for _ in range(2))
    (jitted := fusec.jit(function))(*ours)
    function(*theirs)
    assert_same(tuple(ours), tuple(theirs))
    return jitted


def test_weight_decay_for_each_element(normal):
    def step(w, g, velocity, decay):
        nn.momentum_step([w], [g + decay * w], [velocity], 0.1, nesterov=True, gradient_scale=0.5)

    check_in_place(step, *normal(4, 1000))


def test_updates_that_depend_on_each_other(normal):
    def step(a, b, c, velocities):
        nn.momentum_step([a], [c], [velocities[0]], 0.1)
        nn.momentum_step([b], [a[::-1]], [velocities[1]], 0.1)
        nn.momentum_step([a], [b], [velocities[0]], 0.1)

    check_in_place(step, *normal(3, 50_000), normal(2, 50_000))


@pytest.mark.parametrize("swaps", list(itertools.product([False, True], repeat=3)))
def test_adam_in_any_operand_order_and_with_free_coefficients(normal, swaps):
    def either(swap, combine, a, b):
        return combine(b, a) if swap else combine(a, b)

    def step(w, g, m, v):
        # Neither second coefficient is one minus the first.
        m[...] = either(swaps[0], np.add, either(swaps[1], np.multiply, 0.9, m), 0.3 * g)
        v[...] = either(
            swaps[1], np.add, 0.99 * np.abs(v), either(swaps[2], np.multiply, g * g, 0.2)
        )
        w -= either(swaps[2], np.add, m / np.sqrt(v + 1e-6), 0.01 * w) * 0.1

    arguments = normal(4, 70_000)
    assert lowered(check_in_place(step, *arguments), *arguments) == (1, 0)


def test_a_square_that_is_summed_and_returned(normal):
    x = normal(100_000)
    jitted = fusec.jit(lambda x: ((square := x * x).sum(), square))
    assert_close(jitted(x), ((x.astype(np.float64) ** 2).sum(), x * x))
    assert len(jitted.explain(x).kernels) == 1


def test_one_of_many_sums_is_read_on_its_own_too(normal):
    def totals(arrays):
        sums = [x.sum() for x in arrays]
        return sum(sums), sums[2]

    arrays = [normal(1000 + n) + 1 for n in range(6)]
    assert_close(fusec.jit(totals)(arrays), totals([x.astype(np.float64) for x in arrays]))


def test_sums_of_many_tensors_of_any_layout_and_size(normal, target):
    arrays = [
        normal(300, 500).T[::2],
        normal(1),
        normal(0),
        normal(7, 1),
        normal(200_003),
        normal(3),
    ]
    arrays += [np.broadcast_to(normal(9), (11, 9))]
    assert_close(
        fusec.jit(nn.square_sum)(arrays), sum((x.astype(float) ** 2).sum() for x in arrays)
    )


def test_a_status_that_is_counted_and_read_on_its_own(normal):
    def statuses(a, b):
        return sum([first := nn.float_status(a), nn.float_status(b)]), first

    assert_same(
        fusec.jit(statuses)(*np.float32([[1, 2], [np.inf, 0]])), tuple(np.float32([[1], [0]]))
    )


def test_gathers_and_segment_sums_whose_rows_have_one_element(normal):
    table, labels = normal(5, 1), np.array([4, 0, 4])
    both = fusec.jit(lambda table, labels: nn.segment_sum(table[labels], labels, 5))
    assert_same(both(table, labels), table * np.float32([[1], [0], [0], [0], [2]]) + 0)
