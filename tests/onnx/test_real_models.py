"""Published models against onnxruntime. They are downloaded, so these need `--models`."""

import importlib
import itertools
import runpy

import numpy as np
import onnx
import pytest
import scipy.special
from onnx_models import peer
from support import ROOT, assert_close, record

import fusec
from fusec.cli.main import main
from fusec.runtime.program import Program

models = runpy.run_path(ROOT / "benchmarks" / "models.py")


@pytest.fixture
def compiles(request, monkeypatch):
    if not request.config.option.models:
        pytest.skip("it needs --models")
    return record(monkeypatch, Program, "__init__")


@pytest.mark.parametrize("name", [name for name in models["MODELS"] if name != "kokoro"])
def test_equal_to_onnxruntime_at_every_size_after_one_compile(name, compiles):
    path = models["model_path"](name)
    session, expected = fusec.onnx.InferenceSession(path), peer(path)
    for batch, length in [(1, 16), (3, 37), (1, 4), (1, 1)]:
        feeds = models["feeds"](name, batch, length)
        (got,), (wanted,) = session.run(None, feeds), expected.run(None, feeds)
        if "quantized" in name:
            # A last bit can tip an activation to the next level, in onnxruntime's own modes too.
            norms = np.linalg.norm(got, axis=-1) * np.linalg.norm(wanted, axis=-1)
            assert ((got * wanted).sum(-1) / norms).min() > 0.99
        elif name == "piper":
            assert abs(got - wanted).max() < models["MODELS"][name].tolerance * abs(wanted).max()
        else:
            assert_close(got, wanted, 1e-4)
    assert len(compiles) == 1


def test_kokoro_equals_onnxruntime_on_either_side_of_its_spectrum(compiles):
    """It takes the phases of a spectrum that is only rounding error where there is no voice, so
    onnxruntime's own modes disagree on its waveform. onnxruntime is given fusec's spectrum."""
    names = (
        f"/decoder/decoder/generator/{x}_output_0" for x in ("f0_upsamp/Resize", "Sqrt", "Concat_3")
    )
    proto = onnx.load(models["model_path"]("kokoro"))
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, spectrum = fusec.onnx.InferenceSession(proto), proto.graph.output.pop().name
    proto.graph.node.remove(next(node for node in proto.graph.node if spectrum in node.output))
    proto.graph.input.append(onnx.helper.make_tensor_value_info(spectrum, 1, None))
    expected = peer(proto.SerializeToString())
    for length in (6, 14):
        *got, given = session.run(None, feeds := models["feeds"]("kokoro", 1, length))
        wanted = expected.run(None, feeds | {spectrum: given})
        # The magnitudes come from sines of angles in the thousands, in float32.
        for ours, theirs, tolerance in zip(got, wanted, (1e-4, 1e-4, 2e-2), strict=True):
            assert abs(ours - theirs).max() < tolerance * abs(theirs).max()
    assert len(compiles) == 1


@pytest.fixture
def decoders(compiles, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("decoders")


@pytest.mark.parametrize("capacity", [0, 64])
def test_smollm2_gives_the_tokens_of_transformers(decoders, capacity):
    import torch
    from transformers import AutoModelForCausalLM

    prompt = decoders.prose(21)
    reference = AutoModelForCausalLM.from_pretrained(decoders.MODEL, dtype="float32")
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    session = fusec.onnx.InferenceSession(decoders.decoder_path("f32"))
    tokens = decoders.Decoder(fusec.onnx, session, capacity).greedy(prompt)
    assert [*prompt, *itertools.islice(tokens, 24)] == expected[0].tolist()


def test_smollm2_in_int4_has_the_perplexity_that_it_has_in_onnxruntime(decoders):
    path, text = decoders.decoder_path("int4"), decoders.prose(256)
    ours, theirs = (
        decoders.Decoder(None, session).perplexity(text)
        for session in (fusec.onnx.InferenceSession(path), peer(path))
    )
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_smollm2_quantized_here_is_closer_to_float32_than_onnxruntime_s(decoders, kind, tmp_path):
    source, text = decoders.decoder_path("f32"), decoders.prose(256)
    with pytest.raises(SystemExit, match="0"):
        main(["optimize", str(source), "--quantize", kind, "-o", str(tmp_path)])
    sessions = (
        peer(source),
        fusec.onnx.InferenceSession(tmp_path),
        peer(decoders.decoder_path(kind)),
    )
    exact, ours, theirs = (
        scipy.special.log_softmax(decoders.Decoder(None, each).start(text), -1) for each in sessions
    )
    assert (np.exp(exact) * (exact - ours)).sum() < (np.exp(exact) * (exact - theirs)).sum()
