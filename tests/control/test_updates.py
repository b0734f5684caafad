"""Updates are right, and cost only what they touch."""

import numpy as np
import pytest

import fusec
from fusec.dialects import dtypes
from fusec.dialects.function import entry_function
from fusec.dialects.parsing import parse
from fusec.transforms.reference import evaluate_concrete

UFUNCS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatter_text(dtype, combine, shape="9x5", rows="12x5"):
    return f"""
    func.func @main(%x: tensor<{shape}x{dtype}>, %v: tensor<{rows}x{dtype}>, %i: tensor<12xi32>)
        -> tensor<{shape}x{dtype}> {{
      %y = graph.scatter %x, %v, %i {{combine = "{combine}"}}
      func.return %y : tensor<{shape}x{dtype}>
    }}"""


@pytest.mark.parametrize("combine", ["replace", *UFUNCS])
@pytest.mark.parametrize("dtype", ["f32", "f16", "i8", "i1"])
def test_a_scatter_makes_its_updates_in_order(dtype, combine, target):
    drawn, kind = np.random.default_rng(0), dtypes.BY_NAME[dtype].numpy
    x, rows = (drawn.integers(-2, 3, (n, 5)).astype(kind) for n in (9, 12))
    if kind.kind == "f":
        x[0, 0] = rows[1, 1] = np.nan
    positions, expected = drawn.integers(-9, 9, 12).astype(np.int32), x.copy()
    for position, row in zip(positions, rows, strict=True):
        expected[position] = UFUNCS.get(combine, lambda _, new: new)(expected[position], row)
    function, before = fusec.compile(scatter_text(dtype, combine)), x.copy()
    np.testing.assert_array_equal(function(x, rows, positions), expected)
    np.testing.assert_array_equal(function.reference(x, rows, positions), expected)
    np.testing.assert_array_equal(x, before)


CACHE = """
!cache = tensor<4x?x8xf32, #graph.dims<T>>
func.func @main(%k: !cache, %new: tensor<4x1x8xf32>, %at: tensor<1xi64>, %pick: tensor<2xi64>)
    -> tensor<2x8xf32> {
  %rows = graph.transpose %k {permutation = [1, 0, 2]}
  %row = graph.transpose %new {permutation = [1, 0, 2]}
  %updated = graph.scatter %rows, %row, %at
  %back = graph.transpose %updated {permutation = [1, 0, 2]}
  graph.assign %k, %back
  %picked = graph.gather %updated, %pick
  %y = graph.sum %picked {axes = [1]}
  func.return %y : tensor<2x8xf32>
}"""


def test_a_row_of_a_cache_is_written_and_no_other(target):
    memory = np.zeros((4, 1 << 10, 8), np.float32)
    new = np.arange(32, dtype=np.float32).reshape(4, 1, 8)
    expected = memory.copy()
    expected[:, -3:-2] = new
    y = fusec.compile(CACHE)(memory, new, np.array([-3]), np.array([1021, 0]))
    np.testing.assert_array_equal(memory, expected)
    np.testing.assert_array_equal(y, [new.sum((0, 1)), np.zeros(8)])


@pytest.mark.parametrize(("at", "pick"), [(16, 0), (-17, 0), (3, 16)])
def test_a_bad_index_before_or_after_the_update_leaves_the_argument_as_it_was(at, pick, target):
    memory, new = np.zeros((4, 16, 8), np.float32), np.ones((4, 1, 8), np.float32)
    with pytest.raises(IndexError, match="out of bounds"):
        fusec.compile(CACHE)(memory, new, np.array([at]), np.array([0, pick]))
    assert not memory.any()


def push(queue, ends, x):
    queue[ends[0]] = x
    ends[0] += 1


def push_and_keep(queue, ends, x):
    old = queue[:1].copy()
    queue[ends[:1]] = x
    ends[:1] = 2
    queue[0] = old[0] + ends[1]


@pytest.mark.parametrize("policy", ["profit", "none", "all"])
@pytest.mark.parametrize("function", [push, push_and_keep])
def test_a_view_that_is_both_read_and_assigned_takes_the_store(function, policy):
    ours, theirs = ([np.zeros(1000, np.int64), np.array([0, 5])] for _ in range(2))
    jitted = fusec.jit(function, policy=policy)
    for x in (7, 8, 9):
        jitted(*ours, x)
        function(*theirs, x)
    for given, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(given, expected)


ROTATIONS = """
!rows = tensor<1024x256xf32>
func.func @main(%x: !rows, %steps: tensor<i64>) -> !rows {
  %c0 = arith.constant 0 : i64
  %c1 = arith.constant 1 : i64
  %n = graph.item %steps : i64
  %y = scf.for %i = %c0 to %n step %c1 iter_args(%a = %x) -> (!rows) : i64 {
    graph.bind %i {size = _i}
    %first = graph.slice %a {start = [0, 0], size = [1, 256]}
    %other = graph.slice %a {start = [_i, 0], size = [1, 256]}
    %b = graph.update_slice %a, %other {start = [0, 0]}
    %is_late = graph.holds {constraint = _i - 1} : i1
    %c = scf.if %is_late -> (!rows) {
      %at = graph.fill {value = _i} : tensor<1xi64>
      %swapped = graph.scatter %b, %first, %at
      scf.yield %swapped : !rows
    } else {
      scf.yield %b : !rows
    }
    scf.yield %c : !rows
  }
  func.return %y : !rows
}"""


def test_the_reference_copies_a_tensor_once_for_all_its_updates(normal):
    copied = []

    class Watched(np.ndarray):
        def copy(self, *order):
            copied.append(self.size)
            return super().copy(*order)

    x, function = normal(1024, 256), entry_function(parse(ROTATIONS))
    (y,) = evaluate_concrete(function, [x.view(Watched), np.array(20)])
    np.testing.assert_array_equal(y, np.concatenate([x[19:20], x[:19], x[20:]]))
    assert copied.count(x.size) == 2  # The other one is the result's.
