"""Published models against onnxruntime. They are downloaded, so these need `--models`."""

import runpy

import numpy as np
import pytest
from onnx_models import peer
from support import ROOT, assert_close, record

import fusec
from fusec.runtime.program import Program

models = runpy.run_path(ROOT / "benchmarks" / "models.py")


@pytest.mark.parametrize("name", models["MODELS"])
def test_equal_to_onnxruntime_at_every_size_after_one_compile(name, request, monkeypatch):
    if not request.config.option.models:
        pytest.skip("it needs --models")
    path, compiles = models["model_path"](name), record(monkeypatch, Program, "__init__")
    session, expected = fusec.onnx.InferenceSession(path), peer(path)
    for batch, length in [(1, 16), (3, 37), (1, 1)]:
        feeds = models["feeds"](name, batch, length)
        (got,), (wanted,) = session.run(None, feeds), expected.run(None, feeds)
        if "quantized" in name:
            # A last bit can tip an activation to the next level, in onnxruntime's own modes too.
            norms = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
            assert ((got * wanted).sum(-1) / norms).min() > 0.99
        else:
            assert_close(got, wanted, 1e-4)
    assert len(compiles) == 1
