"""Bound inputs and outputs, and caches that are updated in place."""

import numpy as np
import onnxruntime
import pytest
from onnx_models import check, model, peer
from support import assert_close, record

import fusec
from fusec.onnx import InferenceSession, OrtValue
from fusec.runtime.program import Program

DOUBLE = model("g (float[n, 2] x) => (float[n, 2] y, float[n, 2] z) { y = Add(x, x)\n z = Neg(x) }")
LAYER = """
    qkv{n} = MatMul(x{n}, w)
    x{m}, present_k{n}, present_v{n} = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>(qkv{n}, , , k{n}, v{n}, last, total, c, s)
"""
CACHES = "k0", "v0", "k1", "v1"


@pytest.fixture
def decoder(normal):
    """Two layers, with the lengths from a mask as onnxruntime-genai has them."""
    pasts = ", ".join(f"float[b, 1, past, width] {x}" for x in CACHES)
    presents = ", ".join(f"float[b, 1, ?, ?] present_{x}" for x in CACHES)
    text = f"""g (float[b, n, 32] x0, int32[b, all] mask, {pasts}) => (float[b, n, 32] x2, {presents})
    {{
        count = ReduceSum<keepdims = 0>(mask, axes)
        last = Sub(count, one)
        length = Shape<start = 1>(mask)
        total = Cast<to = 6>(length)
        {LAYER.format(n=0, m=1)} {LAYER.format(n=1, m=2)}
    }}"""
    weights = {"w": normal(32, 64) / 6, "c": normal(12, 8), "s": normal(12, 8)}
    return model(text, axes=[1], one=np.int32(1), **weights)


def shared_caches(session, capacity, make=OrtValue.ortvalue_from_numpy):
    binding = session.io_binding()
    binding.bind_output("x2")
    caches = [np.full((2, 1, capacity, 16), np.nan, np.float32) for _ in CACHES]
    for name, value in zip(CACHES, map(make, caches), strict=True):
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(f"present_{name}", value)
    return binding, caches


def step(session, binding, x, total):
    binding.bind_cpu_input("x0", x)
    binding.bind_cpu_input("mask", np.ones((2, total), np.int32))
    session.run_with_iobinding(binding)
    return binding.get_outputs()[0].numpy()


def test_generating_with_shared_caches(decoder, normal, target):
    session, reference = InferenceSession(decoder, target=target), peer(decoder)
    binding, caches = shared_caches(session, 9, onnxruntime.OrtValue.ortvalue_from_numpy)
    pasts = [np.zeros((2, 1, 0, 16), np.float32)] * 4
    for length, total in [(4, 4), (1, 5), (1, 6)]:
        feeds = {"x0": normal(2, length, 32), "mask": np.ones((2, total), np.int32)}
        y, *pasts = reference.run(None, feeds | dict(zip(CACHES, pasts, strict=True)))
        assert_close(step(session, binding, feeds["x0"], total), y, 1e-4)
        for cache, past in zip(caches, pasts, strict=True):
            assert_close(cache[:, :, :total], past, 1e-4)
            assert np.isnan(cache[:, :, total:]).all()


def test_a_token_stores_only_its_own_rows(decoder, normal):
    binding, caches = shared_caches(session := InferenceSession(decoder), 100_000)
    with fusec.profile() as profile:
        step(session, binding, normal(2, 1, 32), 1)
    assert sum(x.bytes_written for x in profile.kernels) < caches[0].nbytes / 100


def test_an_error_leaves_shared_caches_as_they_were(decoder, normal):
    session = InferenceSession(decoder)
    for capacity, total, message in [(9, 10, "but its buffer is"), (20, 13, "outside the tables")]:
        binding, caches = shared_caches(session, capacity)
        with pytest.raises(fusec.FusecError, match=message):
            step(session, binding, normal(2, 1, 32), total)
        assert np.isnan(caches).all()


def test_a_plain_run_leaves_its_caches_alone(decoder, normal):
    caches = {name: normal(2, 1, 7, 16) for name in CACHES}
    session, before = InferenceSession(decoder), np.copy([*caches.values()])
    for total in (8, 3):
        feeds = {"x0": normal(2, 1, 32), "mask": np.ones((2, total), np.int32), **caches}
        y, *presents = session.run(None, feeds)
        expected, *wanted = peer(decoder).run(None, feeds)
        assert_close(y, expected, 1e-4)
        assert_close(np.stack(presents)[..., :total, :], np.stack(wanted)[..., :total, :], 1e-4)
        assert_close(np.stack([*caches.values()]), before, 0)


