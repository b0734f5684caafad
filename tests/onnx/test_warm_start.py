"""A session that finds its general variant in the cache imports nothing, and is never stale."""

import os
import pickle

import onnx
import pytest
from onnx_models import check, model, peer
from safetensors.numpy import load_file, save_file
from support import assert_close, record, run_python

import fusec.onnx
from fusec.api import saved
from fusec.api.compiled import load_function
from fusec.dialects.graph.parameters import store_of
from fusec.frontends.onnx import importer
from fusec.onnx import InferenceSession

LAYERS = """g (float[t, 1, 32] x) => (float[] y) {
    a = MatMul(x, u)
    b = MatMul(x, v)
    scaled = Mul(b, scale)
    both = Add(a, scaled)
    y = RNN<hidden_size = 32>(both, w, r)
}"""


@pytest.fixture
def write(normal, tmp_path):
    def write(**options):
        weights = {name: normal(32, 32) / 6 for name in "uv"} | {"scale": write.scale}
        source = model(LAYERS, w=normal(1, 32, 32) / 6, r=normal(1, 32, 32) / 6, **weights)
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(onnx.load_from_string(source), path := tmp_path / "m.onnx", **options)
        for each in tmp_path.iterdir():
            os.utime(each, (1, 1))
        return path

    write.scale = normal(32)
    return write


@pytest.fixture
def imports(monkeypatch):
    return record(monkeypatch, importer._Importer, "build")


def test_a_second_session_imports_nothing_and_does_all_that_the_first_did(write, imports, normal):
    feeds = {"x": normal(5, 1, 32)}
    first, second = (check(path, feeds) for path in [write()] * 2)
    assert len(imports) == 1
    assert second.get_inputs() == first.get_inputs()
    assert str(second.explain(feeds)) == str(first.explain(feeds))
    originals = (
        store_of(x.general.compiled.executable.weights.original()) for x in (first, second)
    )
    assert next(originals).keys() == next(originals).keys()
    expected = first.run(None, feeds)[0]
    assert_close(pickle.loads(pickle.dumps(second)).run(None, feeds)[0], expected)
    assert second.run(None, {"x": normal(0, 1, 32)})[0].shape == (0, 1, 1, 32)


def test_a_later_process_does_not_import_onnx(write, normal):
    check(path := write(), {"x": normal(5, 1, 32)})
    printed = run_python(f"""
        import sys
        fusec.onnx.InferenceSession({str(path)!r})
        print("onnx" in sys.modules)
    """)
    assert printed.split() == ["False"]


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "data"}])
def test_other_weights_in_a_file_that_looks_the_same_are_noticed(write, imports, normal, options):
    for _ in range(2):
        check(write(**options), {"x": normal(5, 1, 32)})
    assert len(imports) == 2


def test_other_options_have_their_own_entry(write, imports):
    path = write()
    for placement in ({}, {"matmul": "unfused"}, {}):
        InferenceSession(path, placement=placement)
    assert len(imports) == 2


def test_a_warm_session_outlives_its_file(write, normal):
    InferenceSession(path := write())
    session, expected = InferenceSession(path), peer(path)
    path.unlink()
    feeds = {"x": normal(3, 1, 32)}
    assert_close(
        pickle.loads(pickle.dumps(session)).run(None, feeds)[0], expected.run(None, feeds)[0], 1e-5
    )


def test_a_saved_model_is_parsed_again_only_if_it_has_changed(write, normal, tmp_path, monkeypatch):
    feeds, folder = {"x": normal(5, 1, 32)}, tmp_path / "saved"
    saved.save(load_function(path := write()), folder)
    (expected,), parses = check(path, feeds).run(None, feeds), record(monkeypatch, saved, "parse")
    for _ in range(2):
        assert_close(fusec.onnx.InferenceSession(folder).run(None, feeds)[0], expected)
    assert len(parses) == 1
    (weights,) = folder.glob("*.safetensors")
    save_file({key: 0 * x for key, x in load_file(weights).items()}, weights)
    assert not fusec.onnx.InferenceSession(folder).run(None, feeds)[0].any()
