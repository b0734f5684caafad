"""Loops that are tiled across their steps give the bits of the plain loop."""

import numpy as np
import pytest
import random_stencils
from support import assert_same

import fusec

IN = slice(1, -1)


def average(u):
    return (u[2:, IN] + u[:-2, IN] + u[IN, 2:] + u[IN, :-2]) / 4


def smooth_a_line(u, v, pulse):
    for _ in range(len(pulse)):
        v[IN] = (u[2:] + u[IN] + u[:-2]) / 3
        u[IN] = (v[2:] + v[IN] + v[:-2]) / 3


def staggered_fields(e, h, pulse):
    for t in range(len(pulse)):
        e[0] = pulse[t]
        h[:-1, :-1] += (e[1:, :-1] - e[:-1, 1:]) / 4
        e[1:, 1:] += (h[1:, :-1] - h[:-1, 1:]) / 4


def on_a_torus(u, v, pulse):
    for _ in range(len(pulse)):
        u += (np.roll(u, 1, 0) + np.roll(v, -1, 1) - 2 * u) / 8
        v[...] = np.roll(v, -1, 0) * 0.5 + u * 0.25


def heat_in_a_box(u, v, pulse):
    for _ in range(len(pulse)):
        v[IN, IN, IN] = (u[2:, IN, IN] + u[:-2, IN, IN] + u[IN, 2:, IN] + u[IN, :-2, :-2]) / 4
        u, v = v, u


def wave_from_a_point(u, v, pulse, at=(9, 11)):
    before, heard = u.copy(), np.zeros(len(pulse))
    for t in range(len(pulse)):
        before[IN, IN] = average(v) * 2 - before[IN, IN]
        before[at] += pulse[t]
        heard[t] = before[-5, 3]
        before, v = v, before
    return heard


def with_snapshots(u, v, pulse):
    frames = np.zeros((len(pulse) // 8 + 1, *u.shape))
    for t in range(len(pulse)):
        u[IN, IN] = average(u) + v[IN, IN] / (t + 1)
        if t % 8 == 0:
            frames[t // 8] = u
    return frames


def escape(u, v, pulse):
    z, count = np.zeros_like(u), np.zeros(u.shape, np.int32)
    for _ in range(len(pulse)):
        inside = z < 2
        z, count = np.where(inside, z * z + u, z), count + inside
    return count


def normalise(u, v, pulse):
    for _ in range(len(pulse)):
        u[IN, IN] = average(u) / u.max()


def pivot(u, v, pulse):
    for k in range(len(pulse)):
        u[:] = np.minimum(u, u[k] + u[:, k, None])


def arguments(shape, steps):
    drawn = np.random.default_rng(0)
    return drawn.random(shape), drawn.random(shape), drawn.random(steps)


def assert_alike(function, plain, shape, steps):
    ours, theirs = arguments(shape, steps), arguments(shape, steps)
    np.testing.assert_array_equal(function(*ours), plain(*theirs), strict=True)
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("plain", "shape", "fate"),
    [
        (smooth_a_line, (30_011,), "along one axis"),
        (staggered_fields, (211, 197), "along one axis"),
        (staggered_fields, (41, 4999), "along two axes"),
        (on_a_torus, (41, 4999), "along two axes"),
        (heat_in_a_box, (37, 59, 61), "along two axes"),
        (wave_from_a_point, (211, 197), "along one axis"),
        (with_snapshots, (211, 197), "along one axis"),
        (escape, (211, 197), "on one cached tile at a time"),
        (normalise, (211, 197), "is not tiled across its steps, as each step reduces the whole"),
        (pivot, (211, 197), "is not tiled across its steps, as its steps do not read and write"),
    ],
)
def test_a_loop_gives_the_plain_loop_s_bits(plain, shape, fate):
    function = fusec.jit(plain, strict=True)
    for steps in (41, 42, 17):
        assert_alike(function, plain, shape, steps)
    assert any(fate in line for line in function.explain(*arguments(shape, 41)).loops)


DIFFUSION = """
!line = tensor<?xf32, #graph.dims<N>>
func.func @main(%x: !line, %steps: tensor<i64>) -> !line {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = graph.item %steps : index
  %y = scf.for %i = %c0 to %count step %c1 iter_args(%u = %x) -> (!line) {
    %last = graph.slice %u {start = [N - 1], size = [1]}
    %others = graph.slice %u {start = [0], size = [N - 1]}
    %rolled = graph.concat %last, %others
    %new = graph.sub %rolled, %u
    scf.yield %new : !line
  }
  func.return %y : !line
}"""


def test_one_program_serves_every_size_and_count():
    function = fusec.compile(DIFFUSION)
    for size, steps in (100_003, 33), (100_003, 0), (100_003, -2), (7001, 1), (5, 9), (2, 3):
        expected = x = np.random.default_rng(0).random(size, np.float32)
        for _ in range(steps):
            expected = np.roll(expected, 1) - expected
        assert_same(function(x, steps), expected)
    assert any("is tiled" in line for line in function.explain(x, 3).loops)


def test_a_check_that_fails_in_a_late_step_raises_as_python_does():
    def divide(u, v, pulse):
        for t in range(len(pulse)):
            u[IN, IN] = average(u) + 1 / (t - 30)

    function, ours, theirs = fusec.jit(divide), arguments((211, 197), 40), arguments((211, 197), 40)
    assert any("is tiled" in line for line in function.explain(*ours).loops)
    for call, given in (function, ours), (divide, theirs):
        with pytest.raises(ZeroDivisionError):
            call(*given)
    assert_same(ours, theirs)


def test_a_profile_counts_every_step():
    function, given = fusec.jit(smooth_a_line, strict=True), arguments((30_011,), 400)
    function(*given)
    with fusec.profile() as profile:
        function(*given)
    (kernel,) = profile.kernels
    assert kernel.operations >= 400 * 2 * 3 * 30_009 and len(kernel.launch_seconds) == 2


def test_random_stencils_in_random_tiles():
    assert sum(map(random_stencils.run, range(100, 112))) >= 6
