"""Functions and sessions go to other processes."""

import copy
import gc
import pickle
import shutil
import subprocess
import sys

import cloudpickle
import pytest
from onnx_models import model as onnx_model
from support import EXAMPLES, assert_close, assert_same
from weighted import model

import fusec
from fusec.api import saved
from fusec.api.compiled import load_function
from fusec.dialects.graph.composites import MatMul
from fusec.programs.weights import KEPT_BYTES

SCRIPT = """
import multiprocessing
import numpy as np
import fusec

OFFSET = np.float32(1)

@fusec.jit
def centre(x, *, scale=2):
    return (x - x.max(1, keepdims=True)) * scale + OFFSET

class Layer:
    @fusec.jit(policy="none")
    def forward(self, x):
        return centre(x) * self.gain

def blocks_of_dask(x, functions):
    import dask.array
    from distributed import Client

    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1"}
    with Client(dashboard_address=None, **options):
        blocks = dask.array.from_array(x, (100, -1))
        return dask.compute(*(blocks.map_blocks(each) for each in functions))

def local(gain):
    @fusec.jit
    def forward(x):
        return centre(x) * gain
    return forward

if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((430, 2000), np.float32)
    layer = Layer()
    layer.gain = 3
    expected = centre.traced_function(x) * 3
    assert (layer.forward(x) == expected).all()
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert (np.concatenate(pool.map(layer.forward, np.split(x, 2))) == expected).all()
            assert (pool.apply(centre, [x]) * 3 == expected).all()

    # The workers run this file but not this branch, so to them this is as if from a notebook.
    @fusec.jit
    def unknown_to_workers(x):
        return centre(x) * 3

    functions = unknown_to_workers, local(np.float32(3)), layer.forward
    for result in blocks_of_dask(x, [*functions, fusec.jit(lambda x: centre(x) * 3)]):
        assert (result == expected).all()
    print("ran")
"""


def round_trip(value, pickler=pickle):
    return pickle.loads(pickler.dumps(value))


def test_pools_and_dask_run_the_functions_of_a_script(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert done.stdout == "ran\n", done.stderr


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_a_function_that_is_found_by_name_keeps_its_traces(pickler, tmp_path, monkeypatch):
    (tmp_path / "pickled_script.py").write_text(SCRIPT)
    monkeypatch.syspath_prepend(tmp_path)
    from pickled_script import Layer, centre

    for function in (centre, Layer.forward):
        assert round_trip(function, pickler) is copy.deepcopy(function) is function
    wrapped = fusec.jit(assert_same, policy="none")
    assert round_trip(wrapped, pickler) is round_trip(wrapped, pickler)
    assert round_trip(wrapped, pickler)._options.policy == "none"


def test_a_closure_takes_its_present_values_along(normal):
    weight, x = normal(5), normal(5)
    jitted = fusec.jit(lambda x: x * weight)
    for _ in range(2):
        weight += 1
        assert_same(round_trip(jitted, cloudpickle)(x), x * weight)


def test_a_compiled_function_keeps_its_places_and_its_errors_pickle(normal):
    compiled, x = fusec.compile(EXAMPLES / "fill_mul_scale.mlir"), normal(9)
    assert_same(round_trip(compiled)(x), compiled(x))
    messages = set()
    for each in (compiled, round_trip(compiled)):
        with pytest.raises(fusec.FusecError, match=r"fill_mul_scale\.mlir:\d+") as caught:
            each(x[None])
        messages.add(str(round_trip(caught.value)))
    assert len(messages) == 1


@pytest.mark.parametrize("width", [20, 600])
def test_weights_go_along_even_when_only_packed_ones_are_left(normal, width):
    x, weight = normal(7, width), normal(width, width)
    module = model(lambda x, w: x.apply(MatMul, w) * 2, x, w=weight.copy())
    compiled = fusec.compile(module)
    del module
    gc.collect()
    weights = compiled.executable.weights
    assert (weights.original() is weights.prepared) == (weight.nbytes > KEPT_BYTES)
    assert_close(round_trip(round_trip(compiled))(x), x.astype(float) @ weight * 2, 1e-5)


@pytest.mark.parametrize("form", ["bytes", "file", "saved"])
def test_a_session_needs_no_file(normal, tmp_path, form):
    x, weight = normal(3, 40), normal(40, 30)
    text = "m (float[N, 40] x) => (float[N, 30] y) { p = MatMul(x, w) y = Relu(p) }"
    (path := tmp_path / "model.onnx").write_bytes(source := onnx_model(text, w=weight))
    if form == "saved":
        saved.save(load_function(path), path := tmp_path / "saved")
    session = fusec.onnx.InferenceSession(source if form == "bytes" else path, policy="none")
    expected, pickled = session.run(["y"], {"x": x}), pickle.dumps(session)
    shutil.rmtree(tmp_path)
    restored = pickle.loads(pickled)
    assert_same(restored.run(["y"], {"x": x})[0], expected[0])
    assert restored.get_inputs() == session.get_inputs()
    assert str(restored.explain({"x": x})) == str(session.explain({"x": x}))
