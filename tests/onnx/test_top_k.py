"""`TopK` at lengths and counts that are known only as the model runs."""

import numpy as np
import pytest
from onnx_models import check_one_variant, model

import fusec

LENGTHS = (0, 1, 2, 3, 31, 32, 33, 127, 128, 129, 255, 256, 257, 1023, 1024, 1025, 4099)


def tied(normal, shape, dtype):
    """Returns an array with many ties, the type's extremes and, for floats, NaN and both zeros."""
    x = np.rint(normal(*shape) * 9)
    if np.dtype(dtype).kind == "f":
        x, special = x.astype(dtype), [np.nan, np.inf, -np.inf, -0.0, -np.nan]
    else:
        x, special = x.astype(np.int64).astype(dtype), [np.iinfo(dtype).max, np.iinfo(dtype).min]
    for at, value in enumerate(special):
        x.flat[at * 2 :: 23] = value
    return x


def assert_best(results, x, k, axis, largest):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    at = np.argsort(-ranks if largest else ranks, axis, "stable").take(np.arange(k), axis)
    np.testing.assert_array_equal(results[1], at, strict=True)
    np.testing.assert_array_equal(results[0], np.take_along_axis(x, at, axis), strict=True)


@pytest.mark.parametrize(
    ("name", "dtype", "axis", "largest"),
    [
        ("float", np.float32, 1, 1),
        ("double", np.float64, 0, 0),
        ("uint32", np.uint32, 0, 1),
        ("uint64", np.uint64, 1, 1),
    ],
)
def test_any_k_of_any_length(normal, name, dtype, axis, largest):
    source = model(
        f"""g ({name}[a, b] x, int64[2] ends, int64[1] k) => ({name}[] best, int64[] at) {{
            part = Slice(x, starts, ends)
            best, at = TopK<axis = {axis}, largest = {largest}>(part, k)
        }}""",
        starts=[0, 0],
    )
    session = fusec.onnx.InferenceSession(source)
    x = np.moveaxis(tied(normal, (3, LENGTHS[-1]), dtype), 1, axis).copy()
    for length in LENGTHS:
        for k in {min(each, length) for each in (0, 1, 2, 17, length // 17, length // 2, length)}:
            for rows in (0, 3):
                ends = np.array((rows, length) if axis else (length, rows))
                results = session.run(None, {"x": x, "ends": ends, "k": np.array([k])})
                assert_best(results, x[: ends[0], : ends[1]], k, axis, largest)
    with pytest.raises(fusec.FusecError, match=r"TopK node.*k is more than the length"):
        session.run(None, {"x": x, "ends": np.array([2, 2]), "k": np.array([3])})


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("int8", np.int8)])
def test_a_whole_sort_can_be_compiled_for_every_length(normal, tmp_path, name, dtype):
    source = model(f"""g ({name}[2, n, 3] x) => ({name}[] best, int64[] at) {{
        k = Shape<start = 1, end = 2>(x)
        best, at = TopK<axis = 1, largest = 0>(x, k)
    }}""")
    (path := tmp_path / "sort.onnx").write_bytes(source)
    function = fusec.compile(path)
    for length in LENGTHS[1:]:
        x = tied(normal, (2, length, 3), dtype)
        assert_best(function(x), x, length, 1, False)
    assert_best(function.reference(x), x, length, 1, False)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.uint8, np.int64])
def test_keys_are_ordered_at_either_end_of_the_type(normal, dtype):
    """The reference evaluator runs the decomposition, so that no type needs a compile."""
    name = f"{np.dtype(dtype).kind.replace('u', 'ui')}{8 * np.dtype(dtype).itemsize}"
    function = fusec.compile(f"""func.func @main(%x: tensor<3x?x{name}, #graph.dims<N>>)
        -> (tensor<3x150x{name}>, tensor<3x150xi64>) {{
      %best, %at = graph.top_k %x {{k = 150}}
      func.return %best, %at : tensor<3x150x{name}>, tensor<3x150xi64>
    }}""")
    for length in (150, 151, 3003):
        x = tied(normal, (3, length), dtype)
        x[1], x[2] = np.nanmin(x), np.nanmax(x)
        assert_best(function.reference(x), x, 150, 1, True)


@pytest.mark.parametrize("k", [5, 200])
def test_a_known_k_of_a_dynamic_axis(normal, k):
    text = "g (float[rows, n] x) => (float[] best, int64[] at) { best, at = TopK(x, k) }"
    calls = ({"x": np.rint(normal(2, n) * 9)} for n in (k, k + 1, 4 * k, 4 * k + 1, 50_001))
    session = check_one_variant(model(text, k=[k]), *calls)
    with pytest.raises(fusec.FusecError, match="k is more than the length"):
        session.run(None, {"x": normal(2, k - 1)})


def test_nucleus_sampling(normal):
    text = """g (float[n] x) => (float[] best, int64[] at) {
        p = Softmax(x)
        n = Shape(x)
        sorted, order = TopK(p, n)
        total = CumSum(sorted, zero)
        is_kept = Less(total, mass)
        ones = Cast<to = 7>(is_kept)
        k = ReduceSum(ones)
        best, at = TopK(x, k)
    }"""
    source = model(text, zero=np.int64(0), mass=np.float32(0.8))
    check_one_variant(source, *({"x": normal(n)} for n in (30, 1, 600)))


@pytest.mark.parametrize("options", [{}, {"placement": {"top_k": "unfused"}}, {"target": "numba"}])
def test_the_op_takes_a_symbolic_length(normal, options):
    text = """func.func @main(%x: tensor<2x?xf32, #graph.dims<N>>)
        -> (tensor<2x3xf32>, tensor<2x3xi64>) {
      %best, %at = graph.top_k %x {k = 3}
      func.return %best, %at : tensor<2x3xf32>, tensor<2x3xi64>
    }"""
    function = fusec.compile(text, **options)
    for length in (3, 1001):
        x = tied(normal, (2, length), np.float32)
        assert_best(function(x), x, 3, 1, True)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("int64", np.int64)])
def test_many_short_rows(normal, name, dtype):
    text = f"""g ({name}[a, 3, n] x, int64[1] k) => ({name}[] best, int64[] at) {{
        best, at = TopK(x, k)
    }}"""
    session = fusec.onnx.InferenceSession(model(text))
    for rows, length in [(3, 1), (30, 7), (3, 256), (3, 257)]:
        x = tied(normal, (rows, 3, length), dtype)
        for k in (0, 1, length // 2, length):
            assert_best(session.run(None, {"x": x, "k": np.array([k])}), x, k, 2, True)
