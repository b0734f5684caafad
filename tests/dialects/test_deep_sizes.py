"""Sizes whose formulas nest deeply work on a short stack, or are refused at their place."""

import inspect
import pickle
import sys

import numpy as np
import pytest
from onnx_models import check, model
from support import assert_same

import fusec
from fusec.dialects.index import evaluate, variable
from fusec.dialects.limits import MAX_DEPTH
from fusec.dialects.ranges import simplify

VECTOR = "tensor<?xf32, #graph.dims<N>>"


def shrink(size, steps):
    for _ in range(steps):
        size = (3 * size + 2) // 4 + 5
    return size


def test_the_algebra_does_not_recurse():
    size, limit = shrink(variable("N"), MAX_DEPTH), sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 150)
    try:
        assert evaluate(simplify(size, {}), {"N": 10**30}) == shrink(10**30, MAX_DEPTH)
        assert pickle.loads(pickle.dumps(size)) == size
    finally:
        sys.setrecursionlimit(limit)
    with pytest.raises(fusec.FusecError, match="nesting of a size's formula is past the limit"):
        shrink(size, 1)


def test_a_deep_size_in_text(target):
    size = shrink(variable("N"), 95)
    compiled = fusec.compile(f"""func.func @main(%x: {VECTOR}) -> tensor<f32> {{
      %y = graph.slice %x {{start = [{size}], size = [{size}]}}
      %z = graph.sum %y {{axes = [0]}}
      func.return %z : tensor<f32> }}""")
    x, length = np.arange(500, dtype="f4"), shrink(500, 95)
    assert_same(compiled(x), x[length : 2 * length].sum())


def test_ops_that_nest_a_size_too_deeply_are_refused_at_a_line():
    steps = "".join(
        f"%c{n} = graph.concat %v{n}, %v{n}, %v{n} {{axis = 2}}\n"
        f"%v{n + 1} = nn.max_pool %c{n} {{size = [2], stride = [4]}}\n"
        for n in range(300)
    )
    text = f"func.func @main(%v0: tensor<1x1x?xf32, #graph.dims<N>>) {{\n{steps}func.return }}"
    with pytest.raises(fusec.FusecError, match=r":203:\d+: nn.max_pool: the nesting .* of 100"):
        fusec.compile(text)


def regrouped(x):
    for step in range(300):
        width = 2 + step % 3
        x = x[: len(x) // width * width].reshape(-1, width)[1:].reshape(-1)
    return x + 1


def powers(x):
    size = len(x)
    for _ in range(100):
        size = size * size % 4001
    return x[:size] + 1


@pytest.mark.parametrize("function", [regrouped, powers, lambda x: x[: shrink(len(x), 2000)] + 1])
def test_a_traced_size_that_keeps_growing_becomes_a_number(function):
    jitted = fusec.jit(function)
    for length in (5000, 5001):
        x = np.arange(length, dtype="f4")
        assert_same(jitted(x), function(x))


def test_a_long_chain_of_clamped_slices_in_onnx():
    steps = " ".join(
        f"a{n} = Slice(v{n}, one, most) v{n + 1} = Concat<axis=0>(a{n}, v0)" for n in range(220)
    )
    text = f"g (float[N] v0) => (float[?] y) {{ {steps} y = Neg(v220) }}"
    source = model(text, one=np.int64([1]), most=np.int64([40]))
    check(source, {"v0": np.arange(50, dtype="f4")}, {"v0": np.arange(7, dtype="f4")})
