"""The work that the floor is made from follows the sizes, steps and branches that data gives."""

import numpy as np
import pytest

import fusec
from fusec.floor import operations_in_call

REPEATED = """
!t = tensor<?xf32, #graph.dims<N>>
func.func @main(%x: !t, %k: tensor<i64>) -> !t {
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %count = graph.item %k : i64
  %y = scf.for %i = %zero to %count step %one iter_args(%a = %x) -> (!t) : i64 {
    %b = graph.mul %a, %x
    scf.yield %b : !t
  }
  func.return %y : !t
}"""
BOUND = """
func.func @main(%k: tensor<2xi64>) -> tensor<?xf32, #graph.dims<_n>> {
  %total = graph.sum %k
  %n = graph.item %total : i64
  graph.bind %n {size = _n}
  %row = graph.iota : tensor<?xf32, #graph.dims<_n>>
  %y = graph.mul %row, %row
  func.return %y : tensor<?xf32, #graph.dims<_n>>
}"""
CHOSEN = """
!t = tensor<100xf32>
func.func @main(%x: !t, %flag: tensor<i1>) -> !t {
  %test = graph.item %flag : i1
  %y = scf.if %test -> (!t) {
    %a = graph.mul %x, %x
    %b = graph.sub %a, %x
    scf.yield %b : !t
  } else {
    %c = graph.neg %x
    scf.yield %c : !t
  }
  graph.assign %x, %y
  func.return %y : !t
}"""


@pytest.mark.parametrize("steps", [0, 1, 7])
def test_a_loop_counts_once_for_each_step(steps):
    arrays = np.ones(50, "f4"), np.array(steps)
    assert operations_in_call(fusec.compile(REPEATED), arrays) == 50 * steps


def test_a_size_from_data_counts_at_its_value():
    assert operations_in_call(fusec.compile(BOUND), [np.array([600, 400])]) == 2 + 1000


@pytest.mark.parametrize(("flag", "expected"), [(True, 200), (False, 100)])
def test_only_the_branch_that_is_taken_counts_and_nothing_is_written(flag, expected):
    x = np.full(100, 3, "f4")
    assert operations_in_call(fusec.compile(CHOSEN), [x, np.array(flag)]) == expected
    assert (x == 3).all()
