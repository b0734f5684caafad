"""Equal regions are lowered once, and each still gets its own tensors, layouts and errors."""

import numpy as np
import pytest
from support import assert_close, record

import fusec
from fusec.lowering import to_loops
from fusec.targets.cpu.schedule import streaming, tile


def layers(count):
    def model(x, weights):
        for w in weights[:count]:
            h = np.tanh(x @ w)
            x = fusec.barrier(h - h.mean(1, keepdims=True))
        return x

    return model


def test_more_equal_layers_are_no_more_to_stage_or_to_tile(monkeypatch, normal, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    work = [record(monkeypatch, to_loops, "read_plan"), record(monkeypatch, tile.Tiler, "run")]
    x, weights, counts = normal(40, 32), [normal(32, 32) / 6 for _ in range(7)], []
    for count in (3, 7):
        expected = layers(count)(x.astype(float), weights)
        assert_close(fusec.jit(layers(count))(x, weights), expected)
        counts.append([len(each) for each in work])
        for each in work:
            each.clear()
    assert counts[0] == counts[1] and min(counts[0]) > 0


def program(signature, body, results):
    lines = "\n".join(body)
    return f"func.func @main{signature} {{\n{lines}\nfunc.return {results}\n}}"


def test_equal_regions_of_tensors_in_other_layouts(target, normal):
    matrix = "tensor<5x7xf32>"
    body = [f"%{name}2 = graph.exp %{name} : {matrix}" for name in "abc"]
    signature = f"(%a: {matrix}, %b: {matrix}, %c: {matrix}) -> ({matrix}, {matrix}, {matrix})"
    text = program(signature, body, f"%a2, %b2, %c2 : {matrix}, {matrix}, {matrix}")
    arrays = normal(5, 7), normal(7, 5).T, normal(5, 14)[:, ::2]
    for result, x in zip(fusec.compile(text, policy="none")(*arrays), arrays, strict=True):
        assert_close(result, np.exp(x.astype(float)))


def test_equal_reductions_keep_their_partial_results_apart(target, normal):
    def chained(x):
        for _ in range(3):
            x = fusec.barrier(x + fusec.barrier((x * x).sum(0)) / len(x))
        return x

    x = normal(20_000, 8) / 4
    assert_close(fusec.jit(chained)(x), chained(x.astype(float)))


@pytest.mark.parametrize("faulty", [0, 1, 2])
def test_an_error_names_its_own_line(faulty, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    staged = record(monkeypatch, to_loops, "read_plan")
    signature = "(%t0: tensor<4xf64>, %i0: tensor<4xi64>, %i1: tensor<4xi64>, %i2: tensor<4xi64>)"
    body = [f"%t{n + 1} = graph.gather %t{n}, %i{n} : tensor<4xf64>" for n in range(3)]
    text = program(f"{signature} -> tensor<4xf64>", body, "%t3 : tensor<4xf64>")
    positions = [np.arange(4) + (number == faulty) for number in range(3)]
    with pytest.raises(IndexError, match=f":{2 + faulty}:1: "):
        fusec.compile(text, policy="none")(np.arange(4.0), *positions)
    assert len(staged) == 1


def test_a_kernel_that_several_launches_call_is_streamed(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSEC_CACHE_DIR", str(tmp_path))
    streamed = record(monkeypatch, streaming._Streamer, "run")
    x = np.arange(1 << 23, dtype=np.float32)
    result = fusec.jit(lambda x: 2 * fusec.barrier(2 * x))(x)
    assert (result == 4 * x).all() and len(streamed) == 1
