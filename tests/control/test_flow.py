"""Loops, branches, sizes from data and calls of the host, against plain NumPy."""

import numpy as np
import pytest
from guard_pages import guarded
from random_control import Program, check
from random_models import check_bound_sizes
from support import assert_close
from xdsl.dialects import scf
from xdsl.dialects.builtin import TensorType, f32, i1
from xdsl.ir import Block

import fusec
from fusec import FusecError
from fusec.dialects.control import in_place_of


@pytest.mark.parametrize("seed", range(12))
def test_random_program(seed):
    check(seed)


@pytest.mark.parametrize("seed", range(100, 160))
def test_random_program_in_the_evaluator(seed):
    Program(seed).check(lambda module: fusec.compile(module).reference)


WINDOW = """
!part = tensor<?xf32, #graph.dims<_n>>
func.func @main(%x: tensor<?xf32, #graph.dims<N>>, %k: tensor<i64>) -> (!part, tensor<f32>) {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  %part = graph.slice %x {start = [1], size = [_n]}
  %total = graph.sum %part
  func.return %part, %total : !part, tensor<f32>
}"""


@pytest.mark.parametrize("runs", ["__call__", "reference"])
def test_a_size_from_data_is_checked(runs, target):
    function, x = getattr(fusec.compile(WINDOW), runs), np.arange(5, dtype=np.float32)
    for count in (4, 0, 2):
        part, total = function(x, count)
        np.testing.assert_array_equal(part, x[1 : 1 + count])
        assert total == part.sum()
    for count, line in ((-1, 5), (5, 6), (1 << 62, 6)):
        with pytest.raises(
            FusecError, match=f":{line}:3.*_n = {count}" if runs == "__call__" else f":{line}:3"
        ):
            function(x, count)


def test_a_branch_that_is_not_taken_may_be_invalid(target):
    function = fusec.compile("""
    func.func @main(%x: tensor<?xf32, #graph.dims<N>>) -> tensor<f32> {
      %is_long = graph.holds {constraint = N - 3} : i1
      %y = scf.if %is_long -> (tensor<f32>) {
        %inner = graph.slice %x {start = [1], size = [N - 2]}
        %most = graph.max %inner
        scf.yield %most : tensor<f32>
      } else {
        %total = graph.sum %x
        scf.yield %total : tensor<f32>
      }
      func.return %y : tensor<f32>
    }""")
    x = np.array([9, 2, 4, 8], np.float32)
    assert [function(x[:n]) for n in range(5)] == [0, 9, 11, 2, 4]


HOST = """
func.func @main(%x: tensor<3xf32>) -> tensor<3xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c3 = arith.constant 3 : index
  %y = scf.for %i = %c0 to %c3 step %c1 iter_args(%a = %x) -> (tensor<3xf32>) {
    %b = graph.call_host %a {callee = "test.step"} : tensor<3xf32>
    %c = graph.add %a, %b
    scf.yield %c : tensor<3xf32>
  }
  func.return %y : tensor<3xf32>
}"""


def test_a_host_function_gets_copies_in_order(target):
    seen = []

    @fusec.extend.host_function("test.step")
    def step(a):
        seen.append(a)
        a[0] = 0
        return a

    assert fusec.compile(HOST)(np.ones(3, np.float32)).tolist() == [1, 8, 8]
    assert [a.tolist() for a in seen] == [[0, 1, 1], [0, 2, 2], [0, 4, 4]]


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda a: a[:2], FusecError, r"must give f32\[3\], and gave float32\[2\]"),
        (lambda a: a.astype(float), FusecError, "and gave float64"),
        (lambda a: {}["key"], KeyError, "key"),
    ],
)
def test_a_host_function_s_faults_reach_the_caller(step, error, message):
    fusec.extend.host_function("test.step")(step)
    with pytest.raises(error, match=message):
        fusec.compile(HOST)(np.ones(3, np.float32))


