"""One plan serves every size: its arithmetic, its guards, and the memory of its loops."""

import ctypes
import gc
import sys
import tracemalloc

import numpy as np
import pytest
from guard_pages import guarded_buffers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same, record

import fusec
from fusec import recycling
from fusec.dialects.dtypes import I64
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.dialects.index import evaluate, floordiv, maximum, minimum, variable
from fusec.dialects.tensors import Spec
from fusec.programs import cpu, cpu_dispatch
from fusec.runtime.cpu import entry, plan
from fusec.runtime.cpu.ir_builder import Code
from fusec.runtime.cpu.spans import any_written_span_meets
from fusec.targets.cpu.engine import function_address


def python_calls(function, *arguments):
    """Returns the names of the Python functions that a call runs."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return names


def test_a_new_size_runs_the_same_python_as_a_known_one(normal, monkeypatch):
    jitted = fusec.jit(lambda x: (x - x.mean(0)).max(1))
    jitted(normal(300, 4))
    planned, known = (
        record(monkeypatch, cpu_dispatch, "plan_for"),
        python_calls(jitted, normal(300, 4)),
    )
    for n in range(301, 360):
        x = normal(n, 4)
        assert python_calls(jitted, x) == known
        assert_close(jitted(x), (x - x.mean(0, np.float64)).max(1))
    assert not planned


def test_a_new_size_through_torch_is_not_planned(monkeypatch):
    import torch

    compiled = torch.compile(lambda x: (x.t() * 2).softmax(0), backend="fusec", dynamic=True)
    compiled(torch.ones(40, 30))
    planned = record(monkeypatch, cpu_dispatch, "plan_for")
    for rows in (41, 1000, 50_000):
        x = torch.randn(rows, 30)
        torch.testing.assert_close(compiled(x), (x.t() * 2).softmax(0))
    assert not planned


def test_a_trace_is_used_only_for_the_sizes_that_it_assumed():
    def function(x, y):
        return x.sum() * (2 if len(x) > 300 else 3) + (len(x) == len(y))

    jitted = fusec.jit(function)
    for n, m in [(400, 250), (299, 250), (301, 301), (300, 200), (500, 499), (250, 250)]:
        assert jitted(np.ones(n), np.ones(m)) == function(np.ones(n), np.ones(m))


INCREMENT = """
!t = tensor<?x?xi64, #graph.dims<N, M>>
func.func @main(%x: !t) -> !t {
  %y = graph.add %x, %x
  graph.assign %x, %y
  func.return %y : !t
}"""


def test_a_plan_is_used_only_for_the_layouts_that_it_was_made_for(monkeypatch):
    double, planned = fusec.compile(INCREMENT), record(monkeypatch, cpu_dispatch, "plan_for")
    views = [np.s_[:, :], np.s_[:, 1:], np.s_[::-1, ::2], np.s_[::3, ::7], np.s_[:1, ::5]]
    for rows, columns in [(9, 21), (30, 15), (12, 43)]:
        for view in views:
            x = np.arange(rows * columns).reshape(rows, columns)
            expected = x.copy()
            expected[view] *= 2
            assert_same((double(x[view]), x), (expected[view], expected))
    assert len(planned) == len(views)
    with pytest.raises(fusec.FusecError, match="read-only"):
        double(np.broadcast_to(x, x.shape))
    # These strides are those of the second view, with a negative gap.
    windows = np.lib.stride_tricks.sliding_window_view(np.ones(12, int), 4, writeable=True)[::2]
    assert double.run_planned(windows) is None


N, M = variable("N"), variable("M")
FORMULAS = st.recursive(
    st.sampled_from([N, M, -7, -1, 2, 3, 64]),
    lambda inner: st.builds(
        lambda function, a, b: function(a, b),
        st.sampled_from([lambda a, b: a * b, lambda a, b: a - b, floordiv, minimum, maximum]),
        inner,
        inner,
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(FORMULAS, st.integers(0, 99), st.integers(0, 99))
def test_native_arithmetic_is_that_of_the_algebra(formula, n, m):
    """A filter holds for the formula's value, and for neither neighbour."""
    exact, x = evaluate(formula, {"N": n, "M": m}), np.empty((n, m), np.int64)
    for value in (exact - 1, exact, exact + 1):
        only = plan.filter_for([Spec((N, M), I64)], [formula - value, value - formula])
        assert (entry.runner([(only,)])(x) is not None) == (value == exact)