def test_outputs_in_buffers_and_in_new_arrays(normal):
    session, x, z = InferenceSession(DOUBLE), normal(3, 2), np.zeros((3, 2), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z", "cpu", 0, 1, z.shape, z.ctypes.data)
    binding.bind_output("y")
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_close(z, -x, 0)
        assert_close(np.stack(binding.copy_outputs_to_cpu()), np.stack([-x, 2 * x]), 0)
    assert binding.get_outputs()[0].data_ptr() == z.ctypes.data


def test_an_input_is_updated_only_while_an_output_is_bound_to_it():
    session = InferenceSession(model("g (float[n] x) => (float[n] y) { y = Add(x, x) }"))
    binding, first, second = session.io_binding(), np.ones(3, "f4"), np.full(3, 5, "f4")
    binding.bind_ortvalue_output("y", OrtValue.ortvalue_from_numpy(first))
    for x, expected in [(first, 2), (first, 4), (second, 10), (first, 20)]:
        binding.bind_cpu_input("x", x)
        session.run_with_iobinding(binding)
        assert (first.tolist(), second.tolist()) == ([expected] * 3, [5] * 3)


def test_an_output_that_only_happens_to_fit_an_input_is_copied_there():
    text = "g (float[n] x, float[m] w) => (float[m] y) { t = ReduceSum(x)\n y = Mul(w, t) }"
    session, x = InferenceSession(model(text)), OrtValue.ortvalue_from_numpy(np.float32([1, 2]))
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", x)
    binding.bind_cpu_input("w", np.float32([1, 10]))
    binding.bind_ortvalue_output("y", x)
    session.run_with_iobinding(binding)
    assert x.numpy().tolist() == [3, 30]


@pytest.mark.parametrize("library", [fusec.onnx, onnxruntime])
def test_values_of_either_library(library, normal):
    session, value = (
        InferenceSession(DOUBLE),
        library.OrtValue.ortvalue_from_numpy(x := normal(3, 2)),
    )
    assert_close(session.run(["z"], {"x": value})[0], -x, 0)
    (y,) = session.run_with_ort_values(["y"], {"x": value})
    for query in ("shape", "data_type", "element_type", "device_name", "tensor_size_in_bytes"):
        assert getattr(y, query)() == getattr(value, query)()
    assert_close(np.asarray(y), 2 * x, 0)
    y.update_inplace(value)
    assert_close(y.numpy(), x, 0)


def test_mistakes_are_named(normal):
    session = InferenceSession(DOUBLE)
    binding, short = session.io_binding(), OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32)
    binding.bind_cpu_input("x", normal(3, 2))
    for mistake, message in [
        (lambda: session.run_with_iobinding(binding), "no output is bound"),
        (lambda: binding.bind_cpu_input("w", short), "there is no input 'w'"),
        (lambda: binding.bind_output("x"), "there is no output 'x'"),
        (lambda: binding.bind_input("x", "cuda", 0, np.float32, [3, 2], 64), "only the CPU's"),
        (lambda: binding.bind_input("x", "cpu", 0, np.float32, [3, 2], 0), "cannot be null"),
        (lambda: InferenceSession(DOUBLE).run_with_iobinding(binding), "this session's"),
        (lambda: short.update_inplace(normal(3, 2)), r"cannot be updated from float32\[3, 2\]"),
    ]:
        with pytest.raises(fusec.FusecError, match=message):
            mistake()
    binding.bind_ortvalue_output("y", short)
    with pytest.raises(fusec.FusecError, match=r"'y' is float32\[3, 2\], but its buffer is"):
        session.run_with_iobinding(binding)


def test_an_empty_cache_takes_no_import_and_one_program(normal, monkeypatch):
    source = model("""g (float[2, p, 3] past, float[2, n, 3] x) => (float[2, ?, 3] present, float y) {
        present = Concat<axis = 1>(past, x)
        y = ReduceMax<keepdims = 0>(present)
    }""")
    programs = record(monkeypatch, Program, "__init__")
    sizes = [(0, 4), (0, 7), (2, 1), (0, 1), (5, 2)]
    calls = [{"past": normal(2, p, 3), "x": normal(2, n, 3)} for p, n in sizes]
    session = check(source, *calls)
    assert (session._variants, len(programs)) == ([session.general], 2)
    check(source, calls[0], target="numba")


def test_an_empty_input_that_is_not_only_joined_is_imported_again(normal):
    source = model("""g (float[p] past, float[n] x) => (float[?] present, float y) {
        present = Concat<axis = 0>(past, x)
        y = ReduceMax<keepdims = 0>(past)
    }""")
    assert len(check(source, {"past": normal(0), "x": normal(3)})._variants) == 2


@pytest.mark.parametrize("target", ["cpu", "numba"])
def test_a_cache_that_grows_is_stored_once_and_row_major(target, normal):
    source = model("""g (float[3, p, 8] past, float[n, 3, 8] x)
    => (float[3, ?, 8] present, float[3, ?, ?] y) {
        new = Transpose<perm = [1, 0, 2]>(x)
        present = Concat<axis = 1>(past, new)
        keys = Transpose<perm = [0, 2, 1]>(present)
        y = MatMul(new, keys)
    }""")
    feeds = {"past": normal(3, 2, 8), "x": normal(40, 3, 8)}
    report = check(source, feeds, target=target).explain(feeds)
    copies = sum(kernel.ops.count("graph.copy") for kernel in report.kernels)
    assert copies == (target == "numba")  # There, y is copied.


def test_a_buffer_of_the_wrong_shape_stops_an_update_in_place():
    text = "g (float[n] a) => (float[n] c, float[n] d) { c = Neg(a) d = Abs(a) }"
    session, a = InferenceSession(model(text)), np.ones(4, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_ortvalue_output("c", OrtValue.ortvalue_from_numpy(a))
    binding.bind_ortvalue_output("d", OrtValue.ortvalue_from_shape_and_type([4], np.float32))
    session.run_with_iobinding(binding)
    binding.bind_ortvalue_output("d", OrtValue.ortvalue_from_shape_and_type([3], np.float32))
    with pytest.raises(fusec.FusecError, match="the output 'd' is"):
        session.run_with_iobinding(binding)
    assert (a == -1).all()
