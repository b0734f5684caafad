"""Matrix products on BLAS and on cuBLAS."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import cython_blas
from support import assert_close, assert_same, lowered, run_python, widened

import fusec
from fusec.runtime.cpu import blas

ON_LIBRARY = {"matmul": "library"}


def check(function, *arguments, launches=0, tolerance=2e-6):
    """`launches` counts the kernels beside the library's, such as copies."""
    jitted = fusec.jit(function, placement=ON_LIBRARY)
    actual = jitted(*arguments)
    assert actual.dtype == arguments[0].dtype
    assert_close(actual, function(*map(widened, arguments)), tolerance)
    assert launches is None or lowered(jitted, *arguments)[0] == launches


@pytest.mark.parametrize(
    ("left", "right"),
    [
        *(((37, 21), (21, 130)), ((1, 9), (9, 5)), ((9, 1), (1, 5)), ((5, 9), (9, 1))),
        *(((9,), (9,)), ((9,), (4, 9, 5)), ((5, 9), (9,)), ((1, 1), (1, 1))),
        *(((3, 5, 7), (7, 4)), ((5, 7), (3, 7, 4)), ((3, 1, 7), (7, 4)), ((3, 5, 7), (3, 7, 4))),
        *(((2, 1, 5, 7), (3, 7, 4)), ((2, 3, 5, 7), (2, 1, 7, 4)), ((2, 1, 3, 5, 7), (4, 1, 7, 2))),
        *(((0, 3), (3, 4)), ((2, 3), (3, 0)), ((2, 0), (0, 4)), ((0, 2, 3), (3, 4))),
    ],
)
def test_shapes(target, normal, left, right):
    check(np.matmul, normal(*left), normal(*right))
    check(np.matmul, *(normal(*s, dtype=np.float64) for s in (left, right)), tolerance=1e-14)


IN_PLACE = {
    "transposed": lambda x: x[0].T @ x[1, :, :6],
    "both transposed": lambda x: x[0, :6].T @ x[1, :, :6].T,
    "every other row": lambda x: x[0, 1::2, 3:9] @ x[1, 2:8],
    "strided vector": lambda x: x[0, ::2, 3] @ x[1, :6],
    "reversed batch": lambda x: x[::-1] @ x[:, :10, 2:7],
    "batch inside": lambda x: x.transpose(1, 0, 2) @ x[0].T,
    "broadcast batch": lambda x: np.broadcast_to(x[0], (3, 12, 10)) @ x[1].T,
    "heads": lambda x: (q := x.reshape(4, 12, 2, 5).swapaxes(1, 2)) @ q.swapaxes(2, 3),
    "reshaped result": lambda x: (x.reshape(48, 10) @ x[0].T).reshape(4, 12, 3, 4),
}
COPIED = {
    "no unit stride": lambda x: x[0, :, ::2] @ x[1, :5],
    "reversed rows": lambda x: x[0, ::-1] @ x[1].T,
    "broadcast row": lambda x: np.broadcast_to(x[0, 0], (3, 10)) @ x[1].T,
    "no strides at all": lambda x: x[0].T.reshape(12, 10) @ x[1].T,
    "windows": lambda x: sliding_window_view(x[0, 0], 4) @ x[1, :4],
    "filled": lambda x: np.ones((3, 12), np.float32) @ x[1],
}


@pytest.mark.parametrize("name", [*IN_PLACE, *COPIED])
def test_views_are_copied_only_where_blas_cannot_read_them(target, normal, name):
    check((IN_PLACE | COPIED)[name], normal(4, 12, 10), launches=int(name in COPIED))


SYMBOLIC = """
func.func @main(%a: tensor<?x?xf32, #graph.dims<M, K>>, %b: tensor<?x?xf32, #graph.dims<K, N>>)
    -> tensor<?x?xf32, #graph.dims<M, N>> {
  %c = graph.matmul %a, %b attributes {placement = "library"}
  func.return %c : tensor<?x?xf32, #graph.dims<M, N>>
}
"""


def test_symbolic_sizes_and_any_strides(target, normal):
    product = fusec.compile(SYMBOLIC)
    layouts = [
        normal,
        lambda m, n: normal(n, m).T,
        lambda m, n: normal(m + 1, n + 3)[1:, 2:-1],
        lambda m, n: normal(m, 2 * n)[::-1, ::2],
        lambda m, n: sliding_window_view(normal(m + n + 1), n + 1)[:m, :n],
        lambda m, n: sliding_window_view(normal(6 * n + m + 1), m + 1)[::6][:n, :m].T,
        lambda m, n: sliding_window_view(normal(6 * m + n + 1), n + 1)[::6][:m, :n],
    ]
    for m, k, n in [(11, 9, 8), (1, 7, 3), (4, 1, 1), (3, 0, 2), (0, 2, 2), (20, 33, 17)]:
        for layout in layouts:
            for a, b in ((layout(m, k), normal(k, n)), (normal(m, k), layout(k, n))):
                assert_close(product(a, b), widened(a) @ widened(b))