EMPTY = """
func.func @main(%x: tensor<40x24xf32>, %k: tensor<i64>)
    -> (tensor<24x24xf32>, tensor<24xf32>, tensor<3xf32>) {
  %n = graph.item %k : i64
  graph.bind %n {size = _n}
  %rows = graph.slice %x {start = [40 - _n, 0], size = [_n, 24]}
  %turned = graph.transpose %rows {permutation = [1, 0]}
  %gram = graph.matmul %turned, %rows
  %spread = graph.var %rows {axes = [0]}
  %flat = graph.reshape %turned : tensor<?xf32, #graph.dims<24*_n>>
  %ones = graph.fill {value = 1.0} : tensor<3xf32>
  %joined = graph.concat %flat, %ones
  %first = graph.slice %joined {start = [0], size = [3]}
  func.return %gram, %spread, %first : tensor<24x24xf32>, tensor<24xf32>, tensor<3xf32>
}"""


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("placement", ["native", "library"])
def test_a_size_from_data_may_be_zero(placement, normal, target):
    x = guarded(normal(40, 24), at_end=True)
    function = fusec.compile(EMPTY, placement={"matmul": placement})
    for count in (7, 0, 40):
        rows = x[40 - count :]
        expected = rows.T @ rows, rows.var(0), np.append(rows.T, [1, 1, 1])[:3]
        for given, wanted in zip(function(x, count), expected, strict=True):
            np.testing.assert_allclose(given, wanted, 1e-5, 1e-5)


@pytest.mark.parametrize("seed", [12, 19, 31, 40])
def test_random_model_with_sizes_from_data(seed):
    check_bound_sizes(seed)


HUGE_INVARIANT = """
    %ramp = graph.iota : tensor<?xf32, #graph.dims<_n>>
    %sums = graph.cumsum %ramp {axis = 0}
    %most = graph.max %sums
    %square = graph.matmul %w, %w
    %scaled = graph.mul %square, %most
    %next = graph.matmul %a, %scaled"""
LOOPS = {
    "for": f"""
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %steps = graph.item %count : i64
  %y = scf.for %i = %c0 to %steps step %c1 iter_args(%a = %x) -> (!m) : i64 {{{HUGE_INVARIANT}
    scf.yield %next : !m
  }}""",
    "while": f"""
  %zero = graph.fill {{value = 0}} : !count
  %one = graph.fill {{value = 1}} : !count
  %y, %end = scf.while (%b = %x, %i = %zero) : (!m, !count) -> (!m, !count) {{
    %is_less = graph.lt %i, %count
    %goes_on = graph.item %is_less : i1
    scf.condition(%goes_on) %b, %i : !m, !count
  }} do {{
  ^bb0(%a: !m, %j: !count):{HUGE_INVARIANT}
    %following = graph.add %j, %one
    scf.yield %next, %following : !m, !count
  }}""",
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_that_takes_no_step_does_none_of_its_work(loop, normal, target):
    function = fusec.compile(f"""
    !m = tensor<16x16xf32>
    !count = tensor<i64>
    func.func @main(%x: !m, %w: !m, %count: !count, %length: !count) -> !m {{
      %n = graph.item %length : i64
      graph.bind %n {{size = _n}}{LOOPS[loop]}
      func.return %y : !m
    }}""")
    x, w = normal(16, 16), normal(16, 16) / 4
    np.testing.assert_array_equal(function(x, w, 0, 1 << 46), x)
    assert_close(function(x, w, 2, 3), x @ (3 * w @ w) @ (3 * w @ w), 1e-5)


def test_memory_is_followed_through_a_run_of_branches_in_linear_time():
    condition, tensor = Block(arg_types=[i1, TensorType(f32, [4])]).args
    latest = tensor
    for _ in range(60):
        arms = ([scf.YieldOp(latest)] for _ in range(2))
        (latest,) = scf.IfOp(condition, [tensor.type], *arms).results
    assert in_place_of(latest) is tensor