@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_native_spans_meet_where_their_pairs_do(count):
    def emit(module, symbol):
        code = Code(module, symbol, 2)
        code.return_(any_written_span_meets(code, *code.arguments))

    native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(function_address("test of spans", emit))
    random, answers = np.random.default_rng(0), set()
    for _ in range(300):
        starts = random.integers(0, 3 * count**2, count)
        ends, is_written = starts + random.integers(1, 6, count), random.integers(0, 2, count)
        meet = (starts[:, None] < ends) & (starts < ends[:, None]) & ~np.eye(count, dtype=bool)
        spans = np.stack([starts, ends * 2 + is_written], 1)
        answers.add(expected := meet[is_written == 1].any())
        assert native(spans.ctypes.data, count) == expected
    assert answers == {False, count > 1}


def test_a_formula_that_overflows_on_the_way_still_gives_its_value():
    cut = fusec.compile("""
    func.func @main(%x: tensor<?xf32, #graph.dims<N>>) -> tensor<f32> {
      %head = graph.slice %x {start = [0], size = [min(3, N*N*N*N*N*N*N*N)]}
      %total = graph.sum %head
      func.return %total : tensor<f32>
    }""")
    assert [cut(np.ones(n, "f4")) for n in (5, 1000, 6)] == [3, 3, 3]


SQUARE = """
func.func @main(%k: tensor<i64>) -> (tensor<f32>, tensor<?xf32, #graph.dims<_n>>) {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  %row = graph.iota : tensor<?xf32, #graph.dims<_n>>
  %ones = graph.fill {value = 1.0} : tensor<?x?x?xf32, #graph.dims<_n, _n, _n>>
  %kept = graph.barrier %ones
  %total = graph.sum %kept
  func.return %total, %row : tensor<f32>, tensor<?xf32, #graph.dims<_n>>
}"""


@pytest.mark.parametrize("n", [30_000, 100_000, 1 << 22, 1 << 32, (1 << 63) - 1])
def test_an_absurd_size_from_data_is_an_error(n):
    function = fusec.compile(SQUARE)
    with pytest.raises(fusec.FusecError, match=rf"<string>:\d+:\d+: .* (too large|past).*_n = {n}"):
        function(n)
    for n in (0, 3):
        assert_same(function(n), (np.array(n**3, "f4"), np.arange(n, dtype="f4")))


ROTATING = """
!t = tensor<?xf32, #graph.dims<N>>
func.func @main(%x: !t, %y: !t, %k: tensor<i64>) -> (!t, !t) {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %count = graph.item %k : i64
  %p, %q = scf.for %i = %zero to %count step %one iter_args(%a = %x, %b = %y) -> (!t, !t) : i64 {
    %least = graph.min %b
    %c = graph.sub %a, %least
    scf.yield %b, %c : !t, !t
  }
  func.return %p, %q : !t, !t
}"""


def rotated(a, b, steps):
    for _ in range(steps):
        a, b = b, a - b.min()
    return a, b


@pytest.mark.parametrize("length", [5, 20_000])
def test_the_steps_of_a_loop_take_turns_with_a_few_blocks(length, monkeypatch):
    monkeypatch.setattr(recycling, "SMALLEST_RECYCLED", 0)
    function, x = fusec.compile(ROTATING), np.arange(length, dtype="f4")
    leases, counts = record(monkeypatch, recycling, "lease"), []
    for steps in (4, 601):
        leases.clear()
        assert_same(function(x, x[::-1].copy(), steps), rotated(x, x[::-1], steps))
        counts.append(len(leases))
    assert counts[0] == counts[1]


def test_small_temporaries_serve_the_next_call_and_large_ones_do_not(normal, monkeypatch):
    jitted = fusec.jit(lambda x: fusec.barrier(x * 2).max())
    leases = record(monkeypatch, recycling, "lease")
    for length, expected in (30_000, 0), (300_000, 1):
        jitted(normal(length))
        leases.clear()
        x = normal(length)
        assert (jitted(x), len(leases)) == (2 * x.max(), expected)


