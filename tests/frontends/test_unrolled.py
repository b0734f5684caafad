"""The steps of an unrolled Python loop share kernels, and long chains of updates stay in place."""

import numpy as np
import pytest
from support import assert_close, assert_same, record
from traffic import traffic

import fusec
from fusec.targets.cpu.schedule import tile

STEPS = """
M[:, k] = M[:, -1] * (k + 2)
M[k] = -k
M[k, :150] -= M[k - 1, 10:160] / (2 * k + 3)
M[k, k:] *= 3
x[k : 900 + k] *= 0.75
x[k : len(x) - 70 + k] += k + 2
x[k:] -= 0.25
M[3:, k : k + 150] *= -0.5
"""


def unrolled(step, count):
    """Returns a function whose loop is over a list, since one over a range would stay a loop."""
    scope = {"np": np}
    exec(f"def f(M, x):\n for k in {[*range(count)]}: {step}", scope)
    return scope["f"]


def check(f, *arguments, **options):
    ours = [x.copy() for x in arguments]
    (jitted := fusec.jit(f, strict=True, **options))(*ours)
    f(*arguments)
    assert_same(tuple(ours), arguments)
    return jitted


@pytest.mark.parametrize("step", STEPS.strip().splitlines())
def test_similar_steps_are_tiled_once(step, normal, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    tiled = record(monkeypatch, tile.Tiler, "run")
    M, x = normal(70, 210), normal(1000)
    check(unrolled(step, 60), M, x)
    assert 0 < len(tiled) <= 6


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float16, np.float64])
def test_steps_keep_their_own_constants(dtype, target):
    odd = [200, 0, 255] if np.dtype(dtype).kind != "f" else [-0.0, np.nan, -np.inf]

    def f(M):
        for k, value in enumerate([*odd, *range(2, 9)]):
            M[:, 3 * k] = value

    check(f, np.ones((20, 40), dtype))


@pytest.mark.parametrize("length", [1000, 100_000])
def test_overlapping_updates_load_and_store_once_for_several(length, normal):
    f = unrolled(f"x[k : {length} + k] *= 0.75", 24)
    jitted = check(f, M := normal(2, 2), x := normal(length + 24))
    traced = jitted._trace((M, x), {})
    assert len(jitted.explain(M, x).launches) == 4
    assert traffic(traced.graph, traced.shapes.examples).stored <= 4 * x.nbytes


@pytest.mark.parametrize(
    "step",
    [
        "x[k : 90 + k] += x[k + 1 : 91 + k]",
        "x[k : 90 + k] = x[k : 90 + k][::-1] * 2",
        "x[k : 90 + k] -= x[k : 90 + k].max()",
        "x[k : 90 + k] *= 2; M[0] += x[k : 90 + k]",
        "x[k : 90 + k : 2] *= 3",
        "x[9 - k : 90 + k] += np.arange(81 + 2 * k, dtype=x.dtype)",
    ],
)
def test_chains_that_read_more_than_their_own_elements(step, normal):
    check(unrolled(step, 10), normal(2, 90), normal(100))


@pytest.mark.parametrize("window", ["5:", "3:-2:2", "-4:5:-1"])
def test_an_update_of_a_large_window_needs_no_temporary(window, normal):
    M, x = normal(2, 2), normal(400_000)
    assert len(check(unrolled(f"x[{window}] *= 3", 1), M, x).explain(M, x).launches) == 1


@pytest.mark.parametrize("step", ["x[1:] = x[:-1] * 3", "x[:200_000] = x[::2] * 3"])
def test_an_update_from_another_window_reads_the_old_elements(step, normal):
    M, x = normal(2, 2), normal(400_000)
    assert len(check(unrolled(step, 1), M, x).explain(M, x).launches) == 2


def test_steps_of_different_lengths_on_each_target(normal, target):
    check(unrolled("x[k:] -= k + 2; M[k, k:] *= 3", 60), normal(60, 140), normal(200))


def test_a_step_of_a_stencil_stores_once(normal):
    f = unrolled("x[1:-1] = 0.5 * (x[2:] + x[:-2])", 12)
    traced = check(f, M := normal(2, 2), x := normal(100_000))._trace((M, x), {})
    assert traffic(traced.graph, traced.shapes.examples).stored <= 13 * x.nbytes


def test_layers_that_differ_in_a_scale_are_tiled_once(normal, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    tiled = record(monkeypatch, tile.Tiler, "run")

    def layers(x, *weights):
        for k, w in enumerate(weights):
            x = np.tanh(x @ w * (0.02 + k / 1000))
        return x

    arguments = normal(50, 512), *(normal(512, 512) for _ in range(12))
    assert_close(fusec.jit(layers, strict=True)(*arguments), layers(*arguments), 1e-4)
    assert 0 < len(tiled) <= 4
