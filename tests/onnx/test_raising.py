"""Composites that a model spells out: what is raised, and what it then computes."""

import numpy as np
import pytest
from onnx_models import check, model, peer
from support import assert_close
from xdsl.context import Context

import fusec
from fusec.api.compiled import load_function
from fusec.cli.optimize import optimize
from fusec.dialects.function import entry_function
from fusec.frontends.onnx.importer import import_model
from fusec.transforms.raising.composites import RaiseComposites

LAYER_NORM = """
    mean = ReduceMean <axes = [AXIS]> (x)  d = Sub(x, mean)  square = Pow(d, two)
    var = ReduceMean <axes = [AXIS]> (square)  padded = Add(var, epsilon)  std = Sqrt(padded)
    unit = Div(d, std)  y = Mul(unit, gamma)"""
ATTENTION = """
    k = Transpose <perm = [0, 2, 1]> (x)  product = MatMul(x, k)  scaled = Div(product, two)
    scores = Where(seen, scaled, low)  shares = Softmax <axis = 2> (scores)"""
SPELLINGS = {
    "layer_norm": LAYER_NORM.replace("AXIS", "-1"),
    "layer_norm of channels": LAYER_NORM.replace("AXIS", "1"),
    "rms_norm": """square = Mul(x, x)  mean = ReduceMean <axes = [2]> (square)
        padded = Add(mean, epsilon)  root = Sqrt(padded)  factor = Reciprocal(root)
        unit = Mul(x, factor)  y = Mul(gamma, unit)""",
    "softmax": """top = ReduceMax <axes = [1]> (x)  shifted = Sub(x, top)  e = Exp(shifted)
        total = ReduceSum <axes = [1]> (e)  y = Div(e, total)""",
    "log_softmax": """top = ReduceMax <axes = [2]> (x)  shifted = Sub(x, top)  e = Exp(shifted)
        total = ReduceSum <axes = [2]> (e)  log = Log(total)  y = Sub(shifted, log)""",
    "gelu": """root = Sqrt(two)  u = Div(x, root)  erf = Erf(u)  sum = Add(erf, one)
        twice = Mul(x, sum)  y = Div(twice, two)""",
    "gelu by tanh": """square = Mul(x, x)  small = Mul(square, cubic)  factor = Add(small, one)
        line = Mul(x, slope)  u = Mul(line, factor)  tanh = Tanh(u)  sum = Add(one, tanh)
        half = Div(x, two)  y = Mul(half, sum)""",
    "attention": ATTENTION + " y = MatMul(shares, x)",
    "attention without NaN": ATTENTION
    + " bad = IsNaN(shares)  safe = Where(bad, zero, shares)  y = MatMul(safe, x)",
    "attention with empty rows zeroed": ATTENTION
    + """ bias = Where(seen, zero, low)  top = ReduceMax <axes = [1]> (bias)  bad = Equal(top, low)
        safe = Where(bad, zero, shares)  y = MatMul(safe, x)""",
}
NUMBERS = {"zero": 0, "one": 1, "two": 2, "epsilon": 1e-5, "low": -np.inf}
NUMBERS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}


def spelt(case, x):
    weights = {name: np.array(number, x.dtype) for name, number in NUMBERS.items()}
    weights["gamma"] = np.linspace(1, 2, x.shape[-1], dtype=x.dtype)
    weights["seen"] = np.tri(x.shape[1], k=-1, dtype=bool)  # The first query sees nothing.
    kind = f"{'float16' if x.dtype == np.float16 else 'float'}[n, {x.shape[1]}, {x.shape[2]}]"
    return model(f"g ({kind} x) => ({kind} y) {{ {SPELLINGS[case]} }}", 11, **weights)


def op_names(session, feeds):
    compiled, _ = session.compiled_for(feeds)
    return {op.name for op in compiled.executable.weights.original().walk()}


@pytest.mark.parametrize("case", SPELLINGS)
def test_each_is_raised_and_agrees_with_onnxruntime(normal, case):
    x, special = normal(3, 5, 12), normal(3, 5, 12)
    special[0, 1, 2], special[1, :, 3], special[1, 2], special[2, 3, 4] = (
        np.inf,
        -np.inf,
        -np.inf,
        0,
    )
    session = check(spelt(case, x), {"x": x}, {"x": special})
    assert f"nn.{case.split()[0]}" in op_names(session, {"x": x})


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelling_with_any_operand_exchanged_keeps_its_meaning(normal, case):
    x = normal(2, 4, 4)
    original = import_model(spelt(case, x))
    ops = list(entry_function(original).body.ops)[:-1]
    values = [*entry_function(original).args, *(op.result for op in ops)]
    for number, op in enumerate(ops):
        for position, old in enumerate(op.operands):
            for other in [new for new in values[: number + 1] if new.type == old.type]:
                op.operands[position] = other
                RaiseComposites().apply(Context(), raised := original.clone())
                entry_function(spelling := original.clone()).attributes.pop("graph.raisable")
                assert_close(
                    *(fusec.compile(each).reference(x) for each in (raised, spelling)), 1e-4
                )
            op.operands[position] = old


def test_a_group_norm_of_a_reshaped_image_reads_the_image_itself(normal):
    text = """g (float[n, 6, 5, 7] x) => (float[n, 6, 5, 7] y) { grouped = Reshape(x, groups)
        unit = InstanceNormalization(grouped, gamma, beta)  shape = Shape(x)  y = Reshape(unit, shape) }"""
    weights = {"groups": np.array([0, 2, -1]), "gamma": normal(2), "beta": normal(2)}
    session = check(model(text, 17, **weights), feeds := {"x": normal(3, 6, 5, 7)})
    ops = session.compiled_for(feeds)[0].executable.weights.original().walk()
    assert [op.spec.rank for op in ops if op.name == "nn.group_norm"] == [4]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_float16_layer_norm_survives_an_outlier(normal, tmp_path, is_saved):
    x = normal(1, 2, 768).astype(np.float16)
    x[0, 0, 0] = 800
    (path := tmp_path / "norm.onnx").write_bytes(source := spelt("layer_norm", x))
    if is_saved:
        optimize(load_function(path), path := tmp_path / "saved")
    (y,) = fusec.onnx.InferenceSession(path).run(None, {"x": x})
    assert y[0, 0, 0] == pytest.approx(27.67, abs=0.01)
    assert_close(y, peer(source).run(None, {"x": x})[0], 1e-3)


def test_a_spelling_in_a_loop(normal):
    text = f"""g (float[n] first, int64 count) => (float[] last) {{
        last = Loop(count, yes, first) <
            body = step (int64 i, bool go, float[] x) => (bool more, float[] y) {{
                more = Identity(go)  {SPELLINGS["gelu"]}
            }}
        >
    }}"""
    feeds = {"first": normal(9) * 3, "count": np.array(4)}
    session = check(model(text, yes=True, one=np.float32(1), two=np.float32(2)), feeds)
    assert {"nn.gelu", "scf.for"} <= op_names(session, feeds)


def test_a_node_that_is_placed_apart_stays(normal):
    x = normal(3, 5, 12)
    session = check(spelt("attention", x), {"x": x}, placement={"softmax": "unfused"})
    assert "nn.attention" not in op_names(session, {"x": x})


def test_jit_keeps_the_rounding_of_each_op():
    def norm(x):
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True))

    assert not fusec.jit(norm)(np.float16([[800, 1, 2]])).any()
