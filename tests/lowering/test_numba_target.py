"""The numba target keeps the rules of numerics, and needs none of the CPU target's machinery."""

import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from support import EXAMPLES, assert_close, assert_same, check_exact, record, run_python

import fusec
from fusec.cli import main, opt
from fusec.runtime.numba import executor

SPECIAL = [0.0, -0.0, 1 / 7, -2.5, 300.0, 1e-7, 1e-40, np.inf, -np.inf, np.nan]


def jit(function, **options):
    return fusec.jit(function, target="numba", **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_each_op_rounds_to_its_type(dtype):
    def function(x, y):
        return x * y + x - y, np.isinf(x * x), -x * y, np.where(x < y, x, y / x)

    x = np.array(SPECIAL, dtype)
    actual, expected = jit(function)(x[:, None], x), function(x[:, None], x)
    assert [each.dtype for each in actual] == [each.dtype for each in expected]
    assert_same(*(tuple(each.astype(np.float64) for each in x) for x in (actual, expected)))


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64])
def test_integers_wrap_and_never_trap(dtype):
    info = np.iinfo(dtype)
    x = np.array([info.min, info.max, 0, 3, -1], object) % 2**64
    x = x.astype(np.uint64).astype(dtype)
    check_exact(lambda a, b: (a + b > a, a * b, a // b, a % b), x[:, None], x, target="numba")


def test_math_functions_have_the_bits_of_the_vector_code(normal):
    def function(x):
        return np.exp(x), np.sin(x * 1e9), np.fmod(x * 1e9, 3)

    x = np.concatenate([normal(500) * 20, np.array(SPECIAL, np.float32)])
    assert_same(jit(function)(x), fusec.jit(function)(x))


def test_long_sums_are_accurate():
    x = np.broadcast_to(np.float32(0.1), (1 << 22, 2))
    for got in jit(lambda x: (x.mean(), x.mean(0), np.cumsum(x[:, 0])[-1] / len(x)))(x):
        assert np.all(got == np.float32(0.1))
    assert jit(np.sum)(np.array([1e16, *[1.0] * 1000, -1e16])) == 1000


def test_a_gather_is_checked_before_any_write(normal):
    @jit
    def update(x, table, positions):
        x += table[positions]

    x, table = np.zeros(2, np.float32), normal(5)
    with pytest.raises(IndexError):
        update(x, table, np.array([1, 5]))
    assert not x.any()
    update(x, table, np.array([1, -5]))
    assert_same(x, table[[1, 0]])


def test_any_strides_and_empty_tensors(normal):
    def function(x):
        return x - x.sum(1, keepdims=True), x.sum(0)

    jitted, x = jit(function), np.rint(normal(6, 8) * 9) + 0
    for each in (x[::-1, ::-3], x.T, x[:0], x.astype(">f4")):
        assert_close(jitted(each), function(each), 0)


def test_overlapping_arguments_see_the_old_values():
    text = """func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) {
      %sum = graph.add %x, %y
      graph.assign %x, %sum
      func.return }"""
    x = np.arange(4, dtype=np.float32)
    fusec.compile(text, "numba")(x, x[::-1])
    assert_same(x, np.full(4, 3, np.float32))


def test_products_run_natively_or_on_numpy(normal):
    a, b = normal(2, 9, 33)[:, 1:], normal(16, 33).T
    for placement in ("native", "library"):
        function = jit(lambda a, b: np.maximum(a @ b, 0), placement={"matmul": placement})
        assert_close(function(a, b), np.maximum(a.astype(float) @ b, 0))


def test_threads_change_no_bit_and_calls_may_overlap(normal, monkeypatch):
    function, x = jit(lambda x: (x * x).sum(1)), normal(37, 100)
    alone = function(x)
    monkeypatch.setattr(executor, "WORK_PER_RANGE", 1000)
    monkeypatch.setattr(executor, "thread_count", lambda: 3)
    shared = record(monkeypatch, executor, "_share")
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(function, [x] * 8):
            assert_same(result, alone)
    assert len(shared) == 8


def test_ctrl_c_waits_from_the_first_write_to_the_last(monkeypatch):
    text = """func.func @main(%x: tensor<4xf32>, %y: tensor<4xf32>) {
      %negated = graph.neg %x
      %barrier = graph.barrier %negated
      %total = graph.sum %barrier {keepdims = true}
      %sum = graph.add %y, %total
      graph.assign %x, %negated
      graph.assign %y, %sum
      func.return }"""
    x, y = np.ones((2, 4), np.float32)
    launch = executor.NumbaExecutor.launch

    def interrupted(self, op):
        launch(self, op)
        if x[0] != 1 or y[0] != 1:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(executor.NumbaExecutor, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fusec.compile(text, "numba")(x, y)
    assert (x[0], y[0]) == (-1, -3)


def test_ctrl_c_ends_a_loop_and_leaves_its_argument_unchanged(monkeypatch):
    text = """!t = tensor<4xf32>
    func.func @main(%x: !t) {
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %many = arith.constant 1000 : index
      %y = scf.for %i = %zero to %many step %one iter_args(%s = %x) -> (!t) {
        %next = graph.add %s, %s
        scf.yield %next : !t
      }
      graph.assign %x, %y
      func.return }"""
    x, launch, launches = np.ones(4, np.float32), executor.NumbaExecutor.launch, []

    def interrupted(self, op):
        launches.append(launch(self, op))
        if len(launches) == 5:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(executor.NumbaExecutor, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fusec.compile(text, "numba")(x)
    assert (len(launches), x[0]) == (5, 1)


def test_a_later_process_compiles_nothing_and_needs_no_native_runtime(tmp_path):
    source = """
        import numba
        from fusec.targets.cpu import description, engine, linker
        description.host = engine.request = engine.function_address = linker.link = None
        jitted, njit = [], numba.njit
        numba.njit = lambda *given, **options: jitted.append(1) or njit(*given, **options)
        function = fusec.jit(lambda x: np.exp(x).sum(0), target="numba")
        print(function(np.zeros((3, 9), np.float32))[8], bool(jitted))
    """
    runs = [run_python(source, FUSEC_CACHE_DIR=str(tmp_path)).split() for _ in range(2)]
    assert runs == [["3.0", "True"], ["3.0", "False"]]


def test_names_in_the_ir_never_reach_the_source(tmp_path, capsys):
    (path := tmp_path / "kernel.mlir").write_text("""
    loop.kernel @"\\nimport os"(%import: memref<?xf32>) {sizes = [exec], grid = [[eval, exec]]} do {
      %os = loop.load %import[eval + exec] : f32
      loop.store %os, %import[eval]
    }""")
    with pytest.raises(SystemExit, match="0"):
        opt.main([str(path), "-t", "numba"])
    comment, code = capsys.readouterr().out.split("\n", 1)
    assert comment == "# '\\nimport os'"
    assert not any(name in code for name in ("import", "os", "exec", "eval"))


def test_the_run_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main.main(["run", str(EXAMPLES / "fill_mul_scale.mlir"), "--target", "numba", "--check"])
    assert "check passed" in capsys.readouterr().out


def test_an_onnx_session(normal):
    parser = pytest.importorskip("onnx.parser")
    from fusec.onnx import InferenceSession

    model = parser.parse_model("""<ir_version: 9, opset_import: ["": 20]>
    g (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
      p = MatMul(x, w)
      y = Relu(p)
    }""")
    session, x = InferenceSession(model, target="numba"), normal(5, 2)
    assert_close(session.run(None, {"x": x})[0], np.maximum(x @ [[1, 2], [3, 4]], 0))
    assert session.get_providers() == ["CPUExecutionProvider"]
