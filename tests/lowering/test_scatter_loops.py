"""Reductions and scans that share a scatter's loop, which runs one step at a time."""

import numpy as np
import pytest
from support import assert_close, assert_same

import fusec

TOTALS = {
    "sum": ("graph.sum %y {axes = [0]}", lambda y: y.sum(0, y.dtype)),
    "max": ("graph.max %y {axes = [0]}", lambda y: y.max(0)),
    "scan": ("graph.cumsum %y {axis = 0}", lambda y: y.cumsum(0, y.dtype)),
}


def program(total, rows, columns, dtype):
    whole, sums = f"tensor<{rows}x{columns}x{dtype}>", f"tensor<{rows}x{columns}x{dtype}>"
    result = whole if total == "scan" else f"tensor<{columns}x{dtype}>"
    return f"""
    func.func @main(%x: {whole}, %at: tensor<{rows}xi64>) -> ({result}, {sums}) {{
      %y = graph.abs %x
      %total = {TOTALS[total][0]}
      %sums = graph.scatter_add %y, %at {{length = {rows}}}
      %z = graph.sub %y, %sums
      func.return %total, %z : {result}, {sums}
    }}"""


@pytest.mark.parametrize("shape", [(3, 1), (8, 3), (9, 1), (70, 2), (5, 40), (300, 19)])
@pytest.mark.parametrize("total", TOTALS)
def test_a_total_is_carried_from_step_to_step(total, shape, target):
    random = np.random.default_rng(shape)
    x, at = random.integers(1, 99, shape, np.int32), random.integers(0, 3, shape[0])
    np.add.at(sums := np.zeros_like(x), at, x)
    assert_same(
        fusec.compile(program(total, *shape, "i32"))(x, at), (TOTALS[total][1](x), x - sums)
    )


def test_a_long_float_sum_stays_accurate():
    x = np.full((100_000, 1), 0.1, np.float32)
    total, _ = fusec.compile(program("sum", *x.shape, "f32"))(x, np.arange(len(x)))
    assert_close(total, x.sum(0, np.float64), 2e-7)


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("spread", [(1, 1, 1), (0, 1, 0)], ids=["everywhere", "broadcast"])
def test_scatters_along_an_axis_keep_their_order(axis, spread):
    def update(x, at, new, table):
        np.put_along_axis(x, at, new, axis)
        return table[x[0, 0]]

    random, function = np.random.default_rng(axis), fusec.jit(update)
    x = random.integers(9, size=(5, 70, 33))
    shape = [40 if a == axis else n for a, n in enumerate(x.shape)]
    varying = [n if a == axis or spread[a] else 1 for a, n in enumerate(shape)]
    at, new = random.integers(-5, 5, varying), random.integers(9, size=shape)
    ours, theirs, table = x.copy(), x.copy(), np.arange(9)
    assert_same(function(ours, at, new, table), update(theirs, at, new, table))
    assert_same(ours, theirs)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, np.float64])
def test_owners_share_rows_of_any_size(dtype):
    def update(x, at, new):
        np.add.at(y := x + 1, at, new * 2)
        return y

    random, function = np.random.default_rng(0), fusec.jit(update)
    for count, row in [(2500, (3, 211)), (2049, (2, 300)), (70, (5, 9001))]:
        x, new = (random.normal(0, 3, (n, *row)).astype(dtype) for n in (37, count))
        at = random.integers(-37, 37, count)
        assert_same(function(x, at, new), update(x, at, new))


def test_a_batch_of_scatters_is_undone_if_a_later_index_is_bad():
    function = fusec.compile("""func.func @main(%x: tensor<3x5000xi64>, %at: tensor<3x2xi64>,
        %new: tensor<3x2xi64>) -> tensor<3x5000x2xi64> {
      %count = graph.iota : tensor<3xi64>
      %rows = graph.reshape %count : tensor<3x1xi64>
      %y = graph.scatter %x, %new, %rows, %at {combine = "add"}
      %found = graph.gather %new, %y
      graph.assign %x, %y
      func.return %found : tensor<3x5000x2xi64>
    }""")
    x, at = np.zeros((3, 5000), np.int64), np.array([[7, 7], [-1, 0], [1, 2]])
    with pytest.raises(IndexError, match="out of bounds"):
        function(x, at, np.full((3, 2), 2))
    assert not x.any()
    function(x, at, np.ones((3, 2), np.int64))
    assert (x[0, 7], x[1, -1], x[2, 2], x.sum()) == (2, 1, 1, 6)


def test_a_gather_in_a_scatters_loop_is_checked(target):
    function = fusec.compile("""func.func @main(%x: tensor<50x96xi32>,
        %from: tensor<?xi64, #graph.dims<N>>,
        %to: tensor<?xi64, #graph.dims<N>>) -> tensor<50x96xi32> {
      %sent = graph.gather %x, %from
      %y = graph.scatter %x, %sent, %to {combine = "add"}
      func.return %y : tensor<50x96xi32>
    }""")
    random = np.random.default_rng(0)
    x, edges = random.integers(99, size=(50, 96), dtype=np.int32), random.integers(-50, 50, (2, 90))
    np.add.at(expected := x.copy(), edges[1], x[edges[0]])
    assert_same(function(x, *edges), expected)
    for side in range(2):
        (bad := edges.copy())[side, 77] = 50
        with pytest.raises(IndexError, match="out of bounds"):
            function(x, *bad)
