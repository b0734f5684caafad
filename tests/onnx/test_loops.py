"""Loop, Scan and the recurrent layers. A long one's body is compiled once."""

import numpy as np
import pytest
from onnx_models import check, model, peer
from support import assert_close

import fusec
from fusec.cli.main import main
from fusec.frontends.onnx import looping

RUNNING_TOTAL = """g (float[n, 3] x) => (float[] last, float[] every) {
    shape = Shape<end = 1>(x)
    count = Squeeze(shape)
    last, every = Loop(count, yes, start) <
        body = step (int64 i, bool go, float[3] total) => (bool more, float[3] sum, float[3] seen) {
            more = Identity(go)
            row = Gather(x, i)
            sum = Add(total, row)
            seen = Tanh(sum)
        }
    >
}"""


def check_one_form(source, *calls):
    session = check(source, *calls, *calls)
    assert session._variants == [session.general]
    assert isinstance(session.general.compiled, looping.LoopingFunction)
    return session


def test_a_loop_over_a_size_serves_every_length(normal):
    source = model(RUNNING_TOTAL, yes=True, start=normal(3))
    session = check_one_form(source, *({"x": normal(n, 3)} for n in (4, 1, 1500)))
    last, every = session.run(None, {"x": normal(0, 3)})
    assert (last.shape, every.shape) == ((3,), (0, 3))


def test_on_a_gpu_it_is_unrolled(normal, gpu):
    check(model(RUNNING_TOTAL, yes=True, start=normal(3)), {"x": normal(2, 3)}, target="cuda")


@pytest.mark.parametrize(("op", "gates"), [("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_of_any_length_among_other_ops(op, gates, normal):
    text = f"""g (float[t, n, 3] x, int32[n] lengths) => (float[] y, float[] last) {{
        before = Sigmoid(x)
        both, last = {op}<hidden_size = 3, direction = "bidirectional">(before, w, r, b, lengths)
        summed = ReduceSum<keepdims = 0>(both, one)
        y = Add(summed, before)
    }}"""
    weights = {"w": normal(2, 3 * gates, 3), "r": normal(2, 3 * gates, 3) / 3}
    source = model(text, **weights, b=normal(2, 6 * gates), one=[1])
    calls = [{"x": normal(t, 2, 3), "lengths": np.int32([t, 2])} for t in (3, 70)]
    report = check_one_form(source, *calls).explain(calls[0])
    assert [kernel.number for kernel in report.kernels] == list(range(len(report.kernels)))
    assert sum("Sigmoid node 'before'" in kernel.nodes for kernel in report.kernels) == 1


def test_scans_nest_and_run_along_any_axis_in_either_direction(normal):
    text = """g (float[m, n] x) => (float[] total, float[] y) {
        total, y = Scan(zero, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
            body = columns (float s, float[] column) => (float t, float[] made) {
                t, made = Scan(s, column) <
                    num_scan_inputs = 1, scan_output_directions = [1],
                    body = items (float a, float item) => (float b, float c) { b = Add(a, item) c = Sin(b) }
                >
            }
        >
    }"""
    check_one_form(model(text, zero=np.float32(0)), {"x": normal(3, 4)}, {"x": normal(2, 5)})


@pytest.mark.parametrize("length", [34, 37])
def test_a_long_fixed_length_with_and_without_a_divisor(length, normal):
    text = f'g (float[{length}, 2, 3] x) => (float[] y, float[] h) {{ y, h = RNN<hidden_size = 3, direction = "reverse">(x, w, r) }}'
    check_one_form(
        model(text, w=normal(1, 3, 3), r=normal(1, 3, 3) / 3), {"x": normal(length, 2, 3)}
    )


HALVING = """g (float[n] x) => (float[] y) {
    last = Loop(, yes, x) <
        body = step (int64 i, bool go, float[] a) => (bool more, float[] b) {
            b = Mul(a, half)
            top = ReduceMax<keepdims = 0>(b)
            more = Greater(top, half)
        }
    >
    y = %s
}"""


def test_a_condition_is_tested_as_the_loop_runs(monkeypatch):
    source = model(HALVING % "Neg(last)", yes=True, half=np.float32(0.5))
    session = check_one_form(source, *({"x": np.float32([1, top])} for top in (0, 9, 1e30)))
    monkeypatch.setattr(looping, "MOST_STEPS", 200)
    with pytest.raises(fusec.FusecError, match=r"Loop node 'last': .* past the limit of 200"):
        session.run(None, {"x": np.float32([np.inf])})


def test_a_size_may_come_from_a_loop():
    text = HALVING % "Compress(last, large)"
    text = text.replace("    y =", "    large = Greater(last, quarter) y =")
    source = model(text, yes=True, half=np.float32(0.5), quarter=np.float32(0.25))
    check(source, {"x": np.float32([1, 9, 8])}, {"x": np.float32([70, 70, 69, 2])})


def test_steps_that_differ_in_shape_are_unrolled(normal):
    text = """g (float[1] x) => (float[] y) {
        y = Loop(count, yes, x) <
            body = step (int64 i, bool go, float[] a) => (bool more, float[] b) {
                more = Identity(go)
                b = Concat<axis = 0>(a, x)
            }
        >
    }"""
    check(model(text, count=33, yes=True), {"x": normal(1)})
    with pytest.raises(fusec.FusecError, match="more than 1024 steps that have to be unrolled"):
        fusec.onnx.InferenceSession(model(text, count=10**6, yes=True))


def test_the_commands_and_saving(normal, tmp_path, capsys):
    source = model(RUNNING_TOTAL.replace("[n, 3]", "[33, 3]"), yes=True, start=normal(3))
    (path := tmp_path / "m.onnx").write_bytes(source)
    for words in (["run", "--check"], ["explain", "--dot"], ["optimize", "-o", tmp_path / "saved"]):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, words), str(path)])
    assert "check passed" in capsys.readouterr().out
    feeds = {"x": normal(33, 3)}
    saved = fusec.compile(tmp_path / "saved").reference(feeds["x"])
    assert_close(saved, tuple(peer(source).run(None, feeds)), 1e-5)
