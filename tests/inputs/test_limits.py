"""Input past a limit is refused quickly: each case has a cap on memory and on processor time."""

import itertools

import numpy as np
import onnx
import pytest
from mutated_inputs import capped
from onnx_models import model

import fusec
from fusec.frontends.numpy import trace
from fusec.frontends.onnx import context

CPU_SECONDS, MORE_BYTES = 10, 1 << 30


@pytest.fixture(autouse=True)
def _capped():
    with capped(CPU_SECONDS, MORE_BYTES):
        yield


def function(body, argument="tensor<4xf32>", head=""):
    return f"{head}func.func @main(%x: {argument}) {{\n{body}\nfunc.return\n}}"


def aliases(count, form):
    lines = (f"#a{n + 1} = {form.replace('@', f'#a{n}')}\n" for n in range(count))
    return function("", head="#a0 = loc(unknown)\n" + "".join(lines))


def noted(attribute):
    return function(f"%y = graph.neg %x attributes {{note = {attribute}}}")


def fill(value):
    return function(f"%y = graph.fill {{value = {value}}} : tensor<f32>")


SUMS = [f"a{n} + b{n}" for n in range(40)]
IR = {
    "lists": (noted("[" * 10**5), "nesting is past the limit of 100"),
    "regions": (function("fusion.region do {\n" * 10**4), "nesting is past"),
    "signs": (fill("- " * 10**4 + "1"), "nests too deeply"),
    "doubling aliases": (aliases(60, "loc(fused[@, @])"), "length of the aliases"),
    "chained aliases": (aliases(3000, "[@]"), "nesting of #a100"),
    "open string": (noted('"' + "a" * 100), "string is not closed"),
    "backslash": (noted('"' + "a" * 100 + '\\path"'), "a backslash is written"),
    "rank": (function("", f"tensor<{'1x' * 65}f32>"), "rank 65 is past"),
    "elements": (function("", f"tensor<{2**32}x{2**32}xf32>"), r"2\^47 elements"),
    "elements of nothing": (function("", f"tensor<0x{2**40}x{2**40}xf32>"), r"2\^47 elements"),
    "constant": (function(f"%y = graph.constant {{values = [{'1, ' * 2**20}1]}}"), "1,048,576"),
    "splat": (noted(f"dense<1> : tensor<{10**11}xi64>"), "size of this constant"),
    "integer type": (noted(f"1 : i{10**11}"), "width of this type"),
    "digits": (fill("9" * 10**5), "digits"),
    "hexadecimal": (fill("0x" + "f" * 10**5), "bits in this integer"),
    "product": (fill("*".join(["99"] * 10**3)), "bits in this integer"),
    "step": (
        function(f"%y = graph.slice %x {{start = [0], size = [1], step = [{2**64}]}}"),
        "64 bits",
    ),
    "polynomial": (fill("*".join(f"({each})" for each in SUMS)), "number of terms"),
    "power": (fill("*".join("N" * 10**4)), "512 factors"),
    "shape of sums": (
        function("", f"tensor<{'?x' * 40}f32, #graph.dims<{', '.join(SUMS)}>>"),
        "terms",
    ),
}


@pytest.mark.parametrize("case", IR)
def test_ir(case):
    text, complaint = IR[case]
    with pytest.raises(fusec.FusecError, match=rf"<string>:\d+:\d+: .*{complaint}"):
        fusec.compile(text)


def test_ir_at_the_limits_runs():
    ones = "1x" * 63
    text = f"""func.func @main(%x: tensor<{ones}2xf32>) -> tensor<1xf32> {{
      %wide = graph.iota attributes {{note = {"[" * 98}{"]" * 98}}} : tensor<{2**47}xi64>
      %last = graph.slice %wide {{start = [{2**47 - 1}], size = [1]}}
      %real = graph.cast %last : tensor<1xf32>
      %total = graph.sum %x
      %y = graph.mul %real, %total
      func.return %y : tensor<1xf32>
    }}"""
    assert fusec.compile(text)(np.ones((1,) * 63 + (2,), np.float32)).tolist() == [2.0**48]


