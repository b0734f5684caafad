"""Updates are right, and cost only what they touch."""

import numpy as np
import pytest
from support import assert_same
from xdsl.context import Context

import fusec
from fusec.dialects import dtypes, host
from fusec.dialects.function import entry_function
from fusec.dialects.parsing import parse
from fusec.pipelines import Compile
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


LINKS = """
!links = tensor<100000xi64>
!two = tensor<2xi64>
func.func @main(%links: !links, %log: !two, %at: !two, %to: !two) -> !two {
  %a = graph.scatter %links, %to, %at {combine = "add"}
  %b = graph.update_slice %a, %at {start = [2]}
  %head = graph.slice %b {start = [0], size = [2]}
  %c = graph.scatter %b, %at, %head
  %next = graph.gather %c, %to
  %found = graph.gather %c, %next
  graph.assign %log, %head
  graph.assign %links, %c
  func.return %found : !two
}"""


def follow(links, log, at, to):
    np.add.at(links, at, to)
    links[2:4] = at
    log[:] = links[:2]
    links[log] = at
    return links[links[to]]


@pytest.mark.parametrize("policy", ["profit", "none"])
def test_an_update_on_which_an_index_depends_is_made_in_place_or_undone(policy, target):
    function, big = fusec.compile(LINKS, policy=policy), 100000
    ours = [np.arange(big)[::-1].copy(), np.zeros(2, np.int64)]
    ours[0][:2], ours[0][9] = (5, -6), big
    for at, to in ([0, 0], [big - 1, 1]), ([1, -1], [9, 3]), ([big, 0], [1, 1]):
        before = [x.copy() for x in ours]
        with pytest.raises(IndexError, match="out of bounds"):
            function(*ours, np.array(at), np.array(to))
        assert_same(tuple(ours), tuple(before))
    given = np.array([0, -3]), np.array([2, -1])
    assert_same((function(*ours, *given), *ours), (follow(*before, *given), *before))


def test_such_an_update_needs_no_large_temporary():
    module = parse(LINKS)
    Compile().apply(Context(), module)
    allocated = [op for op in module.walk() if isinstance(op, host.Alloc)]
    assert max(op.capacity for op in allocated) < 4096