GROWING = """
func.func @main(%x: tensor<1024xf32>, %k: tensor<i64>) -> tensor<?xf32, #graph.dims<_m>> {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %count = graph.item %k : i64
  %none = graph.slice %x {start = [0], size = [0]}
  %first = graph.forget_shape %none : tensor<?xf32>
  %last = scf.for %i = %zero to %count step %one iter_args(%s = %first) -> (tensor<?xf32>) : i64 {
    %so_far = graph.bind_shape %s : tensor<?xf32, #graph.dims<_a>>
    %longer = graph.concat %so_far, %x
    %next = graph.call_host %longer {callee = "step"} : tensor<?xf32>
    scf.yield %next : tensor<?xf32>
  }
  %y = graph.bind_shape %last : tensor<?xf32, #graph.dims<_m>>
  func.return %y : tensor<?xf32, #graph.dims<_m>>
}"""


def test_a_tensor_that_grows_leaves_nothing_behind(monkeypatch):
    monkeypatch.setitem(HOST_FUNCTIONS, "step", lambda x: x)
    monkeypatch.setattr(recycling, "lease", lambda size: np.empty(size, np.uint8))
    function, x = fusec.compile(GROWING), np.arange(1024, dtype="f4")
    assert [len(function(x, steps)) for steps in (0, 300)] == [0, 300 * 1024]
    tracemalloc.start()
    result = function(x, 300)
    now, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_same(result, np.tile(x, 300))
    assert now < 1.1 * result.nbytes and peak < 10 * result.nbytes


def test_an_error_in_a_step_frees_all_that_the_call_took(monkeypatch):
    def step(x):
        if len(x) > 50_000:
            raise KeyError(len(x))
        return x

    monkeypatch.setitem(HOST_FUNCTIONS, "step", step)
    monkeypatch.setattr(recycling, "lease", lambda size: np.empty(size, np.uint8))
    function, x = fusec.compile(GROWING), np.ones(1024, "f4")
    function(x, 1)
    tracemalloc.start()
    with pytest.raises(KeyError):
        function(x, 100)
    gc.collect()
    left, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert left < 50_000


@pytest.mark.parametrize("at_end", [False, True])
def test_a_loop_stays_inside_its_memory(at_end, monkeypatch):
    monkeypatch.setitem(HOST_FUNCTIONS, "step", lambda x: x[:-3])
    function, x = fusec.compile(GROWING), np.ones(1024, "f4")
    with guarded_buffers(function, at_end):
        assert [function(x, steps).sum() for steps in (0, 1, 3)] == [0, 1021, 3063]


def test_a_program_with_control_flow_is_stored(monkeypatch):
    monkeypatch.setitem(HOST_FUNCTIONS, "step", np.negative)
    x = np.ones(1024, "f4")
    expected, lowered = fusec.compile(GROWING)(x, 3), record(monkeypatch, cpu, "lower")
    assert_same(fusec.compile(GROWING)(x, 3), expected)
    assert not lowered


def test_the_library_multiplies_sizes_from_data(normal):
    product = fusec.compile(
        """
    func.func @main(%a: tensor<9x9xf32>, %k: tensor<i64>, %l: tensor<i64>)
        -> tensor<?x9xf32, #graph.dims<_m>> {
      %m = graph.item %k : i64
      graph.bind %m {size = _m}
      %d = graph.item %l : i64
      graph.bind %d {size = _d}
      %left = graph.slice %a {start = [0, 0], size = [_m, _d]}
      %right = graph.slice %a {start = [0, 0], size = [_d, 9]}
      %c = graph.matmul %left, %right
      func.return %c : tensor<?x9xf32, #graph.dims<_m>>
    }""",
        placement={"matmul": "library"},
    )
    a = normal(9, 9)
    for m, d in [(5, 4), (1, 9), (9, 1), (0, 3), (3, 0), (0, 0)]:
        assert_close(product(a, m, d), a[:m, :d].astype("f8") @ a[:d])