def test_kernels_on_either_side(target, normal):
    def layer(x, w, bias):
        hidden = np.maximum(np.tanh(x) @ w + bias, 0)
        x += hidden @ w.T
        return hidden

    arguments = normal(3, 20, 24), normal(24, 16), normal(16)
    wide = [*map(widened, arguments)]
    assert_close(fusec.jit(layer, placement=ON_LIBRARY)(*arguments), layer(*wide))
    assert_close(arguments[0], wide[0])


def test_a_scalar_as_a_matrix(target, normal):
    check(lambda x, s: s.reshape(1, 1) @ x, normal(1, 5), normal(), launches=1)


def test_special_values(target):
    a = np.float32([[np.inf, 1], [0, np.nan], [1, 2]])
    b = np.float32([[0, 1, -1], [1, 0, 0]])
    np.testing.assert_array_equal(fusec.jit(np.matmul, placement=ON_LIBRARY)(a, b), a @ b)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_cublas_adds_narrow_floats_in_float32(gpu, dtype):
    ones = np.ones((2, 4096), dtype)
    text = "f16" if dtype is np.float16 else "bf16"
    product = fusec.compile(SYMBOLIC.replace("f32", text))
    assert_same(product(ones, ones.T), np.full((2, 2), 4096, dtype))


def test_cublas_does_not_round_to_tf32(gpu):
    a = np.eye(64, dtype=np.float32) * np.float32(1 + 2**-20)
    assert_same(fusec.jit(np.matmul)(a, np.eye(64, dtype=np.float32)), a)


def test_the_simulator_multiplies(simulator, normal):
    check(IN_PLACE["heads"], normal(4, 12, 10))


def test_blocks_cover_odd_sizes(normal):
    check(lambda a, b: a.T @ b, normal(70, 1101), normal(70, 777))
    check(lambda a, b: a @ b.swapaxes(1, 2), normal(2, 301, 90), normal(2, 259, 90))
    for matrix in (normal(1101, 1003), normal(1003, 1101).T):
        check(lambda a, b: a[::2] @ b, normal(2202), matrix)
        check(np.matmul, matrix, normal(1003))


def test_the_bits_do_not_depend_on_any_thread_count():
    script = """
        import hashlib
        a, b = np.random.default_rng(0).standard_normal((2, 701, 701), np.float32)
        product = fusec.jit(np.matmul, placement={"matmul": "library"})(a, b)
        print(hashlib.sha256(product).hexdigest())
    """
    one = run_python(script, FUSEC_NUM_THREADS="1", OPENBLAS_NUM_THREADS="2")
    assert one == run_python(script, FUSEC_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1")


def test_concurrent_calls_leave_scipy_its_threads(normal):
    threads = ctypes.CDLL(cython_blas.__file__).scipy_openblas_get_num_threads
    before, a = threads(), normal(300, 300)
    product = fusec.jit(np.matmul, placement=ON_LIBRARY)
    expected = product(a, a)
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: product(a, a), range(40)):
            assert_same(result, expected)
    assert threads() == before


def test_after_a_fork():
    script = """
        import os
        a, product = np.ones((400, 400)), fusec.jit(np.matmul, placement={"matmul": "library"})
        product(a, a)
        if os.fork() == 0:
            os._exit(int((product(a, a) != 400).any()))
        print(os.wait()[1], product(a, a).min())
    """
    assert run_python(script).split() == ["0", "400.0"]


def test_a_blas_that_keeps_its_threads(normal, monkeypatch):
    other = blas._load()._replace(thread_limit=0)
    monkeypatch.setattr(blas, "_load", lambda: other)
    check(np.matmul, normal(2, 300, 200), normal(2, 200, 250))


def test_a_stride_beyond_blas_s_integers(tmp_path):
    wide = np.memmap(tmp_path / "sparse", np.float32, "w+", shape=(2, (1 << 31) + 2))
    with pytest.raises(fusec.FusecError, match=r"<string>:4:3: BLAS takes no size or stride"):
        fusec.compile(SYMBOLIC)(wide[:, :2], np.ones((2, 2), np.float32))


def test_without_scipy():
    script = """
        import sys
        sys.modules["scipy.linalg.cython_blas"] = None
        try:
            fusec.jit(np.matmul, placement={"matmul": "library"})(np.eye(3), np.eye(3))
        except fusec.FusecError as error:
            print(error)
    """
    assert "run: pip install scipy" in run_python(script)
