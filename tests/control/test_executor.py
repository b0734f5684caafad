"""Host programs on the other two targets: numba's, and the GPU's."""

import tracemalloc

import numpy as np
import pytest
from random_control import Program
from support import assert_close, assert_same, record

import fusec
from fusec.dialects.graph.control import HOST_FUNCTIONS
from fusec.programs import cuda_dispatch
from fusec.programs.dispatch import MAX_SHAPES
from fusec.runtime.cuda.host import to_device, to_host


@pytest.fixture(params=["numba", "cuda"])
def target(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


GROWING = """
func.func @main(%x: tensor<4xf32>, %n: tensor<i64>) -> tensor<?xf32, #graph.dims<_m>> {
  %count = graph.item %n : i64
  graph.bind %count {size = _n}
  %start = graph.iota : tensor<?xf32, #graph.dims<_n>>
  %first = graph.forget_shape %start : tensor<?xf32>
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %last = scf.for %i = %zero to %count step %one iter_args(%s = %first) -> (tensor<?xf32>) : i64 {
    %so_far = graph.bind_shape %s : tensor<?xf32, #graph.dims<_a>>
    %longer = graph.concat %so_far, %x
    %next = graph.forget_shape %longer : tensor<?xf32>
    scf.yield %next : tensor<?xf32>
  }
  %y = graph.bind_shape %last : tensor<?xf32, #graph.dims<_m>>
  func.return %y : tensor<?xf32, #graph.dims<_m>>
}"""


def grown(x, n):
    return np.concatenate([np.arange(n, dtype=np.float32), *[x] * n])


def test_the_size_of_a_result_comes_from_data(target, normal):
    function, x = fusec.compile(GROWING, target=target), normal(4)
    for n in (3, 0, 1):
        assert_same(function(x, n), grown(x, n))
    with pytest.raises(fusec.FusecError, match="_n must be at least 0"):
        function(x, -1)


def test_a_gpu_reads_back_only_the_scalar(gpu, normal, monkeypatch):
    function, x = fusec.compile(GROWING), normal(4)
    arguments = to_device(x), to_device(np.array(3))
    downloads = record(monkeypatch, gpu, "download")
    result = function(*arguments)
    assert [nbytes for _, _, nbytes, _ in downloads] == [8]
    assert_same(to_host(result), grown(x, 3))


def test_a_loop_frees_each_step_s_memory():
    function, x = fusec.compile(GROWING, "numba"), np.ones(4, np.float32)
    function(x, 1)
    tracemalloc.start()
    result = function(x, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * result.nbytes  # Keeping every step would take 600 times the result.


GATHER = """
func.func @main(%n: tensor<i64>, %at: tensor<2xi64>)
    -> (tensor<2x4096xf32>, tensor<?x4096xf32, #graph.dims<_n>>) {
  %count = graph.item %n : i64
  graph.bind %count {size = _n}
  %ones = graph.fill {value = 1.0} : tensor<?x4096xf32, #graph.dims<_n>>
  %table = graph.barrier %ones
  %rows = graph.gather %table, %at
  func.return %rows, %table : tensor<2x4096xf32>, tensor<?x4096xf32, #graph.dims<_n>>
}"""


def test_a_gather_from_an_empty_tensor_is_an_error(target):
    function, at = fusec.compile(GATHER, target=target), np.array([0, -1])
    assert function(1, at)[0].all()
    with pytest.raises(fusec.FusecError):
        function(0, at)


BRANCH = """
!t = tensor<3x4xf32>
func.func @main(%x: !t, %w: tensor<4x4xf32>, %flag: tensor<i1>) -> !t {
  %is_set = graph.item %flag : i1
  %y = scf.if %is_set -> (!t) {
    %sorted = graph.call_host %x {callee = "sort"} : !t
    %negated = graph.neg %sorted
    scf.yield %negated : !t
  } else {
    %product = graph.matmul %x, %w attributes {placement = "library"}
    scf.yield %product : !t
  }
  func.return %y : !t
}"""


def test_a_branch_calls_the_host_or_the_library(target, normal, monkeypatch):
    monkeypatch.setitem(HOST_FUNCTIONS, "sort", np.sort)
    function, x, w = fusec.compile(BRANCH, target=target), normal(4, 3).T, normal(4, 4)
    assert_same(function(x, w, True), -np.sort(x))
    assert_close(function(x, w, False), x @ w)


@pytest.mark.parametrize("seed", [1, 2])
def test_random_programs(seed, target):
    program = Program(seed)
    arguments = program.arguments()
    results = fusec.compile(program.module(), target=target)(*arguments)
    assert_same((*results, *arguments), tuple(program.expected()))


def test_no_table_grows_with_the_sizes(monkeypatch):
    kind = "tensor<?xf32, #graph.dims<N>>"
    text = f"func.func @main(%x: {kind}) -> {kind} {{ %y = graph.neg %x func.return %y : {kind} }}"
    function = fusec.compile(text, "numba")
    for n in range(1, MAX_SHAPES + 9):
        assert function(np.ones(n, np.float32))[-1] == -1
    assert len(function._dispatcher.known) <= MAX_SHAPES
    assert sum(map(len, function.executable.programs.values())) == 1


def test_one_plan_serves_a_gpu_at_every_size(gpu, normal, monkeypatch):
    function, w = fusec.jit(lambda x, w: np.maximum(x @ w, 0)[:, ::2] + 1), normal(8, 16)
    plans = record(monkeypatch, cuda_dispatch, "plan_for")
    for rows in range(20, 30):
        x = normal(rows, 3, 8)
        assert_close(to_host(function(to_device(x), w)), np.maximum(x @ w, 0)[:, ::2] + 1)
    assert len(plans) == 1


def test_a_loop_on_a_gpu_frees_each_step_s_memory(gpu, monkeypatch):
    function, x = fusec.compile(GROWING), np.ones(4, np.float32)
    function(x, 1)
    taken, freed = (record(monkeypatch, gpu, name) for name in ("allocate", "free"))
    live, allocate = [], gpu.allocate
    monkeypatch.setattr(
        gpu, "allocate", lambda *given: live.append(len(taken) - len(freed)) or allocate(*given)
    )
    assert_same(function(x, 30), grown(x, 30))
    assert len(taken) >= 30 and max(live) <= 5