def test_sizes_that_overflow_only_for_some_calls():
    text = """func.func @main(%x: tensor<?xf32, #graph.dims<N>>) -> (tensor<f32>, tensor<1xi64>) {
      %power = graph.fill {value = N*N*N*N*N*N*N} : tensor<f32>
      %many = graph.iota : tensor<?xi64, #graph.dims<N*N*N*N>>
      %last = graph.slice %many {start = [N*N*N*N - 1], size = [1]}
      func.return %power, %last : tensor<f32>, tensor<1xi64>
    }"""
    compiled = fusec.compile(text)
    for n in (2, 1024):
        assert [x.item() for x in compiled(np.ones(n, np.float32))] == [n**7, n**4 - 1]
    with pytest.raises(fusec.FusecError, match=r":3:7: graph.iota: .*2\^47 elements"):
        compiled(np.ones(1 << 16, np.float32))


def calls(depth, body):
    own = '<domain: "own", opset_import: ["" : 20, "own" : 1]>'
    functions = (
        f"{own} F{n} (a) => (b) {{ {body.replace('@', f'own.F{n + 1}')} }}" for n in range(depth)
    )
    return "y = own.F0(x)", " ".join([*functions, f"{own} F{depth} (a) => (b) {{ b = Neg(a) }}"])


MODELS = {
    "doubling functions": (*calls(40, "c = @(a) b = @(c)"), "with functions inlined"),
    "nested functions": (*calls(2000, "b = @(a)"), "nest past the limit of 64"),
    "recursion": (*calls(1, "b = own.F0(a)"), "'own.F0' calls itself"),
    "splat": ("y = ConstantOfShape(vast)", "", r"2\^47 elements"),
    "folded splat": ("a = Expand(one, huge) n = ReduceMax(a) y = Expand(x, n)", "", "to work out"),
    "list of sizes": ("a = Expand(one, huge) y = Reshape(x, a)", "", "past the limit of 65,536"),
    "parts": ("y = Split<num_outputs = 100000000000>(x)", "", "but it has 1 outputs"),
    "sequence": (
        "a = Expand(one, huge) s = SplitToSequence(a) y = ConcatFromSequence<axis = 0>(s)",
        "",
        "length of a seq",
    ),
    "filter": ('y = Resize<mode = "linear", antialias = 1>(x, , tiny)', "", "width of the filter"),
}


@pytest.mark.parametrize("case", MODELS)
def test_onnx(case):
    body, functions, complaint = MODELS[case]
    weights = {"one": [1], "huge": [2**40], "vast": [2**40] * 2, "tiny": np.float32([1e-30])}
    source = model(f"g (float[4] x) => (float[] y) {{ {body} }} {functions}", **weights)
    with pytest.raises(fusec.FusecError, match=f"<model>.*{complaint}"):
        fusec.onnx.InferenceSession(source)


def test_a_sparse_tensor_that_is_huge_when_dense():
    proto = onnx.load_from_string(model("g () => (float[] y) { y = Neg(w) }"))
    parts = (onnx.numpy_helper.from_array(x, "w") for x in (np.float32([1]), np.int64([0])))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [2**40]))
    with pytest.raises(fusec.FusecError, match="bytes in 'w', made dense, is past the limit"):
        fusec.onnx.InferenceSession(proto)


def test_unrolling_stops_at_a_number_of_ops(monkeypatch):
    """The real limit takes up to a minute to reach."""
    monkeypatch.setattr(context, "MAX_OPS", 500)
    monkeypatch.setattr(trace, "MAX_OPS", 500)
    body = "b = Neg(a)"
    for _ in range(10):
        body = f"b = Loop(count, , a) <body = s (int64 i, bool go, float[4] a) => (bool go, float[4] b) {{ {body} }}>"
    with pytest.raises(fusec.FusecError, match="Neg node 'b': the number of ops"):
        fusec.onnx.InferenceSession(model(f"g (float[4] a) => (float[4] b) {{ {body} }}", count=2))

    def endless(x):
        for _ in itertools.repeat(None):
            x = -x

    with pytest.raises(fusec.FusecError, match=r"test_limits.py:\d+:\d+: the number of ops"):
        fusec.jit(endless, strict=True)(np.ones(4))


LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.mark.parametrize(
    "program",
    [
        lambda x: (np.zeros((2**40, 2**40)) + x[0]).sum(),
        lambda x: np.repeat(x, 2**61)[:2],
        lambda x: np.array_split(x, 10**9)[0],
        lambda x: np.pad(x, 2**62)[:2],
        lambda x: x.reshape((1,) * 64 + (4,)),
        lambda x: np.einsum(",".join(LETTERS) + "->" + LETTERS, *[x] * 26),
    ],
)
def test_numpy(program):
    with pytest.raises(fusec.FusecError, match=r"test_limits.py:\d+:\d+: .*past the limit"):
        fusec.jit(program)(np.ones(4))
