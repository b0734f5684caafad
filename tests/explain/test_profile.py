"""A profile has every kernel that ran, with its work and its source. No test reads a real time."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx_models import model
from support import assert_close, assert_same, record

import fusec
from fusec import floor
from fusec.cli.main import main
from fusec.programs import cpu
from fusec.runtime import observing
from fusec.runtime.cpu.peak import multiply_adds_per_second

GROWING = """
func.func @main(%k: tensor<i64>) -> tensor<f32> {
  %one = arith.constant 1 : i64
  %count = graph.item %k : i64
  %start = graph.fill {value = 0} : tensor<f32>
  %y = scf.for %i = %one to %count step %one iter_args(%a = %start) -> (tensor<f32>) : i64 {
    graph.bind %i {size = _n}
    %row = graph.iota : tensor<?xf32, #graph.dims<_n>>
    %scaled = graph.add %row, %a
    %b = graph.sum %scaled
    scf.yield %b : tensor<f32>
  }
  func.return %y : tensor<f32>
}"""
LAYERS = """g (float[n, 32] x) => (float[n, 32] y) {
    [first] a = MatMul(x, u)
    [second] b = MatMul(a, v)
    [third] y = MatMul(b, w)
}"""


@pytest.fixture
def rates(monkeypatch):
    """A byte takes a second, a multiply-add two, and any other operation one."""
    monkeypatch.setattr(floor, "_seconds_per_byte", lambda *_: (1, 1, 1))
    monkeypatch.setattr(floor, "_seconds_per_operation", lambda _: 1)
    monkeypatch.setattr(floor, "_seconds_per_multiply_add", lambda _: 2)


def rectified(x, w):
    return np.maximum(x @ w, 0)


def double(x):
    return x + x


def profiled(function, *arguments, calls=1):
    with fusec.profile() as recorded:
        for _ in range(calls):
            function(*arguments)
    return recorded


@pytest.mark.parametrize(("dtype", "weight"), [("f4", 1), ("f8", 2)])
def test_a_product_s_row_has_its_sizes_its_line_and_the_floor_of_its_terms(rates, dtype, weight):
    jitted, x, w = fusec.jit(rectified), np.ones((50, 40), dtype), np.ones((40, 64), dtype)
    jitted(x, w)
    (row,) = (recorded := profiled(jitted, x, w, calls=3)).kernels
    assert (row.ops, row.calls) == (["graph.matmul", "graph.maximum"], 3)
    assert row.products == ["50 x 40 x 64"] and row.writes == [f"50x64xf{32 * weight}"]
    assert row.lines == [f"{__file__}:{rectified.__code__.co_firstlineno + 1}"]
    assert row.multiply_adds == 3 * 50 * 40 * 64 * weight
    assert (row.bytes_read, row.bytes_written) == (3 * (x.nbytes + w.nbytes), 3 * (x @ w).nbytes)
    assert (row.floor, row.bound) == (2 * row.multiply_adds, "arithmetic")
    assert 0 < row.seconds == sum(row.launch_seconds) < recorded.wall_seconds
    assert "kernel 0: graph.matmul, graph.maximum\n" in str(recorded)


@pytest.mark.parametrize("name", ["cpu", "numba", "cuda"])
def test_each_size_counts_with_its_own_work_on_any_target(rates, name, request, normal):
    if name == "cuda":
        request.getfixturevalue("simulator")
    jitted = fusec.jit(double, target=name)
    with fusec.profile() as recorded:
        for x in normal(5), normal(9), normal(9):
            assert_same(jitted(x), x + x)
    jitted(normal(5))
    (row,) = recorded.kernels
    assert (row.calls, row.size_count, row.target) == (3, 2, name)
    assert (row.floor, row.bound) == (8 * 23, "memory")


def test_a_loop_counts_each_step_at_the_size_that_it_binds(rates):
    rows = profiled(fusec.compile(GROWING, target="numba"), np.array(6)).kernels
    (row,) = (row for row in rows if "graph.sum" in row.ops)
    assert (row.calls, row.size_count, row.operations) == (5, 5, 2 * (1 + 2 + 3 + 4 + 5))
    assert row.within[0].startswith("the for loop")


def test_a_program_from_the_cache_has_the_same_rows(rates, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    lowerings, x = record(monkeypatch, cpu, "lower"), np.ones(7, "f4")
    (first,), (second,) = (profiled(fusec.jit(double), x).kernels for _ in range(2))
    assert len(lowerings) == 1
    assert (first.ops, first.lines, first.floor) == (second.ops, second.lines, second.floor)


def test_equal_layers_share_a_row_that_names_their_nodes(rates, normal, tmp_path):
    source = model(LAYERS, **{name: normal(32, 32) for name in "uvw"})
    (path := tmp_path / "m.onnx").write_bytes(source)
    with pytest.raises(SystemExit, match="0"):
        main(["optimize", str(path), "-o", str(tmp_path / "saved")])
    for each in source, tmp_path / "saved":
        run = fusec.onnx.InferenceSession(each).run
        rows = profiled(run, None, {"x": normal(20, 32)}).kernels
        nodes = sorted(node for row in rows for node in row.nodes)
        assert nodes == [f"MatMul node '{name}'" for name in ("first", "second", "third")]
        assert sum(row.multiply_adds for row in rows) == 3 * 20 * 32 * 32
        assert len(rows) < 3


def test_inputs_that_outgrow_a_cache_together_are_fetched_at_the_speed_of_memory(
    rates, monkeypatch
):
    @fusec.jit
    def chain(x, y):
        first = fusec.barrier(-x)
        second = fusec.barrier(first + y)
        return second * y

    monkeypatch.setattr(floor, "_seconds_per_byte", lambda n, _: (100 if n == 800 else 1, 1, 1))
    rows = profiled(chain, *np.ones((2, 100), "f4")).kernels
    floors = {row.ops[0]: row.floor for row in rows}
    assert floors == {"graph.neg": 400 * 100, "graph.add": 400 * 100, "graph.mul": 1200}


def test_threads_and_nested_profiles_lose_no_call(rates):
    jitted, x = fusec.jit(double), np.ones(100_000, "f4")
    with fusec.profile() as outer:
        jitted(x)
        with fusec.profile() as inner, ThreadPoolExecutor(4) as pool:
            list(pool.map(jitted, [x] * 200))
    assert [each.kernels[0].calls for each in (outer, inner)] == [201, 200]


def test_clearing_a_sum_is_a_row(rates):
    summed = fusec.jit(lambda x, at: fusec.nn.segment_sum(x, at, 1000))
    rows = profiled(summed, np.ones((3, 4), "f8"), np.arange(3)).kernels
    (row,) = (row for row in rows if row.ops == ["clear"])
    assert row.calls and row.bytes_written % (1000 * 4 * 8) == 0


def test_a_block_that_raises_stops_observing(rates):
    with pytest.raises(KeyError), fusec.profile() as recorded:
        raise KeyError
    fusec.jit(double)(np.ones(7, "f4"))
    assert str(recorded) == "No kernel ran." and observing.COUNT.value == 0


@pytest.mark.parametrize("failing", range(4))
def test_an_interrupted_observer_leaves_all_the_writes_or_none(failing):
    @fusec.jit
    def update(x, y):
        x += 1
        y[...] = x.mean()

    class Failing:
        left = failing

        def begin(self, *_):
            self.left -= 1
            if self.left < 0:
                raise KeyboardInterrupt

        end = begin

    update(*np.zeros((2, 100_000), "f4"))
    x, y = np.zeros((2, 100_000), "f4")
    with pytest.raises(KeyboardInterrupt), observing.here(Failing()):
        update(x, y)
    assert x[0] in (0, 1) and (x == x[0]).all() and (y == x[0]).all()


def test_measuring_the_floor_is_no_part_of_a_profile():
    jitted, x = fusec.jit(double), np.ones(7, "f4")
    floor._measure_bytes.cache_clear()
    with fusec.profile() as recorded:
        assert_close(jitted(x), x + x)
        assert recorded.kernels[0].floor > 0
    assert len(recorded.kernels) == 1
    assert multiply_adds_per_second(1) > 0


def test_the_table_is_sorted_by_the_time_lost_and_sums_what_it_leaves_out(rates):
    with fusec.profile() as recorded:
        for name, nbytes, seconds in ("fast", 90, 100), ("slow", 10, 50), ("small", 1, 2):
            summary = observing.Summary(ops=(name,), work=observing.Work(nbytes, 0, 0, 0))
            for _ in range(2):
                observing.end(observing.Site(summary, 0, "cpu"), {}, seconds)
    assert [row.ops for row in recorded.kernels] == [["slow"], ["fast"], ["small"]]
    lines = [" ".join(line.split()) for line in recorded.table(rows=1, steps=2).splitlines()]
    assert lines[1] == "40 s 50 s 10 s 20% 1 slow" and lines[-2] == "11 s 102 s 91 s 89% 2 2 more"
    assert lines[-1].startswith("51 s 152 s 101 s 66% 3 all")
