"""Ops that are placed apart, as a user chooses them and as the report shows them."""

import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_close, assert_same, lowered, widened

import fusec
from fusec import nn
from fusec.cli.main import main
from fusec.onnx import InferenceSession
from fusec.runtime.cuda import cublas, devices


def layer(x, w):
    return nn.softmax(np.tanh(x) @ w * 0.5) + 1


def placements(report):
    return [kernel.placement for kernel in report.kernels]


def test_a_library_call_is_a_kernel_and_the_reason_on_both_sides(target, normal):
    x, w = normal(30, 20), normal(20, 40)
    jitted = fusec.jit(layer, placement={"graph.matmul": "library"})
    assert_close(jitted(x, w), layer(widened(x), widened(w)))
    report = jitted.explain(x, w)
    assert placements(report) == ["native", "library", "native"]
    assert report.kernels[1].ops == ["graph.matmul"]
    assert "kernel 1 (library)" in str(report)
    reason = "graph.matmul is placed on a library, and ops of different placement do not fuse"
    assert [boundary.reason for boundary in report.boundaries] == [reason, reason]


def test_defaults(target, normal):
    x, w = normal(30, 20), normal(20, 40)
    assert ("library" in placements(fusec.jit(layer).explain(x, w))) == (target == "cuda")
    native = fusec.jit(layer, placement={"matmul": "native"})
    assert set(placements(native.explain(x, w))) == {"native"}
    assert_close(native(x, w), layer(widened(x), widened(w)))


def test_the_gpu_s_default_falls_back_and_says_why(gpu, normal, monkeypatch):
    def refusal(*arguments):
        jitted = fusec.jit(np.matmul)
        assert_close(jitted(*arguments), np.matmul(*map(widened, arguments)))
        report = jitted.explain(*arguments)
        assert placements(report) == ["native"]
        return report.refusals[0]

    counts, x = np.arange(9).reshape(3, 3), normal(3, 3)
    assert "cuBLAS has graph.matmul for f16, bf16, f32, f64, but not for i64" in refusal(
        counts, counts
    )
    assert "a dot product is a sum" in refusal(x[0], x[1])
    monkeypatch.setattr(cublas, "_library", lambda: None)
    monkeypatch.setattr(devices, "blas_absence", cublas.why_missing)
    assert "cuBLAS was not found" in refusal(x, x)
    with pytest.raises(fusec.FusecError, match=r"run: pip install .*nvidia-cublas"):
        fusec.jit(np.matmul, placement={"matmul": "library"})(x, x)


@pytest.mark.parametrize("name", ["tanh", "matmul", "mul", "softmax", "add"])
def test_an_unfused_op_has_a_kernel_of_its_own(target, normal, name):
    x, w = normal(30, 20), normal(20, 40)
    jitted = fusec.jit(layer, placement={name: "unfused"})
    assert_close(jitted(x, w), layer(widened(x), widened(w)))
    report = jitted.explain(x, w)
    (alone,) = (kernel for kernel in report.kernels if kernel.placement == "unfused")
    assert [op.split(".")[1] for op in alone.ops] == [name]
    assert any(f"{name} is placed unfused" in each.reason for each in report.boundaries)


def test_unfused_views_fills_and_assignments(normal):
    def update(x, y):
        y[1:] = x.T[:-1] * 2
        return y.reshape(-1) + x.max()

    for name in ("transpose", "slice", "reshape", "fill", "assign", "max"):
        (x, y), jitted = normal(2, 20, 20), fusec.jit(update, placement={name: "unfused"})
        expected = y.copy()
        assert_same(jitted(x, y), update(x, expected))
        assert_same(y, expected)


def test_an_unfused_sum_is_not_pooled(normal):
    def total(*arrays):
        return nn.add_n([x.sum() for x in arrays])

    arrays = [normal(20_000 + n) for n in range(4)]
    report = fusec.jit(total, placement={"sum": "unfused"}).explain(*arrays)
    assert placements(report) == [*["unfused"] * 4, "native"]
    jitted = fusec.jit(total, placement={"add_n": "unfused"})
    assert jitted.explain(*arrays).kernels[-1].ops == ["graph.add_n"]
    assert_close(jitted(*arrays), total(*map(widened, arrays)), 1e-5)


def test_placement_travels_with_the_ir_and_with_a_pickle(normal):
    x, w = normal(30, 20), normal(20, 40)
    jitted = fusec.jit(np.matmul, placement={"matmul": "library"})
    assert placements(pickle.loads(pickle.dumps(jitted)).explain(x, w)) == ["library"]
    stated = fusec.compile(jitted.ir(x, w), placement={"matmul": "unfused"})
    assert placements(stated.explain(x, w)) == ["library"]
    assert lowered(jitted, x, w) == (0, 0)


@pytest.mark.parametrize(
    ("placement", "dtype", "message"),
    [
        ({"tanh": "library"}, "f4", r"test_placement.py:\d+.* BLAS has no routine for graph.tanh"),
        ({"matmul": "library"}, "f2", "BLAS has graph.matmul for f32, f64, but not for f16"),
        ({"matmull": "native"}, "f4", r"no op or node has that name \(did you mean 'matmul'\?\)"),
        ({"matmul": "blas"}, "f4", "unknown placement 'blas'"),
        ("library", "f4", "placement must be like"),
    ],
)
def test_bad_choices(placement, dtype, message):
    with pytest.raises(fusec.FusecError, match=message):
        fusec.jit(layer, placement=placement)(np.ones((2, 2), dtype), np.ones((2, 2), dtype))


def test_the_commands(tmp_path, capsys, normal):
    (path := tmp_path / "layer.mlir").write_text(fusec.jit(layer).ir(normal(1, 8), normal(8, 8)))
    options = [str(path), "--place", "matmul=library", "--place", "tanh=unfused"]
    for command, shown in (("run --check", "check passed"), ("explain", "kernel 0 (unfused)")):
        with pytest.raises(SystemExit) as stopped:
            main([*command.split(), *options])
        assert stopped.value.code == 0
        assert shown in capsys.readouterr().out


def two_layers(normal):
    """Scaled layers of one input, and what they give."""
    w, v, b, x = normal(12, 16), normal(12, 8), normal(16), normal(5, 12)
    nodes = [
        helper.make_node("Gemm", ["x", "w", "b"], ["p"], name="/first/Gemm", alpha=0.75),
        helper.make_node("MatMul", ["x", "v"], ["q"], name="second"),
    ]
    x_info, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", width])
        for name, width in (("x", 12), ("p", 16), ("q", 8))
    )
    weights = [numpy_helper.from_array(a, name) for a, name in zip((w, v, b), "wvb", strict=True)]
    model = helper.make_model(helper.make_graph(nodes, "layers", [x_info], outputs, weights))
    return model, {"x": x}, (0.75 * widened(x) @ w + b, widened(x) @ v)


@pytest.mark.parametrize(
    ("placement", "calls"),
    [
        ({"matmul": "native"}, 0),
        ({"matmul": "library"}, 1),
        ({"matmul": "native", "/first/Gemm": "library"}, 1),
        ({"matmul": "library", "second": "unfused"}, 1),
    ],
)
def test_a_model_s_ops_and_nodes(target, normal, placement, calls):
    model, feeds, expected = two_layers(normal)
    session = InferenceSession(model, target=target, placement=placement)
    assert_close(tuple(session.run(None, feeds)), expected)
    report = session.explain(feeds)
    assert placements(report).count("library") == calls
    assert ("unfused" in placements(report)) == ("second" in placement)
    is_refused = any("is placed on a library" in refusal for refusal in report.refusals)
    assert is_refused == bool(calls)
