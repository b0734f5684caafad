"""Slices, stretches and broadcasts whose steps are fed, which kernels have several ways to load."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from guard_pages import guarded
from onnx_models import check, check_one_variant, model
from support import assert_same, record
from xdsl.dialects import scf

import fusec
from fusec.targets.cpu import description
from fusec.targets.cpu.emitter import gathers

TYPES = [("float", np.float32), ("float16", np.float16), ("bool", np.bool_), ("int64", np.int64)]
STEPS = (1, -1, 2, -2, 3, -3, 4, 5)


@pytest.fixture
def small_caches(vector_bits, schedule_for):
    """Runs a test at each width, with caches so small that 100 KB of data is streamed."""
    schedule_for(replace(description.default_cpu(), cache_bytes=(32 << 10, 64 << 10, 128 << 10)))


def numbers(dtype, *shape):
    return (
        np.random.default_rng(shape)
        .integers(2 if dtype is np.bool_ else 99, size=shape)
        .astype(dtype)
    )


def whole_axes(*steps):
    """Returns the feeds for a slice from one end of each axis to the other."""
    ends = np.sign(steps) << 40
    return {"a": -ends, "b": ends, "steps": np.array(steps)}


@pytest.mark.parametrize(("name", "dtype"), TYPES)
def test_every_step_at_every_tail(small_caches, name, dtype):
    text = f"""g ({name}[n, m] x, int64[2] a, int64[2] b, int64[2] steps) => ({name}[] y) {{
        y = Slice(x, a, b, , steps)
    }}"""
    session = fusec.onnx.InferenceSession(model(text))
    for shape in [*((3, m) for m in range(1, 340, 7)), (300, 1024), (90, 4099)]:
        for at_end in (False, True):
            x = guarded(numbers(dtype, *shape), at_end)
            for down, along in zip(STEPS[::-1], STEPS, strict=True):
                (y,) = session.run(None, {"x": x, **whole_axes(down, along)})
                assert_same(y, x[::down, ::along])
    assert not any(
        isinstance(op, scf.IfOp) for op in session.general.compiled.executable.function.walk()
    )


@pytest.mark.parametrize("target", ["cpu", "numba"])
@pytest.mark.parametrize(
    "node",
    ["ReduceSum(part, one)", "Softmax(part)", "Gemm<transB = 1>(part, part)", "Transpose(part)"],
)
def test_a_fed_step_fuses_with_its_neighbours(normal, node, target):
    text = f"""g (float[n, m] x, int64[2] a, int64[2] b, int64[2] steps) => (float[] y) {{
        bent = Tanh(x)
        part = Slice(bent, a, b, , steps)
        y = {node}
    }}"""
    pairs = itertools.product((1, -2), STEPS)
    calls = ({"x": normal(19, 150), **whole_axes(*steps)} for steps in pairs)
    check(model(text, one=[1]), *calls, tolerance=1e-4, target=target)


def test_a_symbolic_step_is_checked():
    text = """func.func @main(%x: tensor<9xf32>, %y: tensor<?xf32, #graph.dims<N>>)
        -> tensor<3xf32> {
      %part = graph.slice %x {start = [4], size = [3], step = [N - 3]}
      func.return %part : tensor<3xf32>
    }"""
    function, x = fusec.compile(text), np.arange(9, dtype=np.float32)
    for step in (-2, -1, 1, 2):
        for run in (function, function.reference):
            assert_same(run(x, x[: step + 3]), x[4::step][:3])
    for step, message in [(0, "a step cannot be 0"), (3, "leave")]:
        with pytest.raises(fusec.FusecError, match=message):
            function(x, x[: step + 3])
    update = "update_slice %x, %y {start = [0], step = [N]}"
    with pytest.raises(fusec.FusecError, match="the steps must be numbers"):
        fusec.compile(text.replace("slice %x {start = [4], size = [3], step = [N - 3]}", update))


@pytest.mark.parametrize(("name", "dtype"), TYPES)
def test_gathers_at_positions_near_and_far(small_caches, monkeypatch, name, dtype):
    text = f"g ({name}[n, m] x, int64[k] at) => ({name}[] y) {{ y = Gather<axis = 1>(x, at) }}"
    session = fusec.onnx.InferenceSession(model(text))
    permutations, random = record(monkeypatch, gathers, "_permuted"), np.random.default_rng(0)
    for rows, width in [*((3, m) for m in (1, 7, 8, 9, 15, 16, 17, 33, 70)), (200, 600)]:
        for count, at_end in itertools.product((width // 2, width + 1, 3 * width), (False, True)):
            x, near = (
                guarded(numbers(dtype, rows, width), at_end),
                np.arange(count) * width // max(count, 1),
            )
            mixed = np.where(random.random(count) < 0.03, 0, near)
            for at in (near, near - width, near[::-1].copy(), mixed, random.permutation(near)):
                assert_same(session.run(None, {"x": x, "at": at})[0], x[:, at])
    if dtype is np.float32:
        assert bool(permutations) == description.default_cpu().has("permute-256")
    with pytest.raises(fusec.FusecError, match="out of bounds"):
        session.run(None, {"x": x, "at": np.arange(width + 1)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_between_paddings(small_caches, normal, mode):
    text = f"""g (float[1, c, h, w] x, float[4] scales) => (float[] y) {{
        padded = Pad(x, pads)
        wide = Resize<mode = "{mode}">(padded, , scales)
        y = Pad(wide, pads)
    }}"""
    calls = (
        {"x": guarded(normal(1, *shape), at_end), "scales": np.float32([1, 1, scale, scale])}
        for shape in [(2, 3, 2), (2, 5, 37), (8, 40, 61)]
        for scale, at_end in itertools.product((2, 3, 1.5, 0.5), (False, True))
    )
    check_one_variant(model(text, pads=[0, 0, 1, 2, 0, 0, 2, 1]), *calls)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_fed_padding_of_any_width(small_caches, normal, mode):
    text = f"""g (float[n, m] x, int64[4] pads) => (float[] y) {{
        y = Pad<mode = "{mode}">(x, pads)
    }}"""
    calls = (
        {"x": guarded(normal(*shape), at_end), "pads": np.array([1, before, 2, after])}
        for shape in [(3, 41), (3, 77), (150, 256), (90, 1001)]
        for before, after in [(0, 0), (3, 5), (8, 8), (40, 1), (-3, 17), (9, -2)]
        for at_end in (False, True)
    )
    check_one_variant(model(text), *calls)


def test_broadcasts_in_and_out_of_cache(small_caches, normal):
    text = """g (float[a, b, c] x, int64[3] shape, float[d, e, f] w) => (float[] y) {
        wide = Expand(x, shape)
        y = Add(wide, w)
    }"""
    calls = (
        {"x": normal(*x), "shape": np.array(shape), "w": normal(*w)}
        for shape in [(2, 3, 70), (6, 50, 64), (3, 50, 401)]
        for x, w in itertools.product([shape, (shape[0], 1, shape[2]), (*shape[:2], 1)], repeat=2)
    )
    check_one_variant(model(text), *calls)
